"""A link is a piece of a graph that can become part of a chain."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_postops._compiler.chains.steps import ChainStep, KeepMask
from torch_postops._compiler.graph.examples import example
from torch_postops._compiler.graph.operators import Operator, operator_named


class Head(NamedTuple):
    """An operator before a chain's steps that saves its own input, as a normalisation does."""

    kind: object  # as the extension names it
    arguments: Sequence[Any]  # after the input
    written: Sequence[Node] = ()  # It updates these, as a batch norm does its running statistics.
    # These say what PyTorch's operator saves, as in `Rules`.
    eager_drops_input: bool = False
    eager_keeps_input_for: int = 0


@dataclass(frozen=True)
class Link:
    """Nodes that take `value` through `head` and then `steps`. The last node has the result."""

    name: str  # of the operator, or of the function that the nodes write out
    value: Node
    nodes: tuple[Node, ...]
    steps: tuple[ChainStep, ...]
    pays_alone: bool  # It is faster than its nodes, or saves less, even as a whole chain.
    head: Head | None = None  # Only a chain's first link has one.

    @property
    def operator(self) -> Operator:
        return operator_named(self.name)

    @property
    def does_nothing(self) -> bool:
        return not self.steps and self.head is None and not self.casts

    @property
    def casts(self) -> bool:
        return example(self.nodes[-1]).dtype is not example(self.value).dtype

    @property
    def draws(self) -> bool:
        return any(step.name == "dropout" for step in self.steps)

    def ranges(self) -> Iterator[tuple[Any, float, float]]:
        """Each number, with the bounds within which its step does what PyTorch's function does.

        PyTorch refuses a parameter that overflows the dtype, and draws nothing at a rate of 0 or 1.
        """
        largest = torch.finfo(example(self.nodes[-1]).dtype).max
        for step in self.steps:
            if isinstance(step.first, KeepMask):
                yield step.first.rate, math.nextafter(0, 1), math.nextafter(1, 0)
            else:
                yield step.second, -largest, largest
                if not step.takes_operand:
                    yield step.first, -largest, largest
