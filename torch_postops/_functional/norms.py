"""Normalisations with a chain attached.

Our kernels run both together where that gains. Anything else, bad arguments included, goes to
PyTorch's normalisation, and the chain follows as a pass of its own.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_postops import steps
from torch_postops._compat import pytorch
from torch_postops._extension import _C
from torch_postops._functional import lowering
from torch_postops._functional.chains import fused_postops
from torch_postops._functional.lowering import PostOps
from torch_postops._functional.norm_call import Kind, Norm
from torch_postops._operators import dropout
from torch_postops.steps import Step


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    post_ops: PostOps = (),
) -> Tensor:
    """`torch.nn.functional.batch_norm`, then `post_ops` as in `fused_postops`.

    Example:
        >>> tail = [steps.add(skip), steps.relu()]
        >>> y = batch_norm(h, mean, var, weight, bias, training=True, post_ops=tail)
    """
    norm = Norm(Kind.BATCH, 0, eps, weight, bias, running_mean, running_var, momentum, training)
    return _run("batch_norm", norm, input, post_ops)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    post_ops: PostOps = (),
) -> Tensor:
    """`torch.nn.functional.group_norm`, then `post_ops` as in `fused_postops`."""
    return _run("group_norm", Norm(Kind.GROUP, num_groups, eps, weight, bias), input, post_ops)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    post_ops: PostOps = (),
) -> Tensor:
    """`torch.nn.functional.layer_norm`, then `post_ops` as in `fused_postops`."""
    norm = Norm(Kind.LAYER, normalized_shape, eps, weight, bias)
    return _run("layer_norm", norm, input, post_ops)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    post_ops: PostOps = (),
) -> Tensor:
    """`torch.nn.functional.rms_norm`, then `post_ops` as in `fused_postops`."""
    return _run("rms_norm", Norm(Kind.RMS, normalized_shape, eps, weight), input, post_ops)


def _run(op: str, norm: Norm, input: Tensor, post_ops: PostOps) -> Tensor:
    entries = lowering.checked(op, post_ops)
    if not is_dynamo_compiling() and type(input) in lowering.PLAIN_TYPES:
        try:
            chain = [dropout.drawn(step, input) for step in lowering.lower(entries)]
            result = _C.run_head(_C.NORM, chain, input, *norm)
            if result is not NotImplemented:
                return result
            if not norm.measures and _steps_can_evaluate(norm, input):
                return _evaluate(norm, input, chain)
            # A bad chain must raise before the running statistics move.
            if chain and norm.running_mean is not None and input.is_floating_point():
                lowering.check(input, chain)
            normalised = _by_pytorch(norm, input)
            return lowering.run_steps(normalised, chain) if chain else normalised
        except (TypeError, ValueError) as error:
            lowering.reword(error, op, entries)
            raise
    normalised = _by_pytorch(norm, input)
    return lowering.run(op, normalised, entries, False, None) if entries else normalised


def _by_pytorch(norm: Norm, input: Tensor) -> Tensor:
    kind, size, eps, weight, bias, mean, variance, momentum, measures, _ = norm
    if kind == Kind.BATCH:
        result = F.batch_norm(input, mean, variance, weight, bias, measures, momentum, eps)
    elif kind == Kind.GROUP:
        result = F.group_norm(input, size, weight, bias, eps)
    elif kind == Kind.LAYER:
        result = F.layer_norm(input, size, weight, bias, eps)
    else:
        result = F.rms_norm(input, size, weight, eps)
    return _laid_out_like(input, result)


def _laid_out_like(input: Tensor, result: Tensor) -> Tensor:
    """PyTorch makes some results contiguous, such as a group norm's on CUDA."""
    if type(input) not in lowering.PLAIN_TYPES or pytorch.in_func_transform():
        return result
    if input.is_nested or input.layout != torch.strided or result.stride() == input.stride():
        return result
    if input.is_contiguous() and result.is_contiguous():
        return result
    if pytorch.is_exporting():  # Decomposed, it could not differentiate `copy_`.
        return torch.full_like(input, -0.0, dtype=result.dtype).add_(result)
    return torch.empty_like(input, dtype=result.dtype).copy_(result)


def _needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _steps_can_evaluate(norm: Norm, input: Tensor) -> bool:
    """If not, PyTorch words the refusal."""
    tensors: list[Any] = [norm.running_mean, norm.running_var]
    if not (input.is_floating_point() and input.dim() >= 2 and _is_positive(norm.eps)):
        return False
    tensors += [tensor for tensor in (norm.weight, norm.bias) if tensor is not None]
    if not all(type(tensor) in lowering.PLAIN_TYPES for tensor in tensors):
        return False
    dtypes = input.dtype, torch.promote_types(input.dtype, torch.float32)
    expected = [(input.shape[1:2], input.device, dtype) for dtype in dtypes]
    kinds = {(tensor.shape, tensor.device, tensor.dtype) for tensor in tensors}
    return len(kinds) == 1 and kinds.pop() in expected and not _needs_grad(*tensors[:2])


def _is_positive(eps: object) -> bool:
    return isinstance(eps, (int, float)) and eps > 0


def _evaluate(norm: Norm, input: Tensor, chain: list[Step]) -> Tensor:
    scale = evaluation_scale(norm.running_var, norm.weight, norm.eps)
    mean, bias = norm.running_mean, norm.bias
    if _needs_grad(input, scale, bias):  # Either may change before backward reads it.
        mean, bias = mean.clone(), None if bias is None else bias.clone()
    prefix = evaluation_steps(mean, scale, bias)
    lowering.check(input, chain)  # so that a refusal counts the user's steps only
    if len(prefix) + len(chain) > lowering.MAX_STEPS:
        return lowering.run_steps(lowering.run_steps(input, prefix), chain)
    return lowering.run_steps(input, prefix + chain)


def scale_steps(weight: Any, eps: Any) -> list[Step]:
    """From a running variance to the scale of a batch norm in evaluation mode."""
    return [steps.add(eps), steps.sqrt(), steps.div(1 if weight is None else weight, reverse=True)]


def evaluation_scale(variance: Any, weight: Tensor | None, eps: Any) -> Tensor:
    # A batch norm in training may move the variance before backward reads it.
    dtype = torch.promote_types(variance.dtype, torch.float32)
    return fused_postops(variance.to(dtype, copy=_needs_grad(weight)), scale_steps(weight, eps))


def evaluation_steps(mean: Any, scale: Any, bias: Any) -> list[Step]:
    """A batch norm in evaluation mode.

    Folded into the bias, a large mean would cancel, in the result and in the weight's gradient.
    """
    centred = [steps.sub(mean, dim=1), steps.mul(scale, dim=1)]
    return centred if bias is None else [*centred, steps.add(bias, dim=1)]
