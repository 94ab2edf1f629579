"""Runs a graph node by node for `explain`, and notes what autograd really stores on the way."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.multiprocessing import reductions
from torch.nn import Parameter

from torch_postops._compat import pytorch
from torch_postops._compiler.graph.operators import operator_named
from torch_postops._compiler.memory.operators import MADE_BY_A_PRODUCT
from torch_postops._compiler.memory.saves import NO_RECIPE
from torch_postops._compiler.report import Entry, entry_at
from torch_postops._extension import _C

StorageWeakRef: Any = reductions.StorageWeakRef

open_ledger: ContextVar["Ledger | None"] = ContextVar("open_ledger", default=None)


class Ledger:
    """The storages of one call of a model, over all its graphs. It keeps none of them alive."""

    def __init__(self) -> None:
        # A weak reference also keeps its address from being used again.
        self._origins: dict[int, tuple[StorageWeakRef, Entry | None]] = {}
        self._kept: dict[int, Entry] = {}
        self._recomputed: dict[int, Entry] = {}

    @property
    def kept(self) -> list[Entry]:
        return [entry for key, entry in self._kept.items() if not self._origins[key][0].expired()]

    @property
    def recomputed(self) -> list[Entry]:
        return list(self._recomputed.values())

    def note_origin(self, results: object, origin: Entry | None, replaces: bool = False) -> None:
        """Without an origin, they are never listed."""
        for storage in _storages(pytorch.tree_leaves(results)):
            known = self._origins.get(key := pytorch.storage_id(storage))
            if known is None or (replaces and known[1] is not None):
                self._origins[key] = StorageWeakRef(storage), origin

    def note_saved(
        self, saver: Entry, held: Sequence[Tensor], recomputed: Sequence[tuple[int, int]]
    ) -> None:
        starts_with_product = operator_named(saver.operators[0]).is_product
        for tensor in held:
            reason = "its operator makes it inside, for its own backward"
            if tensor.dtype in (torch.uint8, torch.bool):
                reason = "it is a mask, or a choice among elements"
            elif starts_with_product and len(saver.operators) > 1 and tensor.dim() > 1:
                reason = MADE_BY_A_PRODUCT
            self.note_origin(tensor, replace(saver, reason=reason))
        for storage in _storages(held):
            key = pytorch.storage_id(storage)
            if (origin := self._origins[key][1]) and storage.nbytes():
                self._kept.setdefault(key, replace(origin, nbytes=storage.nbytes()))
        for key, nbytes in recomputed:
            origin = self._origins.get(key, (None, None))[1] or saver
            self._recomputed.setdefault(key, replace(origin, reason=None, nbytes=nbytes))

    def note_outside_graphs(self, outputs: object, arguments: object, state: object) -> None:
        """Adds what the code between the graphs keeps. Only autograd's own graph shows that."""
        self.note_origin(state, None)
        waiting, seen = _nodes_of(outputs), {None, *_nodes_of(arguments)}
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            held = pytorch.saved_without_hooks(node)
            entry = Entry((node.name(),), "", "it is outside the compiled parts of the model")
            self.note_origin(held, entry)
            self.note_saved(entry, held, ())


def _nodes_of(tensors: object) -> list[Any]:
    return [x.grad_fn for x in pytorch.tree_leaves(tensors) if isinstance(x, Tensor)]


@contextmanager
def accounting(arguments: object) -> Iterator[Ledger]:
    """Each graph that runs in this context adds its tensors. The `arguments` existed before."""
    ledger = Ledger()
    ledger.note_origin(arguments, None)
    token = open_ledger.set(ledger)
    try:
        yield ledger
    finally:
        open_ledger.reset(token)


def _storages(values: Iterable[object]) -> list[torch.UntypedStorage]:
    tensors = (x for x in values if isinstance(x, Tensor) and type(x) in (Tensor, Parameter))
    return [x.untyped_storage() for x in tensors if pytorch.has_storage(x) and not x.is_nested]


class Accountant(Interpreter):
    """`labels` has an entry for each node that makes a tensor, with the reason for keeping that.

    `namers` may have a better one for a tensor that a node saves.
    """

    def __init__(
        self,
        module: GraphModule,
        labels: Mapping[Node, Entry],
        namers: Mapping[Node, Callable[[Tensor], Entry | None]],
        ledger: Ledger,
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._labels, self._namers, self._ledger = labels, namers, ledger
        self._open_contexts = ExitStack()

    def call(self, inputs: Sequence[Any]) -> Any:
        with self._open_contexts:
            return self.run(*inputs, enable_io_processing=False)

    def run_node(self, n: Node) -> Any:
        name = str(getattr(n.target, "__name__", n.target))
        if "saved_tensors" in name:  # It changes the hooks, by which we watch.
            return super().run_node(n)
        result, held, recomputed = _C.watch_saving(partial(super().run_node, n))
        if n.target is ExitStack:  # See tracing/with_statements.py.
            self._open_contexts.enter_context(result)
        label = self._labels.get(n) or entry_at(n, [name], NO_RECIPE)
        if n.op == "placeholder":
            is_state = isinstance(result, Parameter) or pytorch.is_module_state(n)
            origin = Entry(("input",), label.source, "it comes from outside its graph")
            self._ledger.note_origin(result, None if is_state else origin)
        else:
            self._ledger.note_origin(result, label, replaces=n in self._labels)
        for tensor in held if n in self._namers else ():
            if entry := self._namers[n](tensor):
                self._ledger.note_origin(tensor, entry, replaces=True)
        self._ledger.note_saved(label, held, recomputed)
        return result
