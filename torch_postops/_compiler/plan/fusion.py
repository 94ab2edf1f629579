"""A chain that is to be fused, before and after it takes the place of its nodes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops._compiler.match.chain_steps import ChainStep
from torch_postops._compiler.match.ranges import Range
from torch_postops._compiler.plan.buffers import Buffers
from torch_postops._compiler.report import Entry
from torch_postops._functional.norm_call import Norm


@dataclass(frozen=True)
class Fusion:
    """`head` if there is one, and then `steps`, on `source` in the place of `nodes`."""

    source: Node
    nodes: tuple[Node, ...]
    head: Norm | None
    steps: tuple[ChainStep, ...]
    takes_bias: bool  # the first step adds it, and the source no longer does
    entry: Entry
    buffers: Buffers
    ranges: Sequence[tuple[Node, Range]]  # of the numbers that change from call to call
    needs_recipe: bool  # Without one, it would gain nothing.
    # These two are as in csrc/call/rules.h.
    lowered: torch.dtype | None
    is_read_once: bool


@dataclass(eq=False)
class Fused:
    """The target of a fusion's one node, until `emit` has built the call.

    The node takes the chain's input, and then whatever else the original nodes read.
    """

    fusion: Fusion
    unfused: Callable[..., Tensor]  # the original nodes, on the same arguments
