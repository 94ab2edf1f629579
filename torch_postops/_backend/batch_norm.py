"""The operand that turns a batch norm in evaluation mode into steps."""

from torch import Tensor

from torch_postops import steps
from torch_postops._functional.chains import fused_postops


def scale(variance: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    numerator = 1 if weight is None else weight
    chain = [steps.add(eps), steps.sqrt(), steps.div(numerator, reverse=True)]
    return fused_postops(variance.float() if variance.itemsize < 4 else variance, chain)
