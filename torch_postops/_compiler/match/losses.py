"""Reads a cross-entropy's call, and follows its classes back through the views before it."""

import enum
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from torch_postops._compiler.graph.calls import Call, example, is_tensor, same_sizes
from torch_postops._functional.losses import REDUCTIONS


class Criterion(NamedTuple):
    """With nodes for its tensors, and for the numbers that change from call to call."""

    input: Node
    target: Node
    weight: Node | None
    reduction: int
    ignore_index: Any
    label_smoothing: Any


class Rows(enum.Enum):
    """What a node on the way to the loss does with the rows of the logits."""

    SAME = enum.auto()  # It keeps their shape.
    RESHAPED = enum.auto()
    PERMUTED = enum.auto()  # It moves the classes among them, and keeps their order.
    SELECTED = enum.auto()  # It drops some, or changes their order.


def is_loss(node: Node) -> bool:
    return node.target is F.cross_entropy or node.target is F.nll_loss


def read_criterion(call: Call) -> Criterion | str:
    """For a call that `is_loss`: its arguments, or why it stays PyTorch's."""
    input, target, weight = call.first, call.argument(1, "target"), call.argument(2, "weight")
    reduction = call.argument(6, "reduction", "mean")
    if call.argument(3, "size_average") is not None or call.argument(5, "reduce") is not None:
        return "it uses a deprecated argument"
    if not is_tensor(target) or example(target).dtype != torch.int64:
        return "its targets are not int64 class indices"
    if reduction not in REDUCTIONS or example(input).dim() < 2:
        return "no kernel takes these arguments"
    ignore_index, smoothing = call.argument(4, "ignore_index", -100), 0.0
    if call.name == "cross_entropy":
        smoothing = call.argument(7, "label_smoothing", 0.0)
    return Criterion(input, target, weight, REDUCTIONS[reduction], ignore_index, smoothing)


def is_log_softmax(call: Call, class_dim: int) -> bool:
    if call.name != "log_softmax" or not is_tensor(call.first):
        return False
    dim = call.argument(1, "dim")
    return type(dim) is int and dim % example(call.first).dim() == class_dim


def follow_view(node: Node, call: Call, class_dim: int) -> tuple[Rows, int] | None:
    """What it does, and where the classes lay before. None unless it is a view of whole rows."""
    if (
        call.inplace
        or not is_tensor(call.first)
        or example(call.first).dtype != example(node).dtype
    ):
        return None
    if example(call.first).requires_grad != example(node).requires_grad:  # as by `view(dtype)`
        return None
    before, after = example(call.first).shape, example(node).shape
    if call.name in ("contiguous", "clone"):
        return Rows.SAME, class_dim
    if call.name in ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"):
        place = after[class_dim], math.prod(after[class_dim + 1 :])
        for dim, size in enumerate(before):
            if same_sizes((size, math.prod(before[dim + 1 :])), place):
                return Rows.RESHAPED, dim
        return None
    if call.name in ("transpose", "permute", "movedim", "swapaxes"):
        if (order := _order_of(call, len(before))) is None:
            return None
        dim = order.pop(class_dim)
        return Rows.PERMUTED if order == sorted(order) else Rows.SELECTED, dim
    origins = _origins_of(call.args[1], len(before)) if call.name == "getitem" else None
    if origins is None or (origin := origins[class_dim]) is None:
        return None
    return (Rows.SELECTED, origin) if same_sizes([before[origin]], [after[class_dim]]) else None


def _order_of(call: Call, rank: int) -> list[int] | None:
    """The dimension from which each of the result's comes."""
    probe = torch.empty(tuple(range(rank)), device="cpu")  # Each size names its dimension.
    try:
        return list(getattr(probe, call.name)(*call.args[1:], **call.kwargs).shape)
    except TypeError:  # A dimension is a node.
        return None


def _origins_of(index: Any, rank: int) -> list[int | None] | None:
    """Likewise, for an index that shifts. A new dimension has None."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(x is None or x is ... or _is_shift(x) for x in items):
        return None
    skipped = [slice(None)] * (rank - sum(isinstance(x, slice) for x in items))
    place = items.index(...) if ... in items else len(items)
    items[place : place + 1] = skipped
    dims = iter(range(rank))
    return [None if item is None else next(dims) for item in items]


def _is_shift(item: Any) -> bool:
    """We would hold the rows that a slice drops, so it may drop only a few."""
    is_slice = isinstance(item, slice) and item.step in (None, 1)
    return is_slice and item.start in (None, 0, 1, 2) and item.stop in (None, -1, -2)
