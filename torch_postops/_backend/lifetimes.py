"""The rule that keeps a chain from raising the peak of memory.

A chain runs at its last node, so until then it holds tensors that eager PyTorch has already freed.
Eager holds the running value instead. Sizes and storages are those of Dynamo's examples, which is
enough where only memory is at stake.
"""

import math
from collections.abc import Collection, Iterable

from torch import UntypedStorage
from torch.fx import Graph, Node

from torch_postops._backend.calls import example, storages_of
from torch_postops._platform import pytorch

# Biases, gates and statistics stay below this fraction of the running value, and do not count.
_SMALL = 1 / 8


class Lifetimes:
    def __init__(self, graph: Graph) -> None:
        self._position = {node: position for position, node in enumerate(graph.nodes)}
        self._last_use: dict[UntypedStorage, float] = {}
        # For each node that allocates, its largest tensor: a reduction may need as much to work in.
        self._demand: dict[Node, float] = {}
        for node, position in self._position.items():
            read = [storage for source in node.all_input_nodes for storage in storages_of(source)]
            made = [storage for storage in storages_of(node) if storage not in self._last_use]
            is_callers = node.op in ("placeholder", "get_attr")
            for storage in read + made:
                until = math.inf if is_callers else position
                self._last_use[storage] = max(self._last_use.get(storage, 0), until)
            if made and not is_callers:
                self._demand[node] = max(_bytes(storage.nbytes()) for storage in read + made)

    def held_between(self, tensors: Iterable[Node], value: Node, nodes: Collection[Node]) -> float:
        """What a chain of `tensors` holds at the last allocation between `value` and `nodes`.

        It counts what eager has freed by then, and the buffer of `value`, whose size is the unit.
        """
        size: float = _bytes(example(value).numel()) * example(value).itemsize
        node = max(nodes, key=self._position.__getitem__)
        while node is not value and (node in nodes or self._demand.get(node, 0) <= size * _SMALL):
            node = node.prev
        if node is value or size == 0:
            return 0
        storages = {storage for tensor in tensors for storage in storages_of(tensor)}
        freed = [_bytes(s.nbytes()) for s in storages if self._last_use[s] < self._position[node]]
        holds_value = not storages.isdisjoint(storages_of(value))
        return holds_value + sum(count for count in freed if count > size * _SMALL) / size


def _bytes(count: int) -> float:
    hint = pytorch.size_hint(count)
    return math.inf if hint is None else hint
