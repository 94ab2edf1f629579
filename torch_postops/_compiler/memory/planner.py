"""The one place that decides what backward keeps, what it recomputes, and from what."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from torch.fx import Node

from torch_postops._compat import pytorch
from torch_postops._compiler.graph.autocast import SharedCasts
from torch_postops._compiler.graph.calls import Call, Calls
from torch_postops._compiler.graph.examples import example, needs_grad
from torch_postops._compiler.graph.operators import Keeps, operator_of
from torch_postops._compiler.memory import cut
from torch_postops._compiler.memory.operators import (
    MADE_BY_A_PRODUCT,
    recompute_of_operator,
    saves_of_operator,
)
from torch_postops._compiler.memory.probe import Prober, tensor_inputs
from torch_postops._compiler.memory.saves import Copy, Recompute, Saves
from torch_postops._compiler.memory.values import Value, find_values, grows_with, typical_bytes

# Recomputing may move this many bytes for each byte that it frees.
_MOVED_FOR_A_FREED_BYTE = 8


@dataclass
class MemoryPlan:
    values: dict[Node, Value] = field(default_factory=dict)
    saves: dict[Node, Saves] = field(default_factory=dict)  # of the nodes that backward will run
    recomputed: dict[Node, Recompute] = field(default_factory=dict)
    copies: set[Copy] = field(default_factory=set)  # those that are recomputed
    unfused: set[Node] = field(default_factory=set)  # the last nodes of the fusions that it drops
    reasons: dict[Node, str] = field(default_factory=dict)  # why each other result has no recipe

    def is_recomputed(self, node: Node) -> bool:
        """Also for a view of such a result."""
        return node in self.values and self.values[node].node in self.recomputed

    def may_change(self, node: Node | None) -> bool:
        """Whether something could write it before backward, so that a recipe needs a copy."""
        return node not in self.values or self.values[node].may_change


def plan_memory(
    calls: Calls, fusions: Mapping[tuple[Node, ...], Saves], shared_casts: SharedCasts
) -> MemoryPlan:
    """`fusions` has what each saves, by its nodes. Every other node is taken to be PyTorch's."""
    prober, unfused = Prober(), set[Node]()
    while True:
        used = {nodes: saves for nodes, saves in fusions.items() if nodes[-1] not in unfused}
        planner = _Planner(calls, used, shared_casts, prober)
        if not (useless := planner.solve()):
            return replace(planner.plan, unfused=unfused)
        unfused |= useless  # Their own operators save other tensors, which changes the problem.


