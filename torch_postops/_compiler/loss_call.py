"""Puts one call in the place of a loss and of the nodes that lead to it (csrc/call/loss_call.h)."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops._compiler.graph.calls import example
from torch_postops._compiler.lean_calls import aligned_linear, is_unaligned_linear
from torch_postops._compiler.match.losses import Rows
from torch_postops._compiler.options import Options
from torch_postops._compiler.plan.hosting import as_product
from torch_postops._compiler.plan.losses import Loss
from torch_postops._compiler.plan.rewriting import copy_of
from torch_postops._compiler.prepared import Description, function_at
from torch_postops._extension import _C
from torch_postops._functional import products

_DECLINED = "it is too small to gain, or one of its arguments is unusual"


def emit_loss(loss: Loss, options: Options) -> "LossCall":
    rows = _replace_shape_readers(loss)
    call = LossCall(loss, rows, options)
    *inner, last = loss.nodes
    last.target = _AtSource(function_at(loss.entry.source, call.run))
    last.args, last.kwargs = tuple(call.arguments), {}
    for node in reversed(inner):
        node.graph.erase_node(node)
    return call


class LossCall:
    def __init__(self, loss: Loss, rows: Node | None, options: Options) -> None:
        self.refusal: str | None = None  # why the last call ran unfused
        self._functions_are_replaced = False
        self._class_dim, self._origin = loss.class_dim, loss.origin
        self._dtype, self._own_products = example(loss.node).dtype, options.products

        # The arguments start with the logits, or with the tensors of their linear layer.
        description = Description(None, loss.linear[:3] if loss.linear else [loss.logits])
        self._is_transposed = loss.linear and loss.linear.is_transposed
        self._multiply = _product_of(loss, options) if loss.linear else None
        for step in loss.steps:
            description.add_step(step)
        self._chain = description.chain_getter()
        members = loss.criterion._asdict() | {"rows": rows}
        del members["input"]
        self._names, self._logits_dtype = list(members), example(loss.logits).dtype
        self._values = operator.itemgetter(*map(description.place_of, members.values()))

        nodes = loss.nodes[bool(loss.linear) :]
        read = (source for node in nodes for source in node.all_input_nodes)
        others = [x for x in dict.fromkeys(read) if x is not loss.logits and x not in nodes]
        self._unfused = copy_of(nodes, [loss.logits, *others])
        self._other_places = [description.place_of(other) for other in others]
        self.arguments = description.arguments

    def set_functions_replaced(self, are_replaced: bool) -> None:
        self._functions_are_replaced = are_replaced

    def run(self, *arguments: Any) -> Tensor:
        members = self._chain(arguments)
        members.update(zip(self._names, self._values(arguments), strict=True))
        members["logits_dtype"] = self._logits_dtype
        logits, loss, may_fuse = arguments[0], None, not self._functions_are_replaced
        if self._multiply:
            input, weight, bias = arguments[:3]
            if may_fuse:
                by_class = weight.t() if self._is_transposed else weight
                loss = _C.loss_of_product(members, input, by_class, bias, self._own_products)
            if loss is None:
                logits = self._multiply(input, weight, bias)
        if loss is None and may_fuse:
            loss = _C.loss_of_logits(members, logits, self._class_dim, *self._origin)
        if loss is not None:
            self.refusal = None
            return loss.to(self._dtype)
        self.refusal = _DECLINED if may_fuse else "one of its functions has been replaced"
        return self._unfused(logits, *map(arguments.__getitem__, self._other_places))


class _AtSource(functools.partial[Any]):
    __name__ = "fused_loss"  # for the graph's code


def _product_of(loss: Loss, options: Options) -> Callable[..., Tensor]:
    assert loss.linear is not None
    if loss.linear.is_transposed:
        return lambda input, weight, _: input @ weight
    if options.products and is_unaligned_linear(loss.logits):
        return aligned_linear
    is_ours = options.products and as_product(loss.logits)
    return products.linear if is_ours else torch.nn.functional.linear


def _replace_shape_readers(loss: Loss) -> Node | None:
    """Gives them stand-ins, which have the right shape and no memory.

    If the views drop or reorder rows, it returns a node that numbers the rows which are left.
    """
    graph, taken = loss.node.graph, set(loss.nodes)
    selects = any(stage.rows is Rows.SELECTED for stage in loss.stages)
    if not selects and all(user in taken for node in loss.nodes[:-1] for user in node.users):
        return None

    def stand_in_for(node: Node) -> None:
        node.replace_all_uses_with(shape, lambda user: user not in taken)

    def viewed(view: Node, tensor: Node) -> Node:
        return graph.node_copy(view, lambda x: tensor if x is stage.source else x)

    with graph.inserting_before(loss.nodes[0]):
        if loss.linear:
            input, weight, _, is_transposed = loss.linear
            shape = graph.call_function(_like_product, (input, weight, int(is_transposed)))
        else:
            shape = graph.call_function(_like, (loss.logits,))
        numbering = shape, loss.class_dim, example(loss.logits).device
        rows = graph.call_function(_number_rows, numbering) if selects else None
    if loss.linear:
        stand_in_for(loss.logits)
    for stage in loss.stages:
        node, change = stage.node, stage.rows
        with graph.inserting_before(node):
            if change is not Rows.SAME:
                shape = viewed(node, shape)
            if rows is not None and change is Rows.RESHAPED:
                rows = graph.call_function(_reshape_rows, (rows, shape, stage.class_dim))
            elif rows is not None and change is not Rows.SAME:
                rows = viewed(node, rows)
        stand_in_for(node)
    return rows


def _of_shape(shape: Sequence[int]) -> Tensor:
    return torch.empty((), device="cpu").expand(shape)


def _like(tensor: Tensor) -> Tensor:
    return _of_shape(tensor.shape)


def _like_product(input: Tensor, weight: Tensor, class_dim: int) -> Tensor:
    return _of_shape((*input.shape[:-1], weight.shape[class_dim]))


def _with_one_class(logits: Tensor, class_dim: int) -> list[int]:
    return [1 if dim == class_dim else size for dim, size in enumerate(logits.shape)]


def _number_rows(logits: Tensor, class_dim: int, device: torch.device) -> Tensor:
    shape = _with_one_class(logits, class_dim)
    return torch.arange(math.prod(shape), device=device).view(shape)


def _reshape_rows(rows: Tensor, logits: Tensor, class_dim: int) -> Tensor:
    return rows.reshape(_with_one_class(logits, class_dim))
