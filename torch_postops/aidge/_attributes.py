"""An operator's `attr`."""

import ctypes
import enum
import math

from torch_postops._operators.encoding import describe, is_number, overflows_float, unwrap


class LeakyReLUAttr(enum.Enum):
    NegativeSlope = 0


class Attributes:
    """The attributes of an operator that has none."""

    # So that assigning to a misspelt name raises.
    __slots__ = ()

    def get_attr(self, key: LeakyReLUAttr | str) -> float:
        value: float = getattr(self, self._name(key))
        return value

    def set_attr(self, key: LeakyReLUAttr | str, value: float) -> None:
        setattr(self, self._name(key), value)

    def _name(self, key: object) -> str:
        raise AttributeError(f"the operator has no attributes, got {key!r}")

    def __repr__(self) -> str:
        return ""


class LeakyReLUAttributes(Attributes):
    __slots__ = ("_negative_slope",)

    def __init__(self, negative_slope: float) -> None:
        self.negative_slope = negative_slope

    @property
    def negative_slope(self) -> float:
        """Rounded to float32, as Aidge stores it."""
        return self._negative_slope

    @negative_slope.setter
    def negative_slope(self, value: float) -> None:
        value = unwrap(value)
        if not is_number(value):
            raise TypeError(
                f"LeakyReLU: negative_slope must be a real number, got {describe(value)}"
            )
        rounded = math.inf if overflows_float(value) else ctypes.c_float(float(value)).value
        if math.isinf(rounded) and rounded != value:
            raise ValueError(f"LeakyReLU: negative_slope must fit float32, got {describe(value)}")
        self._negative_slope = rounded

    def _name(self, key: object) -> str:
        if key not in (LeakyReLUAttr.NegativeSlope, "NegativeSlope", "negative_slope"):
            raise AttributeError(f"LeakyReLU: the only attribute is negative_slope, got {key!r}")
        return "negative_slope"

    def __repr__(self) -> str:
        return f"negative_slope={self._negative_slope:.7g}"
