"""Chains of elementwise post-ops for PyTorch, fused into one pass forward and one backward."""

from torch_postops import steps
from torch_postops._functional import fused_postops, leaky_relu, relu

__all__ = ["fused_postops", "leaky_relu", "relu", "steps"]
