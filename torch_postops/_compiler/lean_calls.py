"""Finds PyTorch's operators that have a form of ours with the same arguments.

Most of those keep less (csrc/call/lean_operators.h). Some linear layers are faster on a GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops._compiler.analysis.values import is_small
from torch_postops._compiler.graph.calls import (
    example,
    is_dense_example,
    on_gpu,
    read_call,
    same_sizes,
)
from torch_postops._extension import _C

LeanCall = tuple[Callable[..., Any], tuple[Any, ...]]


def lean_call_for(node: Node) -> LeanCall | None:
    """The function, and its arguments."""
    call, result = read_call(node), example(node)
    if call is None or call.name not in _FORMS or node.op != "call_function":
        return None
    if not (is_dense_example(result) and result.requires_grad):
        return None
    try:
        return _FORMS[call.name](*call.args, **call.kwargs)
    except TypeError:
        return None


def is_unaligned_linear(node: Node) -> bool:
    """Whether it is a linear layer whose number of outputs makes a GPU slow."""
    call, tensor = read_call(node), example(node)
    if call is None or call.name != "linear" or not on_gpu(tensor) or tensor.itemsize != 2:
        return False
    return not same_sizes([tensor.shape[-1] % 8], [0])


def aligned_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """csrc/product/aligned.h explains it."""
    result = _C.aligned_linear(input, weight, bias)
    return torch.nn.functional.linear(input, weight, bias) if result is None else result


def _max_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> LeanCall | None:
    options = kernel_size, stride or kernel_size, padding, dilation
    *pairs, dilation = ([*x] if isinstance(x, (list, tuple)) else [x, x] for x in options)
    is_constant = type(ceil_mode) is bool and all(type(n) is int for x in pairs for n in x)
    if dilation != [1, 1] or not is_constant or is_small(input):
        return None
    return _C.lean_max_pool2d, (input, *pairs, ceil_mode)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> LeanCall | None:
    if on_gpu(example(query)) or dropout_p == 0:
        return None
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    return _C.lean_attention, arguments


_FORMS: dict[str, Callable[..., LeanCall | None]] = {
    "max_pool2d": _max_pool2d,
    "scaled_dot_product_attention": _attention,
}
