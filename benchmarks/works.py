"""The work that is timed: each chain, on our kernels and as a PyTorch user would write it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

import torch_postops as tp
from torch_postops import steps

SLOPE = 0.2
GAIN = math.sqrt(2)
BOUND = 6.0  # Low enough for the data to reach, so that the result check covers the clamp.

Chain = Callable[..., Tensor]


@dataclass(frozen=True)
class Work:
    ours: Chain
    plain: Chain
    # After the input: "channel" is 1-D along dimension 1, "full" is like the input, "gate" is
    # (N, C, 1, 1) and "modulation" is (B, 1, D).
    operands: tuple[Literal["channel", "full", "gate", "modulation"], ...] = ()
    # The fewest input-sized reads and writes that can do the job.
    passes: int = 2
    mode: Literal["forward", "out", "train", "penalty"] = "forward"
    input: Literal["images", "rows", "tokens"] = "images"


def relu(x: Tensor) -> Tensor:
    return tp.relu(x)


def plain_relu(x: Tensor) -> Tensor:
    return F.relu(x)


def leaky_relu(x: Tensor) -> Tensor:
    return tp.leaky_relu(x, SLOPE)


def plain_leaky_relu(x: Tensor) -> Tensor:
    return F.leaky_relu(x, SLOPE)


def residual(
    x: Tensor, bias: Tensor, skip: Tensor, slopes: Tensor, out: Tensor | None = None
) -> Tensor:
    chain = [steps.add(bias, dim=1), steps.leaky_relu(SLOPE), steps.add(skip), steps.prelu(slopes)]
    return tp.fused_postops(x, chain, out=out)


def plain_residual(x: Tensor, bias: Tensor, skip: Tensor, slopes: Tensor) -> Tensor:
    return F.prelu(F.leaky_relu(x + bias.view(-1, 1, 1), SLOPE) + skip, slopes)


def stylegan(x: Tensor, bias: Tensor) -> Tensor:
    chain = [
        steps.add(bias, dim=1),
        steps.leaky_relu(SLOPE),
        steps.mul(GAIN),
        steps.clamp(-BOUND, BOUND),
    ]
    return tp.fused_postops(x, chain)


def plain_stylegan(x: Tensor, bias: Tensor) -> Tensor:
    return (F.leaky_relu(x + bias.view(-1, 1, 1), SLOPE) * GAIN).clamp(-BOUND, BOUND)


def gelu_tanh(x: Tensor, bias: Tensor) -> Tensor:
    return tp.fused_postops(x, [steps.add(bias), steps.gelu("tanh")])


def plain_gelu_tanh(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias, approximate="tanh")


def gelu_erf(x: Tensor, bias: Tensor) -> Tensor:
    return tp.fused_postops(x, [steps.add(bias), steps.gelu()])


def plain_gelu_erf(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


def swiglu(x: Tensor, up: Tensor) -> Tensor:
    return tp.fused_postops(x, [steps.silu(), steps.mul(up)])


def plain_swiglu(x: Tensor, up: Tensor) -> Tensor:
    return F.silu(x) * up


def leaky_skip(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return tp.fused_postops(x, [steps.add(bias, dim=1), steps.leaky_relu(SLOPE), steps.add(skip)])


def plain_leaky_skip(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return F.leaky_relu(x + bias.view(-1, 1, 1), SLOPE) + skip


def gated(x: Tensor, gate: Tensor) -> Tensor:
    return tp.fused_postops(x, [steps.mul(gate), steps.relu()])


def plain_gated(x: Tensor, gate: Tensor) -> Tensor:
    return F.relu(x * gate)


def modulated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return tp.fused_postops(x, [steps.mul(scale), steps.add(shift)])


def plain_modulated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x * scale + shift


_RESIDUAL = Work(residual, plain_residual, ("channel", "full", "channel"), passes=3)
_STYLEGAN = Work(stylegan, plain_stylegan, ("channel",))
_GELU_TANH = Work(gelu_tanh, plain_gelu_tanh, ("channel",), input="rows")

WORKS = {
    "relu": Work(relu, plain_relu),
    "leaky_relu": Work(leaky_relu, plain_leaky_relu),
    "residual": _RESIDUAL,
    "stylegan": _STYLEGAN,
    "gelu_tanh": _GELU_TANH,
    "gelu_erf": Work(gelu_erf, plain_gelu_erf, ("channel",), input="rows"),
    "swiglu": Work(swiglu, plain_swiglu, ("full",), passes=3, input="rows"),
    "train": Work(leaky_skip, plain_leaky_skip, ("channel", "full"), passes=5, mode="train"),
    "train_gelu": replace(_GELU_TANH, passes=5, mode="train"),
    "train_gate": Work(gated, plain_gated, ("gate",), passes=5, mode="train"),
    "train_modulation": Work(
        modulated, plain_modulated, ("modulation",) * 2, passes=5, mode="train", input="tokens"
    ),
    "penalty": replace(_STYLEGAN, passes=9, mode="penalty"),
    "residual_out": replace(_RESIDUAL, mode="out"),
}
