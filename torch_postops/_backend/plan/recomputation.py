"""Decides which chains' results backward computes again, and which readers save their recipes.

This finds views by comparing the storages of Dynamo's example tensors. A mistake there can only
cost memory or time, never a wrong result.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_postops._backend.graph.calls import (
    example,
    is_dense_example,
    read_call,
    same_sizes,
    storages_of,
)
from torch_postops._backend.graph.operators import Keeps, Operator, operator_of
from torch_postops._backend.match.chain_steps import tensor_operands
from torch_postops._backend.plan.fusion import Fused
from torch_postops._platform import pytorch
from torch_postops._platform.extension import _C


@dataclass
class Recomputation:
    # For each chain whose result may get a recipe: those of its tensors that other nodes keep.
    kept_by_others: dict[Node, int] = field(default_factory=dict)
    # For each reader of such results: the views that it takes, each with the result's node.
    readers: dict[Node, dict[Node, Node]] = field(default_factory=dict)
    # The dtype to which autocast would copy a view for a reader.
    casts: dict[tuple[Node, Node], torch.dtype] = field(default_factory=dict)


def is_worth_a_recipe(node: Node) -> bool:
    """Whether the tensor is large, and kept for the backward of a later layer alone."""
    return _is_large_and_trained(node) and any(map(_keeps_input, _readers(node) or ()))


def plan_recomputation(graph: Graph) -> Recomputation:
    """For a graph whose chains have been rewritten."""
    plan = Recomputation()
    for node in graph.nodes:
        if not isinstance(node.target, Fused) or not _is_large_and_trained(node):
            continue
        savers = {reader: v for reader, v in (_readers(node) or {}).items() if _may_save(reader)}
        if savers:
            tensors = [node.args[0], *tensor_operands(node.target.fusion.steps)]
            plan.kept_by_others[node] = sum(
                _is_kept(x, node) << bit for bit, x in enumerate(tensors)
            )
        for reader, views in savers.items():
            for view in views:
                plan.readers.setdefault(reader, {})[view] = node
                dtype = example(reader).dtype if _operator(reader).is_product else None
                if dtype is not None and dtype.itemsize == 2 and dtype != example(view).dtype:
                    plan.casts[reader, view] = dtype
    return plan


def _is_large_and_trained(node: Node) -> bool:
    """A size that changes is judged at each call, since a checkpoint may switch between graphs."""
    tensor: Tensor = example(node)
    is_small = statically_known_true(
        tensor.numel() * tensor.itemsize < _C.switches.least_recipe_bytes
    )
    return tensor.requires_grad and not is_small


def _readers(node: Node) -> Mapping[Node, set[Node]] | None:
    """What reads the tensor, and through which views. None if it escapes, or is written."""
    storages = storages_of(node)
    readers: dict[Node, set[Node]] = {}
    views, seen = [node], {node}
    while views:
        view = views.pop()
        for user in view.users:
            if not isinstance(user.target, Fused):
                call = read_call(user)
                if call is None or call.written is view or "out" in call.kwargs:
                    return None
                if any(storage in storages for storage in storages_of(user)):
                    views += {user} - seen
                    seen.add(user)
                    continue
            readers.setdefault(user, set()).add(view)
    return readers


def _operator(node: Node) -> Operator:
    return operator_of(read_call(node))


def _keeps_input(reader: Node) -> bool:
    has_head = isinstance(reader.target, Fused) and reader.target.fusion.head is not None
    return (has_head or _operator(reader).keeps_an_input) and _is_trained(reader)


def _may_save(reader: Node) -> bool:
    return _operator(reader).keeps is not Keeps.NOTHING and _is_trained(reader)


def _is_trained(node: Node) -> bool:
    return any(is_dense_example(x) and x.requires_grad for x in pytorch.tree_leaves(example(node)))


def _is_kept(source: object, chain: Node) -> bool:
    """Whether autograd keeps this tensor, whatever the chain does."""
    if not isinstance(source, Node) or not is_dense_example(tensor := example(source)):
        return False
    if _operator(source).keeps is Keeps.RESULT and tensor.requires_grad:
        return True
    return any(_keeps_as_it_is(reader, source) for reader in source.users if reader is not chain)


def _keeps_as_it_is(reader: Node, source: Node) -> bool:
    """A wrong yes would make backward raise after a write that eager allows."""
    if not _is_trained(reader) or not reader.args or reader.args[0] is not source:
        return False
    tensor, keeps = example(source), _operator(reader).keeps
    # Autocast keeps a copy, and so do some operators for other layouts.
    if getattr(example(reader), "dtype", None) != tensor.dtype:
        return False
    if keeps is Keeps.INPUT:
        return len(reader.args) < 5 or not isinstance(reader.args[4], str)  # "same" may pad a copy
    if not pytorch.is_laid_out_as(tensor, memory_format=torch.contiguous_format):
        return False
    if keeps is Keeps.INPUT_FOR_SECOND and len(reader.args) > 1:
        # A batch of second matrices may broadcast the first, into a copy.
        second = example(reader.args[1])
        return second.requires_grad and (
            second.dim() <= 2 or same_sizes(second.shape[:-2], tensor.shape[:-2])
        )
    return keeps is Keeps.CONTIGUOUS_INPUT
