"""Attention with dropout that saves less (csrc/ops/attention/attention.h).

Matches: `scaled_dot_product_attention` with dropout, in training on the CPU.
Saves:   the inputs that PyTorch does. Of its three float matrices, the softmax and a bit of a mask.
Calls:   `_C.lean_attention`.
"""

from typing import Any

from torch_postops._compiler.fusions.base import FunctionCall, Search
from torch_postops._compiler.graph.examples import example, needs_grad, on_gpu
from torch_postops._extension import _C


def find(search: Search) -> None:
    for node, call in search.calls_named("scaled_dot_product_attention"):
        if search.options.recompute and needs_grad(node) and (arguments := call.bind(_arguments)):
            search.take(
                FunctionCall(call.name, [node], _C.lean_attention, arguments, None, is_listed=False)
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
) -> tuple[Any, ...] | None:
    if on_gpu(example(query)) or dropout_p == 0:
        return None
    return query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
