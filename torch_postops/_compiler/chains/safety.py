"""The rules by which a chain keeps a program's meaning. A `why_not` gives an objection or None."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import (
    statically_known_true,
)

from torch_postops._compat import pytorch
from torch_postops._compiler.chains.links import Link
from torch_postops._compiler.chains.rounding import rounds_twice, steps_of
from torch_postops._compiler.chains.steps import ChainStep, Derived, fits_one_pass, tensors_in
from torch_postops._compiler.graph.calls import is_graph_input
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import (
    FLOATS,
    example,
    is_tensor,
    kernels_take,
    on_gpu,
    same_sizes,
    why_not_device,
)
from torch_postops._compiler.graph.operators import LastBits, operator_named
from torch_postops._compiler.graph.rewriting import inputs_of

_CLAMPS = ("clamp", "clamp_min", "clamp_max")
# Before 2.14, torch.clamp's gradient on a bound is 1. Ours is 0.
_CLAMP_KINK_DIFFERS = torch.__version__ < "2.14.0a0"


def why_not_link(link: Link, effects: Effects) -> str | None:
    """Whether the link's steps compute what its nodes do."""
    result = link.nodes[-1]
    if (use := effects.rounded_later.get(result)) and not _may_precede(link, use):
        return f"its last bit could change the result of a later `{use}`"
    operands = [op for step in link.steps if isinstance(op := step.tensor_operand, Node)]
    operand_dtypes = (torch.bool,) if link.name == "masked_fill" else FLOATS
    if not all(kernels_take(example(node)) for node in (link.value, *link.nodes)) or not all(
        kernels_take(example(node), operand_dtypes) for node in operands
    ):
        return "it takes or gives something other than a dense floating tensor of known shape"
    if objection := effects.why_not_merge(link.nodes):
        return objection
    if any(map(effects.writes, link.nodes)) and link.head is None:
        return "it writes a tensor that something else can reach"
    call = effects.calls[result]
    if link.name == "elu" and call and call.inplace and example(result).requires_grad:
        return "in place, eager keeps only its result for backward"
    if link.draws and call and call.inplace and on_gpu(example(result)):
        return "in place, PyTorch draws its mask by another kernel"
    derived = [op for step in link.steps if isinstance(op := step.tensor_operand, Derived)]
    if link.value in operands or any(link.value in operand.args for operand in derived):
        return "it takes the running value twice"
    # Every dtype has the infinities and NaN. A number that changes is checked at each call.
    constants = [(n, low, high) for n, low, high in link.ranges() if type(n) in (int, float)]
    if any(abs(n) < math.inf and not low <= n <= high for n, low, high in constants):
        return "a parameter overflows the dtype"
    return _why_not_result(link, example(link.value), example(result)) or next(
        filter(None, (_why_not_step(step, example(result)) for step in link.steps)), None
    )


def _may_precede(link: Link, use: str) -> bool:
    """Fake quantisation follows an activation in every layer, so it joins links that are exact."""
    has_alpha = link.name in ("add", "sub") and link.steps[0].second not in (0, 1)
    is_exact = link.operator.last_bits is LastBits.EXACT and not has_alpha
    is_mixed = link.operator.last_bits is LastBits.MIXED
    return operator_named(use).quantizes and (is_exact or is_mixed or link.operator.quantizes)


