"""Products with a chain attached: PyTorch multiplies, and one pass adds the bias and the chain."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from torch_postops import _entries, steps
from torch_postops._encoding import describe, is_tensor
from torch_postops._entries import Entry, PostOps


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, post_ops: PostOps = ()
) -> Tensor:
    """`torch.nn.functional.linear`, then `post_ops` as in `fused_postops`.

    The bias and the chain run as one pass that overwrites the product. Under autocast, the product
    and so the result have autocast's dtype.

    Example:
        >>> y = linear(x, weight, bias, post_ops=[steps.gelu(), steps.add(skip)])
    """
    entries = _checked_call("linear", bias, post_ops)
    product = F.linear(input, weight)
    # Autocast would have cast any bias. A step takes a wider one only up to rank 1.
    if isinstance(bias, Tensor) and bias.dim() > 1 and bias.dtype == weight.dtype:
        bias = bias.to(product.dtype)
    return _finish("linear", product, bias, None, entries)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    post_ops: PostOps = (),
) -> Tensor:
    """`torch.nn.functional.conv2d`, then `post_ops` as in `linear`.

    The channels are dimension -3 of the product, with or without a batch.
    """
    entries = _checked_call("conv2d", bias, post_ops)
    product = F.conv2d(input, weight, None, stride, padding, dilation, groups)
    # The step would broadcast a single element, which PyTorch refuses. A proxy has no shape.
    if isinstance(bias, Tensor) and isinstance(weight, Tensor) and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"conv2d: bias must have shape [{weight.shape[0]}], one element for each output "
            f"channel, got {list(bias.shape)}"
        )
    return _finish("conv2d", product, bias, -3, entries)


def _checked_call(op: str, bias: object, post_ops: PostOps) -> Sequence[Entry]:
    if bias is not None and not is_tensor(bias):
        raise TypeError(f"{op}: bias must be a tensor or None, got {describe(bias)}")
    return _entries.checked(op, post_ops)


def _finish(
    op: str, product: Tensor, bias: Tensor | None, dim: int | None, entries: Sequence[Entry]
) -> Tensor:
    if bias is None and len(entries) == 0:
        return product
    inplace = _may_overwrite(product, bias, entries)
    add_bias = None if bias is None else steps.add(bias, dim=dim)
    return _entries.run(op, product, entries, inplace, None, add_bias)


def _may_overwrite(product: Tensor, bias: Tensor | None, entries: Sequence[Entry]) -> bool:
    # A compiler plans its own buffers. Under vmap the result may have a batch that the product
    # lacks, and an operand's subclass would be lost in the product's memory.
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    for value in (product, bias, *map(_entries.operand_of, entries)):
        if type(value) not in (Tensor, Parameter) and is_tensor(value):
            return False
    # Selective checkpointing keeps products for backward, and does so from a dispatch mode.
    return not torch._C._len_torch_dispatch_stack() or all(
        type(mode).__module__ != "torch.utils.checkpoint"
        for mode in _get_current_dispatch_mode_stack()
    )