class _Planner:
    def __init__(
        self,
        calls: Calls,
        fusions: Mapping[tuple[Node, ...], Saves],
        shared_casts: SharedCasts,
        prober: Prober,
    ) -> None:
        inner = {node for nodes in fusions for node in nodes[:-1]}
        self._calls = {node: call for node, call in calls.items() if node not in inner}
        self._fused = {nodes[-1]: saves for nodes, saves in fusions.items()}
        self._consumed = {saves.consumed for saves in fusions.values()}
        self._values = values = find_values(self._calls, self._fused)
        self.plan = MemoryPlan(values)
        alive = _leading_to_outputs(calls, inner | self._fused.keys())
        for node, call in self._calls.items():
            if node not in alive or not needs_grad(node):
                continue
            if node in self._fused:
                self.plan.saves[node] = self._fused[node]
            elif call and self._may_save(node, call):
                self.plan.saves[node] = saves_of_operator(node, call, prober, shared_casts)
        saves = self.plan.saves.values()
        self._needed = {values[x] for each in saves for x in each.tensors if x in values}
        # Even a frozen weight may be written without a trace, as when an adapter is merged into it.
        copies = dict.fromkeys(copy for each in saves for copy in each.copies)
        self._copies = [x for x in copies if not pytorch.is_parameter(values[x.argument].node)]

    def solve(self) -> set[Node]:
        """Fills in the plan, and returns the optional fusions that it makes no use of."""
        ways = {value: self._way_to(value) for value in dict.fromkeys(self._values.values())}
        choices: dict[Value | Copy, cut.Choice[Value | Copy]] = {}
        for value, way in ways.items():
            choices[value] = self._choice(value.node, value.nbytes, way)
            if value.node in self._consumed and value not in self._needed:
                choices[value] = choices[value]._replace(cost_to_keep=None)
        for copy in self._copies:
            nbytes = typical_bytes(copy.argument, copy.dtype.itemsize)
            choices[copy] = self._choice(copy.argument, nbytes, Recompute([copy.argument]))

        needed: set[Value | Copy] = {*self._needed, *self._copies}
        computed, too_deep = cut.choose(choices, needed)
        self.plan.copies = {copy for copy in self._copies if copy in computed}
        for value, way in ways.items():
            if isinstance(way, str):
                self.plan.reasons[value.node] = way
            elif value in computed:
                self.plan.recomputed[value.node] = way
            elif value in too_deep:
                self.plan.reasons[value.node] = "it would take too many recomputations in a row"
            elif value in self._needed:
                self.plan.reasons[value.node] = "recomputing it would free too little"
            else:
                self.plan.reasons[value.node] = "larger results are recomputed from it"

        at_hand = needed.union(*(choices[result].ingredients for result in computed))

        def frees(value: Value, saves: Saves) -> bool:
            is_unused = not (value in at_hand or value.may_change)
            return value in computed or (saves.spares_result and is_unused)

        optional = ((node, saves) for node, saves in self._fused.items() if saves.is_optional)
        return {node for node, saves in optional if not frees(self._values[node], saves)}

    def _may_save(self, node: Node, call: Call) -> bool:
        is_view = node in self._values and self._values[node].node is not node
        is_dense = all(source in self._values for source in tensor_inputs(node))
        return is_dense and not is_view and operator_of(call).keeps is not Keeps.NOTHING

    def _way_to(self, value: Value) -> Recompute | str:
        node = value.node
        if node in self._fused:
            way = self._fused[node].recompute
        else:
            way = recompute_of_operator(node, self._calls[node])
        if way != MADE_BY_A_PRODUCT and node in self.plan.saves.get(node, Saves()).tensors:
            return "its own operator's backward needs it"
        if isinstance(way, str):
            return way
        if value.may_change:
            return "it is written in place" if value.is_written else "other code can reach it"
        if value.is_small:
            return "it is too small to gain"
        # A call whose node backward never runs has nothing to share with its recipe.
        return way if node in self.plan.saves else way._replace(saved=())

    def _choice(self, result: Node, nbytes: int, way: Recompute | str) -> cut.Choice[Value | Copy]:
        must_be_kept: cut.Choice[Value | Copy] = cut.Choice(nbytes, None, ())
        if isinstance(way, str):
            return must_be_kept
        ingredients, moved, copied = [], nbytes, 0
        for tensor in way.tensors:
            if tensor is None or (value := self._values.get(tensor)) is None:
                continue
            moved += min(size := typical_bytes(tensor), value.nbytes)
            if not value.may_change:
                ingredients.append(value)
                held = None if value in self._needed else value.node
            elif tensor not in way.saved or _is_trained_leaf(value.node):
                copied, held = copied + size, tensor
            else:
                held = None
            # The plan serves every size, so the recipe must hold nothing that could outgrow it.
            if held and not grows_with(held, result):
                return must_be_kept
        cost = copied + int(way.slowness * moved / _MOVED_FOR_A_FREED_BYTE) + 1
        return cut.Choice(nbytes, cost, ingredients) if copied <= nbytes / 2 else must_be_kept


def _is_trained_leaf(node: Node) -> bool:
    """An optimiser writes such a tensor without leaving a trace, so a recipe always copies it."""
    return node.op == "placeholder" and example(node).is_leaf and example(node).requires_grad


def _leading_to_outputs(calls: Calls, fused: Collection[Node]) -> set[Node]:
    """The autograd node of any other is freed as soon as it is made."""
    found: set[Node] = set()
    for node, call in reversed(list(calls.items())):
        has_effects = node not in fused and (call is None or call.written)
        if has_effects or not found.isdisjoint(node.users):
            found.add(node)
    return found
