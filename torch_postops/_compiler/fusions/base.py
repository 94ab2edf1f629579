"""What a fusion is, and what a row of the table gets to find one with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor
from torch.fx import Node

from torch_postops._compiler.chains.links import Link
from torch_postops._compiler.graph.calls import Call
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import example, kernels_take, needs_grad, why_not_device
from torch_postops._compiler.graph.rewriting import copy_of, inputs_of, replace_nodes
from torch_postops._compiler.graph.targets import function_at, named
from torch_postops._compiler.memory.planner import MemoryPlan
from torch_postops._compiler.memory.recipes import pass_recipes
from torch_postops._compiler.memory.saves import Saves
from torch_postops._compiler.options import Options
from torch_postops._compiler.report import Entry, Report, entry_at

Result = TypeVar("Result")

_DECLINED = "it is too small to gain, or one of its arguments is unusual"


class Fusion(ABC):
    """One call that takes the place of `nodes`. They are in order, and the last has the result.

    Without `saves`, it has one node, and the planner takes it for PyTorch's own operator. The
    report's list of fusions has only those that are `is_listed`.
    """

    is_listed = True
    omits_outputs = False  # whether the graph now returns None for some
    arguments: Sequence[Any] = ()  # `propose` checks that none of these is among the nodes.
    copied_inside: Node | None = None  # It makes the plan's copy of this input itself, if need be.

    def __init__(self, entry: Entry, nodes: Sequence[Node], saves: Saves | None) -> None:
        self.entry, self.nodes, self.saves = entry, tuple(nodes), saves
        self._functions_are_replaced = False
        self._refusal: str | None = None

    @abstractmethod
    def replace_nodes(self) -> None:
        """Leaves only the last node, which reads all that the call does. It comes before `emit`."""

    def emit(self, recipes: Sequence[Node], plan: MemoryPlan) -> None:
        """Has the call save the `recipes` of its inputs, and make its own if the plan says so."""
        pass_recipes(self.nodes[-1], recipes, plan)

    def set_functions_replaced(self, are_replaced: bool) -> None:
        """While the program has replaced one of the nodes' functions, the nodes must run."""
        self._functions_are_replaced = are_replaced

    def attempt(self, function: Callable[..., Result | str | None], *values: Any) -> Result | None:
        """Calls a function that may decline, by giving None or its reason, and notes why."""
        if self._functions_are_replaced:
            self._refusal = "one of its functions has been replaced"
            return None
        result = function(*values)
        if result is None or isinstance(result, str):
            self._refusal = result or _DECLINED
            return None
        self._refusal = None
        return result

    @property
    def refusal(self) -> str | None:
        """Why the last call ran unfused."""
        return self._refusal

    @property
    def label(self) -> Entry:
        """What the report calls the result."""
        return self.entry

    def name_saved(self, tensor: Tensor) -> Entry | None:
        """What the report calls a tensor that the last call saved, if it has a name of its own."""
        return None

    def add_to(self, report: Report) -> None:
        """Tells what the last call did."""
        if self.is_listed:
            entries = report.left if self.refusal else report.fused
            entries.append(replace(self.entry, reason=self.refusal))


