"""Finds RMS norms that are written out by hand, as in Llama, Qwen, Gemma and T5.

    x.float() * rsqrt(mean(x.float() ** 2, -1, keepdim=True) + eps), times a weight, cast back

The casts and the weight are optional. A cast that rounds ends the match, and the chain follows.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node

from torch_postops._compiler.graph.calls import Call, example, is_tensor, same_sizes
from torch_postops._compiler.graph.operators import operator_of
from torch_postops._compiler.match.links import Link
from torch_postops._functional.norm_call import Kind, Norm

Calls = Mapping[Node, Call | None]


def match_written_rms(calls: Calls) -> Iterator[Link]:
    for node, call in calls.items():
        if call and call.name in ("rsqrt", "sqrt") and (link := _Matcher(calls).from_root(node)):
            yield link


class _Matcher:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def from_root(self, root: Node) -> Link | None:
        shifted = self._first(root, "rsqrt", "sqrt")
        mean, eps = self._sides(shifted, "add")
        if not is_tensor(mean):
            mean, eps = eps, mean
        square = self._averaged_over_rows(mean)
        wide = self._squared(square)
        scaled = self._only_reader(root)
        value = self._scaled_by(scaled, root)
        is_number = type(example(eps)) in (int, float, torch.SymFloat)
        if not (is_number and is_tensor(wide) and is_tensor(value)) or example(wide).itemsize < 4:
            return None
        nodes = [square, mean, shifted, root, scaled]
        x = self._uncast(wide)
        if self._uncast(value) is x:
            casts = [node for node in dict.fromkeys((wide, value)) if node is not x]
            if link := self._link(x, [*casts, *nodes], eps):
                return link
        return self._link(wide, nodes, eps) if value is wide else None

    def _link(self, x: Node, nodes: list[Node], eps: Any) -> Link | None:
        if any(user not in nodes for node in nodes[:-1] for user in self._readers(node)):
            return None
        dtype, weight = example(x).dtype, None
        computed = torch.promote_types(dtype, torch.float32)
        if any(example(node).dtype != computed for node in nodes):
            return None
        while example(last := nodes[-1]).dtype == computed and (reader := self._only_reader(last)):
            is_cast = self._cast_of(reader) is last and example(reader).dtype in (computed, dtype)
            if not is_cast and (weight or not (weight := self._weight(reader, last, x))):
                break
            nodes.append(reader)
        if example(nodes[-1]).dtype != dtype:
            return None
        head = Norm(Kind.RMS, None, eps, weight, is_written_out=True)
        ordered = tuple(sorted(nodes))
        return Link("rms_norm", x, ordered, (), True, head=head)

    def _call(self, node: object, *names: str) -> Call | None:
        call = self._calls.get(node) if isinstance(node, Node) else None
        return call if call and call.name in names and call.written is None else None

    def _first(self, node: object, *names: str) -> Any:
        return (call := self._call(node, *names)) and call.first

    def _sides(self, node: object, name: str) -> tuple[Any, ...]:
        call = self._call(node, name)
        return call.args if call and len(call.args) == 2 and not call.kwargs else (None, None)

    def _averaged_over_rows(self, node: object) -> Any:
        if not (call := self._call(node, "mean")) or not is_tensor(call.first):
            return None
        dims, rank = call.argument(1, "dim"), example(call.first).dim()
        dims = list(dims) if isinstance(dims, (tuple, list)) else [dims]
        is_last = rank > 0 and dims in ([-1], [rank - 1])
        return call.first if is_last and call.argument(2, "keepdim") is True else None

    def _squared(self, node: object) -> Any:
        if (call := self._call(node, "pow")) and call.argument(1, "exponent") == 2:
            return call.first
        left, right = self._sides(node, "mul")
        return left if left is not None and left is right else self._first(node, "square")

    def _scaled_by(self, node: object, root: Node) -> Any:
        if self._call(root, "sqrt"):
            value, divisor = self._sides(node, "div")
            return value if divisor is root else None
        return self._other_factor(node, root)

    def _other_factor(self, node: object, factor: Node) -> Any:
        left, right = self._sides(node, "mul")
        return right if left is factor else left if right is factor else None

    def _weight(self, product: Node, value: Node, x: Node) -> Node | None:
        weight = self._other_factor(product, value)
        if not is_tensor(weight) or weight is value:
            return None
        tensor, input = example(weight), example(x)
        dtypes = input.dtype, example(value).dtype
        fits = same_sizes(tensor.shape, input.shape[-1:]) and tensor.dtype in dtypes
        return weight if fits else None

    def _cast_of(self, node: Node) -> Any:
        call = self._calls[node] if isinstance(node, Node) else None
        if call is None or not operator_of(call).is_cast:
            return None
        if not call.kwargs.keys() <= {"dtype", "other"} or len(call.args) > 2:
            return None
        return call.first if example(node).device == example(call.first).device else None

    def _uncast(self, node: Node) -> Node:
        source = self._cast_of(node)
        if source is None or not example(source).is_floating_point():
            return node
        widened = torch.promote_types(example(source).dtype, torch.float32)
        return source if example(node).dtype == widened else node

    def _readers(self, node: Node) -> list[Node]:
        return [user for user in node.users if not self._call(user, "size", "numel")]

    def _only_reader(self, node: Node) -> Any:
        readers = self._readers(node)
        return readers[0] if len(readers) == 1 else None
