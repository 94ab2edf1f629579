"""Groups a graph's tensors by the memory that they share, and says who else can reach each group.

This finds views by comparing the storages of Dynamo's example tensors. A real result may be a view
where its example is a copy, so what can reach such a result counts as reaching its input too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import UntypedStorage
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true

from torch_postops._compat import pytorch
from torch_postops._compiler.graph.calls import Calls
from torch_postops._compiler.graph.effects import is_inert
from torch_postops._compiler.graph.examples import example, is_dense_example, storages_of
from torch_postops._compiler.graph.operators import Result, operator_of
from torch_postops._compiler.memory.saves import Saves
from torch_postops._extension import _C

# Every size that varies counts as this, so that no plan depends on the call that was compiled.
_TYPICAL_SIZE = 128


@dataclass(eq=False)
class Value:
    """One result, with its views."""

    node: Node
    nbytes: int
    is_small: bool  # for a recipe, at every size that the graph serves
    is_exposed: bool = False  # The caller, or code that we do not know, can reach it.
    is_written: bool = False  # in place, later in the graph

    @property
    def may_change(self) -> bool:
        return self.is_exposed or self.is_written


def typical_bytes(node: Node, itemsize: int | None = None) -> int:
    tensor = example(node)
    return int(pytorch.size_for(tensor.numel(), _TYPICAL_SIZE) * (itemsize or tensor.itemsize))


def is_small(node: Node, itemsize: int | None = None) -> bool:
    """A size that changes is judged at each call."""
    tensor = example(node)
    nbytes = tensor.numel() * (itemsize or tensor.itemsize)
    return bool(statically_known_true(nbytes < _C.switches.least_recipe_bytes))


def grows_with(node: Node, result: Node) -> bool:
    """Whether typical sizes tell how large the node can be beside the result, at any call."""
    size, whole = example(node).numel(), example(result).numel()
    return free_symbols(size) == free_symbols(whole) or statically_known_true(size <= whole)


def find_values(calls: Calls, fused: Mapping[Node, Saves]) -> dict[Node, Value]:
    """For each node that gives a dense tensor. A node in `fused` stands for a whole fusion."""
    values: dict[Node, Value] = {}
    latest: dict[UntypedStorage, Value] = {}
    exposed: set[UntypedStorage] = set()
    for node, call in calls.items():
        written: Sequence[Node | None] = []
        if node in fused:
            written = fused[node].written
            exposed.update(storages_of(fused[node].exposed))
        elif call is not None:
            written = [call.written, *node.all_input_nodes[1:] * operator_of(call).writes(call)]
        elif not is_inert(node):
            exposed.update(storages_of([node, *node.all_input_nodes]))
        for storage in storages_of(written):
            if overwritten := latest.pop(storage, None):
                overwritten.is_written = True
        if is_dense_example(tensor := example(node)):
            storage = tensor.untyped_storage()
            if node in fused or storage not in latest:
                latest[storage] = Value(node, typical_bytes(node), is_small(node))
            values[node] = latest[storage]

    for value in reversed(dict.fromkeys(values.values())):
        node = value.node
        value.is_exposed |= example(node).untyped_storage() in exposed
        call = None if node in fused else calls[node]
        if call and (call.inplace or operator_of(call).result not in (Result.NEW, Result.UNSAVED)):
            for source in filter(None, map(values.get, node.all_input_nodes[:1])):
                source.is_exposed |= value.is_exposed
                source.is_written |= value.is_written
    return values
