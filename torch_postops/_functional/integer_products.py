"""The exact int32 product of int8 matrices, by whichever of PyTorch's kernels is fast for it."""

import torch
from torch import Tensor

from torch_postops._compat import pytorch
from torch_postops._functional.lowering import PLAIN_TYPES, as_one_traced_call
from torch_postops._operators.encoding import describe

# So many products of two int8 add up to at most 2^24, which float32 holds exactly. Each factor fits
# bfloat16 too, so a lowered `float32_matmul_precision` changes nothing.
_EXACT_DEPTH = 1024

# cuBLAS refuses an int8 matrix whose address is no multiple of this.
_CUBLAS_ALIGNMENT = 4


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    traced: Tensor | None = as_one_traced_call(linear, input, weight, bias)
    if traced is not None:
        return traced
    _check(input, weight, bias)
    rows = input.flatten(0, -2) if input.dim() > 1 else input[None]
    if _has_integer_kernel(rows, weight):
        sums = pytorch.int8_matmul(_dense_and_aligned(rows), _dense_and_aligned(weight).t())
    else:
        sums = _in_float32(rows, weight)
    if bias is not None:
        sums = sums + bias if pytorch.in_func_transform() else sums.add_(bias)
    return sums.view(*input.shape[:-1], weight.shape[0])


def _has_integer_kernel(rows: Tensor, weight: Tensor) -> bool:
    if pytorch.is_exporting() or pytorch.in_func_transform():
        return False
    if type(rows) not in PLAIN_TYPES or type(weight) not in PLAIN_TYPES or weight.numel() == 0:
        return False
    if rows.is_cuda:  # These are the shapes that cuBLAS takes.
        return rows.shape[0] > 16 and weight.shape[0] % 8 == 0 and weight.shape[1] % 8 == 0
    # With one feature, PyTorch takes the transposed weight for an untransposed one.
    return rows.is_cpu and pytorch.CPU_MULTIPLIES_INT8 and weight.shape[1] > 1


def _dense_and_aligned(matrix: Tensor) -> Tensor:
    """The integer kernel believes even the stride of a dimension of size 1."""
    aligned: Tensor = torch.ops.torch_postops._aligned(matrix.contiguous().view(-1))
    return aligned.view(matrix.shape)


def _aligned(flat: Tensor) -> Tensor:
    # A compiler's stand-in has no address, and a storage is aligned.
    start = flat.data_ptr() if type(flat) in PLAIN_TYPES else flat.storage_offset()
    return flat.clone() if start % _CUBLAS_ALIGNMENT else flat


# As an operator, it sees the real tensor in a graph from Dynamo, which cannot ask for an address.
torch.library.define("torch_postops::_aligned", "(Tensor(a) flat) -> Tensor(a)")
torch.library.impl("torch_postops::_aligned", "CompositeImplicitAutograd", _aligned)


def _in_float32(rows: Tensor, weight: Tensor) -> Tensor:
    device = rows.device.type
    if pytorch.autocast_dtype(device) is not None:
        with torch.autocast(device, enabled=False):
            return _in_float32(rows, weight)
    pairs = zip(*(torch.split(matrix, _EXACT_DEPTH, 1) for matrix in (rows, weight)), strict=True)
    parts: list[Tensor] = [(x.float() @ w.float().t()).int() for x, w in pairs]
    return sum(parts[1:], parts[0])


def _check(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    rules = [("input", input, torch.int8), ("weight", weight, torch.int8)]
    for name, tensor, dtype in rules if bias is None else [*rules, ("bias", bias, torch.int32)]:
        if not isinstance(tensor, Tensor) or tensor.dtype != dtype:
            found = tensor.dtype if isinstance(tensor, Tensor) else describe(tensor)
            raise TypeError(f"linear: before dequantize, {name} must be {dtype}, got {found}")
    if input.dim() == 0 or weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
        raise ValueError(
            f"linear: weight must be a matrix with a column for each of the input's features, got "
            f"shapes {list(input.shape)} and {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"linear: bias must have shape [{weight.shape[0]}], got {list(bias.shape)}"
        )
