"""What the backend looks for. A new pattern is one row of one of these tables."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torch_postops import steps
from torch_postops._compiler.graph.calls import example, is_tensor, on_gpu
from torch_postops._compiler.match.chain_steps import ChainStep, Derived, KeepMask
from torch_postops._compiler.match.polynomial import Polynomial
from torch_postops._extension.step_table import CODES, ROWS
from torch_postops._functional import norms
from torch_postops._functional.norm_call import Kind, Norm
from torch_postops._operators import quantization
from torch_postops.steps import Step


@dataclass(frozen=True)
class Pattern:
    """One call. `build` has the call's own parameters, so no unknown argument can get past it."""

    name: str  # as in calls.Call
    build: Callable[..., list[Step] | list[ChainStep] | Norm | str]  # a string declines
    value: str = "input"  # the parameter that takes the running value
    use: str = "chained"  # or "alone" or "alone32", as in csrc/engine/step_table.h
    standard_layout: bool = False  # its result is contiguous or channels-last, whatever Dynamo says


@dataclass(frozen=True)
class Formula:
    """An activation written out in several calls. `k` is the factor of `x` inside its gate."""

    expand: Callable[[Polynomial, float], Polynomial]
    build: Callable[[float], list[Step]]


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
    Pattern("batch_norm", _batch_norm, use="alone", standard_layout=True),
    Pattern("group_norm", _group_norm, use="alone", standard_layout=True),
    Pattern("layer_norm", _layer_norm),
    Pattern("rms_norm", _rms_norm, use="alone"),
    Pattern("dropout", _dropout),
    Pattern("masked_fill", lambda input, mask, value: [steps.masked_fill(mask, value)]),
    Pattern("fake_quantize_per_tensor_affine", _fake_quantize_per_tensor, use="alone"),
    Pattern("fake_quantize_per_channel_affine", _fake_quantize, use="alone"),
    # A chain with casts ends with one step that gives the last dtype.
    Pattern("to", lambda input, device=None, dtype=None: []),
    *(Pattern(name, lambda input: []) for name in ("float", "half", "bfloat16")),
    Pattern("type_as", lambda input, other: []),
)

GATES = ("sigmoid", "tanh", "erf")

FORMULAS = (
    Formula(lambda x, k: x * x, lambda k: [steps.square()]),
    Formula(lambda x, k: x * x.through("sigmoid"), lambda k: [steps.silu()]),
    Formula(lambda x, k: x * (k * x).through("sigmoid"), lambda k: [steps.swish(k)]),
    Formula(lambda x, k: x / 2 * (1 + (x / math.sqrt(2)).through("erf")), lambda k: [steps.gelu()]),
    Formula(
        lambda x, k: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).through("tanh")),
        lambda k: [steps.gelu("tanh")],
    ),
)
