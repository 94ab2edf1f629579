"""Checks an output and its gradients against eager's, tensor by tensor.

Errors are norms. A normalisation's rounding can move a value across a kink, which changes that
element's gradient altogether, so a comparison of single elements would fail on a correct result.
"""

import contextlib
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor, nn

OUTPUT_TOLERANCE = 1e-3
GRADIENT_TOLERANCE = 1e-2
# This is for 16-bit gradients beside eager's own. Other dropout masks would move each by a third.
SAME_MASKS_TOLERANCE = 0.05
# Through dozens of batch norms and ReLUs, eager's own two layouts differ by 5% in a gradient.
_BATCH_NORM_TOLERANCE = 0.15
_PEER_TOLERANCE = 0.03
# A correct result may be this many times as far from the reference as another correct one.
_NOISE_FACTOR = 3
# Of the typical gradient. Some are rounding alone, such as that of a bias before a batch norm.
_NEGLIGIBLE = 0.1


def exact_convolutions(enabled: bool = True) -> contextlib.AbstractContextManager:
    """By default cuDNN rounds float32 to TF32, which would not pass the checks."""
    if not enabled:
        return contextlib.nullcontext()
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def gradient_tolerance(model: nn.Module) -> float:
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    return _BATCH_NORM_TOLERANCE if has_batch_norm else GRADIENT_TOLERANCE


def check_output(actual: Tensor, expected: Tensor) -> None:
    """This is the loose check of a peer that draws other masks, or rounds in other places."""
    (error,) = errors([actual], [expected])
    if not error <= _PEER_TOLERANCE:
        raise AssertionError(f"the output is off by {error:.2g}, above {_PEER_TOLERANCE}")


def check_agreement(
    actual: Sequence[Tensor],
    expected: Sequence[Tensor],
    rounded: Sequence[Tensor] | None = None,
    gradient_tolerance: float = GRADIENT_TOLERANCE,
) -> None:
    """Each is an output, then any gradients. `rounded` is eager's own in `actual`'s precision."""
    noise = errors(rounded, expected) if rounded else [0.0] * len(expected)
    for index, error in enumerate(errors(actual, expected)):
        tolerance = gradient_tolerance if index else OUTPUT_TOLERANCE
        tolerance += _NOISE_FACTOR * noise[index]
        if not error <= tolerance:  # A NaN fails too, and so does a signal that has died out.
            what = f"gradient {index}" if index else "the output"
            raise AssertionError(f"{what} is off by {error:.2g}, above {tolerance:.2g}")


@torch.no_grad()
def errors(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    sizes = [_root_mean_square(tensor) for tensor in expected]
    floor = _NEGLIGIBLE * statistics.median_low(sizes[1:] or sizes)
    scales = [sizes[0], *(max(size, floor) for size in sizes[1:])]
    found = []
    for got, want, scale in zip(actual, expected, scales, strict=True):
        if got.shape != want.shape:
            raise AssertionError(f"a result has shape {got.shape}, not {want.shape}")
        found.append(float(_root_mean_square(got - want) / scale))
    return found


def _root_mean_square(tensor: Tensor) -> Tensor:
    return tensor.double().square().mean().sqrt()
