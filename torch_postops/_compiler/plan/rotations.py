"""Finds rotary position embeddings on a GPU, and puts one call in the place of each.

    x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin

Eager PyTorch launches 13 kernels for one, forward and backward. csrc/rotary launches two.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops._compiler.analysis.effects import Effects
from torch_postops._compiler.graph.calls import Call, example, is_tensor, on_gpu, same_sizes
from torch_postops._compiler.plan import safety
from torch_postops._compiler.plan.lowering import is_read_once, lowered_dtype
from torch_postops._compiler.plan.rewriting import copy_of
from torch_postops._compiler.report import Entry, source_line
from torch_postops._extension import _C


@dataclass(frozen=True)
class Rotation:
    arguments: tuple[Node, Node, Node]  # x, cos and sin
    nodes: tuple[Node, ...]
    lowered: torch.dtype | None  # Its one reader casts the result to this.
    entry: Entry


class RotationCall:
    __name__ = "fused_rotation"  # for the graph's code

    def __init__(self, rotation: Rotation) -> None:
        """It takes the place of the rotation's nodes."""
        self.refusal: str | None = None  # why the last call ran unfused
        self._functions_are_replaced, self._lowered = False, rotation.lowered
        self._unfused = copy_of(rotation.nodes, rotation.arguments)
        *inner, last = rotation.nodes
        last.op, last.target, last.args, last.kwargs = "call_function", self, rotation.arguments, {}
        for node in reversed(inner):
            node.graph.erase_node(node)

    def set_functions_replaced(self, are_replaced: bool) -> None:
        self._functions_are_replaced = are_replaced

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self._functions_are_replaced:
            self.refusal = "one of its functions has been replaced"
        elif (result := _C.rotate(x, cos, sin, self._lowered)) is None:
            self.refusal = "one of its arguments is unusual"
        else:
            self.refusal = None
            return result
        return self._unfused(x, cos, sin)


def find_rotations(effects: Effects, gone: Collection[Node]) -> Iterator[Rotation]:
    """The nodes that are `gone` will run inside other calls."""
    for node, call in effects.calls.items():
        if call and call.name == "add" and is_tensor(node) and on_gpu(example(node)):
            found = _Matcher(effects).from_sum(node)
            if found and _is_safe(*found, effects) and set(found[1]).isdisjoint(gone):
                lowered = (
                    lowered_dtype(node, effects, gone) if is_read_once(node, effects) else None
                )
                yield Rotation(*found, lowered, Entry(("rotary",), source_line(node)))


def _is_safe(arguments: tuple[Node, Node, Node], nodes: tuple[Node, ...], effects: Effects) -> bool:
    x, cos, sin = map(example, arguments)
    result = example(nodes[-1])
    return (
        len(set(arguments)) == len(arguments)
        and all(map(safety.kernels_take, (x, cos, sin)))
        and not (cos.requires_grad or sin.requires_grad or safety.why_not_device(x))
        and all(user in nodes for node in nodes[:-1] for user in node.users)
        and effects.is_quiet_between(nodes[0], nodes[-1])
        and not any(safety.meets_reshaped(node, effects) for node in nodes)
        and same_sizes(result.shape, x.shape)
        and same_sizes(_strides_that_matter(result), _strides_that_matter(torch.empty_like(x)))
    )


def _strides_that_matter(tensor: Tensor) -> list[int]:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in dims if not same_sizes([size], [1])]


class _Matcher:
    def __init__(self, effects: Effects) -> None:
        self._calls = effects.calls
        self._nodes: set[Node] = set()

    def from_sum(self, total: Node) -> tuple[tuple[Node, Node, Node], tuple[Node, ...]] | None:
        straight, turned = self._sides(total, "add")
        factors = self._sides(turned, "mul")
        so_far = self._nodes
        for swapped, sin in (factors, factors[::-1]):
            self._nodes = set(so_far)
            if (x := self._with_swapped_halves(swapped)) is None:
                continue
            left, right = self._sides(straight, "mul")
            cos = right if left is x else left if right is x else None
            if cos is not None and is_tensor(cos) and is_tensor(sin):
                return (x, cos, sin), tuple(sorted(self._nodes))
        return None

    def _take(self, node: object, *names: str) -> Call | None:
        if not isinstance(node, Node):
            return None
        call = self._calls.get(node)
        if call is None or call.name not in names or call.written is not None:
            return None
        self._nodes.add(node)
        return call

    def _sides(self, node: object, name: str) -> tuple[Any, ...]:
        call = self._take(node, name)
        return call.args if call and len(call.args) == 2 and not call.kwargs else (None, None)

    def _with_swapped_halves(self, node: object) -> Node | None:
        call = self._take(node, "cat", "concat")
        if call is None or not _is_last(call.argument(1, "dim", 0), node):
            return None
        pieces = call.argument(0, "tensors")
        negated = self._take(pieces[0], "neg") if len(pieces) == 2 else None
        x = negated and self._whole_of(negated.first, is_second=True)
        return x if x and x is self._whole_of(pieces[1], is_second=False) else None

    def _whole_of(self, half: object, is_second: bool) -> Node | None:
        source, index = self._sides(half, "getitem")
        if chunks := self._take(source, "chunk"):
            x, dim = chunks.first, chunks.argument(2, "dim", 0)
            is_half = chunks.argument(1, "chunks") == 2 and _is_last(dim, x) and index == is_second
            return x if is_half else None
        if not is_tensor(source) or not isinstance(index, tuple) or example(source).dim() == 0:
            return None
        if type(width := example(source).shape[-1]) is not int:
            return None
        wanted = slice(width // 2, None) if is_second else slice(None, width // 2)
        return source if index == (..., wanted) else None


def _is_last(dim: object, node: object) -> bool:
    return is_tensor(node) and dim in (-1, example(node).dim() - 1)
