"""Compare each activation and its gradient with float64, and print the worst errors."""

import argparse
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_postops as tp
from benchmarks import machine
from benchmarks.report import machine_line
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
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
HEADINGS = ("f32 value", "f32 scaled", "f32 grad", "f16 value", "f16 grad")
HEADINGS += ("bf16 value", "bf16 grad")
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


def measure(name: str, device: str, stride: int) -> list[float]:
    step, reference = ACTIVATIONS[name]
    row = []
    for dtype in DTYPES:
        errors = []
        for x in finite_values(dtype, stride):
            exact, exact_grad = value_and_gradient(reference, x.double())
            found = value_and_gradient(lambda x: tp.fused_postops(x, [step]), x.to(device))
            y, grad = (t.cpu() for t in found)
            errors.append([worst_error(y, exact, max(torch.finfo(dtype).tiny, NEGLIGIBLE))])
            if dtype == torch.float32:
                errors[-1].append(worst_error(y, exact, 1))
            errors[-1].append(worst_error(grad, exact_grad, 1))
        row += map(max, zip(*errors, strict=True))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--stride", type=int, default=251, help="1 takes every float32")
    parser.add_argument("--step", nargs="+", choices=ACTIVATIONS, default=list(ACTIVATIONS))
    args = parser.parse_args()
    print(machine_line(machine.describe(args.device)), end="\n\n")
    print(f"| Step | {' | '.join(HEADINGS)} |\n|---|{'--:|' * len(HEADINGS)}")
    for name in args.step:
        row = measure(name, args.device, args.stride)
        cells = (f"{error:.2f}" if error < 100 else f"{error:.0e}" for error in row)
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
