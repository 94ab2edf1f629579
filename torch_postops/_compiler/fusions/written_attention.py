"""Attention that a program writes out, on our CPU kernel (csrc/ops/attention/attention.h).

Matches: a product of queries and keys, steps with numbers, added masks, filled masks, a softmax,
         a dropout and a product with the values, in that order. Only the products and the softmax
         are required.
Saves:   the inputs and the result, one mask that stands for all, and with dropout a bit for each
         weight. It declines a call where that would be more than the nodes save.
Calls:   `_C.attention`. It declines wherever a mask hides a whole row, and the nodes then run.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops import steps
from torch_postops._compiler.fusions.base import FunctionCall, Search
from torch_postops._compiler.graph.calls import Call, Calls
from torch_postops._compiler.graph.examples import (
    HALVES,
    example,
    is_contiguous,
    is_dense_example,
    is_tensor,
    on_gpu,
    same_sizes,
)
from torch_postops._compiler.graph.matching import is_last_dim
from torch_postops._compiler.graph.operators import operator_of
from torch_postops._compiler.memory.planner import MemoryPlan
from torch_postops._compiler.memory.saves import Saves, as_bits
from torch_postops._extension import _C

# In float32, the weight of a score this far below the largest is zero.
_VANISHING_GAP = 110
# A larger filler seldom hides its scores, so the kernel would often run in vain.
_LARGEST_FILLER = -1000
_MOST_OPERATIONS = 8

_STEPS: dict[str, Callable[..., steps.Step]] = {
    "mul": steps.mul,
    "div": steps.div,
    "tanh": steps.tanh,
}
# Operations must come in the order of these numbers. A "hide" fills where its mask is true, and a
# "show" where it is false.
_STAGES = dict.fromkeys(_STEPS, 0) | {"add": 1, "hide": 2, "show": 2}


class _Operation(NamedTuple):
    name: str
    operands: tuple[Any, ...]


class _Product(NamedTuple):
    left: Any
    right: Any
    is_transposed: bool = False  # The sum runs over the last dimension of `right`.


class _Scores(NamedTuple):
    product: _Product
    operations: tuple[_Operation, ...]
    nodes: tuple[Node, ...]


def find(search: Search) -> None:
    if not search.options.products:
        return
    for node, call in search.calls_named("matmul", "bmm", "einsum"):
        if (product := _product(call)) and _suits(example(node)):
            _find_before(node, product, search)


def _find_before(last: Node, product: _Product, search: Search) -> None:
    calls, node, nodes = search.effects.calls, product.left, [last]
    dropout, rate = None, 0.0
    while (call := calls.get(node)) and call.written is None and call.name != "softmax":
        if call.name == "dropout" and not dropout and (found := call.bind(_rate)) is not None:
            dropout, rate = node, found
        elif not _is_cast(call):
            return
        # Dropout draws in the order of memory.
        if not (is_dense_example(example(node)) and is_contiguous(example(node))):
            return
        nodes.append(node)
        node = call.first
    if not call or call.name != "softmax" or not is_last_dim(call.argument(1, "dim"), node):
        return
    if _narrows(call.first, node) or not (scores := _scores(call.first, calls, _MOST_OPERATIONS)):
        return
    nodes += [node, *scores.nodes]
    result, dtypes = example(last), (torch.float32, example(last).dtype)
    if (
        product.is_transposed
        or example(scores.nodes[0]).dtype != result.dtype
        or not all(example(x).dtype in dtypes and example(x).is_cpu for x in nodes)
    ):
        return
    between = (x for x in calls if dropout and dropout < x < last and x not in nodes)
    draws = dropout is not None and search.effects.may_draw(dropout)
    if draws and any(map(search.effects.may_draw, between)):
        search.leave(last, "attention", "something after its dropout may draw random numbers")
    else:
        search.propose(WrittenAttention(nodes, scores, product.right, rate))


def _suits(result: Any) -> bool:
    return (
        is_dense_example(result)
        and not on_gpu(result)
        and result.dtype in (torch.float32, *HALVES)
        and result.dim() in (3, 4)
        and is_contiguous(result)
    )


def _scores(node: Any, calls: Calls, most_operations: int) -> _Scores | None:
    """Steps back from the node to the product of queries and keys."""
    call = calls.get(node) if isinstance(node, Node) else None
    if not call or "out" in call.kwargs or not is_dense_example(example(node)):
        return None
    if product := _product(call):
        return _Scores(product, (), (node,))
    if call.name == "baddbmm":
        return None if call.inplace else call.bind(functools.partial(_biased_product, node))
    for source, operation in _readings(call) if most_operations else ():
        if not (is_tensor(source) and same_sizes(example(source).shape, example(node).shape)):
            continue
        if _narrows(source, node) or (call.inplace and source is not call.first):
            continue
        if operation and not _has_usual_operands(operation, node):
            continue
        if scores := _scores(source, calls, most_operations - 1):
            operations = (*scores.operations, *filter(None, [operation]))
            stages = [_STAGES[x.name] for x in operations]
            if stages == sorted(stages):
                return _Scores(scores.product, operations, (*scores.nodes, node))
    return None


def _readings(call: Call) -> list[tuple[Any, _Operation | None]]:
    """Each argument that could be the scores, with what the call then does to them."""
    if _is_cast(call):
        return [(call.first, None)]
    match call.name, call.args if not call.kwargs else None:
        case "tanh", (scores,):
            return [(scores, _Operation("tanh", ()))]
        case "div", (scores, number):
            return [(scores, _Operation("div", (number,)))]
        case "mul" | "add", (a, b):
            return [(a, _Operation(call.name, (b,))), (b, _Operation(call.name, (a,)))]
        case "masked_fill", (scores, mask, filler):
            return [(scores, _Operation("hide", (mask, filler)))]
        case "where", (a, b, c):
            # The method takes its condition second, and the function first.
            mask, a = (a, b) if is_tensor(a) and example(a).dtype == torch.bool else (b, a)
            return [(a, _Operation("show", (mask, c))), (c, _Operation("hide", (mask, a)))]
    return []


def _has_usual_operands(operation: _Operation, result: Node) -> bool:
    operands, scores = [example(x) for x in operation.operands], example(result)
    if operation.name not in _STEPS:
        mask = operands.pop(0)
        dtypes = (scores.dtype, *HALVES) if operation.name == "add" else (torch.bool,)
        if not (is_dense_example(mask) and mask.is_cpu and mask.dtype in dtypes):
            return False
        if not same_sizes(mask.shape[-1:], scores.shape[-1:]):
            return False
        if any(isinstance(x, (int, float)) and not x <= _LARGEST_FILLER for x in operands):
            return False
    return all(isinstance(x, (int, float, torch.SymInt, torch.SymFloat)) for x in operands)


def _product(call: Call) -> _Product | None:
    if call.kwargs or call.inplace:
        return None
    match call.name, call.args:
        case "matmul" | "bmm", (left, right):
            return _Product(left, right)
        case "einsum", (str(equation), left, right) if "->" in equation:
            inputs, output = equation.replace(" ", "").replace("...", ".").split("->")
            first, _, second = inputs.partition(",")
            batch, rows, columns, summed = output[:-2], output[-2:-1], output[-1:], first[-1:]
            is_plain = len({*output, summed}) == len(output) + 1 and "." not in output[-2:] + summed
            seconds = batch + summed + columns, batch + columns + summed
            if is_plain and first == batch + rows + summed and second in seconds:
                return _Product(left, right, is_transposed=second.endswith(summed))
    return None


def _biased_product(
    node: Node, input: Any, batch1: Any, batch2: Any, *, beta: Any = 1, alpha: Any = 1
) -> _Scores | None:
    operations = [_Operation("mul", (alpha,)), *[_Operation("add", (input,))] * (beta == 1)]
    # With a `beta` of zero, a trained input gets a gradient of zeros.
    is_usual = beta == 1 or (beta == 0 and not example(input).requires_grad)
    if is_usual and all(_has_usual_operands(x, node) for x in operations):
        return _Scores(_Product(batch1, batch2), tuple(operations), (node,))
    return None


def _rate(input: Any, p: Any = 0.5, training: Any = True) -> Any:
    return p if training is True else 0.0 if training is False else None


def _is_cast(call: Call) -> bool:
    return (operator_of(call).is_cast or call.name == "type") and is_tensor(call.first)


def _narrows(source: Any, node: Node) -> bool:
    """Such a cast could turn a finite mask into an infinite one."""
    return not is_tensor(source) or example(node).dtype not in (
        example(source).dtype,
        torch.float32,
    )


class WrittenAttention(FunctionCall):
    def __init__(self, nodes: Sequence[Node], scores: _Scores, value: Node, rate: Any) -> None:
        query, key, self._keys_are_rows = scores.product
        self._operations, self._dtype = scores.operations, example(max(nodes)).dtype
        self._masks = [x.operands[0] for x in scores.operations if x.name not in _STEPS]
        self._inputs = query, key, value
        operands = [operand for x in scores.operations for operand in x.operands]
        # Several masks become a new one.
        saves = Saves([*self._inputs, *self._masks[: len(self._masks) == 1], max(nodes)])
        super().__init__("attention", nodes, self._attend, [*self._inputs, rate, *operands], saves)

    def emit(self, recipes: Sequence[Node], plan: MemoryPlan) -> None:
        self._exposed = [plan.may_change(x) for x in (*self._inputs, self.nodes[-1])]
        self._mask_is_exposed = any(map(plan.may_change, self._masks))
        super().emit(recipes, plan)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, rate: float, *operands: Any
    ) -> Tensor | None:
        if min(query.dim(), key.dim(), value.dim()) < 3 or not self._has_its_dtype():
            return None
        key, given = key if self._keys_are_rows else key.mT, iter(operands)
        operations = [
            _Operation(name, tuple(next(given) for _ in places))
            for name, places in self._operations
        ]
        on_scores = [x for x in operations if x.name in _STEPS]
        masks = operations[len(on_scores) :]
        filler = max((x.operands[1] for x in masks if x.name != "add"), default=-math.inf)
        if not all(x.operands[1] <= _LARGEST_FILLER for x in masks if x.name != "add"):
            return None
        if self._would_keep_more(query, key, value, masks, rate):
            return None
        least = filler + _VANISHING_GAP
        if self._dtype == torch.float16:
            # The lowest float16 absorbs a score in eager, but not in the kernel's float32.
            least = max(least, torch.finfo(torch.float16).min / 2)
        scale, mask = _take_scale(on_scores), _merge(masks)
        chain = [_STEPS[name](*numbers) for name, numbers in on_scores]
        is_given = len(masks) == 1 and masks[0].name != "hide"
        *inputs, result = self._exposed
        exposed = as_bits([*inputs, is_given and self._mask_is_exposed, result])
        return _C.attention(
            query, key, value, mask, rate, False, scale, False, chain, least, exposed
        )

    def _has_its_dtype(self) -> bool:
        """The kernel always follows autocast, and `einsum` does not at every size."""
        is_cast = torch.is_autocast_enabled("cpu")
        return not is_cast or torch.get_autocast_dtype("cpu") == self._dtype

    def _would_keep_more(
        self, query: Tensor, key: Tensor, value: Tensor, masks: Sequence[_Operation], rate: float
    ) -> bool:
        """Compares what only the kernel would keep with the matrices that the nodes would."""
        tensors = [x.operands[0] for x in masks]
        trains_scores = any(x.requires_grad for x in (query, key, *tensors))
        rows, itemsize = math.prod(query.shape[:-1]), self._dtype.itemsize
        matrix, mask_bytes = rows * key.size(-2) * itemsize, 0
        if tensors:
            sizes = itertools.zip_longest(*(reversed(x.shape) for x in tensors), fillvalue=1)
            mask_bytes = math.prod(map(max, sizes)) * max(x.itemsize for x in tensors)
        if not (torch.is_grad_enabled() and (trains_scores or value.requires_grad)):
            return len(masks) > 1 and mask_bytes > matrix
        inputs, eager_keeps = (
            (query, key, value),
            (key.requires_grad, query.requires_grad, trains_scores),
        )
        ours = mask_bytes + rows * (value.size(-1) * itemsize + 2 * torch.float32.itemsize)
        largest_storage = 0
        for x, is_kept, is_exposed in zip(inputs, eager_keeps, self._exposed, strict=False):
            if is_exposed or not is_kept or x.stride(-1) != 1:
                ours += x.numel() * itemsize
            if not is_exposed:
                largest_storage = max(largest_storage, x.untyped_storage().nbytes())
        # A product may copy a slice, where the kernel holds on to all that it was cut from.
        ours += max(0, largest_storage - sum(x.nbytes for x in inputs))
        return bool(ours > matrix * (2 if rate and trains_scores else 1))


def _take_scale(operations: list[_Operation]) -> float:
    """Removes a leading scale, which the kernel applies for free."""
    match operations[:1]:
        case [("mul" | "div" as name, (number,))] if 1e-6 < abs(number) < 1e6:
            del operations[0]
            return float(number if name == "mul" else 1 / number)
    return 1.0


def _merge(masks: Sequence[_Operation]) -> Tensor | None:
    """The kernel's one mask. A boolean one is true where a key is visible."""
    merged: Tensor | None = None
    for name, (mask, *_) in masks:
        if name == "add":
            merged = mask if merged is None else merged + mask
            continue
        visible = mask if name == "show" else ~mask
        if merged is None:
            merged = visible
        elif merged.dtype == torch.bool:
            merged = merged & visible
        else:
            merged = torch.where(visible, merged, -math.inf)
    return merged if merged is None or merged.dim() > 1 else merged[None]
