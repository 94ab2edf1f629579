"""PyTorch's attention on our CPU kernel (csrc/ops/attention/attention.h).

Matches: `scaled_dot_product_attention` on the CPU, except in float64.
Saves:   the inputs and the result, two numbers for each query, and with dropout a bit for each
         weight. It keeps a copy of a tensor that PyTorch does not keep and the program may write.
Calls:   `_C.attention`. It may decline any call, and PyTorch's function then runs as before.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops._compiler.fusions.base import FunctionCall, Search
from torch_postops._compiler.graph.examples import example, is_dense_example, on_gpu
from torch_postops._compiler.memory.planner import MemoryPlan
from torch_postops._compiler.memory.saves import as_bits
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

    def emit(self, recipes: Sequence[Node], plan: MemoryPlan) -> None:
        self._exposed = as_bits(map(plan.may_change, self._tensors))
        super().emit(recipes, plan)

    def _attend(self, *arguments: Any) -> Tensor | None:
        query, key, value, mask, dropout_p, is_causal, scale, enable_gqa = arguments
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
