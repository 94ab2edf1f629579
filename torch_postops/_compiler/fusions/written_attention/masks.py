"""Merges a program's masks into the one that our kernel takes.

The kernel hides a filled score altogether, which is right as long as its row has a larger one. So
this looks at each row of the mask first, which costs far less than a kernel that runs in vain.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_postops._compiler.fusions.written_attention.pattern import LARGEST_FILLER, Mask

# In float32, the weight of a score this far below the largest is zero.
_VANISHING_GAP = 110
_HIDES_A_ROW = "its masks hide a whole row, whose weights then depend on how each of them does"


class Merged(NamedTuple):
    mask: Tensor | None = None  # A boolean one is true where a key is visible.
    least_largest_score: float = -math.inf  # Each row must have a score above this.
    # These rows were wholly hidden, and the mask now shows them whole.
    empty_rows: Tensor | None = None
    are_nan: bool = False  # Eager gives those rows NaN, and otherwise uniform weights.


def merge(
    masks: Sequence[Mask],
    tensors: Sequence[Tensor],
    fillers: Sequence[float | None],
    dtype: torch.dtype,
) -> Merged | str:
    """A string says why no mask would mean the same."""
    merged: Tensor | None = None
    highest = -math.inf  # No filled score is above this.
    fills: list[Tensor] = []  # true where they leave a score as it is
    for mask, tensor, filler in zip(masks, tensors, fillers, strict=True):
        if filler is None:
            tensor = tensor.to(mask.dtype)
            if highest > -math.inf:
                highest += tensor.detach().max().item()
            if merged is not None and merged.dtype == torch.bool:
                merged = torch.where(merged, 0.0, -math.inf).to(mask.dtype)
            merged = tensor if merged is None else merged + tensor
        elif filler == -math.inf or torch.finfo(mask.dtype).min <= filler <= LARGEST_FILLER:
            highest = max(highest, filler)
            fills.append(tensor if mask.kind == "show" else ~tensor)
            merged = fills[-1] if merged is None else _hidden_outside(fills[-1], merged)
        else:
            return f"its filler is above {LARGEST_FILLER}, or does not fit its dtype"
    if merged is None:
        return Merged()

    least = highest + _VANISHING_GAP
    if dtype == torch.float16:
        # The lowest float16 absorbs a score in eager, but not in the kernel's float32.
        least = max(least, torch.finfo(dtype).min / 2)
    tops = _largest_in_rows(merged)
    if tops.min().item() > least:
        return Merged(merged, least)

    # A row whose scores are all the same filler has uniform weights, as one of zeros does.
    last_ones = fillers[len(fillers) - len(fills) :]
    are_nan = highest == -math.inf
    if are_nan:
        empty = tops == -math.inf
    elif set(last_ones) == {highest} and len({x.dtype for x in masks[-len(fills) :]}) == 1:
        empty = _largest_in_rows(functools.reduce(torch.logical_and, fills)) == -math.inf
    else:
        return _HIDES_A_ROW
    if not tops.masked_fill(empty, 0).min().item() > least:
        return _HIDES_A_ROW
    shown = merged | empty if merged.dtype == torch.bool else merged.masked_fill(empty, 0)
    return Merged(shown, least, empty, are_nan)


def _hidden_outside(visible: Tensor, mask: Tensor) -> Tensor:
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -math.inf)


def _largest_in_rows(mask: Tensor) -> Tensor:
    """Of the numbers that it stands for."""
    if mask.dtype != torch.bool:
        return mask.detach().amax(-1, keepdim=True)
    # PyTorch reduces bytes faster than booleans, and log(1) is 0.
    return mask.view(torch.uint8).amax(-1, keepdim=True).float().log_()
