"""A normalisation's arguments, in the order in which csrc/ops/norm/norm_head.cpp reads them."""

from typing import Any, Final, NamedTuple


class Kind:
    """As in csrc/ops/norm/shape.h."""

    BATCH: Final = 0
    GROUP: Final = 1
    LAYER: Final = 2
    RMS: Final = 3


class Norm(NamedTuple):
    """All but the input."""

    kind: int
    size: Any  # the number of groups, or the normalised shape, where None is the last dimension
    eps: Any
    weight: Any = None
    bias: Any = None
    running_mean: Any = None
    running_var: Any = None
    momentum: Any = 0.0
    measures: Any = True  # A batch norm in evaluation mode does not.
    is_written_out: bool = False  # in other operators, whose result autocast does not widen
