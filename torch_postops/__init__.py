"""Chains of elementwise post-ops for PyTorch, fused into one pass forward and one backward."""

from torch_postops import aidge, arm, infini, nn, steps
from torch_postops._compiler.explain import explain
from torch_postops._compiler.regions.entry import compile
from torch_postops._extension.paths import get_include, get_library
from torch_postops._functional.attention import scaled_dot_product_attention
from torch_postops._functional.chains import fused_postops, leaky_relu, relu
from torch_postops._functional.losses import linear_cross_entropy, linear_log_probs
from torch_postops._functional.norms import batch_norm, group_norm, layer_norm, rms_norm
from torch_postops._functional.products import conv2d, linear
from torch_postops._public_names import publish as _publish

__version__ = "0.4.0"

__all__ = [
    "aidge",
    "arm",
    "batch_norm",
    "compile",
    "conv2d",
    "explain",
    "fused_postops",
    "get_include",
    "get_library",
    "group_norm",
    "infini",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_cross_entropy",
    "linear_log_probs",
    "nn",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "steps",
]

_publish(globals())
