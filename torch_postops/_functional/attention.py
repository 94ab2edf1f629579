"""Attention with a chain on its scores.

Our CPU kernel runs both together where that gains. Anything else goes to PyTorch's function, or
with a chain to plain operators.
"""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_postops._compat import pytorch
from torch_postops._extension import _C
from torch_postops._extension.step_table import ROWS
from torch_postops._functional import lowering
from torch_postops._functional.lowering import Entry, PostOps
from torch_postops.steps import Step

_OP = "scaled_dot_product_attention"
_UNSUITABLE_STEPS = ("dropout", "quantize", "dequantize", "fake_quantize", "to")
# The program may write the mask or the result before backward, where PyTorch would not keep them.
_MASK_AND_RESULT = 0b11000


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    post_ops: PostOps = (),
) -> Tensor:
    """Its namesake in `torch.nn.functional`, with `post_ops` on the scaled scores before the mask.

    A step's operand is a number, or a tensor with one value or one for each head, as
    `(heads, 1, 1)`. A seed gives PyTorch's dropout masks.

    Example:
        >>> cap = [steps.div(50), steps.tanh(), steps.mul(50)]
        >>> y = scaled_dot_product_attention(q, k, v, is_causal=True, post_ops=cap)
    """
    entries = lowering.checked(_OP, post_ops)
    if entries:
        _check_chain(entries, query)
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    if not is_dynamo_compiling():
        chain = lowering.lower(entries)
        result = _C.attention(*arguments, scale, enable_gqa, chain, None, _MASK_AND_RESULT)
        if result is not None:
            return result
    if entries:
        return _in_plain_operators(*arguments, scale, enable_gqa, entries)
    options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
    if is_dynamo_compiling() or dropout_p != 0 or not _are_plain_and_trained(query, key, value):
        return F.scaled_dot_product_attention(*arguments[:5], **options)
    query, key, value = map(_as_autocast_gives, (query, key, value))
    mask = _as_autocast_gives(attn_mask) if isinstance(attn_mask, Tensor) else attn_mask
    result = F.scaled_dot_product_attention(query, key, value, mask, **options)
    if pytorch.attention_is_fused(query, key, value, mask, **options):
        result = _HigherDerivatives.apply(result, options, query, key, value, mask)
    return result


class _HigherDerivatives(torch.autograd.Function):
    """PyTorch's fused kernels have none, so a backward that makes a graph goes around them."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, options: dict[str, Any], *tensors: Any) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return grad, None, None, None, None, None
        # A view tells two arguments apart that are one tensor.
        tensors: list[Any] = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
        with torch.autocast(grad.device.type, enabled=False):
            query, key, value, mask = tensors
            result = _in_plain_operators(query, key, value, mask, 0, entries=(), **ctx.options)
        needs = ctx.needs_input_grad[2:]
        wanted = list(itertools.compress(tensors, needs))
        grads = iter(torch.autograd.grad(result, wanted, grad, create_graph=True))
        return None, None, *(next(grads) if is_needed else None for is_needed in needs)


def _are_plain_and_trained(*tensors: Tensor) -> bool:
    are_plain = all(type(x) in (Tensor, torch.nn.Parameter) and not x.is_nested for x in tensors)
    return (
        are_plain
        and torch.is_grad_enabled()
        and tensors[0].device.type in ("cpu", "cuda")
        and any(x.requires_grad for x in tensors)
        and not pytorch.is_transforming()
    )


def _as_autocast_gives(tensor: Tensor) -> Tensor:
    dtype = pytorch.autocast_dtype(tensor.device.type)
    is_cast = dtype is not None and tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if is_cast else tensor


def _check_chain(entries: Sequence[Entry], query: Tensor) -> None:
    if not isinstance(query, Tensor):
        raise TypeError(f"{_OP}: query must be a tensor, got {type(query).__name__}")
    by_head = (*query.shape[-3:-2], 1, 1)
    for position, entry in enumerate(entries):
        name = ROWS[entry._code].function if isinstance(entry, Step) else repr(entry)
        if name in _UNSUITABLE_STEPS:
            raise ValueError(
                f"{_OP}: step {position} ({name}): a step on the scores may not be random, "
                f"quantise or cast"
            )
        operand = lowering.operand_of(entry)
        if isinstance(operand, Tensor) and operand.numel() != 1 and operand.shape != by_head:
            raise ValueError(
                f"{_OP}: step {position} ({name}): the operand must have one value, or one for "
                f"each head in the shape {by_head}, got {tuple(operand.shape)}"
            )


def _in_plain_operators(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    entries: Sequence[Entry],
) -> Tensor:
    """As PyTorch does where it has no fused kernel, with the scores in at least 32 bits."""
    device = query.device.type
    lowered = pytorch.autocast_dtype(device)
    query, key, value = map(_as_autocast_gives, (query, key, value))
    if not query.is_floating_point() or not query.dtype == key.dtype == value.dtype:
        raise RuntimeError(
            f"{_OP}: query, key and value must have one floating dtype, got {query.dtype}, "
            f"{key.dtype} and {value.dtype}"
        )
    if is_causal and mask is not None:
        raise RuntimeError(f"{_OP}: attn_mask must be None if is_causal is true")
    if mask is not None and mask.dtype != torch.bool and not mask.is_floating_point():
        raise RuntimeError(f"{_OP}: attn_mask must be boolean or floating, got {mask.dtype}")
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    with contextlib.nullcontext() if lowered is None else torch.autocast(device, enabled=False):
        scaled = query.to(wide) * (query.size(-1) ** -0.5 if scale is None else scale)
        scores = scaled @ key.to(wide).mT
        if entries:
            scores = lowering.run(_OP, scores, entries, False, None)
        if is_causal:
            mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        if mask is not None:
            is_boolean = mask.dtype == torch.bool
            scores = scores.masked_fill(~mask, -torch.inf) if is_boolean else scores + mask.to(wide)
        is_hidden = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(is_hidden, 0).softmax(-1).masked_fill(is_hidden, 0)
        return (F.dropout(weights, dropout_p) @ value.to(wide)).to(query.dtype)
