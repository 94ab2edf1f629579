"""Reduces a `Partial` DTensor once, before a chain reads it.

Left to DTensor, a step that reads its value twice would reduce it twice. Ranks could also choose
different collectives for it, and before PyTorch 2.14 a division by it is wrong.
"""

from typing import Any

from torch import Tensor
from torch.nn import Parameter


def is_partial(value: Any) -> bool:
    # DTensor is slow to import, and some builds of PyTorch do not have it.
    if not isinstance(value, Tensor) or type(value) in (Tensor, Parameter):
        return False
    return any(placement.is_partial() for placement in getattr(value, "placements", ()))


def reduced(tensor: Any) -> Any:
    if not is_partial(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    return tensor.redistribute(placements=placements)
