"""Max pooling that saves less (csrc/ops/pooling/max_pool.h).

Matches: `max_pool2d` in training, without dilation.
Saves:   a byte or two for each window, where PyTorch saves the input and int64 indices.
Calls:   `_C.lean_max_pool2d`.
"""

from typing import Any

from torch_postops._compiler.fusions.base import FunctionCall, Search
from torch_postops._compiler.graph.examples import is_tensor, needs_grad
from torch_postops._compiler.memory.operators import recompute_of_operator
from torch_postops._compiler.memory.saves import Saves
from torch_postops._compiler.memory.values import is_small
from torch_postops._extension import _C


def find(search: Search) -> None:
    for node, call in search.calls_named("max_pool2d"):
        is_trained = is_tensor(node) and needs_grad(node)
        if search.options.recompute and is_trained and (arguments := call.bind(_arguments)):
            saves = Saves(recompute=recompute_of_operator(node, call))
            search.take(
                FunctionCall(
                    call.name, [node], _C.lean_max_pool2d, arguments, saves, is_listed=False
                )
            )


def _arguments(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    return_indices: Any = False,
) -> tuple[Any, ...] | None:
    options = kernel_size, stride or kernel_size, padding, dilation
    *pairs, dilation = ([*x] if isinstance(x, (list, tuple)) else [x, x] for x in options)
    is_constant = type(ceil_mode) is bool and all(type(n) is int for x in pairs for n in x)
    if dilation != [1, 1] or not is_constant or is_small(input):
        return None
    return input, *pairs, ceil_mode
