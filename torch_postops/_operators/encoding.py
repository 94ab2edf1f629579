"""Checks the Python types in a chain and turns it into the arguments of the operator.

Shapes, dtypes, devices and the values of parameters are the operator's to check. Exported programs
hold this encoding, so it can be extended but never changed.
"""

import math
import reprlib
import sys
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, TypeGuard

from torch import SymFloat, SymInt, Tensor
from torch.fx import Proxy

from torch_postops._extension import _C
from torch_postops._extension.step_table import TAKE_OPERANDS
from torch_postops.steps import INPUT, Step, _arguments

_INT64_MIN = -(2**63)
_INT64_MAX = 2**63 - 1
_BELOW_INT64 = math.nextafter(_INT64_MIN, -math.inf)
_FLOAT_MAX = int(sys.float_info.max)


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, (Tensor, Proxy))


def is_number(value: object) -> bool:
    return isinstance(value, (int, float, SymInt, SymFloat, Real))


def unwrap(value: Any) -> Any:
    """The number in a 0-d NumPy array, which is what Dynamo turns a NumPy scalar into."""
    if value is None or isinstance(value, (int, float, Tensor)):
        return value  # Reading the type's name would cost each compiled call three guards.
    return value.item() if type(value).__name__ == "ndarray" and value.ndim == 0 else value


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, SymInt, Integral))


def overflows_float(number: Any) -> bool:
    return _is_integer(number) and not _fits_int64(number) and abs(int(number)) > _FLOAT_MAX


def _fits_int64(integer: Any) -> bool:
    return _INT64_MIN <= int(integer) <= _INT64_MAX


def describe(value: object) -> str:
    """A refused value, for a message."""
    if value is None:
        return "None"
    if value is INPUT:
        return "steps.INPUT, which only nn.FusedPostOps fills, and only as an operand"
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"{type(value).__name__} {reprlib.repr(value)}"


def encode(post_ops: Sequence[Step]) -> tuple[list[int], list[float], list[Tensor]]:
    """The operator's `codes`, `numbers` and `operands`.

    Each step is five integers, `[code, flags, dim, whole_first, whole_second]`, and two floats,
    `[first, second]`. The whole forms carry the integers that a float would round.
    """
    codes: list[int] = []
    numbers: list[float] = []
    operands: list[Tensor] = []
    for position, step in enumerate(post_ops):
        first, second, dim = _checked_fields(position, step)
        flags = (_C.HAS_DIM if dim is not None else 0) | (_C.SATURATE if step._saturate else 0)
        if is_tensor(first):
            operands.append(first)
            flags |= _C.TENSOR_OPERAND
            first = 0.0
        first_flag, whole_first, real_first = _encode_number(first, _C.FIRST_IS_INTEGER)
        second_flag, whole_second, real_second = _encode_number(second, _C.SECOND_IS_INTEGER)
        flags |= first_flag | second_flag
        codes += [int(step._code), flags, 0 if dim is None else int(dim), whole_first, whole_second]
        numbers += [real_first, real_second]
    return codes, numbers, operands


def _encode_number(number: Any, whole_flag: int) -> tuple[int, int, float]:
    if not _is_integer(number):
        return 0, 0, float(number)
    whole = int(number)
    if _fits_int64(whole):
        return whole_flag, whole, float(whole)
    # An integer just below int64's range must not round into it.
    return 0, 0, float(whole) if whole > 0 else min(float(whole), _BELOW_INT64)


def _checked_fields(position: int, step: Step) -> tuple[Any, Any, Any]:
    first, second, dim = unwrap(step._first), unwrap(step._second), unwrap(step._dim)
    for slot, value in enumerate((first, second)):
        takes_tensor = slot == 0 and step._code in TAKE_OPERANDS
        if takes_tensor and is_tensor(value):
            continue
        if not is_number(value):
            kinds = "a tensor or a real number" if takes_tensor else "a real number"
            raise TypeError(_message(position, step, slot, f"must be {kinds}"))
        if overflows_float(value):
            raise ValueError(_message(position, step, slot, "must fit a float"))
    if dim is not None:
        if isinstance(dim, bool) or not _is_integer(dim):
            raise TypeError(_message(position, step, "dim", "must be an integer or None"))
        if not _fits_int64(dim):
            raise ValueError(_message(position, step, "dim", "must be a dimension of the input"))
    if not isinstance(step._saturate, bool):
        raise TypeError(_message(position, step, "saturate", "must be a bool"))
    return first, second, dim


def _message(position: int, step: Step, argument: int | str, rule: str) -> str:
    """`argument` is a name, or 0 or 1 for whatever the step calls its `first` or `second`."""
    function, arguments = _arguments(step)
    name = argument if isinstance(argument, str) else list(arguments)[argument]
    return (
        f"fused_postops: step {position} ({function.__name__}): {name} {rule}, "
        f"got {describe(arguments[name])}"
    )
