"""The general path to `torch.ops`, for tracing and for calls that the direct entries decline."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_postops import steps
from torch_postops._compat.pytorch import in_forward_ad, is_exporting
from torch_postops._operators import dropout, quantization
from torch_postops._operators.distributed import is_partial, reduced
from torch_postops._operators.encoding import (
    describe,
    encode,
    is_number,
    is_tensor,
    overflows_float,
    unwrap,
)
from torch_postops._operators.symbolic import with_tensor_operand
from torch_postops.steps import Step

_ops = torch.ops.torch_postops


def relu(input: Tensor, inplace: bool, out: Tensor | None) -> Tensor:
    _check_call("relu", input, inplace, out)

    def functional(input: Tensor) -> Tensor:
        if _is_compiled_call(input):
            return _ops._compiled.default(input, *encode([steps.relu()]), "relu")
        return _ops.relu.default(input)

    if not inplace and out is None:
        return functional(reduced(input))
    if _must_write_by_copying(input):
        return _write_by_copying("relu", functional, input, [input], out)
    return _ops.relu_.default(input) if inplace else _ops.relu.out(input, out=out)


def leaky_relu(input: Tensor, negative_slope: float, inplace: bool, out: Tensor | None) -> Tensor:
    _check_call("leaky_relu", input, inplace, out)
    negative_slope = unwrap(negative_slope)
    if not is_number(negative_slope):
        raise TypeError(
            f"leaky_relu: negative_slope must be a real number, got {describe(negative_slope)}"
        )
    if overflows_float(negative_slope):
        raise ValueError(
            f"leaky_relu: negative_slope must fit a float, got {describe(negative_slope)}"
        )
    slope = float(negative_slope)

    def functional(input: Tensor) -> Tensor:
        if _is_compiled_call(input):
            return _ops._compiled.default(input, *encode([steps.leaky_relu(slope)]), "leaky_relu")
        return _ops.leaky_relu.default(input, slope)

    if not inplace and out is None:
        return functional(reduced(input))
    if _must_write_by_copying(input):
        return _write_by_copying("leaky_relu", functional, input, [input], out)
    if inplace:
        return _ops.leaky_relu_.default(input, slope)
    return _ops.leaky_relu.out(input, slope, out=out)


def fused_postops(
    input: Tensor, post_ops: Sequence[Step], inplace: bool, out: Tensor | None
) -> Tensor:
    _check_call("fused_postops", input, inplace, out)
    value = reduced(input)
    post_ops = [dropout.drawn(step, value) for step in post_ops]
    if torch.compiler.is_compiling() and isinstance(input, Tensor):
        is_floating = input.is_floating_point() or quantization.starts_with_dequantize(post_ops)
        post_ops = [with_tensor_operand(step, input, is_floating) for step in post_ops]
    codes, numbers, operands = encode(post_ops)

    def functional(input: Tensor, *operands: Tensor) -> Tensor:
        if _is_compiled_call(input, *operands):
            return _ops._compiled.default(input, codes, numbers, list(operands), "fused_postops")
        return _ops.fused_postops.default(input, codes, numbers, list(operands))

    if not inplace and out is None:
        return functional(value, *map(reduced, operands))
    if _must_write_by_copying(input, *operands):
        dtype = quantization.result_dtype(post_ops, input.dtype)
        return _write_by_copying("fused_postops", functional, input, [value, *operands], out, dtype)
    if inplace:
        return _ops.fused_postops_.default(input, codes, numbers, operands)
    return _ops.fused_postops.out(input, codes, numbers, operands, out=out)


def linear_loss(
    op: str, tensors: Sequence[Any], numbers: Sequence[float], post_ops: Sequence[Step]
) -> Any:
    """`tensors` and `numbers` are the operator's first arguments, and start with the input."""
    if torch.compiler.is_compiling() and isinstance(tensors[0], Tensor):
        post_ops = [with_tensor_operand(step, tensors[0], True) for step in post_ops]
    codes, parameters, operands = encode(post_ops)
    is_compiled = _is_compiled_call(*[t for t in tensors if t is not None], *operands)
    operator = getattr(_ops, f"_compiled_{op}" if is_compiled else op).default
    return operator(*tensors, *numbers, codes, parameters, [reduced(t) for t in operands])


