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

from torch_postops._backend.graph.calls import example
from torch_postops._backend.match.chain_steps import ChainStep, Derived
from torch_postops._backend.options import Options
from torch_postops._backend.plan.buffers import Buffers
from torch_postops._backend.plan.fusion import Fused
from torch_postops._backend.plan.hosting import as_product
from torch_postops._backend.plan.recomputation import Recomputation
from torch_postops._backend.prepared import Description, PreparedCall, layout_of
from torch_postops._backend.report import source_line
from torch_postops._platform import pytorch
from torch_postops._platform.extension import _C

# Others can reach all the tensors of an operand's own chain, and eager has no such chain.
_DERIVING = Buffers(exposed=-1, eager_drops_input=True)


class Emitter:
    """`calls` has the prepared call of each chain, by the node that gives its result."""

    def __init__(
        self,
        graph: Graph,
        products: Mapping[Node, Node],
        recomputation: Recomputation,
        options: Options,
    ) -> None:
        self.calls: dict[Node, PreparedCall] = {}
        self._graph, self._recomputation, self._options = graph, recomputation, options
        self._recipes: dict[Node, Node] = {}  # by the node of their result
        products_of = {node: product for product, node in products.items()}
        for node in list(graph.nodes):
            with graph.inserting_before(node):
                if isinstance(node.target, Fused):
                    self._emit_chain(node, node.target, products_of.get(node))
                elif node in products and products[node] is node:
                    self._emit_product(node)
                elif node in recomputation.readers and node not in products:
                    self._emit_reader(node)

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
        kept_by_others = self._recomputation.kept_by_others.get(node)
        description.set(
            **asdict(fusion.buffers),
            offers_recipe=kept_by_others is not None,
            kept_by_others=kept_by_others or 0,
            needs_recipe=fusion.needs_recipe,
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
        if product is not None:
            self._graph.erase_node(product)
        if kept_by_others is not None:
            self._recipes[node] = self._split_off_recipe(node)

    def _emit_product(self, node: Node) -> None:
        description, multiply, recipes = self._describe_product(node)
        source = source_line(node)
        self._install(node, description, recipes, lambda _, *arguments: multiply(arguments), source)

    def _emit_reader(self, node: Node) -> None:
        recipes = tuple(self._recipes_for(node))
        target = _Saving(_C.call_saving, node.target)
        node.op, node.target, node.args = "call_function", target, (recipes, *node.args)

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
        """This makes the copies that autocast would, so that they have recipes too."""
        recipes = []
        for view, result in self._recomputation.readers.get(reader, {}).items():
            recipe = self._recipes[result]
            if (dtype := self._recomputation.casts.get((reader, view))) is not None:
                cast = self._graph.call_function(_C.cast_with_recipe, (view, dtype, recipe))
                reader.replace_input_with(view, cast)
                recipe = self._split_off_recipe(cast)
            recipes.append(recipe)
        return list(dict.fromkeys(recipes))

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
            pair = self._graph.call_function(node.target, node.args)  # type: ignore[arg-type]
            recipe = self._graph.call_function(operator.getitem, (pair, 1))
        node.target, node.args = operator.getitem, (pair, 0)
        return recipe


class _Saving(functools.partial[Any]):
    """Takes a tuple of recipes, and then the arguments of the function or method that it runs."""

    __name__ = "saving_recipes"  # for the graph's code
