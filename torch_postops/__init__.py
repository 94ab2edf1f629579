"""Chains of elementwise post-ops for PyTorch, fused into one pass forward and one backward."""

from torch_postops import aidge, arm, infini, nn, steps
from torch_postops._functional import fused_postops, leaky_relu, relu
from torch_postops._producers import conv2d, linear

__all__ = [
    "aidge",
    "arm",
    "conv2d",
    "fused_postops",
    "infini",
    "leaky_relu",
    "linear",
    "nn",
    "relu",
    "steps",
]
