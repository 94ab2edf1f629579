"""Arm's activation functions in plain PyTorch, and the post-op for each."""

import math

import torch

from torch_postops.arm import ActivationFunction, ActivationLayerInfo, PostOpAct

# In the enum's order.
FORMULAS = {
    "LOGISTIC": lambda v, a, b: 1 / (1 + (-v).exp()),
    "TANH": lambda v, a, b: a * (b * v).tanh(),
    "RELU": lambda v, a, b: v.clamp(min=0),
    "BOUNDED_RELU": lambda v, a, b: v.clamp(min=0).clamp(max=a),
    "LU_BOUNDED_RELU": lambda v, a, b: v.clamp(min=b).clamp(max=a),
    "LEAKY_RELU": lambda v, a, b: torch.where(v > 0, v, a * v),
    "SOFT_RELU": lambda v, a, b: v.exp().log1p(),
    "ELU": lambda v, a, b: torch.where(v > 0, v, a * v.expm1()),
    "ABS": lambda v, a, b: v.abs(),
    "SQUARE": lambda v, a, b: v * v,
    "SQRT": lambda v, a, b: v.sqrt(),
    "LINEAR": lambda v, a, b: a * v + b,
    "IDENTITY": lambda v, a, b: v.clone(),
    "HARD_SWISH": lambda v, a, b: v * (v + 3).clamp(0, 6) / 6,
    "SWISH": lambda v, a, b: v / (1 + (-a * v).exp()),
    "GELU": lambda v, a, b: v * (1 + (v / math.sqrt(2)).erf()) / 2,
}


def act(name, *parameters):
    return PostOpAct(ActivationLayerInfo(ActivationFunction[name], *parameters))