class FunctionCall(Fusion):
    """Calls `function(*arguments)`. Where that declines, the original nodes run instead.

    The arguments are nodes and constants, and the function gets a value for each node. It declines
    by returning None, or a string with its reason.

    `Search.propose` checks the graph. The fusion's own file answers for the function:

    - It supports autograd, and gives the nodes' values, dtype and strides in new memory, also under
      autocast.
    - It draws no random numbers, unless the file checks that the draws keep their order.
    - It saves no input or result that the nodes would not, since the program may overwrite those.
      So `torch.logsumexp`, which saves `x`, cannot replace `x.exp().sum(-1).log()`.

    A function that does save more, as attention's does, copies each tensor for which
    `plan.may_change` is true. It must list a saved result in `Saves.tensors`, so that no chain
    overwrites it. Any other mistake in `saves` costs memory or time, and never a result.
    """

    def __init__(
        self,
        name: str,
        nodes: Iterable[Node],
        function: Callable[..., Tensor | str | None],
        arguments: Sequence[Any],
        saves: Saves | None,
        is_listed: bool = True,
    ) -> None:
        ordered = sorted(nodes)
        super().__init__(entry_at(ordered[-1], [name]), ordered, saves)
        self.is_listed, self._function, self.arguments = is_listed, function, arguments

    def replace_nodes(self) -> None:
        others = [node for node in inputs_of(self.nodes) if node not in self.arguments]
        self._unfused = self.copy_nodes(arguments := [*self.arguments, *others])
        run = function_at(self.entry.source, self.run)
        replace_nodes(self.nodes, named(f"fused_{self.entry.operators[-1]}", run), arguments)

    def copy_nodes(self, arguments: Sequence[Any]) -> Callable[..., Tensor]:
        return copy_of(self.nodes, arguments)

    def run(self, *values: Any) -> Tensor:
        result = self.attempt(self._function, *values[: len(self.arguments)])
        return self._unfused(*values) if result is None else result


class Search:
    """One graph, and what the table's rows have found in it so far. No row changes the graph."""

    def __init__(
        self, effects: Effects, options: Options, only_returned: Collection[Node] = ()
    ) -> None:
        self.effects, self.options = effects, options
        self.only_returned = (
            only_returned  # If these outputs are logits, None may take their place.
        )
        self.fusions: dict[Node, Fusion] = {}  # by each of their nodes
        self.reserved: set[Node] = set()  # These join no chain, and share no cast.
        self.links: list[Link] = []  # These may start a chain, or join one.
        self.left: list[Entry] = []

    def calls_named(self, *names: str) -> Iterator[tuple[Node, Call]]:
        """Those that no fusion has taken. graph/calls.py says how calls are named."""
        for node, call in self.effects.calls.items():
            if call and call.name in names and node not in self.fusions:
                yield node, call

    def propose(self, fusion: Fusion, has_eagers_bits: bool = False) -> None:
        """Takes a fusion of pure operators if the graph allows it, and else reports why not."""
        *inner, last = nodes = fusion.nodes
        if not (self.reserved.isdisjoint(nodes) and self.fusions.keys().isdisjoint(nodes)):
            return
        objection: str | None
        if not kernels_take(example(last)):
            objection = "its result is not a dense floating tensor of known shape"
        elif any(user not in nodes for node in inner for user in node.users):
            objection = "a value inside it has another reader"
        elif any(argument in nodes for argument in fusion.arguments):
            objection = "its function would take a value from inside it"
        elif any(self._writes_outside(node, inner) for node in nodes):
            objection = "it works in place"
        elif not has_eagers_bits and (use := self.effects.rounded_later.get(last)):
            objection = f"its last bit could change the result of a later `{use}`"
        elif not (objection := why_not_device(example(last)) or self.effects.why_not_merge(nodes)):
            if fusion.saves and last in fusion.saves.tensors and needs_grad(last):
                self.effects.note_saved(last)
            return self.take(fusion)
        self.left.append(replace(fusion.entry, reason=objection))

    def _writes_outside(self, node: Node, inner: Sequence[Node]) -> bool:
        call = self.effects.calls[node]
        if call is None or call.written is None:
            return False
        return not (call.inplace and call.first in inner and not self.effects.writes(node))

    def take(self, fusion: Fusion) -> None:
        """For a fusion whose own file has checked that it keeps the program's meaning."""
        self.fusions |= dict.fromkeys(fusion.nodes, fusion)
        if fusion.saves is not None:
            self.reserved.update(fusion.nodes)

    def withdraw(self, fusion: Fusion, reason: str) -> None:
        """Its nodes still join no chain, as in a graph for any size whose call it declines."""
        for node in fusion.nodes:
            del self.fusions[node]
        self.left.append(replace(fusion.entry, reason=reason))

    def leave(self, node: Node, name: str, reason: str) -> None:
        self.left.append(entry_at(node, [name], reason))
