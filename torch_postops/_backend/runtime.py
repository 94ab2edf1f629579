"""What a rewritten graph calls, besides the public functions."""

import torch
from torch import Tensor

from torch_postops import steps
from torch_postops._functional import fused_postops


def may_overwrite(dead: Tensor) -> bool:
    # A view would hand its restrictions on to the result. A dispatch mode may have kept the tensor,
    # as selective checkpointing does.
    return not (dead._is_view() or torch._C._len_torch_dispatch_stack())


def copy_unless_kept(tensor: Tensor, witness: Tensor | None) -> Tensor:
    # Dynamo's example cannot tell: a later write may be what makes the witness need a gradient.
    return tensor if witness is not None and witness.requires_grad else tensor.clone()


def batch_norm_scale(variance: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    numerator = 1 if weight is None else weight
    chain = [steps.add(eps), steps.sqrt(), steps.div(numerator, reverse=True)]
    return fused_postops(_widened(variance), chain)


def batch_norm_shift(mean: Tensor, bias: Tensor | None, scale: Tensor) -> Tensor:
    chain = [steps.mul(scale), steps.sub(0 if bias is None else bias, reverse=True)]
    return fused_postops(_widened(mean), chain)


def _widened(statistic: Tensor) -> Tensor:
    return statistic.float() if statistic.itemsize < 4 else statistic
