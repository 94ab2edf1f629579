"""Elementwise chains by hand, with the steps made inside the call.

A size counts elements, and is of NCHW images or of a matrix unless marked. The residual chain is a
bias, leaky ReLU, add and PReLU. StyleGAN's is a bias, leaky ReLU, gain and clamp. Inductor runs on
only some rows, since each takes it seconds to compile, and it cannot run a gradient penalty. `copy`
copies the input, which shows what the memory allows. A chain with a second input moves half as much
again, and one with a backward pass two and a half times as much.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_postops as tp
from benchmarks.harness.contest import COPY
from benchmarks.harness.functions import Function, Functions, by_inductor, noise, trained
from benchmarks.harness.subject import Settings, Subject
from torch_postops import steps

K, M = 1 << 10, 1 << 20
SLOPE, GAIN = 0.2, math.sqrt(2)
BOUND = 6.0  # The data reach this, so that the check covers the clamp.

# The shape of one item of the batch. Small planes and few channels both make short inner runs.
LAYOUTS = {
    "": (64, 64, 64),
    "channels-last": (64, 64, 64),
    "7 x 7 planes": (256, 7, 7),
    "3 channels, channels-last": (3, 224, 224),
    "batch of 1": (64, 65536, 64),
    "batch of 2": (64, 32768, 64),
}
OPERANDS = {
    "channel": lambda shape: shape[1:2],
    "gate": lambda shape: (*shape[:2], 1, 1),
    "modulation": lambda shape: (shape[0], 1, shape[-1]),
}


class Chain(NamedTuple):
    work: str
    ours: Function
    plain: Function
    operands: tuple[str, ...] = ()  # Each is a key of OPERANDS, or "full" if it is like the input.
    item: tuple[int, ...] | None = None  # the shape of one item, if the input is not images
    trains: bool = False


def _biased(bias: Tensor) -> list[steps.Step]:
    return [steps.add(bias, dim=1), steps.leaky_relu(SLOPE)]


def _plain_biased(x: Tensor, bias: Tensor) -> Tensor:
    return F.leaky_relu(x + bias.view(-1, 1, 1), SLOPE)


def _penalty(chain: Function, x: Tensor, bias: Tensor, incoming: Tensor) -> Tensor:
    """A piecewise-linear chain passes the penalty on through the incoming gradient alone."""
    x, incoming = x.detach().requires_grad_(), incoming.detach().requires_grad_()
    (slope,) = torch.autograd.grad(chain(x, bias), x, incoming, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), incoming)[0]


RELU = Chain("ReLU", lambda x: tp.relu(x), lambda x: F.relu(x))
LEAKY = Chain("Leaky ReLU", lambda x: tp.leaky_relu(x, SLOPE), lambda x: F.leaky_relu(x, SLOPE))
RESIDUAL = Chain(
    "The residual chain",
    lambda x, b, skip, w: tp.fused_postops(x, [*_biased(b), steps.add(skip), steps.prelu(w)]),
    lambda x, b, skip, w: F.prelu(_plain_biased(x, b) + skip, w),
    ("channel", "full", "channel"),
)
STYLEGAN = Chain(
    "StyleGAN's chain",
    lambda x, b: tp.fused_postops(x, [*_biased(b), steps.mul(GAIN), steps.clamp(-BOUND, BOUND)]),
    lambda x, b: (_plain_biased(x, b) * GAIN).clamp(-BOUND, BOUND),
    ("channel",),
)
GELU = Chain(
    "Bias, tanh GELU",
    lambda x, b: tp.fused_postops(x, [steps.add(b), steps.gelu("tanh")]),
    lambda x, b: F.gelu(x + b, approximate="tanh"),
    ("channel",),
    item=(1024,),
)
SWIGLU = Chain(
    "SiLU, multiply",
    lambda x, up: tp.fused_postops(x, [steps.silu(), steps.mul(up)]),
    lambda x, up: F.silu(x) * up,
    ("full",),
    item=(1024,),
)
TRAINED_SKIP = Chain(
    "Bias, leaky ReLU, add; with backward",
    lambda x, b, skip: tp.fused_postops(x, [*_biased(b), steps.add(skip)]),
    lambda x, b, skip: _plain_biased(x, b) + skip,
    ("channel", "full"),
    trains=True,
)
TRAINED_GELU = GELU._replace(work="Bias, tanh GELU; with backward", trains=True)
TRAINED_GATE = Chain(
    "Gate, ReLU; with backward",
    lambda x, gate: tp.fused_postops(x, [steps.mul(gate), steps.relu()]),
    lambda x, gate: F.relu(x * gate),
    ("gate",),
    trains=True,
)
TRAINED_MODULATION = Chain(
    "Scale, shift by sequence; with backward",
    lambda x, scale, shift: tp.fused_postops(x, [steps.mul(scale), steps.add(shift)]),
    lambda x, scale, shift: x * scale + shift,
    ("modulation", "modulation"),
    item=(256, 1024),
    trains=True,
)
PENALTY = Chain(
    "A gradient penalty through StyleGAN's chain",
    partial(_penalty, STYLEGAN.ours),
    partial(_penalty, STYLEGAN.plain),
    ("channel", "full"),
)


def _tensors(chain: Chain, size: int, layout: str, dtype: torch.dtype, shrink: int) -> list[Tensor]:
    size, item = max(size // shrink**3, K), chain.item or LAYOUTS[layout]
    if len(item) == 3 and size < math.prod(item):
        item = (64, 32, 32) if size >= 64 * K else (16, 8, 8)
    shape = (max(round(size / math.prod(item)), 1), *item)
    full = partial(noise, shape, dtype, "channels-last" in layout)
    operands = [
        full() if kind == "full" else torch.rand(OPERANDS[kind](shape), dtype=dtype) * 2 - 1
        for kind in chain.operands
    ]
    return trained([full(), *operands], chain.trains)


def _copy(x: Tensor, *operands: Tensor) -> Callable[[], Tensor]:
    return partial(torch.empty_like(x).copy_, x.detach())


def _case(
    chain: Chain,
    size: int,
    layout: str = "",
    dtype: torch.dtype = torch.float32,
    inductor: bool = False,
) -> Functions:
    # A smaller copy would measure the launch or the cache, and not the memory.
    peers = {COPY: _copy} if size >= 16 * M else {}
    peers |= {"Inductor": by_inductor(chain.plain)} if inductor else {}
    name = [f"{size // M}M" if size >= M else f"{size // K}K", layout]
    name.append("" if dtype == torch.float32 else str(dtype).removeprefix("torch."))
    return Functions(
        chain.work,
        ", ".join(filter(None, name)),
        make=partial(_tensors, chain, size, layout, dtype),
        eager=chain.plain,
        ours=chain.ours,
        peers=peers,
    )


def _on_cpu() -> Iterator[Functions]:
    for chain in (RELU, RESIDUAL, STYLEGAN, GELU, SWIGLU, TRAINED_SKIP, TRAINED_GELU):
        yield from (_case(chain, size, inductor=size == M) for size in (K, 64 * K, M, 32 * M))
    yield from (_case(RESIDUAL, M, layout) for layout in list(LAYOUTS)[1:4])
    yield _case(RESIDUAL, M, dtype=torch.bfloat16)
    yield _case(PENALTY, M)


def _on_gpu() -> Iterator[Functions]:
    case, large = partial(_case, dtype=torch.bfloat16), 256 * M
    for chain in (RELU, LEAKY, RESIDUAL, STYLEGAN, TRAINED_SKIP):
        for size in (K, 64 * K, M, 16 * M, large):
            yield case(chain, size, inductor=size >= (16 * M if chain.trains else large))
        for layout in list(LAYOUTS)[1 : 6 if chain.trains else 4] if chain.operands else ():
            inductor = layout == "channels-last" or layout.startswith("batch")
            yield case(chain, large, layout, inductor=inductor)
    for chain in (GELU, SWIGLU, TRAINED_GELU, TRAINED_MODULATION):
        yield case(chain, large, inductor=True)
    yield from (case(TRAINED_GATE, large, layout, inductor=True) for layout in list(LAYOUTS)[:3])


def cases(settings: Settings) -> Iterator[Functions]:
    return _on_cpu() if settings.device == "cpu" else _on_gpu()


SUBJECT = Subject(__doc__, cases, unit="µs")
