"""Turns a planned graph into one that runs: builds its prepared calls, and hands recipes on.

A call that offers a recipe returns it beside its result. The graph then passes the recipe to each
reader of that result, so a recipe lives no longer than its last reader needs it.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from torch_postops._compat import pytorch
from torch_postops._compiler.graph.calls import example, read_call
from torch_postops._compiler.lean_calls import aligned_linear, is_unaligned_linear, lean_call_for
from torch_postops._compiler.match.chain_steps import ChainStep, Derived
from torch_postops._compiler.options import Options
from torch_postops._compiler.plan.buffers import Buffers
from torch_postops._compiler.plan.fusion import Fused
from torch_postops._compiler.plan.hosting import as_product
from torch_postops._compiler.plan.keeping import Copy
from torch_postops._compiler.plan.lowering import SharedCast, SharedCasts
from torch_postops._compiler.plan.recomputation import Recomputation
from torch_postops._compiler.prepared import Description, PreparedCall, layout_of
from torch_postops._compiler.report import Entry, source_line
from torch_postops._extension import _C

# Others can reach all the tensors of an operand's own chain, and eager has no such chain.
_DERIVING = Buffers(exposed=-1, eager_drops_input=True)

# So many 16-bit gradients and their sum take no more memory than eager's sum, term and cast.
_GRADIENTS_AT_ONCE = 3
_COPY_IS_KEPT = "a product keeps it, and recomputing it would free too little"


class Emitter:
    """`calls` has the prepared call of each chain, by the node that gives its result."""

    def __init__(
        self,
        graph: Graph,
        products: Mapping[Node, Node],
        shared_casts: SharedCasts,
        recomputation: Recomputation,
        options: Options,
    ) -> None:
        self.calls: dict[Node, PreparedCall] = {}
        self.products: list[tuple[Entry, PreparedCall]] = []
        # For `explain`: what each node's result is, and why it may be kept.
        self.labels: dict[Node, Entry] = {}
        self._graph, self._plan, self._options = graph, recomputation, options
        self._recipes: dict[Node, Node] = {}  # by the node of their result
        self._copies = {(copy.reader, copy.argument): copy for copy in recomputation.copies}
        self._shared_casts = shared_casts
        self._aliases: dict[SharedCast, tuple[dict[Node, Node], Node]] = {}  # and their recipe
        products_of = {node: product for product, node in products.items()}
        for node, value in recomputation.values.items():
            if value.node is node and (call := read_call(node)):
                self._label(node, (call.name,), source_line(node))
        for node in list(graph.nodes):
            with graph.inserting_before(node):
                if isinstance(node.target, Fused):
                    self._emit_chain(node, node.target, products_of.get(node))
                elif node in products and products[node] is node:
                    self._emit_product(node)
                elif node not in products and node.op.startswith("call"):
                    self._emit_operator(node)

    def _label(self, node: Node, operators: tuple[str, ...], source: str) -> None:
        reason = self._plan.reasons.get(node, "this call could make no recipe for it")
        self.labels[node] = Entry(operators, source, reason)

    def _emit_chain(self, node: Node, fused: Fused, product: Node | None) -> None:
        fusion, read = fused.fusion, node.all_input_nodes
        if product is not None:
            description, multiply, recipes = self._describe_product(product)
            description.set(expected_product=layout_of(product))
            read = read[1:]
        else:
            leading = [fusion.source, *(fusion.head or ())]
            description, recipes = Description(fusion.head and _C.NORM, leading), []
        self._add_steps(description, fusion.steps)
        for argument in read:
            description.expect_as_example(argument)
        buffers, holding = fusion.buffers, self._plan.recipes.get(node)
        value = self._plan.values.get(fusion.source)
        if holding and value and value.node not in self._recipes and not buffers.must_overwrite:
            buffers = replace(buffers, may_overwrite=False)  # The recipe holds the input.
        if fusion.head and value and not (value.is_exposed or value.is_written):
            buffers = replace(buffers, exposed=buffers.exposed & ~1)  # It only has other readers.
        description.set(
            **asdict(buffers),
            offers_recipe=holding is not None,
            kept_anyway=holding.kept if holding else 0,
            recipe_share=holding.share if holding else 0.0,
            needs_recipe=fusion.needs_recipe,
            lowered=fusion.lowered,
            is_read_once=fusion.is_read_once,
            fast_dropout=self._options.fast_dropout,
            ranges=[(description.place_of(number), *bounds) for number, bounds in fusion.ranges],
        )
        values_of, original = description.getter(list(read)), fused.unfused
        has_product = product is not None

        def unfused(head_result: Tensor | None, *arguments: Any) -> Tensor:
            if not has_product:
                return original(*values_of(arguments))
            source = multiply(arguments) if head_result is None else head_result
            return original(source, *values_of(arguments))

        recipes += self._recipes_for(node)
        self.calls[node] = self._install(node, description, recipes, unfused, fusion.entry.source)
        hosted = _entry_of(product).operators if product else ()
        self._label(node, hosted + fusion.entry.operators, fusion.entry.source)
        if product is not None:
            self.products.append((_entry_of(product), self.calls[node]))
            self._graph.erase_node(product)
        if holding is not None:
            self._recipes[node] = self._split_off_recipe(node)

    def _emit_product(self, node: Node) -> None:
        entry = _entry_of(node)
        description, multiply, recipes = self._describe_product(node)
        call = self._install(
            node, description, recipes, lambda _, *given: multiply(given), entry.source
        )
        self.products.append((entry, call))

    def _emit_operator(self, node: Node) -> None:
        """One of PyTorch's, which may make a recipe, or store those of its arguments."""
        holding, is_saver = self._plan.recipes.get(node), node in self._plan.savers
        inputs_before = node.all_input_nodes
        if self._options.recompute and (lean := lean_call_for(node)):
            self._plan.shape_readers.discard(node)
            node.target, node.args, node.kwargs = _Named(lean[0]), lean[1], {}
        if self._options.products and is_unaligned_linear(node):
            node.target = _Named(aligned_linear)
        if holding is None and not is_saver and not self._has_stand_ins(node, inputs_before):
            return
        recipes = tuple(self._recipes_for(node))
        if holding is None:
            target = _Named(_C.call_saving, node.target)
        else:
            target = _Named(_C.call_with_recipe, node.target, *holding)
        node.op, node.target, node.args = "call_function", target, (recipes, *node.args)
        if holding is not None:
            self._recipes[node] = self._split_off_recipe(node)

    def _has_stand_ins(self, node: Node, inputs: Sequence[Node]) -> bool:
        return node in self._plan.shape_readers or any(
            (node, x) in self._copies or (node, x) in self._shared_casts for x in inputs
        )

    def _describe_product(self, node: Node) -> tuple[Description, Callable[..., Any], list[Node]]:
        """Also PyTorch's own product, from a call's arguments, and the recipes that it reads."""
        product, before = as_product(node), node.all_input_nodes
        assert product is not None
        recipes = self._recipes_for(node)
        after = dict(zip(before, node.all_input_nodes, strict=True))  # Some may have been cast.
        description = Description(_C.PRODUCT, pytorch.tree_map_only(Node, after.get, list(product)))
        function: Any = node.target
        values_of = description.getter((node.args, node.kwargs))

        def multiply(arguments: Sequence[Any]) -> Any:
            args, kwargs = values_of(arguments)
            return function(*args, **kwargs)

        return description, multiply, recipes

    def _recipes_for(self, reader: Node) -> list[Node]:
        """This also gives the reader the copies and aliases that have recipes of their own."""
        recipes, call = [], read_call(reader)
        first = call.first if call and reader in self._plan.shape_readers else None
        for argument in reader.all_input_nodes:
            value = self._plan.values.get(argument)
            own = [self._recipes[value.node]] if value and value.node in self._recipes else []
            recipes += own
            if argument is not first and (shared := self._shared_casts.get((reader, argument))):
                if shared not in self._aliases:
                    self._aliases[shared] = self._share(shared, own)
                aliases, recipe = self._aliases[shared]
                reader.replace_input_with(argument, aliases[reader])
                recipes.append(recipe)
                continue
            if (copy := self._copies.get((reader, argument))) and argument is not first:
                stand_in = self._copy(copy, own, is_shared=False)
            elif argument is first:
                cast = argument
                if (dtype := example(reader).dtype) != example(argument).dtype:  # by autocast
                    cast = self._graph.call_method("to", (argument, dtype))
                stand_in = self._graph.call_function(_Named(_C.for_its_shape), (cast,))
            else:
                continue
            reader.replace_input_with(argument, stand_in)
            recipes.append(self._split_off_recipe(stand_in))
        return list(dict.fromkeys(recipes))

    def _copy(self, copy: Copy, recipes: Sequence[Node], is_shared: bool) -> Node:
        target = _Named(_C.copy_with_recipe, self._plan.copies.get(copy))
        options = tuple(recipes), copy.argument, copy.dtype, copy.is_contiguous, is_shared
        node = self._graph.call_function(target, options)
        self.labels[node] = Entry(("copy",), source_line(copy.reader), _COPY_IS_KEPT)
        return node

    def _share(self, cast: SharedCast, recipes: Sequence[Node]) -> tuple[dict[Node, Node], Node]:
        """What each reader gets, and the recipe for that."""
        copy = self._copy(Copy(cast.readers[0], cast.argument, cast.dtype, False), recipes, True)
        recipe, aliases = self._split_off_recipe(copy), {}
        for start in range(0, len(cast.readers), _GRADIENTS_AT_ONCE):
            readers = cast.readers[start : start + _GRADIENTS_AT_ONCE]
            fan = self._graph.call_function(_Named(_C.fan_out), (copy, len(readers)))
            for place, reader in enumerate(readers):
                aliases[reader] = self._graph.call_function(operator.getitem, (fan, place))
        return aliases, recipe

    def _add_steps(self, description: Description, steps: Sequence[ChainStep]) -> None:
        for step in steps:
            first, second = self._derive(step.first), self._derive(step.second)
            description.add_step(replace(step, first=first, second=second))

    def _derive(self, value: Any) -> Any:
        """A node that computes a derived value. Anything else stays as it is."""
        if not isinstance(value, Derived):
            return value
        function = value.function
        if not any(isinstance(argument, Node) for argument in value.args):
            return function(*value.args)
        node = self._graph.call_function(function, value.args)
        # Its shape does not matter, only whether it is a tensor or a number.
        tensors = [x for x in map(example, value.args) if isinstance(x, Tensor)]
        pytorch.set_example_value(node, tensors[0] if tensors else None)
        if value.steps:
            description = Description(None, value.args[:1])
            description.set(**asdict(_DERIVING))
            self._add_steps(description, value.steps)
            values_of = description.getter(value.args)
            self._install(node, description, [], lambda _, *given: function(*values_of(given)), "")
        return node

    def _install(
        self,
        node: Node,
        description: Description,
        recipes: Sequence[Node],
        unfused: Callable[..., Tensor],
        source: str,
    ) -> PreparedCall:
        description.set(recipe_places=[description.place_of(recipe) for recipe in recipes])
        call = description.prepare(unfused, source)
        node.target, node.args, node.kwargs = call, tuple(description.arguments), {}
        return call

    def _split_off_recipe(self, node: Node) -> Node:
        """For a node that gives a pair. It stays the tensor's node, since later plans name it."""
        with self._graph.inserting_before(node):
            pair = self._graph.call_function(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
            recipe = self._graph.call_function(operator.getitem, (pair, 1))
        node.target, node.args, node.kwargs = operator.getitem, (pair, 0), {}
        if node in self.labels:
            self.labels[pair] = self.labels.pop(node)
        return recipe


def _entry_of(product: Node) -> Entry:
    call = read_call(product)
    assert call is not None
    return Entry((call.name,), source_line(product))


class _Named(functools.partial[Any]):
    __name__ = "with_recipes"  # for the graph's code
