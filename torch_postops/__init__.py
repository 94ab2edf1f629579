"""Chains of elementwise post-ops for PyTorch, fused into one pass forward and one backward."""

from torch_postops import aidge, arm, infini, nn, steps
from torch_postops._diagnostics.explain import explain
from torch_postops._functional.chains import fused_postops, leaky_relu, relu
from torch_postops._functional.products import conv2d, linear

__version__ = "0.2.0"

__all__ = [
    "aidge",
    "arm",
    "conv2d",
    "explain",
    "fused_postops",
    "infini",
    "leaky_relu",
    "linear",
    "nn",
    "relu",
    "steps",
]
