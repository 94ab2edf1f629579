"""The calls that can become steps. A new one is a row of `PATTERNS`."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops import steps
from torch_postops._compiler.chains.links import Link
from torch_postops._compiler.chains.rounding import as_eager_computes
from torch_postops._compiler.chains.steps import ChainStep, Derived, KeepMask
from torch_postops._compiler.graph.calls import Call
from torch_postops._compiler.graph.examples import (
    HALVES,
    example,
    is_tensor,
    on_gpu,
    same_sizes,
    tensors_of,
)
from torch_postops._compiler.graph.operators import operator_of
from torch_postops._extension.step_table import CODES, ROWS
from torch_postops._operators import quantization
from torch_postops.steps import Step

NO_STEP = "no step takes these arguments"


@dataclass(frozen=True)
class Pattern:
    """One call. `build` has the call's own parameters, so no unknown argument can get past it."""

    name: str  # as in calls.Call
    build: Callable[..., list[Step] | list[ChainStep] | str]  # a string declines
    value: str = "input"  # the parameter that takes the running value
    use: str = "chained"  # or "alone" or "alone32", as in csrc/kernels/common/step_table.h


def _sub(input: Any, other: Any, *, alpha: Any = 1) -> list[Step] | str:
    if not isinstance(alpha, (int, float)):
        return "its alpha is not a constant"
    return [steps.sub(other) if alpha == 1 else steps.add(other, alpha=-alpha)]


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> list[Step] | str:
    return "it rounds to whole numbers" if rounding_mode else [steps.div(other)]


def _pow(input: Any, exponent: Any) -> list[Step] | str:
    return [steps.square()] if exponent == 2 else "its exponent is not 2"


def _dropout(input: Any, p: Any = 0.5, training: Any = True) -> list[ChainStep] | str:
    if training is False or p == 0:
        return []
    rate = example(p)
    if training is not True or not (isinstance(rate, torch.SymFloat) or 0 < rate < 1):
        return "its mode is not a constant, or it drops everything"
    return [ChainStep("dropout", KeepMask(p), Derived(_dropout_scale, (example(input).dtype, p)))]


def _dropout_scale(dtype: torch.dtype, p: float) -> float:
    """Rounded as eager's is. At a rate of 1 it is not used."""
    rounded = float if dtype == torch.float64 else quantization.rounded_to_float32
    return rounded(1 / rounded(1 - p)) if p < 1 else 0.0


def _fake_quantize_per_tensor(
    input: Any, scale: Any, zero_point: Any, quant_min: Any, quant_max: Any
) -> list[Step] | str:
    return _fake_quantize(input, scale, zero_point, None, quant_min, quant_max)


def _fake_quantize(
    input: Any, scale: Any, zero_point: Any, axis: Any, quant_min: Any, quant_max: Any
) -> list[Step] | str:
    if example(input).dtype == torch.float64:
        return "PyTorch rounds a part of it to float32"
    if on_gpu(example(input)) and (is_tensor(scale) or is_tensor(zero_point)):
        return "preparing its scale and zero point would take more launches than PyTorch needs"
    numbers = [axis, quant_min, quant_max, *(x for x in (scale, zero_point) if not is_tensor(x))]
    if any(isinstance(number, Node) for number in numbers):
        return "one of its numbers is not a constant"
    if max(abs(quant_min), abs(quant_max)) > 2**24:
        return "float32 cannot hold each of its levels"
    try:
        steps.fake_quantize(example(scale), example(zero_point), quant_min, quant_max)
    except (TypeError, ValueError):
        return "no step takes this scale or zero point"

    def derive(function: Callable[..., Any], tensor: Any) -> Derived:
        shape = () if axis is None else (-1,)
        # A copy, since an observer may move it before backward.
        return Derived(lambda given: function(given.detach().reshape(shape).clone()), (tensor,))

    step = Step(CODES["shift_levels"], scale, (zero_point, quant_min, quant_max), axis)
    return quantization.expanded(step, derive)


