"""Turns operands that are symbolic numbers, such as a batch size, into tensors of rank 0.

The encoding holds constants only, so it would tie the graph to one value.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from torch_postops._compat.pytorch import is_exporting
from torch_postops._extension.step_table import TAKE_OPERANDS
from torch_postops.steps import Step

_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8)


def with_tensor_operand(step: Step, input: Tensor, is_floating: bool) -> Step:
    operand = step._first
    if step._code not in TAKE_OPERANDS or not _is_symbolic(operand):
        return step
    is_integer = isinstance(operand, (int, torch.SymInt))
    if is_floating and (not is_integer or _fits(operand, torch.int64)):
        dtype = torch.float64
    elif is_integer and input.dtype in _INTEGERS and _fits(operand, input.dtype):
        dtype = input.dtype
    else:
        return step  # As a number, the operator checks it and words the refusal.
    # Not every device has float64, and all take a CPU scalar.
    one = torch.ones((), dtype=dtype, device=input.device if input.is_cuda else "cpu")
    # A factory function would make a constant of a symbolic float.
    return step._with_first(one * operand)


def as_tensor(value: Any, dtype: torch.dtype) -> Any:
    """Anything but a symbolic number stays as it is."""
    return torch.ones((), dtype=dtype, device="cpu") * value if _is_symbolic(value) else value


def _is_symbolic(value: object) -> TypeGuard[float]:
    # Dynamo shows symbolic numbers as `int` and `float`.
    if isinstance(value, bool) or not isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return False
    # This imports SymPy, which is slow, but which the tracer has loaded by now.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value)


def _fits(integer: Any, dtype: torch.dtype) -> bool:
    """Guards on the range and not the value. A number that depends on data is checked when run."""
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    # An exported program's integers are int64, and it would take a guard for a bound on its sizes.
    if dtype == torch.int64 and is_exporting():
        return True
    limits = torch.iinfo(dtype)
    for within in (integer >= limits.min, integer <= limits.max):
        if not guard_or_true(within):
            return False
        torch._check(within)
    return True
