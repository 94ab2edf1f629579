"""The table of fusions. Each has one file, and docs/architecture.md shows how to add one."""

from torch_postops._compiler.fusions import (
    attention,
    chain,
    loss,
    norm,
    pooling,
    product,
    rotary,
    written_attention,
)

# Each row searches the graph in turn, and gets only the nodes that earlier rows have left.
FUSIONS = (
    loss.find,
    rotary.find,
    norm.find,
    written_attention.find,
    chain.find,  # It takes any elementwise call, so a fusion that contains one comes earlier.
    product.find,
    pooling.find,
    attention.find,
)
