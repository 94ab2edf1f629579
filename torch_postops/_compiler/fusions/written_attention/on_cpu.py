"""Runs written attention on our CPU kernel (csrc/ops/attention/attention.h)."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops import steps
from torch_postops._compiler.fusions.written_attention import masks
from torch_postops._compiler.fusions.written_attention.call import (
    KEEPS_MORE,
    TOO_SMALL,
    Arguments,
    WrittenAttention,
    take_scale,
)
from torch_postops._compiler.fusions.written_attention.pattern import Pattern
from torch_postops._compiler.fusions.written_attention.peaks import Peaks
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.memory.planner import MemoryPlan
from torch_postops._compiler.memory.saves import as_bits
from torch_postops._extension import _C

_STEPS: dict[str, Callable[..., steps.Step]] = {
    "mul": steps.mul,
    "div": steps.div,
    "tanh": steps.tanh,
}


class CpuAttention(WrittenAttention):
    def __init__(self, pattern: Pattern, effects: Effects) -> None:
        super().__init__(pattern, effects)
        self._peaks = Peaks(pattern, effects)
        self._exposed: list[bool] = []

    def emit(self, recipes: Sequence[Node], plan: MemoryPlan) -> None:
        self._exposed = [plan.may_change(x.node) for x in self.inputs]
        self._mask_is_exposed = any(plan.may_change(x.tensor.node) for x in self.masks)
        self._result_is_exposed = plan.may_change(self.nodes[-1])
        super().emit(recipes, plan)

    def why_not_faster(self, arguments: Arguments) -> str | None:
        """The bounds were measured on an AMD Zen 5. Eager's dropout is slow, so it widens them."""
        length, drops = arguments.shorter_length, bool(arguments.rate)
        # The kernel takes 64 queries at a time. With fewer, it wins only once eager's matrices
        # have outgrown the cache.
        fewest_scores = 1 << 18 if drops or length >= 64 else 1 << 20
        if length < (32 if drops else 48) or arguments.score_count < fewest_scores:
            return TOO_SMALL
        # The kernel multiplies in float32, where PyTorch may have instructions for 16 bits.
        if drops:
            widest = 128 if length >= 64 else 64
        else:
            widest = 32 if self.pattern.itemsizes[0] > self.dtype.itemsize else 16
        width = max(arguments.key.view.size(-1), arguments.value.view.size(-1))
        if width > widest and not _C.products_take(self.dtype):
            return "PyTorch's 16-bit products are faster for heads of this width"
        return None

    def spare_bytes(self, arguments: Arguments) -> int:
        if arguments.is_recorded:
            return self._peaks.spare_in_training(arguments, self._exposed)
        return self._peaks.spare_in_inference(arguments)

    def attend(self, arguments: Arguments) -> Tensor | str | None:
        tensors = [mask.regrouped() for mask in arguments.masks]
        merged = masks.merge(self.masks, tensors, arguments.fillers, self.dtype)
        if isinstance(merged, str):
            return merged
        mask, least, empty_rows, are_nan = merged
        if are_nan and arguments.is_recorded:
            return "a mask hides a whole row, so its gradients are NaN"
        zeroes_queries = empty_rows is not None and not are_nan
        query_bytes = math.prod(arguments.query.shape) * self.dtype.itemsize
        if zeroes_queries and self.spare_bytes(arguments) < query_bytes:
            return KEEPS_MORE

        query, key, value = (x.regrouped() for x in arguments[:3])
        if empty_rows is not None and zeroes_queries:
            query = query * (~empty_rows).to(query.dtype)
        if mask is not None and mask.size(-1) != key.size(-2):
            mask = mask.expand(*mask.shape[:-1], key.size(-2))
        flags = [*self._exposed, self._mask_is_exposed]
        exposed = [
            is_exposed and tensor is not None and _shares_memory(tensor, operand.view)
            for is_exposed, tensor, operand in itertools.zip_longest(
                flags, (query, key, value, mask), [*arguments[:3], *arguments.masks[:1]]
            )
        ]
        scale = take_scale(arguments.steps)
        chain = [_STEPS[name](*numbers) for name, numbers in arguments.steps]
        result = _C.attention(
            *(query, key, value, mask, arguments.rate, False, scale, False, chain, least),
            as_bits([*exposed, self._result_is_exposed]),
        )
        if result is not None and empty_rows is not None and are_nan:
            result.mul_(torch.where(empty_rows, math.nan, 1.0).to(result.dtype))
        return result


def _shares_memory(tensor: Tensor, other: Tensor) -> bool:
    return tensor.untyped_storage() is other.untyped_storage()
