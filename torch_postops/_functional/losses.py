"""The loss as the tail of a model's last linear layer."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_postops._extension.step_table import CODES, ROWS
from torch_postops._functional import lowering
from torch_postops._functional.lowering import PostOps
from torch_postops._operators import dispatch
from torch_postops._operators.encoding import describe, is_number, is_tensor, unwrap
from torch_postops.steps import Step, _is_quantizer

REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}  # as ATen numbers them

Entries = Sequence[Step | lowering.Compound]


class LogProbs(NamedTuple):
    """The result of `linear_log_probs`. Each field has the target's shape."""

    log_probs: Tensor
    logsumexp: Tensor
    entropy: Tensor
    argmax: Tensor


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
    op = "linear_cross_entropy"
    entries = _checked_steps(op, post_ops)
    target = _checked_tensors(op, input, linear_weight, target, linear_bias, weight)
    if not isinstance(reduction, str) or reduction not in REDUCTIONS:
        raise ValueError(
            f"{op}: reduction must be 'none', 'mean' or 'sum', got {describe(reduction)}"
        )
    ignore_index, smoothing = _checked_ignore_index(op, ignore_index), unwrap(label_smoothing)
    if not is_number(smoothing):
        raise TypeError(f"{op}: label_smoothing must be a real number, got {describe(smoothing)}")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing must be from 0 to 1, got {smoothing}")
    numbers = REDUCTIONS[reduction], ignore_index, float(smoothing)
    loss: Tensor = _run(op, (input, linear_weight, target, linear_bias, weight), numbers, entries)
    return loss


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    post_ops: PostOps = (),
) -> LogProbs:
    """What a loss or a metric needs of each row of logits, without ever holding all the logits.

    The arguments are those of `linear_cross_entropy`.

    Returns:
        A named tuple with the target's `log_probs`, and each row's `logsumexp`, `entropy` and
        `argmax`. An ignored row has 0, 0, 0 and -1. The first three are differentiable, and in
        float32 unless the product is in float64.

    Example:
        >>> rows = linear_log_probs(hidden, head.weight, labels)
        >>> loss = (1e-4 * rows.logsumexp.square() - rows.log_probs).sum() / (labels != -100).sum()
    """
    op = "linear_log_probs"
    entries = _checked_steps(op, post_ops)
    target = _checked_tensors(op, input, linear_weight, target, linear_bias)
    numbers = (_checked_ignore_index(op, ignore_index),)
    fields = _run(op, (input, linear_weight, target, linear_bias), numbers, entries)
    return LogProbs(fields[0], fields[1], fields[2], fields[3])  # An FX proxy cannot be unpacked.


def _run(op: str, tensors: Sequence[Any], numbers: Sequence[float], entries: Entries) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return dispatch.linear_loss(op, tensors, numbers, lowering.lower(entries))
    try:
        return dispatch.linear_loss(op, tensors, numbers, lowering.lower(entries))
    except (TypeError, ValueError) as error:
        lowering.reword(error, op, entries)
        raise


def _checked_steps(op: str, post_ops: PostOps) -> Entries:
    entries = lowering.checked(op, post_ops)
    for position, entry in enumerate(entries):
        if isinstance(entry, Step) and (_is_quantizer(entry) or entry._code == CODES["dropout"]):
            raise ValueError(
                f"{op}: step {position} ({ROWS[entry._code].function}): "
                "a step on the logits cannot be random or quantise"
            )
    return entries


def _checked_tensors(
    op: str,
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    weight: Tensor | None = None,
) -> Tensor:
    """Returns the target as the operators take it."""
    for name, value in (("input", input), ("linear_weight", linear_weight), ("target", target)):
        if not is_tensor(value):
            raise TypeError(f"{op}: {name} must be a tensor, got {describe(value)}")
    for name, optional in (("linear_bias", linear_bias), ("weight", weight)):
        if optional is not None and not is_tensor(optional):
            raise TypeError(f"{op}: {name} must be a tensor or None, got {describe(optional)}")
    is_bytes = isinstance(target, Tensor) and target.dtype == torch.uint8  # PyTorch takes these.
    return target.long() if is_bytes else target


def _checked_ignore_index(op: str, given: int) -> int:
    ignore_index = unwrap(given)
    if not isinstance(ignore_index, (int, Integral, torch.SymInt)):
        raise TypeError(f"{op}: ignore_index must be an integer, got {describe(ignore_index)}")
    if not -(2**63) <= int(ignore_index) < 2**63:
        raise ValueError(f"{op}: ignore_index must fit 64 bits, got {describe(ignore_index)}")
    return int(ignore_index)
