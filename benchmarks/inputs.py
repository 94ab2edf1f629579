"""Sizes, dtypes and layouts, and the tensors made from them."""

import math

import torch
from torch import Tensor

from benchmarks.works import Work

K = 1 << 10
M = 1 << 20

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

# nhwc is channels-last. nchw7 has 7x7 planes and nhwc3 has 3 channels: both make short inner runs.
# batch1 and batch2 are NCHW with that many images, and tokens is (B, T, D).
LAYOUTS = {
    "images": ("nchw", "nchw7", "nhwc", "nhwc3", "batch1", "batch2"),
    "rows": ("rows",),
    "tokens": ("tokens",),
}


def parse_size(text: str) -> int:
    """Read an element count such as "64K" or "32M"."""
    size = int(text[:-1]) * {"K": K, "M": M}.get(text[-1].upper(), 0)
    if size <= 0:
        raise ValueError(text)
    return size


def size_name(size: int) -> str:
    return f"{size // M}M" if size % M == 0 else f"{size // K}K"


def shape_of(layout: str, size: int) -> tuple[int, ...]:
    """A shape of the layout's kind with about `size` elements."""
    item: tuple[int, ...]
    if layout == "rows":
        item = (min(1024, size // 4),)
    elif layout == "tokens":
        item = (256, 1024) if size >= M else (16, 32)
    elif layout in ("batch1", "batch2"):
        channels, width = (64, 64) if size >= M else (8, 8)
        item = (channels, size // int(layout[-1]) // channels // width, width)
    elif layout == "nchw7":
        item = (min(256, size // 49), 7, 7)
    elif layout == "nhwc3":
        side = min(224, math.isqrt(size // 3))
        item = (3, side, side)
    else:
        item = (64, 64, 64) if size >= M else (64, 32, 32) if size >= 64 * K else (16, 8, 8)
    return (round(size / math.prod(item)), *item)


def make_inputs(work: Work, size: int, dtype: str, layout: str, device: str) -> list[Tensor]:
    """The input and the operands of `work`, the same on every run."""
    torch.manual_seed(0)
    memory_format = torch.channels_last if layout.startswith("nhwc") else torch.contiguous_format
    x = torch.empty(
        shape_of(layout, size), dtype=DTYPES[dtype], device=device, memory_format=memory_format
    )
    operands = [
        noise_like(x) if kind == "full" else x.new_empty(_operand_shape(kind, x)).uniform_(-1, 1)
        for kind in work.operands
    ]
    return [noise_like(x), *operands]


def _operand_shape(kind: str, x: Tensor) -> tuple[int, ...]:
    return {
        "channel": (x.shape[1],),
        "gate": (x.shape[0], x.shape[1], 1, 1),
        "modulation": (x.shape[0], 1, x.shape[-1]),
    }[kind]


def noise_like(dense: Tensor) -> Tensor:
    # Drawn flat, because the CPU generator is several times slower on channels-last tensors.
    flat = torch.randn(dense.numel(), dtype=dense.dtype, device=dense.device)
    return flat.as_strided(dense.shape, dense.stride()).detach()
