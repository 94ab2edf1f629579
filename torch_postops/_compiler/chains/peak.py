"""The rules that keep a chain from raising the peak of memory.

A chain runs at its last node, so until then it holds tensors that eager PyTorch has already freed.
Eager holds the running value instead. This finds views by comparing the storages of Dynamo's
example tensors. A mistake can only cost memory or time, never a wrong result.

The rules read which dimensions a tensor has, and never their sizes. A checkpoint may recompute
through a graph that was compiled for other sizes, which must then make the same chains.
"""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence

from torch import Tensor, UntypedStorage
from torch.fx import Node

from torch_postops._compiler.chains.links import Link
from torch_postops._compiler.chains.rounding import steps_of
from torch_postops._compiler.chains.steps import ChainStep, tensor_operands
from torch_postops._compiler.graph.calls import is_graph_input
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import example, same_sizes, storages_of, tensors_of


class Lifetimes:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self._position = {node: position for position, node in enumerate(nodes)}
        self._last_use: dict[UntypedStorage, float] = {}
        self._owners: dict[UntypedStorage, Tensor] = {}  # the first tensor in each
        # What each node that allocates reads and makes: a reduction may need as much to work in.
        self._demand: dict[Node, list[UntypedStorage]] = {}
        for node, position in self._position.items():
            read = storages_of(node.all_input_nodes)
            made = {t.untyped_storage(): t for t in tensors_of(node)}
            made = {storage: t for storage, t in made.items() if storage not in self._owners}
            self._owners |= made
            is_callers = is_graph_input(node)
            for storage in [*read, *made]:
                until = math.inf if is_callers else position
                self._last_use[storage] = max(self._last_use.get(storage, 0), until)
            if made and not is_callers:
                self._demand[node] = [*read, *made]

    def held_between(self, tensors: Iterable[Node], value: Node, nodes: Collection[Node]) -> float:
        """What a chain of `tensors` holds at the last allocation between `value` and `nodes`.

        It counts what eager has freed by then, and the buffer of `value`, whose size is the unit.
        """

        whole = _long_dims(example(value))

        def allocates_much(node: Node) -> bool:
            tensors = (self._owners[storage] for storage in self._demand.get(node, ()))
            return any(_long_dims(tensor) >= min(whole, 2) for tensor in tensors)

        node = max(nodes, key=self._position.__getitem__)
        while node is not value and (node in nodes or not allocates_much(node)):
            node = node.prev
        if node is value:
            return 0
        held = {tensor.untyped_storage(): tensor for tensor in tensors_of(list(tensors))}
        total: float = not held.keys().isdisjoint(storages_of(value))
        for storage, tensor in held.items():
            if self._last_use[storage] >= self._position[node]:
                continue
            if not same_sizes([tensor.numel()], [self._owners[storage].numel()]):
                return math.inf  # It is a part of something larger.
            # It broadcasts to the value. Biases, gates and statistics count as nothing.
            total += (_long_dims(tensor) == whole) * tensor.itemsize / example(value).itemsize
        return total


def _gradient_buffers(chain: Sequence[ChainStep], result: Node) -> int:
    """How many operands of the result's size get a gradient in memory of its own.

    One backward pass writes them all while it holds what was saved. Eager makes one at a time. A
    plain addition at either end of the chain shares the tensor of another gradient.
    """

    def adds(step: ChainStep) -> bool:
        return (step.name == "add" and step.second == 1) or step.name.startswith("to_")

    inner = list(itertools.dropwhile(adds, chain))
    inner = list(itertools.dropwhile(adds, reversed(inner)))
    operands = (example(step.first) for step in inner if isinstance(step.tensor_operand, Node))
    return bool(example(result).requires_grad) * sum(
        operand.requires_grad and same_sizes(operand.shape, example(result).shape)
        for operand in operands
    )


def _long_dims(tensor: Tensor) -> int:
    """Dynamo never lets a size of 1 vary, so every graph that serves a call counts the same."""
    return sum(not same_sizes([size], [1]) for size in tensor.shape)


def writes_its_input(link: Link, effects: Effects) -> bool:
    """Whether eager PyTorch runs the link in place."""
    call = effects.calls[link.nodes[0]]
    return call is not None and call.written is link.value


def may_overwrite(first: Link, effects: Effects) -> bool:
    """Whether the chain's input is dead, for the backward of earlier nodes too."""
    source = first.value
    if not effects.is_private(source, first.nodes):
        return False
    is_forgotten = not example(source).requires_grad or effects.forgets_result(source)
    return is_forgotten or writes_its_input(first, effects)


def why_not_join(
    links: Sequence[Link], link: Link, lifetimes: Lifetimes, effects: Effects
) -> str | None:
    operands = [x for x in tensor_operands(steps_of(links)) if isinstance(x, Node)]
    held = lifetimes.held_between([links[0].value, *operands], link.value, link.nodes)
    # Eager holds the running value, and its next step may need no other buffer.
    needs_another = writes_its_input(link, effects) and not may_overwrite(links[0], effects)
    if not held <= (0 if needs_another else 1):
        return "a longer chain would hold tensors that eager has freed"
    if _gradient_buffers(steps_of([*links, link]), link.nodes[-1]) > 1:
        return "a longer chain's backward would hold more gradients at once than eager's"
    return None
