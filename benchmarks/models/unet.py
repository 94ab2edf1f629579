"""A small U-Net in plain PyTorch, with the blocks of a diffusion model: group norm and SiLU."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTHS = (32, 64, 128)
GROUPS = 8


def _norm_and_conv(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.GroupNorm(GROUPS, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(_norm_and_conv(inputs, outputs), _norm_and_conv(outputs, outputs))
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        levels = list(itertools.pairwise(WIDTHS))
        self.stem = nn.Sequential(
            nn.Conv2d(3, WIDTHS[0], 3, padding=1), Block(WIDTHS[0], WIDTHS[0])
        )
        self.down = nn.ModuleList(Block(narrow, wide) for narrow, wide in levels)
        self.up = nn.ModuleList(Block(wide + narrow, narrow) for narrow, wide in reversed(levels))
        self.head = _norm_and_conv(WIDTHS[0], 3)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(x)
            x = block(F.avg_pool2d(x, 2))
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], dim=1))
        return self.head(x)
