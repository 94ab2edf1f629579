"""Follows the rows of logits, each with a score for every class, back through a view."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops._compiler.graph.calls import Call, names_a_dtype
from torch_postops._compiler.graph.examples import example, is_tensor, same_sizes
from torch_postops._compiler.graph.operators import Rows, operator_of


def follow_view(node: Node, call: Call, class_dim: int) -> tuple[Rows, int] | None:
    """What it does, and where the classes lay before. None unless it is a view of whole rows."""
    if (
        call.inplace
        or not is_tensor(call.first)
        or example(call.first).dtype != example(node).dtype
    ):
        return None
    if names_a_dtype(call):
        return None  # `view(dtype)` cuts the gradient, and takes no stand-in of another dtype.
    before, after = example(call.first).shape, example(node).shape
    rows = operator_of(call).rows
    if rows is Rows.SAME:
        return Rows.SAME, class_dim
    if rows is Rows.RESHAPED:
        place = after[class_dim], math.prod(after[class_dim + 1 :])
        for dim, size in enumerate(before):
            if same_sizes((size, math.prod(before[dim + 1 :])), place):
                return Rows.RESHAPED, dim
        return None
    if rows is Rows.PERMUTED:
        if (order := order_of(call, len(before))) is None:
            return None
        dim = order.pop(class_dim)
        return Rows.PERMUTED if order == sorted(order) else Rows.SELECTED, dim
    origins = _origins_of(call.args[1], len(before)) if rows is Rows.SELECTED else None
    if origins is None or (origin := origins[class_dim]) is None:
        return None
    return (Rows.SELECTED, origin) if same_sizes([before[origin]], [after[class_dim]]) else None


def order_of(call: Call, rank: int) -> list[int] | None:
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


# A graph calls these at run time, to keep track of shapes and rows where the logits do not exist.


def shape_of(tensor: Tensor) -> Tensor:
    """A tensor of the same shape that takes no memory."""
    return torch.empty((), device="cpu").expand(tensor.shape)


def shape_of_product(input: Tensor, weight: Tensor, class_dim: int) -> Tensor:
    return torch.empty((), device="cpu").expand(*input.shape[:-1], weight.shape[class_dim])


def _with_one_class(logits: Tensor, class_dim: int) -> list[int]:
    return [1 if dim == class_dim else size for dim, size in enumerate(logits.shape)]


def number_rows(logits: Tensor, class_dim: int, device: torch.device) -> Tensor:
    shape = _with_one_class(logits, class_dim)
    return torch.arange(math.prod(shape), device=device).view(shape)


def reshape_rows(rows: Tensor, logits: Tensor, class_dim: int) -> Tensor:
    return rows.reshape(_with_one_class(logits, class_dim))
