"""PyTorch's attention on our CPU kernel (csrc/ops/attention/attention.h).

Matches: `scaled_dot_product_attention` on the CPU, except in float64.
Saves:   the inputs and the result, two numbers for each query, and with dropout a bit for each
         weight. It keeps a copy of a tensor that PyTorch does not keep and the program may write.
Calls:   `_C.attention`. It may decline any call, and PyTorch's function then runs as before.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops._compiler.fusions.base import FunctionCall, Search
from torch_postops._compiler.graph.examples import (
    example,
    is_dense_example,
    is_tensor,
    needs_grad,
    on_gpu,
)
from torch_postops._compiler.memory.planner import MemoryPlan
from torch_postops._compiler.memory.recipes import holding
from torch_postops._compiler.memory.saves import Recompute, Saves, as_bits
from torch_postops._extension import _C


def find(search: Search) -> None:
    for node, call in search.calls_named("scaled_dot_product_attention"):
        result = example(node)
        suits = is_dense_example(result) and not on_gpu(result) and result.dtype != torch.float64
        is_wanted = search.options.products and node not in search.effects.rounded_later
        if suits and is_wanted and (arguments := call.bind(_arguments)):
            search.take(AttentionCall(call.name, node, arguments))


class AttentionCall(FunctionCall):
    def __init__(self, name: str, node: Node, arguments: Sequence[Any]) -> None:
        super().__init__(name, [node], self._attend, arguments, saves=None)
        self._tensors = [*arguments[:4], node]
        if is_tensor(mask := arguments[3]) and example(mask).dtype == torch.bool:
            self.copied_inside = mask
        # For a trained mask, PyTorch runs plain operators. In 16 bits they keep float32 inputs too.
        self._keeps_only_weights = (
            needs_grad(mask) and needs_grad(node) and example(node).dtype == torch.float32
        )

    def emit(self, recipes: Sequence[Node], plan: MemoryPlan) -> None:
        self._exposed = as_bits(map(plan.may_change, self._tensors))
        for copy in plan.saves.get(self.nodes[-1], Saves()).copies:
            if copy.argument is self.copied_inside and copy in plan.copies:
                held = holding(Recompute([copy.argument]), plan)
                self._unfused = functools.partial(_with_float_mask, self._unfused, copy.dtype, held)
        super().emit(recipes, plan)

    def _attend(self, *arguments: Any) -> Tensor | str | None:
        query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = arguments
        if (
            self._keeps_only_weights
            and not dropout_p
            and _outweigh_weights(query, key, value, mask)
        ):
            return "its trained mask and its result would take more memory than the weights"
        return _C.attention(
            query,
            key,
            value,
            mask,
            dropout_p,
            is_causal,
            scale,
            enable_gqa,
            (),
            None,
            self._exposed,
        )


def _outweigh_weights(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> bool:
    """Whether the mask and the result, which only our kernel keeps, do."""
    rows = math.prod(query.shape[:-1])
    return mask.numel() + rows * value.size(-1) > rows * key.size(-2)


def _with_float_mask(
    attend: Callable[..., Tensor], dtype: torch.dtype, held: int, *values: Any
) -> Any:
    """PyTorch would keep a float copy of a boolean mask, so it gets one that has a recipe."""
    mask, recipe = _C.copy_with_recipe(held, (), values[3], dtype, False, False)
    return _C.call_saving(attend, (recipe,), *values[:3], mask, *values[4:])


def _arguments(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> tuple[Any, ...]:
    return query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
