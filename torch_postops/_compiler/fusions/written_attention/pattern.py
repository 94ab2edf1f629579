"""Steps back from a product through a softmax, to the product of queries and keys.

The walk carries an order: the dimensions of the present tensor as (*batch, query, key). So the
program may lay the scores out as it likes, and may regroup their batch on the way.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops._compat import pytorch
from torch_postops._compiler.fusions.written_attention.products import (
    Arranged,
    Dims,
    Factor,
    Product,
    read_product,
)
from torch_postops._compiler.graph.calls import Call, Calls
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import (
    HALVES,
    allocator_of,
    example,
    is_contiguous,
    is_dense_example,
    is_tensor,
    same_sizes,
)
from torch_postops._compiler.graph.operators import Rows, operator_of
from torch_postops._compiler.graph.rewriting import copy_of
from torch_postops._compiler.graph.rows import order_of

# A larger filler seldom hides its scores, so the kernel would often run in vain.
LARGEST_FILLER = -1000
_MOST_OPERATIONS = 10

Order = tuple[int, ...]


class Step(NamedTuple):
    name: str  # "mul", "div" or "tanh"
    numbers: tuple[Any, ...]


class Mask(NamedTuple):
    kind: str  # An "add" adds it. A "hide" fills where it is true, and a "show" where it is false.
    tensor: Arranged
    filler: Any
    dtype: torch.dtype  # that of the masked scores


class Reshape(NamedTuple):
    """It regroups the batch, and leaves each matrix of scores as it is."""

    run: Callable[..., Tensor]  # takes the scores, and then the values of `sizes`
    sizes: Sequence[Node]
    is_transposed: bool


Operation = Step | Mask | Reshape


class Scores(NamedTuple):
    query: Arranged
    key: Arranged
    operations: tuple[Operation, ...]
    nodes: tuple[Node, ...]


class Pattern(NamedTuple):
    nodes: Sequence[Node]  # in the graph's order
    query: Arranged
    key: Arranged
    value: Arranged
    operations: Sequence[Operation]
    rate: Any
    result_dims: Order  # the result's, as (*batch, query, width)
    memory_order: Order  # the result's dimensions by falling stride
    # For the softmax's result, dropout's mask and the last product's copy of the weights.
    itemsizes: tuple[int, int, int]

    @property
    def makes_values_late(self) -> bool:
        """Whether they are computed after the scores, so that eager never holds all its inputs."""
        return bool(allocator_of(self.value.node) > self.nodes[0])


def match_before(last: Node, call: Call, effects: Effects) -> Pattern | str | None:
    """A string says why a product with the result of a softmax is not attention as we know it."""
    if is_dense_example(example(last)) and (product := read_product(call)):
        for weights, value in (product.factors, product.factors[::-1]):
            if path := _path_to_softmax(weights.node, effects.calls):
                return _match(last, product, weights, value, path, effects)
    return None


def _path_to_softmax(node: Any, calls: Calls) -> dict[Node, Call] | None:
    """The calls from this node back to a softmax, through those that could be attention's."""
    path = {}
    while is_dense_example(example(node)) and (call := calls.get(node)):
        path[node] = call
        if call.name == "softmax":
            return path
        if not (call.name == "dropout" or _is_cast(call) or _moves(call)):
            break
        node = call.first
    return None


