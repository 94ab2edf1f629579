"""Puts each fusion's call in the graph, and hands recipes to the calls that save them.

A call whose result is to be recomputed returns a recipe beside it. The graph then passes the recipe
to each reader of that result, so a recipe lives no longer than its last reader needs it.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Graph, Node

from torch_postops._compiler.fusions.base import Fusion
from torch_postops._compiler.graph.autocast import SharedCast, SharedCasts
from torch_postops._compiler.graph.calls import Calls
from torch_postops._compiler.graph.examples import example
from torch_postops._compiler.graph.targets import named
from torch_postops._compiler.memory.planner import MemoryPlan
from torch_postops._compiler.memory.recipes import holding, pass_recipes
from torch_postops._compiler.memory.saves import Copy, Recompute, Saves
from torch_postops._compiler.report import Entry, entry_at
from torch_postops._extension import _C

# So many 16-bit gradients and their sum take no more memory than eager's sum, term and cast.
_GRADIENTS_AT_ONCE = 3
_COPY_IS_KEPT = "a product keeps it, and recomputing it would free too little"
_IS_OFF = 'the option "recompute" is off'


class Emitter:
    """`labels` tells `explain` what each node's result is, and why it may be kept."""

    def __init__(self, graph: Graph, shared_casts: SharedCasts, plan: MemoryPlan) -> None:
        self.labels: dict[Node, Entry] = {}
        self._graph, self._shared_casts, self._plan = graph, shared_casts, plan
        self._recipes: dict[Node, Node] = {}  # by the node of their result
        self._aliases: dict[SharedCast, tuple[dict[Node, Node], Node]] = {}  # and their recipe

    def emit(self, fusions: Sequence[Fusion], calls: Calls) -> None:
        for fusion in fusions:
            fusion.replace_nodes()
        plan, fusion_at = self._plan, {fusion.nodes[-1]: fusion for fusion in fusions}
        for node in [node for node in self._graph.nodes if node.op.startswith("call")]:
            with self._graph.inserting_before(node):
                if found := fusion_at.get(node):
                    found.emit(self._recipes_for(node, found.copied_inside), plan)
                    self._label(node, found.label)
                elif call := calls.get(node):
                    if self._uses_recipes(node):
                        pass_recipes(node, self._recipes_for(node), plan)
                    if node in plan.reasons or node in plan.recomputed or not plan.values:
                        self._label(node, entry_at(node, [call.name]))
            if node in plan.recomputed:
                self._recipes[node] = self._split_off_recipe(node)

    def _label(self, node: Node, entry: Entry) -> None:
        otherwise = "it could not be recomputed in this call" if self._plan.values else _IS_OFF
        reason = self._plan.reasons.get(node, otherwise)
        self.labels[node] = replace(entry, reason=reason)

    def _uses_recipes(self, node: Node) -> bool:
        """For one of PyTorch's operators."""
        plan, inputs = self._plan, node.all_input_nodes
        saves = plan.saves.get(node, Saves())
        return (
            any(
                map(
                    plan.is_recomputed,
                    [node, *(inputs if saves.may_save_others else saves.tensors)],
                )
            )
            or saves.for_its_shape is not None
            or not plan.copies.isdisjoint(saves.copies)
            or any((node, source) in self._shared_casts for source in inputs)
        )

    def _recipes_for(self, reader: Node, copied_inside: Node | None = None) -> list[Node]:
        """This also gives the reader the copies and aliases that have recipes of their own."""
        recipes, saves = [], self._plan.saves.get(reader, Saves())
        copies = {copy.argument: copy for copy in saves.copies if copy in self._plan.copies}
        for argument in reader.all_input_nodes:
            is_recomputed = self._plan.is_recomputed(argument)
            own = [self._recipes[self._plan.values[argument].node]] if is_recomputed else []
            recipes += own
            if argument is saves.for_its_shape:
                stand_in, recipe = self._for_its_shape(argument, reader)
            elif shared := self._shared_casts.get((reader, argument)):
                if shared not in self._aliases:
                    self._aliases[shared] = self._share(shared, own)
                aliases, recipe = self._aliases[shared]
                stand_in = aliases[reader]
            elif argument in copies and argument is not copied_inside:
                stand_in, recipe = self._copy(copies[argument], own, is_shared=False)
            else:
                continue
            reader.replace_input_with(argument, stand_in)
            recipes.append(recipe)
        return list(dict.fromkeys(recipes))

    def _for_its_shape(self, argument: Node, reader: Node) -> tuple[Node, Node]:
        """An alias, and a recipe for it that holds nothing."""
        if (dtype := example(reader).dtype) != example(argument).dtype:  # Autocast would cast it.
            argument = self._graph.call_method("to", (argument, dtype))
        node = self._graph.call_function(named("for_its_shape", _C.for_its_shape), (argument,))
        return node, self._split_off_recipe(node)

    def _copy(self, copy: Copy, recipes: Sequence[Node], is_shared: bool) -> tuple[Node, Node]:
        """The copy, and its recipe."""
        held = (
            holding(Recompute([copy.argument]), self._plan) if copy in self._plan.copies else None
        )
        options = tuple(recipes), copy.argument, copy.dtype, copy.is_contiguous, is_shared
        node = self._graph.call_function(named("copy", _C.copy_with_recipe, held), options)
        self.labels[node] = entry_at(copy.reader, ["copy"], _COPY_IS_KEPT)
        return node, self._split_off_recipe(node)

    def _share(self, cast: SharedCast, recipes: Sequence[Node]) -> tuple[dict[Node, Node], Node]:
        """What each reader gets, and the recipe for that."""
        shared = Copy(cast.readers[0], cast.argument, cast.dtype, is_contiguous=False)
        (copy, recipe), aliases = self._copy(shared, recipes, is_shared=True), {}
        for start in range(0, len(cast.readers), _GRADIENTS_AT_ONCE):
            readers = cast.readers[start : start + _GRADIENTS_AT_ONCE]
            fan = self._graph.call_function(named("fan_out", _C.fan_out), (copy, len(readers)))
            for place, reader in enumerate(readers):
                aliases[reader] = self._graph.call_function(operator.getitem, (fan, place))
        return aliases, recipe

    def _split_off_recipe(self, node: Node) -> Node:
        """For a node that gives a pair. It stays the tensor's node, since the plan names it."""
        with self._graph.inserting_before(node):
            pair = self._graph.call_function(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
            recipe = self._graph.call_function(operator.getitem, (pair, 1))
        node.target, node.args, node.kwargs = operator.getitem, (pair, 0), {}
        if node in self.labels:
            self.labels[pair] = self.labels.pop(node)
        return recipe
