"""The public functions.

Each tries the library's direct entry first, since `torch.ops` costs more than the arithmetic on a
small tensor. Dynamo cannot see into that entry, so it always takes the general path.
"""

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_postops._extension import _C
from torch_postops._functional import lowering
from torch_postops._functional.lowering import PostOps
from torch_postops._operators import dispatch


def relu(input: Tensor, inplace: bool = False, *, out: Tensor | None = None) -> Tensor:
    """`max(input, 0)`, with the bits of `torch.relu`.

    The sign of `relu(-0.0)` is promised to match on x86 CPUs only. `inplace` and `out` are as in
    `fused_postops`.
    """
    if not is_dynamo_compiling():
        result = _C.relu(input, inplace, out)
        if result is not NotImplemented:
            return result
    return dispatch.relu(input, inplace, out)


def leaky_relu(
    input: Tensor, negative_slope: float = 0.01, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """`input` where it is positive and `negative_slope * input` elsewhere, with PyTorch's bits.

    Trains in place with any slope. `inplace` and `out` are as in `fused_postops`.
    """
    if not is_dynamo_compiling():
        result = _C.leaky_relu(input, negative_slope, inplace, out)
        if result is not NotImplemented:
            return result
    return dispatch.leaky_relu(input, negative_slope, inplace, out)


def fused_postops(
    input: Tensor, post_ops: PostOps, inplace: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """Runs a chain of elementwise steps over `input`, in one pass forward and one backward.

    A floating chain runs in float32 (float64 for float64) and rounds once, at the end.

    Args:
        input: A floating or integer tensor, with any shape and strides.
        post_ops: Up to 32 steps from `torch_postops.steps` or post-ops from `torch_postops.arm`,
            or an `arm.PostOpList`. An empty chain copies.
        inplace: Write the result to `input`. Gradients still flow.
        out: Write the result here. It has the input's shape and the result's dtype, and may
            overlap the input or any operand. No tensor of the call may need a gradient.

    Returns:
        The tensor written, or a new one like `torch.empty_like(input)`.

    Example:
        >>> y = fused_postops(x, [steps.add(bias, dim=1), steps.leaky_relu(0.2), steps.add(skip)])
    """
    if not is_dynamo_compiling():
        result = _C.fused_postops(input, post_ops, inplace, out)
        if result is not NotImplemented:
            return result
    entries = lowering.checked("fused_postops", post_ops)
    return lowering.run("fused_postops", input, entries, inplace, out)
