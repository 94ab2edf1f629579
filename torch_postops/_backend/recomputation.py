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

from torch_postops._backend.calls import example, is_plain, read_call, storages_of
from torch_postops._backend.chain_steps import tensor_operands
from torch_postops._backend.fusion import Fused
from torch_postops._backend.patterns import PRODUCTS
from torch_postops._platform import pytorch
from torch_postops._platform.extension import _C

# Their backward reads their input.
_KEEP_THEIR_INPUT = PRODUCTS | {
    *("batch_norm", "group_norm", "layer_norm", "rms_norm", "scaled_dot_product_attention"),
    *(f"{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)),
}
_KEEP_NOTHING = frozenset(("add", "sub", "mean", "sum", "cat", "stack", "size", "numel"))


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
                dtype = example(reader).dtype if _name(reader) in PRODUCTS else None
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


def _name(node: Node) -> str | None:
    return call.name if (call := read_call(node)) else None


def _keeps_input(reader: Node) -> bool:
    chain = reader.target
    keeps = (
        chain.fusion.head is not None
        if isinstance(chain, Fused)
        else _name(reader) in _KEEP_THEIR_INPUT
    )
    return keeps and _is_trained(reader)


def _may_save(reader: Node) -> bool:
    return _name(reader) not in _KEEP_NOTHING and _is_trained(reader)


def _is_trained(node: Node) -> bool:
    return any(is_plain(x) and x.requires_grad for x in pytorch.tree_leaves(example(node)))


def _is_kept(source: object, chain: Node) -> bool:
    """Whether autograd keeps this tensor, whatever the chain does."""
    if not isinstance(source, Node) or not is_plain(tensor := example(source)):
        return False
    if _name(source) == "softmax" and tensor.requires_grad:
        return True
    return any(_keeps_as_it_is(reader, source) for reader in source.users if reader is not chain)


def _keeps_as_it_is(reader: Node, source: Node) -> bool:
    """A wrong yes would make backward raise after a write that eager allows."""
    if not _is_trained(reader) or not reader.args or reader.args[0] is not source:
        return False
    tensor, name = example(source), _name(reader) or ""
    # Autocast keeps a copy, and so do some operators for other layouts.
    if getattr(example(reader), "dtype", None) != tensor.dtype:
        return False
    if name.startswith("conv") and name in PRODUCTS:
        return len(reader.args) < 5 or not isinstance(reader.args[4], str)  # "same" may pad a copy
    if not pytorch.is_laid_out_as(tensor, memory_format=torch.contiguous_format):
        return False
    if name in ("linear", "mm", "bmm", "matmul") and len(reader.args) > 1:
        other = example(reader.args[1])
        is_broadcast = name == "matmul" and other.dim() > 2
        return other.requires_grad and not is_broadcast
    return name in _KEEP_THEIR_INPUT - PRODUCTS - {"rms_norm", "scaled_dot_product_attention"}
