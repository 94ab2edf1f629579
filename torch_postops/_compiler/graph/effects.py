"""What the nodes of a graph may do besides computing, and who can reach their tensors.

Dynamo does not guard on inputs that share memory, and a fake tensor's aliasing can differ from the
real one's. So nothing here compares storages: a tensor is private only if the graph made it for one
reader, and a write to any other may reach everything.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from torch.fx import Graph, Node

from torch_postops._compat import pytorch
from torch_postops._compiler.graph.calls import Call, is_graph_input, names_a_dtype, read_call
from torch_postops._compiler.graph.examples import example, is_tensor
from torch_postops._compiler.graph.operators import Result, changes_metadata, operator_of


class Effects:
    def __init__(self, graph: Graph, rounded_later: Mapping[Node, str]) -> None:
        self.rounded_later = rounded_later  # as last_bits.py finds it
        self.calls = {node: read_call(node) for node in graph.nodes}
        # Nodes of one scope run in the same grad mode, under the same autocast and on the same
        # stream. Within one stretch, moreover, only private tensors are written.
        self._scope: dict[Node, int] = {}
        self._stretch: dict[Node, int] = {}
        self._writers: set[Node] = set()
        self._targets: list[object] = []  # what each writer works on in place, if anything
        self._reshaped: set[int] = set()
        self._sole_owners: set[Node] = set()  # No earlier node shares their memory with others.
        scope = 0
        for node, call in self.calls.items():
            unknown = _is_unknown(node, call)
            scope += unknown
            self._scope[node] = scope
            if unknown or (call is not None and self._writes_shared(node, call)):
                self._writers.add(node)
                self._targets.append(call.first if call and call.inplace else None)
            self._stretch[node] = len(self._writers)
            if call is not None and call.inplace and changes_metadata(call.name):
                self._reshaped.add(id(example(call.first)))
            elif call is not None and self._gets_own_memory(node, call):
                self._sole_owners.add(node)

    def readers(self, node: Node) -> Iterator[Node]:
        """The users that need the node's elements. A chain's input has the same shape."""
        return (user for user in node.users if operator_of(self.calls[user]).reads_values)

    def lends_its_dtype(self, node: Node) -> bool:
        return any(operator_of(self.calls[user]).lends_dtype for user in node.users)

    def is_private(self, node: object, to: Collection[Node]) -> bool:
        """Whether only the nodes `to` can ever reach this node's memory."""
        # A call's `first` is None under a NumPy keyword, such as `x=`.
        if not isinstance(node, Node) or node not in self._sole_owners:
            return False
        scope = self._scope[node]
        return all(user in to and self._scope.get(user) == scope for user in self.readers(node))

    def note_saved(self, node: Node) -> None:
        """A fusion saves this result although its operator does not, so no chain may write it."""
        self._sole_owners.discard(node)
        for user in self._sole_owners.intersection(node.users):
            if (call := self.calls[user]) and not self._gets_own_memory(user, call):
                if call.inplace:
                    self._writers.add(user)
                self.note_saved(user)

    def forgets_result(self, node: Node) -> bool:
        return operator_of(self.calls[node]).result is Result.UNSAVED

    def writes(self, node: Node) -> bool:
        """Whether the node may write a tensor that others can reach, or do worse."""
        return node in self._writers

    def is_quiet_between(self, first: Node, last: Node) -> bool:
        """Whether what `first` reads would be the same, and read the same way, at `last`."""
        return self._stretch[first] == self._stretch[last]

    def keeps_floats_between(self, first: Node, last: Node) -> bool:
        """Whether only the grad mode changes, and integers that the graph made, such as labels."""
        return all(
            node.target is pytorch.GRAD_MODE_SWITCH or self._writes_own_integers(node)
            for node in self._writers
            if first < node <= last
        )

    def _writes_own_integers(self, node: Node) -> bool:
        call = self.calls[node]
        if not (call and call.inplace and self.has_own_memory(call.first)):
            return False
        # Only such a view could show the same memory as floats.
        views = (x for x in self.calls.values() if x and operator_of(x).rows and names_a_dtype(x))
        return example(call.first).dtype == torch.int64 and next(views, None) is None

    def may_draw(self, node: Node) -> bool:
        call = self.calls[node]
        return operator_of(call).may_draw(call) if call else not is_graph_input(node)

    def may_read_callers_tensors(self, node: Node) -> bool:
        if not operator_of(self.calls[node]).reads_values:
            return False
        return any(is_tensor(x) and not self.has_own_memory(x) for x in node.all_input_nodes)

    def has_own_memory(self, node: Node) -> bool:
        return node in self._sole_owners

    def is_reshaped(self, node: Node) -> bool:
        """Dynamo's example shows a tensor as the graph leaves it, so `t_()` falsifies its past."""
        return id(example(node)) in self._reshaped

    def meets_reshaped(self, node: Node) -> bool:
        return any(map(self.is_reshaped, (node, *node.all_input_nodes)))

    def why_not_merge(self, nodes: Sequence[Node]) -> str | None:
        """Why these nodes cannot all run where the last one does, and give only its result."""
        if any(map(self.meets_reshaped, nodes)):
            return (
                "the graph changes the shape or the autograd state of one of its tensors in place"
            )
        if not all(itertools.starmap(self._writes_only_newer, itertools.pairwise(nodes))):
            return "something between its nodes may write a tensor or change a mode"
        if any(reader not in nodes for node in nodes[:-1] for reader in self.readers(node)):
            return "a value inside it has another reader"
        return None

    def _writes_only_newer(self, first: Node, last: Node) -> bool:
        """Whether all that is written in between lies in memory that was made after `first`."""
        return all(
            isinstance(target, Node)
            and first < target
            and self.has_own_memory(target)
            and not self.is_reshaped(target)
            for target in self._targets[self._stretch[first] : self._stretch[last]]
        )

    def _gets_own_memory(self, node: Node, call: Call) -> bool:
        if "out" in call.kwargs:
            return False
        result = operator_of(call).result
        if call.inplace or result is Result.WHOLE_INPUT:
            return self.is_private(call.first, (node,))
        return result in (Result.NEW, Result.UNSAVED) or operator_of(call).allocates(call)

    def _writes_shared(self, node: Node, call: Call) -> bool:
        if "out" in call.kwargs:
            return True
        if call.inplace:
            return not self.is_private(call.first, (node,))
        return operator_of(call).writes(call)


def _is_unknown(node: Node, call: Call | None) -> bool:
    if is_graph_input(node) or is_inert(node):
        return False
    if call is None:
        # Arithmetic on sizes, such as math.sqrt, takes no tensor.
        is_number = isinstance(example(node), (torch.SymInt, torch.SymFloat, torch.SymBool))
        return not is_number or any(map(is_tensor, node.all_input_nodes))
    return example(node) is None and not call.inplace


def is_inert(node: Node) -> bool:
    """Whether it is no operator, but is known to change nothing."""
    return node.target is getattr or node.target in pytorch.INERT_FUNCTIONS
