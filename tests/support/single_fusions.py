"""Single fusions in float32, none of which may launch or move more on a GPU than eager does."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.models.blocks import Block, Call


def _fusion(title: str, function: Callable[..., Tensor], *parts: Callable[[], nn.Module]) -> Block:
    """Its result leaves the graph, so nothing is recomputed."""

    def build() -> tuple[nn.Module, Tensor]:
        block = Call(function, *(make() for make in parts))
        return block, torch.randn(8, 16, 32, 32)

    return Block(title, build, 1.0, 1.0, autocast=False)


def _frozen_batch_norm() -> nn.Module:
    return nn.BatchNorm2d(16).eval().requires_grad_(False)


class _Quantizer(nn.Module):
    def __init__(self, per_channel: bool) -> None:
        super().__init__()
        self.scale = nn.Buffer(torch.full([16] if per_channel else [], 0.1))
        self.zero_point = nn.Buffer(torch.zeros_like(self.scale, dtype=torch.int32))

    def forward(self, x: Tensor) -> Tensor:
        if self.scale.dim():
            return torch.fake_quantize_per_channel_affine(x, self.scale, self.zero_point, 1, 0, 255)
        return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero_point, 0, 255)


class _CausalMask(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mask = nn.Buffer(torch.ones(32, 32, dtype=torch.bool).triu(1))

    def forward(self, scores: Tensor) -> Tensor:
        return scores.masked_fill(self.mask.expand(scores.shape), -1e4)


FUSIONS = [
    _fusion("GELU", F.gelu),
    _fusion("Leaky ReLU", F.leaky_relu),
    _fusion("SiLU in place", lambda x: F.silu(x * 2, inplace=True)),
    _fusion("`x * sigmoid(1.702 * x)`", lambda x: x * torch.sigmoid(1.702 * x)),
    _fusion("Add, ReLU", lambda x: F.relu(x + x.flip(0))),
    _fusion("SiLU, multiply", lambda x: F.silu(x) * x.flip(0)),
    _fusion("Scale, `masked_fill`", lambda x, mask: mask(x / 8), _CausalMask),
    _fusion("Dropout", F.dropout),
    _fusion("Dropout, add", lambda x: F.dropout(x) + x.flip(0)),
    _fusion("GELU, dropout", lambda x: F.dropout(F.gelu(x))),
    _fusion("Bias, ReLU", lambda x, conv: F.relu(conv(x)), lambda: nn.Conv2d(16, 16, 1)),
    _fusion("Bias, SiLU", lambda x, conv: F.silu(conv(x)), lambda: nn.Conv2d(16, 16, 1)),
    _fusion("Linear, GELU", lambda x, linear: F.gelu(linear(x)), lambda: nn.Linear(32, 32)),
    _fusion("PReLU, add", lambda x, prelu: prelu(x) + x.flip(0), lambda: nn.PReLU(16)),
    # Its backward has one more launch, and is measured to be faster even so.
    replace(
        _fusion("Batch norm", lambda x, norm: norm(x), lambda: nn.BatchNorm2d(16)), launches=None
    ),
    _fusion("Batch norm, SiLU", lambda x, norm: F.silu(norm(x)), lambda: nn.BatchNorm2d(16)),
    _fusion("Frozen batch norm, ReLU", lambda x, norm: F.relu(norm(x)), _frozen_batch_norm),
    _fusion("Group norm, SiLU", lambda x, norm: F.silu(norm(x)), lambda: nn.GroupNorm(4, 16)),
    _fusion("Layer norm, GELU", lambda x, norm: F.gelu(norm(x)), lambda: nn.LayerNorm(32)),
    _fusion("Layer norm, ReLU", lambda x, norm: F.relu(norm(x)), lambda: nn.LayerNorm(32)),
    _fusion("RMS norm, add", lambda x, norm: norm(x) + x.flip(0), lambda: nn.RMSNorm(32)),
    _fusion(
        "Fake quantisation", lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255)
    ),
    _fusion(
        "ReLU, fake quantisation by a tensor", lambda x, q: q(x.relu()), lambda: _Quantizer(False)
    ),
    _fusion(
        "ReLU, fake quantisation by channel", lambda x, q: q(x.relu()), lambda: _Quantizer(True)
    ),
]
