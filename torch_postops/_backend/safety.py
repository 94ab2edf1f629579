"""The rules that keep a program's meaning. Each `why_not` gives its objection, or None."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._prims_common import (
    is_contiguous_for_memory_format_or_false,
    make_channels_last_2d_strides_for,
    make_contiguous_strides_for,
)
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import (
    has_free_unbacked_symbols,
    statically_known_true,
)

from torch_postops._backend.calls import example, is_tensor, same_sizes
from torch_postops._backend.effects import Effects
from torch_postops._backend.matching import Link, name_of, tensor_operand, tensors_in
from torch_postops._backend.patterns import Derived
from torch_postops._extension import _C
from torch_postops.steps import Step

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

_CLAMPS = ("clamp", "clamp_min", "clamp_max")
# Before 2.14, torch.clamp's gradient on a bound is 1. Ours is 0.
_CLAMP_KINK_DIFFERS = torch.__version__ < "2.14.0a0"

_ROUNDINGS = ("floor", "ceil", "round", "trunc", "fix", "floordiv", "floor_divide")
_CASTS = ("to", "type", "type_as", "long", "int", "short", "char", "byte")


def why_not_link(link: Link, effects: Effects) -> str | None:
    """Whether the link's steps compute what its nodes do."""
    result = link.nodes[-1]
    operands = [op for step in link.steps if isinstance(op := tensor_operand(step), Node)]
    tensors = [link.value, *link.nodes, *operands]
    if not all(_is_plain(example(node)) for node in tensors):
        return "it takes or gives something other than a dense floating tensor of known shape"
    if any(_meets_reshaped(node, effects) for node in link.nodes):
        return "the graph changes the shape or the autograd state of one of its tensors in place"
    if any(map(effects.writes, link.nodes)):
        return "it writes a tensor that something else can reach"
    if not effects.is_quiet_between(link.nodes[0], result):
        return "something between its nodes may write a tensor or change a mode"
    if any(reader not in link.nodes for n in link.nodes[:-1] for reader in effects.readers(n)):
        return "a value inside it has another reader"
    if link.value in operands:
        return "it takes the running value twice"
    if link.standard_layout and not _has_standard_layout(example(link.value)):
        return "its result would have other strides"
    return _why_not_result(example(link.value), example(result)) or next(
        filter(None, (why_not_step(step, example(result)) for step in link.steps)), None
    )


def why_not_step(step: Step, result: Tensor) -> str | None:
    operand = tensor_operand(step)
    numbers = step._spec[1:3] if operand is None else step._spec[2:3]
    if not all(type(example(n)) in (int, float, torch.SymInt, torch.SymFloat) for n in numbers):
        return "a parameter is not a real number"
    if _CLAMP_KINK_DIFFERS and result.requires_grad and name_of(step) in _CLAMPS:
        return "this PyTorch's clamp has another gradient on a bound"
    if name_of(step) == "hardtanh" and statically_known_true(operator.gt(*map(example, numbers))):
        return "its bounds are reversed"
    if isinstance(operand, Derived) and any(t.dim() != 1 for t in tensors_in(operand)):
        return "its statistics and weights are not all vectors"
    if not isinstance(operand, Node):
        return None
    other = example(operand)
    if other.dim() > 1 and torch.promote_types(other.dtype, result.dtype) != result.dtype:
        return f"its operand is {other.dtype}, which {result.dtype} cannot hold"
    if other.device != result.device and not (other.is_cpu and other.dim() == 0):
        return "its operand is on another device"
    return None


def why_not_join(links: Sequence[Link], link: Link, effects: Effects) -> str | None:
    """Whether a chain can go on through `link`, and so read its tensors that much later."""
    if any(reader not in link.nodes for reader in effects.readers(link.value)):
        return f"{link.value} has another reader"
    if not effects.is_quiet_between(links[0].nodes[0], link.nodes[-1]):
        return "something in between may write a tensor or change a mode"
    return None


def why_not_end(last: Node, effects: Effects) -> str | None:
    """Our last bit may differ from eager's, and index arithmetic lands on whole numbers."""
    for reader in last.users:
        call = effects.calls[reader]
        if call is None or not is_tensor(reader):
            continue
        truncates = call.name in _CASTS and not example(reader).is_floating_point()
        if truncates or call.name in _ROUNDINGS or call.kwargs.get("rounding_mode"):
            return f"{reader} makes whole numbers of its result"
    return None


def may_take_bias(links: Sequence[Link], effects: Effects) -> bool:
    producer = links[0].value
    return (
        effects.is_private(producer, links[0].nodes)
        and effects.is_quiet_between(producer, links[-1].nodes[-1])
        and not _meets_reshaped(producer, effects)
    )


def _meets_reshaped(node: Node, effects: Effects) -> bool:
    return any(map(effects.is_reshaped, (node, *node.all_input_nodes)))


def _why_not_result(value: Tensor, result: Tensor) -> str | None:
    if not (result.is_cpu or (result.is_cuda and _C.has_cuda_kernels())):
        return f"there are no kernels for {result.device}"
    if result.dtype != value.dtype or result.device != value.device:
        return f"it promotes {value.dtype} on {value.device} to {result.dtype} on {result.device}"
    if not same_sizes(result.shape, value.shape):
        return f"it enlarges {list(value.shape)} to {list(result.shape)}"
    # A later `view` may depend on them.
    if not same_sizes(result.stride(), torch.empty_like(value).stride()) or _has_odd_strides(value):
        return "its result would have other strides"
    return None


def _has_odd_strides(tensor: Tensor) -> bool:
    """Eager may reset the stride of a dimension of size 1, which Dynamo's examples do not show.

    Such a stride decides whether the next convolution gives a channels-last result.
    """
    for layout, strides_for in (
        (torch.contiguous_format, make_contiguous_strides_for),
        (torch.channels_last, make_channels_last_2d_strides_for),
    ):
        if is_contiguous_for_memory_format_or_false(tensor, memory_format=layout):
            dims = zip(tensor.shape, tensor.stride(), strides_for(tensor.shape), strict=True)
            return any(same_sizes([size], [1]) and not same_sizes([a], [b]) for size, a, b in dims)
    return False


def _has_standard_layout(tensor: Tensor) -> bool:
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(is_contiguous_for_memory_format_or_false(tensor, memory_format=f) for f in formats)


def _is_plain(tensor: object) -> bool:
    # Inside torch.func, the examples are wrappers of another type.
    return (
        type(tensor) is FakeTensor
        and tensor.dtype in _FLOATS
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not has_free_unbacked_symbols(tensor)
    )
