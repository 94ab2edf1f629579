"""Max pooling that saves less, and on the CPU is faster (csrc/ops/pooling/max_pool.h).

Matches: `max_pool2d` without dilation, in training or on the CPU.
Saves:   a byte or two for each window, where PyTorch saves the input and int64 indices.
Calls:   `_C.lean_max_pool2d`.
"""

from typing import Any

from torch_postops._compiler.fusions.base import FunctionCall, Search
from torch_postops._compiler.graph.examples import example, is_tensor, needs_grad, on_gpu
from torch_postops._compiler.memory.operators import recompute_of_operator
from torch_postops._compiler.memory.saves import Saves
from torch_postops._compiler.memory.values import is_small
from torch_postops._extension import _C


def find(search: Search) -> None:
    for node, call in search.calls_named("max_pool2d"):
        if not is_tensor(node):
            continue
        is_wanted = search.options.recompute if needs_grad(node) else not on_gpu(example(node))
        if is_wanted and (arguments := call.bind(_arguments)):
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
