"""Runs a product and its chain on our CPU kernels, where those take it and are the faster."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_postops._functional.lowering import PLAIN_TYPES
from torch_postops._platform import pytorch
from torch_postops._platform.extension import _C
from torch_postops.steps import Step

# Tests turn this off, to reach the kernels with any shape on any processor.
MUST_PAY = True

# Empty for a linear layer. A convolution has its spatial rank, stride, padding, dilation, groups.
Options = tuple[Any, ...]


def run(
    input: Any,
    weight: Any,
    bias: Any,
    options: Options,
    chain: Sequence[Step],
    falls_back: bool = False,
    is_addmm: bool = False,
) -> Tensor | None:
    """None leaves the call to the caller. With `falls_back`, the product may be PyTorch's.

    With `is_addmm`, the weight is its second matrix, which has a column for each output.
    """
    # Selective checkpointing keeps the results of PyTorch's products, by their names.
    if (
        pytorch.float32_is_lowered("conv" if options else "matmul")
        or pytorch.in_selective_checkpoint()
    ):
        return None
    if torch.is_autocast_enabled("cpu"):
        if not (options and _is_depthwise(input, weight, bias, options[-1])):
            return None
        dtype = torch.get_autocast_dtype("cpu")
        input, weight = input.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    result = _C.product(input, weight, bias, options, chain, is_addmm, falls_back, MUST_PAY)
    return None if result is NotImplemented else result


def _is_depthwise(input: Any, weight: Any, bias: Any, groups: object) -> bool:
    """On tensors that autocast would cast. Our other products take float32 only."""
    for tensor in (input, weight) if bias is None else (input, weight, bias):
        if type(tensor) not in PLAIN_TYPES or not tensor.is_cpu:
            return False
        if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
            return False
    return groups != 1 and weight.shape[:2] == (groups, 1)
