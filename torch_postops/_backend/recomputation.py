"""Decides which chains' results backward computes again, and has their readers save the recipe.

Only memory and time are at stake here, so the examples' storages may tell what is a view.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_postops._backend.calls import example, is_plain, read_call, storages_of
from torch_postops._backend.patterns import PRODUCTS
from torch_postops._backend.runtime import FusedChain
from torch_postops._functional import recipes
from torch_postops._platform import pytorch

# Their backward reads their input.
_KEEP_THEIR_INPUT = PRODUCTS | {
    *("batch_norm", "group_norm", "layer_norm", "rms_norm", "scaled_dot_product_attention"),
    *(f"{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3)),
}
_KEEP_NOTHING = frozenset(("add", "sub", "mean", "sum", "cat", "stack", "size", "numel"))


def is_worth_a_recipe(node: Node) -> bool:
    """Whether the tensor is large, and kept for the backward of a later layer alone."""
    return _is_large_and_trained(node) and any(map(_keeps_input, _readers(node) or ()))


def plan(graph: Graph) -> None:
    """For a graph whose chains have been rewritten."""
    readers: dict[Node, set[Node]] = {}  # of results with recipes, and the views that each takes
    for node in graph.nodes:
        if not isinstance(node.target, FusedChain) or not _is_large_and_trained(node):
            continue
        savers = {reader: v for reader, v in (_readers(node) or {}).items() if _may_save(reader)}
        if savers:
            places = [place for place, source in enumerate(node.args) if _is_kept(source, node)]
            node.target.offer_recipe(kept_by_others=places)
        for reader, views in savers.items():
            readers.setdefault(reader, set()).update(views)
    for reader, views in readers.items():
        if isinstance(reader.target, FusedChain):
            reader.target.reads_recipes = True
        else:
            _let_save_recipes(reader, views)


def _is_large_and_trained(node: Node) -> bool:
    """A size that changes is judged at each call, since a checkpoint may switch between graphs."""
    tensor: Tensor = example(node)
    is_small = statically_known_true(tensor.numel() * tensor.itemsize < recipes.LEAST_BYTES)
    return tensor.requires_grad and not is_small


def _readers(node: Node) -> Mapping[Node, set[Node]] | None:
    """What reads the tensor, and through which views. None if it escapes, or is written."""
    storages = storages_of(node)
    readers: dict[Node, set[Node]] = {}
    views, seen = [node], {node}
    while views:
        view = views.pop()
        for user in view.users:
            if not isinstance(user.target, FusedChain):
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
    keeps = chain.has_head if isinstance(chain, FusedChain) else _name(reader) in _KEEP_THEIR_INPUT
    return keeps and _is_trained(reader)


def _may_save(reader: Node) -> bool:
    return _name(reader) not in _KEEP_NOTHING and _is_trained(reader)


def _is_trained(node: Node) -> bool:
    return any(is_plain(x) and x.requires_grad for x in pytorch.tree_leaves(example(node)))


def _is_kept(source: Any, chain: Node) -> bool:
    """Whether autograd keeps this tensor, whatever the chain does."""
    if not is_plain(tensor := example(source)):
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


def _let_save_recipes(reader: Node, views: set[Node]) -> None:
    if _name(reader) in PRODUCTS:
        # Autocast's own copy would have no recipe.
        dtype = example(reader).dtype
        for view in views:
            if example(view).dtype != dtype and dtype.itemsize == 2:
                with reader.graph.inserting_before(reader):
                    cast = reader.graph.call_function(recipes.cast, (view, dtype))
                reader.replace_input_with(view, cast)
    function: Any = _method(reader.target) if reader.op == "call_method" else reader.target
    reader.op, reader.target = "call_function", SavingRecipes(function)


def _method(name: Any) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: getattr(tensor, name)(*args, **kwargs)


@dataclass(eq=False)
class SavingRecipes:
    function: Callable[..., Any]

    __name__ = "saving_recipes"  # for the graph's code

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not recipes.are_among((*args, *kwargs.values())):
            return self.function(*args, **kwargs)
        with recipes.saving():
            return self.function(*args, **kwargs)
