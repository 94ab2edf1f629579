"""Runs written attention on a GPU as PyTorch's function, where its fused kernels mean the same.

Nothing here reads a tensor's values, since the CPU would have to wait for them.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_postops._compat import pytorch
from torch_postops._compiler.fusions.written_attention.call import (
    TOO_SMALL,
    Arguments,
    WrittenAttention,
    take_scale,
)
from torch_postops._compiler.fusions.written_attention.pattern import Mask, Pattern, Step
from torch_postops._compiler.graph.examples import HALVES, example, needs_grad

# A number below this absorbs any score, in bfloat16 and in float32 alike.
_ABSORBING = -1e30
# These are estimates. The nodes then move 256 MiB or more, which should outlast our launches.
_FEWEST_SCORES, _SHORTEST_SEQUENCE = 1 << 25, 128


class GpuAttention(WrittenAttention):
    @staticmethod
    def why_not(pattern: Pattern) -> str | None:
        dtype = example(pattern.nodes[-1]).dtype
        masks = [x for x in pattern.operations if isinstance(x, Mask)]
        if needs_grad(pattern.nodes[-1]):
            return "PyTorch's fused kernels have no second derivative, nor repeatable gradients"
        if pattern.rate != 0:
            return "PyTorch's fused kernels would draw other dropout masks"
        if any(isinstance(x, Step) and x.name == "tanh" for x in pattern.operations):
            return "PyTorch's fused kernels take no steps on the scores"
        if dtype not in HALVES:
            return "PyTorch's fused kernel for float32 has its own precision, and may be slower"
        if any(mask.kind != "add" for mask in masks):
            return "a fill hides even a NaN, and PyTorch's fused kernels only add their mask"
        dtypes = [(example(mask.tensor.node).dtype, dtype) for mask in masks]
        if dtypes not in ([], [(torch.bfloat16, torch.bfloat16)]):
            return "PyTorch's fused kernels add only a single bfloat16 mask as the program does"
        return None

    def why_not_faster(self, arguments: Arguments) -> str | None:
        is_long = arguments.shorter_length >= _SHORTEST_SEQUENCE
        return None if is_long and arguments.score_count >= _FEWEST_SCORES else TOO_SMALL

    def spare_bytes(self, arguments: Arguments) -> int:
        # At worst, each input and the result are copied twice, and the mask three times.
        *batch, queries, _ = arguments.query.shape
        widths = arguments.key.shape[-1] + arguments.value.shape[-1]
        copied = 2 * math.prod(batch) * (queries + arguments.key.shape[-2]) * widths
        copied += 3 * sum(math.prod(mask.shape) for mask in arguments.masks)
        return (2 * arguments.score_count - copied) * self.dtype.itemsize

    def attend(self, arguments: Arguments) -> Tensor | str | None:
        scale = take_scale(arguments.steps)
        if arguments.steps or arguments.is_recorded or pytorch.is_transforming():
            return None
        shape = (1, *arguments.query.shape)[-4:-2]
        query, key, value = (
            _with_dense_rows(x.regrouped().to(self.dtype)).expand(*shape, -1, -1)
            for x in arguments[:3]
        )
        mask = next((_with_dense_rows(x.regrouped()) for x in arguments.masks), None)
        mask = mask if mask is None or mask.dim() == 4 else mask[None]
        if not pytorch.attention_is_fused(query, key, value, mask):
            return "PyTorch has no fused kernel for it"
        # Eager gives a row of `-inf` NaN, where a kernel gives zeros. Such a row comes from the
        # mask, from an infinite query, or from keys that are all infinite.
        is_nan = _is_infinite(query) | _is_infinite(key).all(-2, keepdim=True)
        if mask is not None:
            # Eager gives a row of the lowest number uniform weights, where a kernel may overflow.
            tops = mask.amax(-1, keepdim=True)
            is_absorbed, is_nan = tops < _ABSORBING, is_nan | (tops == -math.inf)
            query, mask = query * ~is_absorbed, mask - tops.where(is_absorbed, 0)
        result = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
        return result.masked_fill_(is_nan, math.nan)


def _is_infinite(rows: Tensor) -> Tensor:
    is_infinite: Tensor = torch.linalg.vector_norm(rows, math.inf, -1, keepdim=True) == math.inf
    return is_infinite


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
