"""Makes a buffer that nothing else reads fit to hold a chain's result."""

from torch import Tensor

from torch_postops._platform import pytorch


def as_destination(dead: Tensor) -> Tensor | None:
    """`dead` as a tensor that is no view, or None if that takes a copy.

    A view would hand its restrictions on to the result, and its node could save no values.
    """
    if not pytorch.is_view(dead):
        return dead
    return pytorch.untracked_view(dead) if dead.is_contiguous() else None
