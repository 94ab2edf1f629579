"""Two small U-Nets in plain PyTorch: a diffusion model's, and the classic one of segmentation."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTHS = (32, 64, 128)
CLASSIC_WIDTHS = (32, 64, 128, 256)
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
    """With the blocks of a diffusion model: group norm and SiLU."""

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


def _double_conv(inputs: int, outputs: int) -> nn.Module:
    layers = []
    for width in inputs, outputs:
        convolution = nn.Conv2d(width, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class ClassicUNet(nn.Module):
    """With batch norm, ReLU, max pooling and bilinear upsampling."""

    def __init__(self) -> None:
        super().__init__()
        levels = list(itertools.pairwise(CLASSIC_WIDTHS))
        self.stem = _double_conv(3, CLASSIC_WIDTHS[0])
        self.down = nn.ModuleList(_double_conv(narrow, wide) for narrow, wide in levels)
        self.up = nn.ModuleList(
            _double_conv(wide + narrow, narrow) for narrow, wide in reversed(levels)
        )
        self.head = nn.Conv2d(CLASSIC_WIDTHS[0], 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), []
        for block in self.down:
            skips.append(x)
            x = block(F.max_pool2d(x, 2))
        for block in self.up:
            x = F.interpolate(x, scale_factor=2.0, mode="bilinear")
            x = block(torch.cat([skips.pop(), x], dim=1))
        return self.head(x)
