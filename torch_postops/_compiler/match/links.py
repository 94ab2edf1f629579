"""A link is a piece of a graph that can become part of a chain."""

from dataclasses import dataclass

from torch.fx import Node

from torch_postops._compiler.graph.calls import example
from torch_postops._compiler.graph.operators import Operator, operator_named
from torch_postops._compiler.match.chain_steps import ChainStep
from torch_postops._functional.norm_call import Norm


@dataclass(frozen=True)
class Link:
    """Nodes that take `value` through `head` and then `steps`. The last node has the result."""

    name: str  # of the operator, or of the function that the nodes write out
    value: Node
    nodes: tuple[Node, ...]
    steps: tuple[ChainStep, ...]
    pays_alone: bool
    standard_layout: bool = False
    head: Norm | None = None  # with nodes for its tensors. Only a chain's first link has one.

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

    @property
    def moves_statistics(self) -> bool:
        return self.head is not None and self.head.running_mean is not None
