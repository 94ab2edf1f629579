"""The public functions, on which the layers, the other libraries' APIs and the backend stand."""

# Pickles from version 0.1.0 look for these here.
from torch_postops._functional.chains import fused_postops, leaky_relu, relu

__all__ = ["fused_postops", "leaky_relu", "relu"]