def _is_compiled_call(*tensors: Tensor) -> bool:
    """Whether the graph being traced will only ever run as it is, and on plain tensors."""
    return (
        torch.compiler.is_dynamo_compiling()
        and not is_exporting()
        and not in_forward_ad()
        and all(type(tensor) in (Tensor, Parameter) for tensor in tensors)
    )


def _must_write_by_copying(*tensors: Tensor) -> bool:
    return torch.compiler.is_compiling() or any(map(is_partial, tensors))


def _check_call(op: str, input: object, inplace: bool, out: object) -> None:
    if not is_tensor(input):
        raise TypeError(f"{op}: input must be a tensor, got {describe(input)}")
    if out is None:
        return
    if not is_tensor(out):
        raise TypeError(f"{op}: out must be a tensor or None, got {describe(out)}")
    if inplace:
        raise ValueError(f"{op}: inplace=True and out exclude each other, got both")


def _write_by_copying(
    op: str,
    functional: Callable[..., Tensor],
    input: Tensor,
    tensors: list[Tensor],
    out: Tensor | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Writes `functional(*tensors)` to `out`, or else to `input`.

    Dynamo refuses a non-contiguous `out=`, and a `Partial` input is not the tensor that the chain
    reads. So such a write is `copy_`. That would broadcast, cast and differentiate, so the
    operator's refusals are repeated here.
    """
    tensors = [reduced(tensor) for tensor in tensors]
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    dtype = input.dtype if dtype is None else dtype
    training = training and dtype.is_floating_point
    role, destination = ("input", input) if out is None else ("out", out)
    if destination.dtype != dtype:
        whose = "input" if dtype == input.dtype else "result"
        raise TypeError(
            f"{op}: {role} must have the {whose}'s dtype {dtype}, got {destination.dtype}"
        )
    if out is None:
        _check_not_expanded(op, "input", input)
        # An exported program may be trained later.
        if training or is_exporting():
            # Backward needs the values from before the write, and any operand may alias the input.
            # Flipping no dimension is a copy that Inductor keeps. It would drop a `clone`, and save
            # the graph input that is about to be overwritten.
            # In PyTorch 2.11, a DTensor cannot be flipped.
            is_traced = torch.compiler.is_compiling()
            tensors = [tensor.flip(()) if is_traced else tensor.clone() for tensor in tensors]
        result = functional(*tensors)
        if is_exporting() and dtype.is_floating_point:
            # Decomposing turns `copy_` into an operator that has no derivative. Adding to -0.0
            # changes no value, not even the sign of a zero.
            return input.fill_(-0.0).add_(result)
        return input.copy_(result)

    if out.device != input.device:
        raise ValueError(
            f"{op}: out must be on the input's device {input.device}, got {out.device}"
        )
    if out.shape != input.shape:
        raise ValueError(
            f"{op}: out must have the input's shape {list(input.shape)}, got {list(out.shape)}"
        )
    _check_not_expanded(op, "out", out)
    if training or (torch.is_grad_enabled() and out.requires_grad):
        raise RuntimeError(
            f"{op}: out= does not support autograd, got a tensor that needs a gradient"
        )
    return out.copy_(functional(*tensors))


def _check_not_expanded(op: str, role: str, tensor: Tensor) -> None:
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if stride == 0 and size > 1 and tensor.numel() > 0:
            raise ValueError(
                f"{op}: {role} is written, so no two of its elements may share an address, "
                f"got shape {list(tensor.shape)} with strides {list(tensor.stride())}"
            )
