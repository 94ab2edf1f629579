"""Gives PyTorch's CPU operators what its CUDA ones have: their autocast rules, their layouts, what
they keep for backward, and their demands on dtypes.

Attention is the one whose values differ. The CPU's fused kernel, which keeps what CUDA's does, has
no dropout, so its dropout is left out.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

# Those of CUDA autocast's float32 operators that models use, and that the CPU's leaves alone.
FLOAT32_UNDER_AUTOCAST = (
    *("layer_norm", "group_norm", "rms_norm", "exp", "log", "rsqrt", "reciprocal", "softplus"),
    *("pow.Tensor_Scalar", "softmax.int", "log_softmax.int", "sum", "sum.dim_IntList"),
    *("upsample_nearest2d", "upsample_bilinear2d"),
)

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


@contextlib.contextmanager
def like_cuda() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            _register(library)
        yield


def _register(library: torch.library.Library) -> None:
    for name in FLOAT32_UNDER_AUTOCAST:
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA"):
            library.impl(name, _in_float32(name), "AutocastCPU")
    for name, function in COMPOSITES.items():
        for key in ("AutogradCPU", "CPU"):
            library.impl(name, function, key)
    for name, function in [
        ("native_batch_norm_backward", _batch_norm_backward),
        ("native_layer_norm_backward", _layer_norm_backward),
        ("_fused_rms_norm", _rms_norm),
        ("_fused_rms_norm_backward", _rms_norm_backward),
    ]:
        library.impl(name, _without_temporaries(function), "CPU")
    library.impl("addmm.dtype_out", _addmm_in_float32, "CPU")


_other_thread = ThreadPoolExecutor(1)


def _without_temporaries(function: Callable[..., Any]) -> Callable[..., Any]:
    """A GPU's kernel has none, and the profiler does not see what another thread allocates."""

    def run(*arguments: Any) -> tuple[Tensor | None, ...]:
        results: list[Tensor | None] = []
        _other_thread.submit(lambda: results.extend(torch.no_grad()(function)(*arguments))).result()
        copies = tuple(tree_map_only(Tensor, Tensor.clone, results))
        _other_thread.submit(results.clear).result()
        return copies

    return run


def _in_float32(name: str) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(aten, packet), overload or "default")

    def widened(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    def run(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            args, kwargs = tree_map_only(Tensor, widened, (args, kwargs))
            return operator(*args, **kwargs)

    return run


def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    if train and 0 < p < 1:
        return aten.native_dropout(input, p, train)[0]
    return aten.dropout.default.decompose(input, p, train)


def _group_norm(input: Tensor, *arguments: Any) -> Tensor:
    return aten.group_norm.default.decompose(input.contiguous(), *arguments)


def _attention(*arguments: Any, **keywords: Any) -> Tensor:
    without_dropout = [*arguments[:4], 0.0, *arguments[5:]] if len(arguments) > 4 else arguments
    return aten.scaled_dot_product_attention.default.decompose(*without_dropout, **keywords)


# These only call other operators.
COMPOSITES: dict[str, Callable[..., Tensor]] = {
    "dropout": _dropout,
    "group_norm": _group_norm,
    "scaled_dot_product_attention": _attention,
}


def _addmm_in_float32(
    input: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype, *, out: Tensor, **factors: Any
) -> Tensor:
    _require(left.dtype == right.dtype and input.dtype == out.dtype == dtype == torch.float32)
    return torch.addmm(input, left.float(), right.float(), out=out, **factors)


# The normalisations. These compute in float64, and refuse the dtypes that CUDA's would.


def _require(condition: bool) -> None:
    if not condition:
        raise TypeError("simulated grid: CUDA's operator does not take these dtypes")


def _computed(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _rms_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    _require(weight is None or weight.dtype == input.dtype)
    x, eps = input.double(), torch.finfo(_computed(input)).eps if eps is None else eps
    scale = (x.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    result = x * scale if weight is None else x * scale * weight
    return result.to(input.dtype).contiguous(), scale.to(_computed(input)).contiguous()


def _gradients(
    grad: Tensor,
    input: Tensor,
    statistics: tuple[Tensor | None, Tensor],
    weight: Tensor | None,
    dims: Sequence[int],
    parameter_dims: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The `statistics` and the `weight` broadcast. Each statistic is over the `dims`."""
    mean, scale = statistics
    _require(grad.dtype == input.dtype)
    g = grad.double()
    normalised = (input.double() - (0 if mean is None else mean)) * scale
    h = g if weight is None else g * weight
    passed = h - normalised * (h * normalised).mean(dims, keepdim=True)
    passed = passed if mean is None else passed - h.mean(dims, keepdim=True)
    dtype = input.dtype if weight is None else weight.dtype
    sums = [(t.sum(parameter_dims) if parameter_dims else t).to(dtype) for t in (g * normalised, g)]
    return (passed * scale).to(input.dtype), *sums


def _wanted(gradients: Sequence[Tensor], mask: Sequence[bool]) -> tuple[Tensor | None, ...]:
    return tuple(grad if wanted else None for grad, wanted in zip(gradients, mask, strict=False))


def _batch_norm_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    scale: Tensor,
    train: bool,
    eps: float,
    mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    shape, dims = [-1] + [1] * (input.dim() - 2), [0, *range(2, input.dim())]
    if not train:
        mean, scale = running_mean, (running_var.double() + eps).rsqrt()
    weights = None if weight is None else weight.view(shape)
    grads = _gradients(grad, input, (mean.view(shape), scale.view(shape)), weights, dims, dims)
    if not train:
        factor = scale if weight is None else scale * weight
        grads = ((grad * factor.view(shape)).to(input.dtype), *grads[1:])
    return _wanted(grads, mask)


def _row_gradients(
    grad: Tensor,
    input: Tensor,
    shape: Sequence[int],
    statistics: tuple[Tensor | None, Tensor],
    weight: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    outer = input.dim() - len(shape)
    dims = list(range(input.dim()))
    of_input, *others = _gradients(grad, input, statistics, weight, dims[outer:], dims[:outer])
    return of_input.contiguous(), *others


def _layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    _require(all(t is None or t.dtype == input.dtype for t in (weight, bias)))
    return _wanted(_row_gradients(grad, input, shape, (mean, scale), weight), mask)


def _rms_norm_backward(
    grad: Tensor,
    input: Tensor,
    shape: Sequence[int],
    scale: Tensor,
    weight: Tensor | None,
    mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    _require((weight is None or weight.dtype == input.dtype) and scale.dtype == _computed(input))
    return _wanted(_row_gradients(grad, input, shape, (None, scale), weight), mask)
