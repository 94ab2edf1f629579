"""Products with a chain attached.

Our CPU kernels run the chain inside the products that they take. For any other, PyTorch multiplies,
and one pass adds the bias and the chain.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from torch_postops import steps
from torch_postops._compat import pytorch
from torch_postops._extension import _C
from torch_postops._functional import integer_products, lowering
from torch_postops._functional.dead_buffers import destination_in
from torch_postops._functional.lowering import Entry, PostOps
from torch_postops._functional.product_call import Form
from torch_postops._operators import quantization
from torch_postops._operators.encoding import describe, is_tensor
from torch_postops.steps import Step


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, post_ops: PostOps = ()
) -> Tensor:
    """`torch.nn.functional.linear`, then `post_ops` as in `fused_postops`.

    The bias and the chain run inside the product, or as one pass that overwrites it. Under
    autocast, the product and so the result have autocast's dtype.

    With a chain that starts with `steps.dequantize`, the input and the weight are int8, the bias is
    int32, and their sum is exact in int32.

    Example:
        >>> y = linear(x, weight, bias, post_ops=[steps.gelu(), steps.add(skip)])
    """
    if (
        result := _as_head("linear", post_ops, Form.LINEAR, input, weight, bias, 1, 0, 1, 1)
    ) is not None:
        return result
    entries = _checked_call("linear", bias, post_ops)
    if quantization.starts_with_dequantize(entries):
        if (traced := _traced_with_chain(linear, entries, input, weight, bias)) is not None:
            return traced
        sums = integer_products.linear(input, weight, bias)
        return _finish("linear", sums, None, None, entries)
    if (traced := _traced_with_bias(linear, input, weight, bias)) is not None:
        return _finish("linear", traced, None, None, entries)
    early, bias = _split_bias(input, weight, bias)
    product = F.linear(input, weight, early)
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
    options: tuple[Any, ...] = (stride, padding, dilation, groups)
    if (
        result := _as_head("conv2d", post_ops, Form.CONV2D, input, weight, bias, *options)
    ) is not None:
        return result
    entries = _checked_call("conv2d", bias, post_ops)
    if quantization.starts_with_dequantize(entries) and isinstance(input, Tensor):
        _check_wide_enough(input)
    if (traced := _traced_with_bias(conv2d, input, weight, bias, *options)) is not None:
        return _finish("conv2d", traced, None, None, entries)
    # The step would broadcast a single element, which PyTorch refuses.
    if isinstance(bias, Tensor) and isinstance(weight, Tensor) and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"conv2d: bias must have shape [{weight.shape[0]}], one element for each output "
            f"channel, got {list(bias.shape)}"
        )
    early, bias = _split_bias(input, weight, bias)
    return _finish("conv2d", F.conv2d(input, weight, early, *options), bias, -3, entries)


def _as_head(op: str, post_ops: Any, *product: Any) -> Tensor | None:
    """`product` has the members of a `Product`. None leaves the call to the general path."""
    if is_dynamo_compiling():
        return None
    try:
        result = _C.run_head(_C.PRODUCT, post_ops, *product)
    except (TypeError, ValueError) as error:
        lowering.reword(error, op, post_ops)
        raise
    if result is not NotImplemented:
        return result
    # Python must first lower some chains, or draw their masks. Those follow the product.
    entries = _checked_call(op, product[3], post_ops)
    if quantization.starts_with_dequantize(entries):
        return None
    result = _C.run_head(_C.PRODUCT, (), *product)
    return None if result is NotImplemented else _finish(op, result, None, None, entries)


def _checked_call(op: str, bias: object, post_ops: PostOps) -> Sequence[Entry]:
    if bias is not None and not is_tensor(bias):
        raise TypeError(f"{op}: bias must be a tensor or None, got {describe(bias)}")
    return lowering.checked(op, post_ops)


def _check_wide_enough(input: Tensor) -> None:
    if input.dtype != torch.int32:
        raise TypeError(
            f"conv2d: before dequantize, input must be torch.int32, since PyTorch sums in the "
            f"input's dtype, got {input.dtype}; only linear takes int8"
        )


def _traced_with_bias(function: Callable[..., Tensor], *args: Any) -> Any:
    """A symbolic trace knows no dtypes, so the product and its bias stay one call in it."""
    return None if args[2] is None else lowering.as_one_traced_call(function, *args)


def _traced_with_chain(
    function: Callable[..., Tensor], entries: Sequence[Entry], *args: Any
) -> Tensor | None:
    """No public function gives an int8 product's sums, so a symbolic trace gets the whole call."""
    if (tracer := next((x.tracer for x in args if isinstance(x, Proxy)), None)) is None:
        return None
    chain = (
        s for entry in entries for s in ([entry] if isinstance(entry, Step) else entry._steps())
    )
    fields = ((s._code, s._first, s._second, s._dim, s._saturate) for s in chain)
    post_ops = [tracer.create_proxy("call_function", Step, each, {}) for each in fields]
    return cast(
        Tensor, tracer.create_proxy("call_function", function, args, {"post_ops": post_ops})
    )


def _split_bias(
    input: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The part that PyTorch must add before it rounds a product to 16 bits, and our pass's part."""
    if bias is None or not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        return None, bias
    lowered = pytorch.autocast_dtype(input.device.type)
    casts = lowered is not None and torch.float64 not in (input.dtype, weight.dtype)
    dtype: Any = lowered if casts else input.dtype
    if dtype not in (torch.float16, torch.bfloat16) or not _lies_over_product(bias, input, weight):
        return None, bias
    if bias.dtype == dtype or (casts and bias.dtype != torch.float64):
        return bias, None
    # PyTorch takes no wider bias, so it gets as much of it as the product's dtype holds.
    rounded = bias.detach().to(dtype).nan_to_num(0, 0, 0)
    return rounded, bias - rounded.to(bias.dtype)


def _lies_over_product(bias: Tensor, input: Tensor, weight: Tensor) -> bool:
    """If not, the chain's own check words the refusal."""
    if not bias.is_floating_point() or bias.device != input.device or weight.dim() < 2:
        return False
    shape = (*input.shape[:-1], weight.shape[0])
    pairs = zip(reversed(bias.shape), reversed(shape), strict=False)
    return bias.dim() <= len(shape) and all(size == 1 or size == whole for size, whole in pairs)


def _finish(
    op: str, product: Tensor, bias: Tensor | None, dim: int | None, entries: Sequence[Entry]
) -> Tensor:
    if bias is None and len(entries) == 0:
        return product
    is_small = bias is not None and (bias.dim() < product.dim() or 1 in bias.shape)
    if bias is not None and is_small and entries and torch.is_grad_enabled():
        # Backward may add it again, and the program is free to change it first.
        bias = bias.clone()
    add_bias = None if bias is None else steps.add(bias, dim=dim)
    destination = destination_in(product, entries, bias)
    if destination is None:
        return lowering.run(op, product, entries, False, None, add_bias)
    return lowering.run(op, destination, entries, True, None, add_bias)
