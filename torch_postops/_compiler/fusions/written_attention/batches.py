"""Brings tensors with any batch dimensions to the two that attention's kernels have.

A program may view its batch in several ways, as Swin does with (images * windows, heads) and
(images, windows, heads). All are cut into common factors, which then form two groups.
"""

import functools
import itertools
import math
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, ...]


class Batch(NamedTuple):
    own: Shape  # a tensor's sizes before its last two
    whole: Shape  # those of the scores that it broadcasts to


class Regrouping(NamedTuple):
    factors: Shape
    expanded: Shape
    groups: Shape

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.shape[:-2] == self.groups:
            return tensor
        matrix = tensor.shape[-2:]
        if self.factors != self.expanded:
            tensor = tensor.reshape(*self.factors, *matrix).expand(*self.expanded, *matrix)
        return tensor.reshape(*self.groups, *matrix)


@functools.lru_cache(maxsize=256)
def regroupings(query: Batch, key: Batch, value: Batch, *masks: Batch) -> list[Regrouping] | None:
    """One for each argument, so that the masks stay smallest. None without common factors."""
    batches = query, key, value, *masks
    cuts = sorted({1}.union(*(_cuts(batch.whole) for batch in batches)))
    if any(later % earlier for earlier, later in itertools.pairwise(cuts)):
        return None
    whole = tuple(later // earlier for earlier, later in itertools.pairwise(cuts))
    factors = [_factors(batch, cuts[1:], whole) for batch in batches]

    def grouped(tensors: list[Shape], split: int) -> list[int]:
        """A group has its full size if any of these tensors varies within it."""
        parts = slice(split), slice(split, None)
        varies = (any(math.prod(x[part]) > 1 for x in tensors) for part in parts)
        return [math.prod(whole[part]) if it else 1 for part, it in zip(parts, varies, strict=True)]

    # The program's own split copies no input, so it wins a tie.
    usual = cuts.index(math.prod(query.whole[:-1]))
    split = min(range(len(cuts)), key=lambda x: (math.prod(grouped(factors[3:], x)), x != usual))
    full = grouped([whole], split)
    # The kernel can share keys and values between heads, if it shares both.
    shared = [full[0], grouped(factors[1:3], split)[1]]
    targets = [full, shared, shared, *(grouped([x], split) for x in factors[3:])]
    # A batch of one dimension keeps it, so that the result need not be a view.
    first = int(all(len(batch.whole) == 1 for batch in batches))
    found = []
    for own, groups in zip(factors, targets, strict=True):
        expanded = (size if groups[place >= split] > 1 else 1 for place, size in enumerate(whole))
        found.append(Regrouping(own, tuple(expanded), tuple(groups[first:])))
    return found


def _cuts(shape: Shape) -> list[int]:
    return list(itertools.accumulate(shape, int.__mul__))


def _factors(batch: Batch, ends: list[int], whole: Shape) -> Shape:
    """Its size in each common factor, which is 1 where it broadcasts."""
    cuts = _cuts(batch.whole)
    dims = (sum(cut < end for cut in cuts) for end in ends)
    return tuple(size if batch.own[dim] > 1 else 1 for dim, size in zip(dims, whole, strict=True))
