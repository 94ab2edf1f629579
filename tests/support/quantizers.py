"""Quantisation in Python's own numbers, and random scales and zero points."""

import numpy as np
import torch

from support.formulas import Call

QUANTIZED = (torch.int8, torch.uint8, torch.int16)


def random_levels(rng, x, low, high):
    """A scale, a zero point and their `dim`."""
    kind = rng.choice(["numbers", "numbers", "single", "channels", "channels"])
    scales = [0.5, 0.25, 0.1, 0.013, 1, 3.7]
    if kind == "numbers":
        return rng.choice(scales), rng.choice([max(low, 0), rng.randint(low, high)]), None
    dim = rng.randrange(-x.dim(), x.dim()) if kind == "channels" and x.numel() * x.dim() else None
    shape = [] if dim is None else [x.shape[dim]]
    scale = torch.tensor(scales)[torch.randint(len(scales), shape)]
    zero_point = torch.randint(low, high, shape, dtype=torch.int32)
    return scale.to(x.device), zero_point.to(x.device), dim


def _elements(x, scale, zero_point, dim):
    def spread(value, dtype):
        tensor = torch.as_tensor(value, dtype=dtype)
        return Call("mul", dim=dim).align(tensor, x.dim()).expand(x.shape).flatten().tolist()

    columns = x.flatten().tolist(), spread(scale, torch.float32), spread(zero_point, torch.int64)
    return zip(*columns, strict=True)


def quantized(x, scale, zero_point, dim, dtype):
    limits = torch.iinfo(dtype)
    computed = np.float64 if x.dtype == torch.float64 else np.float32
    levels = [
        round(float(computed(v) * computed(np.float32(1 / s)))) + z
        for v, s, z in _elements(x, scale, zero_point, dim)
    ]
    clamped = [min(max(level, limits.min), limits.max) for level in levels]
    return torch.tensor(clamped, dtype=dtype).view(x.shape).to(x.device)


def dequantized(x, scale, zero_point, dim):
    values = [float(np.float32(v - z)) * s for v, s, z in _elements(x, scale, zero_point, dim)]
    return torch.tensor(values, dtype=torch.float32).view(x.shape).to(x.device)
