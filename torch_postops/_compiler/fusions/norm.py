"""Normalisations, which become the first link of a chain (csrc/ops/norm).

Matches: batch, group, layer and RMS norm, and an RMS norm that is written out as in Llama:
         `x.float() * rsqrt(mean(x.float() ** 2, -1, keepdim=True) + eps)`, times a weight, cast
         back. The casts and the weight are optional.
Saves:   the input and the statistics, from which backward normalises again.
Calls:   a prepared call, with the norm as its head. In evaluation mode, a batch norm is only steps.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from torch_postops import steps
from torch_postops._compiler.chains import safety
from torch_postops._compiler.chains.links import Head, Link
from torch_postops._compiler.chains.patterns import NO_STEP, is_candidate
from torch_postops._compiler.chains.steps import ChainStep, Derived
from torch_postops._compiler.fusions.base import Search
from torch_postops._compiler.graph.calls import Call
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import (
    example,
    is_channels_last,
    is_contiguous,
    is_tensor,
    needs_grad,
    on_gpu,
    same_sizes,
)
from torch_postops._compiler.graph.matching import Matcher, is_last_dim
from torch_postops._compiler.graph.operators import operator_of
from torch_postops._extension import _C
from torch_postops._functional import norms
from torch_postops._functional.norm_call import Kind, Norm
from torch_postops.steps import Step


def find(search: Search) -> None:
    for node, call in search.calls_named(*_READERS):
        link = _link_of(node, call)
        objection = link if isinstance(link, str) else _why_not(link, search.effects)
        if objection and is_candidate(node, call):
            search.leave(node, call.name, objection)
        elif isinstance(link, Link) and not objection:
            search.links.append(link)
    for node, _ in search.calls_named("rsqrt", "sqrt"):
        if written_out := _WrittenRms(search.effects.calls).from_root(node):
            search.links.append(written_out)


def _link_of(node: Node, call: Call) -> Link | str:
    x, norm = call.first, call.bind(_READERS[call.name]) if is_tensor(call.first) else None
    if norm is None or isinstance(norm, str):
        return norm or NO_STEP
    is_on_gpu = on_gpu(example(x))
    if isinstance(norm, Norm):
        # On the CPU, PyTorch's layer norm is as fast as ours.
        pays_alone = is_on_gpu or norm.kind != Kind.LAYER
        return Link(call.name, x, (node,), (), pays_alone, _head_of(norm, x, node))
    # On a GPU, the steps gain only by saving no input where the norm's weight is frozen.
    pays_alone = not is_on_gpu or needs_grad(x)
    return Link(call.name, x, (node,), tuple(map(ChainStep.of, norm)), pays_alone)


def _why_not(link: Link, effects: Effects) -> str | None:
    input = example(link.value)
    if objection := safety.why_not_link(link, effects):
        return objection
    # Their results are contiguous or channels-last, whatever Dynamo says.
    has_channels = link.name in ("batch_norm", "group_norm")
    if has_channels and not (is_contiguous(input) or is_channels_last(input)):
        return "its result would have other strides"
    return None


def _head_of(norm: Norm, x: Node, result: Node) -> Head:
    input = example(x)
    statistics = [node for node in (norm.running_mean, norm.running_var) if node is not None]
    head = Head(_C.NORM, norm, statistics)
    is_copied = norm.kind == Kind.GROUP and on_gpu(input) and not is_contiguous(input)
    if is_copied or example(result).dtype != input.dtype:
        return head._replace(eager_drops_input=True)  # Eager saves a contiguous or float32 copy.
    if norm.is_written_out or (norm.kind == Kind.RMS and not on_gpu(input)):
        # An RMS norm in separate operators saves its input only for that input's own gradient.
        # In 16 bits, it saves a float32 copy.
        return head._replace(eager_drops_input=input.itemsize < 4, eager_keeps_input_for=1)
    return head


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
    cudnn_enabled: Any = True,
) -> list[Step] | Norm | str:
    if training is True:
        return Norm(Kind.BATCH, 0, eps, weight, bias, running_mean, running_var, momentum)
    if training is not False or running_mean is None or running_var is None:
        return "its mode is not a constant, or it has no statistics"
    dtype = torch.promote_types(example(running_var).dtype, torch.float32)
    scaling = [
        *norms.scale_steps(weight, eps),
        *[steps.to(dtype)] * (example(running_var).dtype != dtype),
    ]
    scale = Derived(
        norms.evaluation_scale, (running_var, weight, eps), tuple(map(ChainStep.of, scaling))
    )
    return norms.evaluation_steps(running_mean, scale, bias)


def _group_norm(
    input: Any,
    num_groups: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enabled: Any = True,
) -> Norm:
    return Norm(Kind.GROUP, num_groups, eps, weight, bias)


def _layer_norm(
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
    cudnn_enable: Any = True,
) -> Norm:
    return Norm(Kind.LAYER, normalized_shape, eps, weight, bias)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Norm:
    return Norm(Kind.RMS, normalized_shape, eps, weight)


# Each has the parameters of PyTorch's function. A string says why the call stays PyTorch's.
_READERS: dict[str, Callable[..., list[Step] | Norm | str]] = {
    "batch_norm": _batch_norm,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}


class _WrittenRms(Matcher):
    """A cast that rounds ends the match, and the chain follows."""

    def from_root(self, root: Node) -> Link | None:
        shifted = self.first(root, "rsqrt", "sqrt")
        mean, eps = self.sides(shifted, "add")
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
        head = _head_of(Norm(Kind.RMS, None, eps, weight, is_written_out=True), x, nodes[-1])
        return Link("rms_norm", x, tuple(sorted(nodes)), (), True, head)

    def _averaged_over_rows(self, node: object) -> Any:
        if not (call := self.call(node, "mean")) or not is_tensor(call.first):
            return None
        dims = call.argument(1, "dim")
        dim = dims[0] if isinstance(dims, (tuple, list)) and len(dims) == 1 else dims
        is_last = is_last_dim(dim, call.first)
        return call.first if is_last and call.argument(2, "keepdim") is True else None

    def _squared(self, node: object) -> Any:
        if (call := self.call(node, "pow")) and call.argument(1, "exponent") == 2:
            return call.first
        left, right = self.sides(node, "mul")
        return left if left is not None and left is right else self.first(node, "square")

    def _scaled_by(self, node: object, root: Node) -> Any:
        if self.call(root, "sqrt"):
            value, divisor = self.sides(node, "div")
            return value if divisor is root else None
        return self.other_factor(node, root)

    def _weight(self, product: Node, value: Node, x: Node) -> Node | None:
        weight = self.other_factor(product, value)
        if not is_tensor(weight) or weight is value:
            return None
        tensor, input = example(weight), example(x)
        dtypes = input.dtype, example(value).dtype
        fits = same_sizes(tensor.shape, input.shape[-1:]) and tensor.dtype in dtypes
        return weight if fits else None

    def _cast_of(self, node: Node) -> Any:
        call = self.calls[node] if isinstance(node, Node) else None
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
        return [user for user in node.users if not self.call(user, "size", "numel")]

    def _only_reader(self, node: Node) -> Any:
        readers = self._readers(node)
        return readers[0] if len(readers) == 1 else None