def _match(
    last: Node,
    product: Product,
    weights: Factor,
    value: Factor,
    path: dict[Node, Call],
    effects: Effects,
) -> Pattern | str:
    unusual = "its weights do not reach the values in a usual way"
    shared = [x for x in weights.labels if x != product.summed]
    widths = [x for x in product.result if x not in shared]
    rows = [x for x in shared if x not in value.labels]
    if not rows or len(widths) != 1 or product.summed not in weights.labels:
        return unusual
    batch = [x for x in shared if x != rows[-1]]
    values = value.arranged(batch, product.summed, widths[0])
    order = tuple(map(weights.labels.index, (*batch, rows[-1], product.summed)))
    result_dims = tuple(map(product.result.index, (*batch, rows[-1], widths[0])))
    if not (
        values
        and same_sizes(_sizes(weights.node, order[:-1]), _sizes(last, result_dims[:-1]))
        and same_sizes(_sizes(weights.node, order[-1:]), _sizes(value.node, values.dims[-2:-1]))
    ):
        return unusual

    *between, softmax = path
    operations: tuple[Operation, ...] = ()
    dropout, rate = None, 0.0
    for node in between:
        if path[node].name == "dropout":
            found = path[node].bind(_rate)
            # Dropout draws in the order of memory.
            if dropout or found is None or not is_contiguous(example(node).permute(order)):
                return unusual
            dropout, rate = node, found
        elif _moves(path[node]):
            if not (moved := _before_move(node, path[node], order)):
                return unusual
            order, operations = moved[0], (*moved[1], *operations)
    if path[softmax].argument(1, "dim") not in (order[-1], order[-1] - len(order)):
        return unusual
    source = path[softmax].first
    scores = None if _narrows(source, softmax) else _scores(source, order, effects.calls)
    if not scores or "out" in path[softmax].kwargs:
        return "its scores are not a product, then steps with numbers, and then masks"

    nodes, result = sorted({*scores.nodes, *path, last}), example(last)
    if result.dtype not in (torch.float32, *HALVES):
        return "attention's kernels take only float32, bfloat16 and float16"
    if example(nodes[0]).dtype != result.dtype or not all(
        example(x).dtype in (torch.float32, result.dtype) and example(x).device == result.device
        for x in nodes
    ):
        return "it changes its dtype or device on the way, other than for a softmax in float32"
    if dropout and effects.may_draw(dropout):
        later = (x for x in effects.calls if dropout < x < last and x not in nodes)
        if any(map(effects.may_draw, later)):
            return "something after its dropout may draw random numbers"
    strides = [pytorch.size_for(stride, 128) for stride in result.stride()]
    memory_order = tuple(sorted(range(result.dim()), key=lambda dim: -strides[dim]))
    if not is_contiguous(result.permute(memory_order)):
        return unusual
    itemsizes = example(softmax).itemsize, example(dropout or last).itemsize, result.itemsize
    return Pattern(
        *(nodes, scores.query, scores.key, values, (*scores.operations, *operations)),
        *(rate, result_dims, memory_order, itemsizes),
    )


def _scores(node: Any, order: Order, calls: Calls, depth: int = _MOST_OPERATIONS) -> Scores | None:
    call = calls.get(node) if isinstance(node, Node) else None
    if not call or "out" in call.kwargs or not is_dense_example(example(node)):
        return None
    if product := read_product(call):
        return _first_product(node, call, product, order)
    for source, earlier, operations in _readings(node, call, order) if depth else ():
        if _narrows(source, node) or (call.inplace and source is not call.first):
            continue
        if scores := _scores(source, earlier, calls, depth - 1):
            is_masked = any(isinstance(x, Mask) for x in scores.operations)
            if not (is_masked and any(isinstance(x, Step) for x in operations)):
                return scores._replace(
                    operations=(*scores.operations, *operations), nodes=(*scores.nodes, node)
                )
    return None


def _first_product(node: Node, call: Call, product: Product, order: Order) -> Scores | None:
    *batch, row, column = (product.result[dim] for dim in order)
    operations: list[Operation | None] = []
    if call.name == "baddbmm":
        beta, alpha = call.kwargs.get("beta", 1), call.kwargs.get("alpha", 1)
        operations = [_step("mul", alpha)]
        # With a `beta` of zero, a trained input gets a gradient of zeros.
        if beta != 0 or example(call.first).requires_grad:
            operations.append(_mask("add", call.first, None, node, order) if beta == 1 else None)
    for left, right in (product.factors, product.factors[::-1]):
        query = left.arranged(batch, row, product.summed)
        key = right.arranged(batch, column, product.summed)
        if query and key and None not in operations:
            return Scores(query, key, tuple(x for x in operations if x), (node,))
    return None


