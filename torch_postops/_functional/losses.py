"""The loss as the tail of a model's last linear layer."""

from numbers import Integral

import torch
from torch import Tensor

from torch_postops._extension.step_table import CODES, ROWS
from torch_postops._functional import lowering
from torch_postops._functional.lowering import PostOps
from torch_postops._operators import dispatch
from torch_postops._operators.encoding import describe, is_number, is_tensor, unwrap
from torch_postops.steps import Step, _is_quantizer

_OP = "linear_cross_entropy"

REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}  # as ATen numbers them


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    post_ops: PostOps = (),
) -> Tensor:
    """`F.cross_entropy` of `post_ops` of `F.linear`, without ever holding all the logits.

    Args:
        input: Of the shape `(..., features)`.
        linear_weight: Of the shape `(classes, features)`.
        target: Class indices, of the shape `(...)`.
        linear_bias: One element for each class.
        weight, reduction, ignore_index, label_smoothing: As in `F.cross_entropy`.
        post_ops: Steps on the logits. An operand is a number, or a tensor with one value or with
            one for each class. No step may be random or quantise.

    Returns:
        The loss, in float32 unless the product is in float64.

    Example:
        >>> capped = [steps.div(30), steps.tanh(), steps.mul(30)]
        >>> loss = linear_cross_entropy(hidden, head.weight, labels, post_ops=capped)
    """
    entries = lowering.checked(_OP, post_ops)
    for position, entry in enumerate(entries):
        if isinstance(entry, Step) and (_is_quantizer(entry) or entry._code == CODES["dropout"]):
            raise ValueError(
                f"{_OP}: step {position} ({ROWS[entry._code].function}): "
                "a step on the logits cannot be random or quantise"
            )
    for name, value in (("input", input), ("linear_weight", linear_weight), ("target", target)):
        if not is_tensor(value):
            raise TypeError(f"{_OP}: {name} must be a tensor, got {describe(value)}")
    for name, optional in (("linear_bias", linear_bias), ("weight", weight)):
        if optional is not None and not is_tensor(optional):
            raise TypeError(f"{_OP}: {name} must be a tensor or None, got {describe(optional)}")
    numbers = _checked_numbers(reduction, unwrap(ignore_index), unwrap(label_smoothing))
    if isinstance(target, Tensor) and target.dtype == torch.uint8:  # PyTorch takes these too.
        target = target.long()
    tensors = input, linear_weight, target, linear_bias, weight
    if torch.compiler.is_dynamo_compiling():
        return dispatch.linear_cross_entropy(tensors, numbers, lowering.lower(entries))
    try:
        return dispatch.linear_cross_entropy(tensors, numbers, lowering.lower(entries))
    except (TypeError, ValueError) as error:
        lowering.reword(error, _OP, entries)
        raise


def _checked_numbers(reduction: str, ignore_index: int, smoothing: float) -> tuple[int, int, float]:
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ValueError(
            f"{_OP}: reduction must be 'none', 'mean' or 'sum', got {describe(reduction)}"
        )
    if not isinstance(ignore_index, (int, Integral, torch.SymInt)):
        raise TypeError(f"{_OP}: ignore_index must be an integer, got {describe(ignore_index)}")
    if not -(2**63) <= ignore_index < 2**63:
        raise ValueError(f"{_OP}: ignore_index must fit 64 bits, got {describe(ignore_index)}")
    if not is_number(smoothing):
        raise TypeError(f"{_OP}: label_smoothing must be a real number, got {describe(smoothing)}")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{_OP}: label_smoothing must be from 0 to 1, got {smoothing}")
    return REDUCTIONS[reduction], int(ignore_index), float(smoothing)
