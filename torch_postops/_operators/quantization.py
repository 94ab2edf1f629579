"""Turns the quantisation steps into those of csrc/kernels/common/conversions.h."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_postops import steps
from torch_postops._extension.step_table import CODES, ROWS
from torch_postops._operators import symbolic
from torch_postops._operators.encoding import is_number
from torch_postops.steps import Step

_DEQUANTIZE, _SHIFT = CODES["dequantize"], CODES["shift_levels"]
_RESULTS = {CODES[name]: dtype for dtype, name in (steps._CASTS | steps._QUANTIZED).items()}


def _now(function: Callable[[Tensor], Tensor], tensor: Any) -> Any:
    return function(tensor)


def expanded(step: Step, derive: Callable[..., Any] = _now) -> list[Step]:
    """`derive(function, tensor)` gives an operand. The backend puts that off until the call."""
    scale: Any = step._first
    zero_point, dim = step._second[0], step._dim
    if derive is _now:  # It may have taken the place of steps.INPUT.
        steps._check_scale(ROWS[step._code].function, scale)
    # In PyTorch 2.11, Dynamo cannot trace `is` on a symbolic number.
    if isinstance(scale, steps._Input):
        return [steps.mul(scale)]  # The encoding words the refusal.
    if derive is _now and torch.compiler.is_compiling():
        scale = symbolic.as_tensor(scale, torch.float64)
        zero_point = symbolic.as_tensor(zero_point, torch.int64)
    is_constant = is_number(scale)
    single = rounded_to_float32(scale) if is_constant else derive(_in_float32, scale)
    from_levels = Step(CODES["from_levels"], single, 0, dim)
    shift = int(zero_point) if is_number(zero_point) else derive(_as_it_is, zero_point)
    if step._code == _DEQUANTIZE:
        return [Step(_DEQUANTIZE, shift, 0, dim), from_levels]
    inverse = rounded_to_float32(1 / single) if is_constant else derive(_reciprocal, scale)
    to_levels = Step(CODES["to_levels"], inverse, 0, dim)
    if step._code != _SHIFT:
        return [to_levels, Step(step._code, shift, 0, dim)]
    low, high = int(step._second[1]), int(step._second[2])
    if is_number(zero_point):
        return [to_levels, Step(CODES["bound_levels"], low - shift, high - shift), from_levels]
    bounds = Step(CODES["bound_levels"], low, high)
    return [
        to_levels,
        Step(_SHIFT, shift, 1, dim),
        bounds,
        Step(_SHIFT, shift, -1, dim),
        from_levels,
    ]


def rounded_to_float32(number: Any) -> float:
    """PyTorch holds a scale and its reciprocal in float32, beside float64 values too."""
    mantissa, exponent = math.frexp(float(number))
    return math.ldexp(round(mantissa * 2**24), exponent - 24)


def _in_float32(scale: Tensor) -> Tensor:
    return scale.float()


def _reciprocal(scale: Tensor) -> Tensor:
    return scale.float().reciprocal()


def _as_it_is(zero_point: Tensor) -> Tensor:
    return zero_point


def starts_with_dequantize(entries: Sequence[object]) -> bool:
    return len(entries) > 0 and isinstance(entries[0], Step) and entries[0]._code == _DEQUANTIZE


def gives_dtype(step: Step) -> bool:
    return step._code in _RESULTS


def result_dtype(entries: Sequence[object], input: torch.dtype) -> torch.dtype:
    if len(entries) > 0 and isinstance(entries[-1], Step) and gives_dtype(entries[-1]):
        return _RESULTS[entries[-1]._code]
    return torch.float32 if starts_with_dequantize(entries) else input


def zero_point_of(entry: Any) -> object:
    return entry._second[0] if steps._is_quantizer(entry) else None


def with_zero_point(step: Any, zero_point: object) -> Step:
    return Step(step._code, step._first, (zero_point, *step._second[1:]), step._dim)


def without_zero_point(step: Any) -> Step:
    """With a valid number in its place, since unpickling checks that."""
    return with_zero_point(step, step._second[1] if step._code == _SHIFT else 0)
