"""The worst error of each activation and its gradient against float64, in units in the last place.

[The accuracy page](../docs/accuracy.md#method) says what each column counts.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_postops as tp
from benchmarks.harness.results import OURS, Row
from benchmarks.harness.subject import Case, Settings, Subject
from torch_postops import steps

Function = Callable[[Tensor], Tensor]

# PyTorch's own forms of GELU cancel for negative arguments, even in float64.
ACTIVATIONS: dict[str, tuple[steps.Step, Function]] = {
    "relu": (steps.relu(), F.relu),
    "relu6": (steps.relu6(), F.relu6),
    "hardtanh": (steps.hardtanh(), F.hardtanh),
    "clamp(-2, 1.5)": (steps.clamp(-2, 1.5), partial(F.hardtanh, min_val=-2, max_val=1.5)),
    "abs": (steps.abs(), torch.abs),
    "leaky_relu": (steps.leaky_relu(), F.leaky_relu),
    "hardsigmoid": (steps.hardsigmoid(), lambda x: F.hardtanh(x, -3, 3) / 6 + 0.5),
    "hardswish": (steps.hardswish(), F.hardswish),
    "square": (steps.square(), torch.square),
    "sqrt": (steps.sqrt(), torch.sqrt),
    "exp": (steps.exp(), torch.exp),
    "log": (steps.log(), torch.log),
    "tanh": (steps.tanh(), torch.tanh),
    "sigmoid": (steps.sigmoid(), torch.sigmoid),
    "elu": (steps.elu(), F.elu),
    "softplus": (steps.softplus(), F.softplus),
    "silu": (steps.silu(), F.silu),
    "swish(1.75)": (steps.swish(1.75), lambda x: x * torch.sigmoid(1.75 * x)),
    "mish": (steps.mish(), F.mish),
    "gelu": (steps.gelu(), lambda x: x * torch.erfc(-x / math.sqrt(2)) / 2),
    "gelu('tanh')": (
        steps.gelu("tanh"),
        lambda x: x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    ),
}
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
STRIDE = 251  # With 1, every float32 is tried.
# Below this, float32 intermediates underflow, and only the absolute error is counted.
NEGLIGIBLE = 2.0**-90
CHUNK = 1 << 16  # Keeps the float64 temporaries in the cache.


def finite_values(dtype: torch.dtype, stride: int) -> Iterator[Tensor]:
    """Every 16-bit value, or every `stride`-th bit pattern of float32."""
    half = 1 << (8 * dtype.itemsize - 1)
    bits, step = (torch.int32, stride) if dtype == torch.float32 else (torch.int16, 1)
    for begin in range(-half, half, CHUNK * step):
        x = torch.arange(begin, min(begin + CHUNK * step, half), step).to(bits).view(dtype)
        x = x[x.isfinite()]
        if len(x) > 0:
            yield x


def value_and_gradient(function: Function, x: Tensor) -> tuple[Tensor, Tensor]:
    y = function(x.requires_grad_())
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y))[0]


def worst_error(found: Tensor, exact: Tensor, floor: float) -> float:
    """In units in the last place of the exact value, or of `floor` where that is larger."""
    info = torch.finfo(found.dtype)
    # An infinity counts as the number that follows the largest.
    beyond = 2.0 ** math.frexp(info.max)[1]
    found, exact = (t.double().clamp(-beyond, beyond) for t in (found, exact))
    # The exponent's bits alone are the power of two below.
    binade = exact.abs().clamp_(floor, info.max).view(torch.int64) & 0x7FF << 52
    errors = ((found - exact).abs_() / binade.view(torch.float64)).nan_to_num_(math.inf, math.inf)
    return errors.masked_fill_(found.isnan() & exact.isnan(), 0).max().item() / info.eps


@dataclass(frozen=True, kw_only=True)
class Errors(Case):
    step: steps.Step
    reference: Function

    def measure(self, settings: Settings, row: Row) -> None:
        worst: dict[str, float] = {}
        for name, dtype in DTYPES.items():
            for x in finite_values(dtype, STRIDE * settings.shrink**2):
                for column, error in self._errors(x, settings.tensor_device).items():
                    worst[f"{name} {column}"] = max(error, worst.get(f"{name} {column}", 0))
        row.add(OURS, **worst)

    def _errors(self, x: Tensor, device: str) -> dict[str, float]:
        exact, exact_grad = value_and_gradient(self.reference, x.double())
        found = value_and_gradient(lambda x: tp.fused_postops(x, [self.step]), x.to(device))
        y, grad = (t.cpu() for t in found)
        errors = {"value": worst_error(y, exact, max(torch.finfo(x.dtype).tiny, NEGLIGIBLE))}
        if x.dtype == torch.float32:
            errors["scaled"] = worst_error(y, exact, 1)
        return errors | {"grad": worst_error(grad, exact_grad, 1)}


def cases(settings: Settings) -> list[Errors]:
    return [Errors(f"`{x}`", step=step, reference=f) for x, (step, f) in ACTIVATIONS.items()]


SUBJECT = Subject(__doc__, cases)
