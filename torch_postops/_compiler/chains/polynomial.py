"""A normal form for activations that are written out by hand.

GELU has many spellings, which all multiply out to the same polynomial in `x` and in one gate, such
as the tanh of a polynomial in `x`.
"""

import math
from dataclasses import dataclass
from itertools import product

# From the powers of `x` and of the gate to their coefficient.
_Terms = dict[tuple[int, int], float]
_MAX_POWER = 3


class NotPolynomial(Exception):
    """The result has no normal form that rounds as it does."""


@dataclass(frozen=True)
class Gate:
    name: str
    argument: "Polynomial"


@dataclass(frozen=True)
class Polynomial:
    terms: _Terms
    gate: Gate | None = None

    def __add__(self, other: "Polynomial | float") -> "Polynomial":
        other = _lift(other)
        return self._with(other, [*self.terms.items(), *other.terms.items()])

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        other = _lift(other)
        pairs = product(self.terms.items(), other.terms.items())
        return self._with(other, [((a + c, b + d), x * y) for ((a, b), x), ((c, d), y) in pairs])

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: "Polynomial | float") -> "Polynomial":
        if isinstance(other, Polynomial) or other == 0:
            raise NotPolynomial
        return self * (1 / other)

    def __pow__(self, power: "Polynomial | float") -> "Polynomial":
        if isinstance(power, Polynomial) or power not in range(1, _MAX_POWER + 1):
            raise NotPolynomial
        return self if power == 1 else self * self ** (power - 1)

    def through(self, gate: str) -> "Polynomial":
        if self.gate is not None:
            raise NotPolynomial
        return Polynomial({(0, 1): 1}, Gate(gate, self))

    @property
    def gate_slope(self) -> float:
        """The coefficient of `x` inside the gate."""
        return self.gate.argument.terms.get((1, 0), 0) if self.gate else 0

    def is_close(self, other: "Polynomial", tolerance: float) -> bool:
        if self.terms.keys() != other.terms.keys() or not all(
            math.isclose(value, other.terms[key], rel_tol=tolerance)
            for key, value in self.terms.items()
        ):
            return False
        if self.gate is None or other.gate is None:
            return self.gate is other.gate
        return self.gate.name == other.gate.name and self.gate.argument.is_close(
            other.gate.argument, tolerance
        )

    def _with(
        self, other: "Polynomial", terms: list[tuple[tuple[int, int], float]]
    ) -> "Polynomial":
        # Like terms could cancel here, where the program's own would round or overflow.
        if len(dict(terms)) < len(terms) or (self.gate and other.gate and self.gate != other.gate):
            raise NotPolynomial
        return Polynomial(dict(terms), self.gate or other.gate)


X = Polynomial({(1, 0): 1})


def _lift(value: Polynomial | float) -> Polynomial:
    return value if isinstance(value, Polynomial) else Polynomial({(0, 0): value})