def _why_not_step(step: ChainStep, result: Tensor) -> str | None:
    operand = step.tensor_operand
    numbers = [step.first, step.second] if operand is None else [step.second]
    if step.name == "dropout":
        return None
    if not all(type(example(n)) in (int, float, torch.SymInt, torch.SymFloat) for n in numbers):
        return "a parameter is not a real number"
    if any(type(n) is int and not -(2**63) <= n < 2**63 for n in numbers):
        return "a parameter does not fit 64 bits"
    if _CLAMP_KINK_DIFFERS and result.requires_grad and step.name in _CLAMPS:
        return "this PyTorch's clamp has another gradient on a bound"
    if step.name == "log" and result.dtype == torch.float64 and not on_gpu(result):
        return "PyTorch's float64 logarithm is faster"
    if step.name == "hardtanh" and statically_known_true(operator.gt(*map(example, numbers))):
        return "its bounds are reversed"
    is_per_channel = step.dim is not None and step.name != "prelu"
    if is_per_channel and any(tensor.dim() != 1 for tensor in tensors_in(operand)):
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
        return "a value on the way has another reader"
    if not effects.is_quiet_between(links[0].nodes[0], link.nodes[-1]):
        return "something in between may write a tensor or change a mode"
    if rounds_twice(links, link):
        return "the program rounds the value twice on the way"
    if example(link.value).dtype != example(links[0].value).dtype and any(
        map(effects.lends_its_dtype, (link.value, *link.nodes[:-1]))
    ):
        return "a value on the way gives its dtype to another tensor"
    if link.casts and (objection := _why_not_cast(links, link)):
        return objection
    if any(earlier.draws for earlier in links) and any(map(effects.may_draw, _between(link))):
        return "something in between may draw random numbers"
    if (head := links[0].head) and head.written and _may_see(head.written, link, effects):
        return "something on the way may read the running statistics"
    return None if fits_one_pass(steps_of([*links, link])) else "the chain before it fills one pass"


def _why_not_cast(links: Sequence[Link], link: Link) -> str | None:
    if links[0].head is not None and not on_gpu(example(link.value)):
        return "on the CPU, the chain of a normalisation keeps its dtype"
    ends = example(links[0].value).dtype, example(link.nodes[-1]).dtype
    for step in steps_of(links):
        if isinstance(operand := step.tensor_operand, Node) and example(operand).dim() > 1:
            dtype = example(operand).dtype
            if all(torch.promote_types(dtype, end) != end for end in ends):
                return "neither end of the chain could hold one of its operands"
    return None


def _between(link: Link) -> list[Node]:
    """The other nodes that run after the link's value, and before its result."""
    nodes, node = [], link.nodes[-1]
    while (node := node.prev) is not link.value:
        if node not in link.nodes:
            nodes.append(node)
    return nodes


def _may_see(statistics: Sequence[Node], link: Link, effects: Effects) -> bool:
    """They move when the chain runs, which is after its operands were derived or copied."""
    are_callers = all(map(is_graph_input, statistics))
    if any(not are_callers or effects.may_read_callers_tensors(node) for node in _between(link)):
        return True
    others = [source for source in inputs_of(link.nodes) if source is not link.value]
    return any(
        is_tensor(other)
        and example(other).is_floating_point()
        and not example(other).requires_grad
        and not (are_callers and effects.has_own_memory(other))
        for other in others
    )


def _why_not_result(link: Link, value: Tensor, result: Tensor) -> str | None:
    if objection := why_not_device(result):
        return objection
    if (link.casts and not _may_cast(link, value, result)) or result.device != value.device:
        return f"it promotes {value.dtype} on {value.device} to {result.dtype} on {result.device}"
    if not same_sizes(result.shape, value.shape):
        return "it broadcasts its input to a larger shape"
    # A later `view` may depend on them.
    if not same_sizes(result.stride(), torch.empty_like(value).stride()) or _has_odd_strides(value):
        return "its result would have other strides"
    return None


def _may_cast(link: Link, value: Tensor, result: Tensor) -> bool:
    """Between the dtypes that share float32 arithmetic. Only a cast itself may narrow."""
    if torch.float64 in (value.dtype, result.dtype):
        return False
    if link.head is not None and not on_gpu(value):
        return False
    return link.operator.is_cast or result.dtype == torch.float32


def _has_odd_strides(tensor: Tensor) -> bool:
    """Eager may reset the stride of a dimension of size 1, which Dynamo's examples do not show.

    Such a stride decides whether the next convolution gives a channels-last result.
    """
    for layout, strides_for in pytorch.STANDARD_STRIDES.items():
        if pytorch.is_laid_out_as(tensor, memory_format=layout):
            dims = zip(tensor.shape, tensor.stride(), strides_for(tensor.shape), strict=True)
            return any(same_sizes([size], [1]) and not same_sizes([a], [b]) for size, a, b in dims)
    return False
