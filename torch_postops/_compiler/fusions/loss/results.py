"""Gives the kernels one label for each row, and makes each reading's result from their numbers.

All of this runs at each call, on tensors with one element for each row.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_postops._compiler.fusions.loss.readings import Criterion
from torch_postops._extension import _C
from torch_postops._functional.losses import REDUCTIONS

SKIPPED = -(2**63)  # the label of a row that nothing reads


class Wanted(NamedTuple):
    """A reading, with the tensors of one call."""

    quantity: str
    input: Tensor  # a stand-in with the shape of the reading's argument
    class_dim: int
    keeps_dim: bool
    rows: Tensor | None  # For each of its rows, the index in the logits. None if they are all.
    criterion: Criterion | None
    gather_index: Tensor | None


def _expected_log_prob(entropy: Tensor, mean_log_prob: Tensor) -> Tensor:
    """Written by hand, a class at -inf adds 0 * -inf."""
    return entropy.neg().masked_fill(mean_log_prob == -math.inf, math.nan)


# For each quantity, the kernels' statistics that it needs, and its value from them and the classes.
_QUANTITIES: dict[str, tuple[tuple[str, ...], Callable[..., Tensor]]] = {
    **{
        name: ((name,), lambda value, classes: value)
        for name in ("log_prob", "label_logit", "logsumexp", "argmax")
    },
    "mean": (("mean_log_prob",), lambda mean, classes: mean),
    "sum": (("mean_log_prob",), lambda mean, classes: mean * classes),
    "expected_log_prob": (
        ("entropy", "mean_log_prob"),
        lambda entropy, mean, classes: _expected_log_prob(entropy, mean),
    ),
    "expected_logit": (
        ("logsumexp", "entropy", "mean_log_prob"),
        lambda total, entropy, mean, classes: total + _expected_log_prob(entropy, mean),
    ),
}


def are_usual(readings: Sequence[Wanted], device: torch.device) -> bool:
    """If not, PyTorch's own operators run, and word any refusal."""
    for reading in readings:
        tensors = [reading.gather_index]
        if criterion := reading.criterion:
            smoothing, weight = criterion.label_smoothing, criterion.weight
            tensors = [criterion.target, weight]
            if type(criterion.ignore_index) is not int or not isinstance(smoothing, (int, float)):
                return False
            if not 0 <= smoothing <= 1:
                return False
            classes = reading.input.size(reading.class_dim)
            if weight is not None and (weight.requires_grad or weight.shape != (classes,)):
                return False
        if any(tensor is not None and tensor.device != device for tensor in tensors):
            return False
    return True


def statistics_for(readings: Sequence[Wanted]) -> list[str]:
    """In the order in which the kernels give them."""
    names: set[str] = set()
    for reading in readings:
        if criterion := reading.criterion:
            names |= {"log_prob", "mean_log_prob"} if criterion.label_smoothing else {"log_prob"}
        else:
            names.update(_QUANTITIES[reading.quantity][0])
    return [name for name in _C.row_statistics if name in names]


def labels_for(readings: Sequence[Wanted], rows: int, device: torch.device) -> Tensor:
    labels = torch.full((rows,), SKIPPED, device=device)
    # The one reading with targets comes last, since any label serves the others.
    for reading in sorted(readings, key=lambda x: bool(x.criterion) or x.gather_index is not None):
        place = (
            torch.arange(rows, device=device) if reading.rows is None else reading.rows.flatten()
        )
        if criterion := reading.criterion:
            target = criterion.target.flatten()
            is_ignored = target == criterion.ignore_index
            given = torch.where(is_ignored, labels[place], target.clamp_min(SKIPPED + 1))
            labels.index_copy_(0, place, given)
        elif reading.gather_index is not None:
            labels.index_copy_(0, place, reading.gather_index.flatten())
        else:
            labels.index_fill_(0, place, 0)
    return labels


def checked_index(gather: Callable[[Tensor], Tensor], reading: Wanted) -> Tensor:
    """Has the program's own call gather from the classes' numbers, so it raises as in eager."""
    assert reading.gather_index is not None
    shape, dim = reading.input.shape, reading.class_dim
    classes = torch.arange(shape[dim], device=reading.gather_index.device)
    return gather(classes.view(-1, *[1] * (len(shape) - dim - 1)).expand(shape))


def result_of(reading: Wanted, statistics: Mapping[str, Tensor]) -> Tensor:
    def of_its_rows(name: str) -> Tensor:
        rows = reading.rows
        return (
            statistics[name] if rows is None else statistics[name].index_select(0, rows.flatten())
        )

    if reading.criterion:
        return _cross_entropy(reading.criterion, of_its_rows)
    shape, dim = list(reading.input.shape), reading.class_dim
    names, formula = _QUANTITIES[reading.quantity]
    values = formula(*map(of_its_rows, names), shape[dim])
    shape[dim : dim + 1] = [1] * reading.keeps_dim
    return values.view(shape)


def _cross_entropy(criterion: Criterion, statistic: Callable[[str], Tensor]) -> Tensor:
    target, weight, reduction, ignore_index, smoothing = criterion
    is_ignored = target.flatten() == ignore_index
    losses, weights = -statistic("log_prob"), ~is_ignored
    if smoothing:
        losses = losses * (1 - smoothing) - statistic("mean_log_prob") * smoothing
    if weight is not None:
        weights = weight[target.flatten().masked_fill(is_ignored, 0)].to(losses.dtype)
        weights = weights.masked_fill(is_ignored, 0)
        losses = losses * weights
    losses = losses.masked_fill(is_ignored, 0)
    if reduction == REDUCTIONS["none"]:
        return losses.view(target.shape)
    return losses.sum() if reduction == REDUCTIONS["sum"] else losses.sum() / weights.sum()