def _readings(node: Node, call: Call, order: Order) -> list[tuple[Any, Order, Sequence[Operation]]]:
    """Each argument that could be the scores, with its order and what the call does to it."""
    if _is_cast(call):
        return [(call.first, order, ())]
    if _moves(call):
        return [(call.first, *moved)] if (moved := _before_move(node, call, order)) else []
    found: list[tuple[Any, Operation | None]] = []
    match call.name, call.args if not call.kwargs else None:
        case "tanh", (scores,):
            found = [(scores, _step("tanh"))]
        case "div", (scores, number):
            found = [(scores, _step("div", number))]
        case "mul", (a, b):
            found = [(a, _step("mul", b)), (b, _step("mul", a))]
        case "add", (a, b):
            found = [(x, _mask("add", y, None, node, order)) for x, y in ((a, b), (b, a))]
        case "masked_fill", (scores, mask, filler):
            found = [(scores, _mask("hide", mask, filler, node, order))]
        case "where", (a, b, c):
            # The method takes its condition second, and the function first.
            mask, a = (a, b) if is_tensor(a) and example(a).dtype == torch.bool else (b, a)
            found = [
                (a, _mask("show", mask, c, node, order)),
                (c, _mask("hide", mask, a, node, order)),
            ]
    return [
        (source, order, [operation])
        for source, operation in found
        if operation
        and is_tensor(source)
        and same_sizes(example(source).shape, example(node).shape)
    ]


def _step(name: str, *numbers: Any) -> Step | None:
    return Step(name, numbers) if all(map(_is_number, numbers)) else None


def _mask(kind: str, tensor: Any, filler: Any, result: Node, order: Order) -> Mask | None:
    mask, scores = example(tensor), example(result)
    dtypes = (torch.float32, *HALVES) if kind == "add" else (torch.bool,)
    if not (is_dense_example(mask) and mask.device == scores.device and mask.dtype in dtypes):
        return None
    if kind != "add" and not _is_number(filler):
        return None
    if isinstance(filler, (int, float)) and not filler <= LARGEST_FILLER:
        return None
    missing = len(order) - mask.dim()
    dims = tuple(dim - missing if dim >= missing else None for dim in order)
    return Mask(kind, Arranged(tensor, dims), filler, scores.dtype)


def _is_number(value: Any) -> bool:
    """A tensor counts if it has rank 0, and its value can be read without a wait."""
    number = example(value)
    if is_dense_example(number):
        return bool(number.dim() == 0 and number.is_cpu and not number.requires_grad)
    return isinstance(number, (int, float, torch.SymInt, torch.SymFloat))


def _moves(call: Call) -> bool:
    moves = operator_of(call).rows in (Rows.SAME, Rows.RESHAPED, Rows.PERMUTED)
    return moves and not call.inplace and is_tensor(call.first)


def _before_move(node: Node, call: Call, order: Order) -> tuple[Order, Sequence[Reshape]] | None:
    """The order of the argument. None if the call mixes queries or keys with anything else."""
    source, rows = example(call.first), operator_of(call).rows
    if source.dtype != example(node).dtype or source.requires_grad != example(node).requires_grad:
        return None  # `view(dtype)` reads the bits anew.
    if rows is Rows.SAME:
        return order, ()
    if rows is Rows.PERMUTED:
        origins = order_of(call, len(order))
        return (tuple(origins[dim] for dim in order), ()) if origins else None
    keeps_matrices = same_sizes(source.shape[-2:], example(node).shape[-2:])
    if not keeps_matrices or order[:-2] != tuple(range(len(order) - 2)):
        return None
    earlier = (*range(source.dim() - 2), *(dim - len(order) + source.dim() for dim in order[-2:]))
    sizes = [x for x in node.all_input_nodes if x is not call.first]
    return earlier, [Reshape(copy_of([node], [call.first, *sizes]), sizes, order[-1] < order[-2])]


def _sizes(node: Node, dims: Dims) -> list[Any]:
    return [example(node).shape[dim] for dim in dims]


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