def _namesake(function: str, use: str) -> Pattern:
    """PyTorch's function of this name, which takes the input and then the step's own arguments."""
    make = getattr(steps, function)
    theirs = getattr(torch.nn.functional, function, None) or getattr(torch, function)

    def build(input: Any, **arguments: Any) -> list[Step]:
        return [make(**arguments)]

    own = inspect.signature(make).parameters.values()
    first = inspect.Parameter("input", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    build.__signature__ = inspect.Signature([first, *own])  # type: ignore[attr-defined]
    # Calls go by a function's own name, as `F.logsigmoid` does by "log_sigmoid".
    return Pattern(theirs.__name__, build, use=use)


_USES = {row.function: row.backend for row in ROWS.values() if row.backend != "custom"}

PATTERNS = (
    *(_namesake(function, use) for function, use in _USES.items()),
    Pattern("prelu", lambda input, weight: [steps.prelu(weight)]),
    Pattern("pow", _pow),
    Pattern("neg", lambda input: [steps.mul(-1)]),
    Pattern("clamp_min", lambda input, min: [steps.clamp(min=min)]),
    Pattern("clamp_max", lambda input, max: [steps.clamp(max=max)]),
    Pattern("add", lambda input, other, *, alpha=1: [steps.add(other, alpha=alpha)]),
    Pattern("add", lambda input, other: [steps.add(input)], "other"),
    Pattern("sub", _sub),
    Pattern("sub", lambda input, other: [steps.sub(input, reverse=True)], "other"),
    Pattern("rsub", lambda input, other: [steps.sub(other, reverse=True)]),
    Pattern("mul", lambda input, other: [steps.mul(other)]),
    Pattern("mul", lambda input, other: [steps.mul(input)], "other"),
    Pattern("div", _div),
    Pattern("div", lambda input, other: [steps.div(input, reverse=True)], "other"),
    Pattern("minimum", lambda input, other: [steps.minimum(other)]),
    Pattern("minimum", lambda input, other: [steps.minimum(input)], "other"),
    Pattern("maximum", lambda input, other: [steps.maximum(other)]),
    Pattern("maximum", lambda input, other: [steps.maximum(input)], "other"),
    Pattern("dropout", _dropout),
    Pattern("masked_fill", lambda input, mask, value: [steps.masked_fill(mask, value)]),
    Pattern("fake_quantize_per_tensor_affine", _fake_quantize_per_tensor, use="alone"),
    Pattern("fake_quantize_per_channel_affine", _fake_quantize, use="alone"),
    # A chain with casts ends with one step that gives the last dtype.
    Pattern("to", lambda input, device=None, dtype=None: []),
    *(Pattern(name, lambda input: []) for name in ("float", "half", "bfloat16")),
    Pattern("type_as", lambda input, other: []),
)


def is_candidate(node: Node, call: Call) -> bool:
    """Whether a user would want to know why this call is not fused."""
    operator, result = operator_of(call), example(node)
    if not is_tensor(node) or operator.is_cast or not (operator.is_norm or _patterns_for(call)):
        return False
    does_nothing = any(isinstance(way, Link) and way.does_nothing for way in match_call(node, call))
    return (result.is_floating_point() or result.is_complex()) and not does_nothing


def match_call(node: Node, call: Call) -> Iterator[Link | str]:
    """Each way to read one call as steps, or why it fails. A binary call has one for each side."""
    for pattern in _patterns_for(call):
        try:
            arguments = inspect.signature(pattern.build).bind(*call.args, **call.kwargs).arguments
        except TypeError:
            yield NO_STEP
            continue
        if not is_tensor(value := arguments[pattern.value]):
            continue
        built: Any = pattern.build(**arguments)
        if isinstance(built, list):
            built = [ChainStep.of(step) for step in built]
            if len(built) == 1 and is_tensor(node) and example(node).dtype in HALVES:
                built = as_eager_computes(built[0], call, example(node))
        if isinstance(built, str):
            yield built
        else:
            pays_alone = _pays_alone(pattern, call, example(value), node)
            yield Link(call.name, value, (node,), tuple(built), pays_alone)


def _patterns_for(call: Call) -> list[Pattern]:
    # With a tensor for `other`, and only then, max and min are elementwise.
    is_extremum = call.name in ("max", "min") and is_tensor(call.argument(1, "other"))
    name = f"{call.name}imum" if is_extremum else call.name
    return [pattern for pattern in PATTERNS if pattern.name == name]


def _pays_alone(pattern: Pattern, call: Call, value: Tensor, node: Node) -> bool:
    if on_gpu(value):
        # PyTorch's own step is one launch too, so ours has to move fewer bytes.
        saves_bits = call.name == "leaky_relu" or operator_of(call).quantizes
        copies_input = call.inplace and call.name in ("silu", "mish", "hardswish")
        return value.requires_grad and (saves_bits or copies_input)
    if pattern.use == "alone" or (pattern.use == "alone32" and value.dtype != torch.float64):
        return True
    # PyTorch promotes a whole 16-bit argument to float32 in a pass of its own.
    result = example(node)
    if operator_of(call).is_cast or not is_tensor(node) or result.dtype != torch.float32:
        return False
    arguments = tensors_of(node.all_input_nodes)
    return any(x.dtype in HALVES and same_sizes(x.shape, result.shape) for x in arguments)
