"""Makes a buffer that nothing else reads fit to hold a chain's result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_postops._compat import pytorch
from torch_postops._functional.lowering import PLAIN_TYPES, Entry, operand_of
from torch_postops._operators import quantization
from torch_postops._operators.encoding import is_tensor


def _as_destination(dead: Tensor) -> Tensor | None:
    """`dead` as a tensor that is no view, or None if that takes a copy.

    A view would hand its restrictions on to the result, and its node could save no values.
    """
    if not pytorch.is_view(dead):
        return dead
    return pytorch.untracked_view(dead) if dead.is_contiguous() else None


def destination_in(result: Tensor, entries: Sequence[Entry], bias: object = None) -> Tensor | None:
    """Where a chain may write, after a PyTorch operator whose backward does not read `result`."""
    # A compiler plans its own buffers. Under vmap the chain's result may have a batch that this one
    # lacks, and an operand's subclass would be lost in its memory.
    if torch.compiler.is_compiling() or pytorch.in_func_transform():
        return None
    for value in (result, bias, *map(operand_of, entries)):
        if type(value) not in PLAIN_TYPES and is_tensor(value):
            return None
    if quantization.result_dtype(entries, result.dtype) != result.dtype:
        return None
    # Selective checkpointing keeps results for backward.
    return None if pytorch.in_selective_checkpoint() else _as_destination(result)
