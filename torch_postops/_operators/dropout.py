"""Draws dropout's masks. The operator knows dropout only as a step with a mask and a scale."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_postops import steps
from torch_postops._compat import pytorch
from torch_postops._extension import _C
from torch_postops._extension.step_table import CODES
from torch_postops._operators.encoding import is_tensor
from torch_postops.steps import Step

CODE = CODES["dropout"]


def is_undrawn(step: object) -> bool:
    return isinstance(step, Step) and step._code == CODE and not is_tensor(step._first)


def drawn(step: Step, input: Tensor) -> Step:
    """Any other step stays as it is."""
    if not is_undrawn(step):
        return step
    p: Any = step._first
    if not step._second or p == 0:
        return steps.mul(1)
    return Step(CODE, keep_mask(input, p), 1 / (1 - p) if p < 1 else 0.0)


def keep_mask(like: Tensor, p: float) -> Tensor:
    """From our generator. A GPU draws it inside the chain's pass, and gets only the rate."""
    is_plain = type(like) in (Tensor, Parameter) and not pytorch.in_func_transform()
    if not (is_plain and like.layout == torch.strided) or pytorch.is_exporting():
        return eager_keep_mask(like, p)
    # A compiler would take the chain for a pure function of its rate.
    if not torch.compiler.is_compiling() and _C.on_gpu(like.device):
        return torch.tensor(p, dtype=torch.float64, device="cpu")
    if not like.is_cpu:
        return eager_keep_mask(like, p)
    # In a tensor, the seed stays random in a compiled graph.
    seed = torch.randint(-(2**63), 2**63 - 1, (), device="cpu")
    mask: Tensor = torch.ops.torch_postops._keep_mask.default(like, seed, p)
    return mask


def eager_keep_mask(like: Tensor, p: float) -> Tensor:
    """On the CPU, the very mask that `F.dropout` would draw."""
    return torch.empty_like(like, dtype=torch.bool).bernoulli_(1 - p)
