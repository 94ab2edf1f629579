"""How an operator or a fusion tells the planner what it saves for backward."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node

NO_RECIPE = "its operator is not one that is recomputed"


class Recompute(NamedTuple):
    """How backward could compute a result again."""

    tensors: Sequence[Node | None]  # in the call's order, with None for one that is no node
    slowness: float = 1  # the time for a byte moved, over a copy's
    saved: Collection[Node] = ()  # The recipe shares these with the call, so it needs no copy.


class Copy(NamedTuple):
    """A copy that an operator makes of its argument, and saves."""

    reader: Node  # the first, if several share it
    argument: Node
    dtype: torch.dtype
    is_contiguous: bool


@dataclass(frozen=True)
class Saves:
    tensors: Collection[Node] = ()  # the inputs that it saves, and its last node for its result
    recompute: Recompute | str = NO_RECIPE  # A string says why the result cannot be recomputed.
    written: Sequence[Node] = ()  # It updates these inputs.
    exposed: Sequence[Node] = ()  # It may write these at any time, so no recipe can trust them.
    consumed: Node | None = None  # It stores its result in this input.
    # An optional fusion is no faster than its nodes. The planner uses it only if that frees the
    # result: by recomputing it, or because the nodes would have saved it (`spares_result`).
    is_optional: bool = False
    spares_result: bool = False
    # Only PyTorch's operators have these.
    copies: Sequence[Copy] = ()
    for_its_shape: Node | None = None  # It saves this input, but never reads the values.
    may_save_others: bool = False


def as_bits(flags: Iterable[bool]) -> int:
    """The extension takes a set of a call's tensors as an integer."""
    return sum(flag << bit for bit, flag in enumerate(flags))
