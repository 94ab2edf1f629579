"""The numbers for which a step does what PyTorch's function does.

A constant is checked when the graph is compiled, and a number that changes at each call.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torch_postops._compiler.graph.calls import example
from torch_postops._compiler.match.chain_steps import KeepMask
from torch_postops._compiler.match.links import Link


class Range(NamedTuple):
    low: float
    high: float

    def holds(self, number: float) -> bool:
        """Every dtype has the infinities and NaN."""
        return self.low <= number <= self.high or not -math.inf < number < math.inf


# With 0 or 1, PyTorch draws no random numbers.
_RATES = Range(math.nextafter(0, 1), math.nextafter(1, 0))


def ranges_of(link: Link) -> Iterator[tuple[Any, Range]]:
    """PyTorch refuses a parameter that overflows the dtype, and rounds an operand that does."""
    largest = torch.finfo(example(link.nodes[-1]).dtype).max
    for step in link.steps:
        if isinstance(step.first, KeepMask):
            yield step.first.rate, _RATES
        else:
            yield step.second, Range(-largest, largest)
            if not step.takes_operand:
                yield step.first, Range(-largest, largest)
