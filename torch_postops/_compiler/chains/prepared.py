"""Describes one fused call to the C++ object that runs it (csrc/python/prepared_call.h)."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from torch_postops._compat import pytorch
from torch_postops._compiler.chains.steps import ChainStep, KeepMask
from torch_postops._compiler.graph.examples import example, is_tensor
from torch_postops._compiler.graph.rewriting import replace_nodes
from torch_postops._compiler.graph.targets import function_at, named
from torch_postops._extension import _C

_log = logging.getLogger("torch_postops")


@dataclass(frozen=True)
class Rules:
    """What a call may do with its tensors (csrc/ops/fused/rules.h). Integers are sets of them."""

    may_overwrite: bool = False
    must_overwrite: bool = False
    exposed: int = 0
    eager_drops_input: bool = False
    eager_keeps_input_for: int = 0
    lowered: torch.dtype | None = None  # Autocast casts the result to this for all of its readers.
    is_read_once: bool = False
    offers_recipe: bool = False
    kept_anyway: int = 0
    needs_recipe: bool = False
    fast_dropout: bool = False


class PreparedCall:
    """A "place" is a position among the call's `arguments`, which are nodes and constants."""

    def __init__(self, head: object, leading: Sequence[Any]) -> None:
        """`leading` has the head's arguments, or without a head the chain's input."""
        self.arguments = list(leading)
        self._members: dict[str, Any] = {"head": head, "expected_product": None}
        lists = "codes numbers operand_places number_places recipe_places ranges"
        self._members |= {name: [] for name in lists.split()} | {"expected_arguments": {}}
        self.handle: object = None  # the C++ object, once it is installed

    def place_of(self, value: Any) -> int:
        """It becomes an argument, unless it is one."""
        for place, argument in enumerate(self.arguments):
            if argument is value:
                return place
        self.arguments.append(value)
        return len(self.arguments) - 1

    def getter(self, values: Any) -> Callable[[Sequence[Any]], Any]:
        """Gives `values` at a call, with arguments in the place of the nodes among them."""
        places = map_arg(values, lambda node: _Place(self.place_of(node)))
        return lambda arguments: pytorch.tree_map_only(_Place, lambda p: arguments[p], places)

    def add_step(self, step: ChainStep) -> None:
        """Its operand and its numbers are nodes or constants."""
        members, numbers = self._members, [step.first, step.second]
        if (operand := step.tensor_operand) is not None:
            argument = operand.rate if isinstance(operand, KeepMask) else operand
            members["operand_places"].append(self.place_of(argument))
            numbers[0] = 0
        members["codes"] += step.codes
        for number in numbers:
            if isinstance(number, Node):
                members["number_places"].append((len(members["numbers"]), self.place_of(number)))
            members["numbers"].append(0.0 if isinstance(number, Node) else float(number))

    def chain_getter(self) -> Callable[[Sequence[Any]], dict[str, Any]]:
        """Gives the chain's `codes`, `numbers` and `operands` at a call."""
        members = self._members

        def chain(arguments: Sequence[Any]) -> dict[str, Any]:
            numbers = list(members["numbers"])
            for index, place in members["number_places"]:
                numbers[index] = arguments[place]
            operands = list(map(arguments.__getitem__, members["operand_places"]))
            return {"codes": members["codes"], "numbers": numbers, "operands": operands}

        return chain

    def add_recipes(self, recipes: Iterable[Node]) -> None:
        """The call saves these in the place of the arguments that they compute."""
        self._members["recipe_places"] += map(self.place_of, recipes)

    def expect_as_examples(self, nodes: Iterable[Node]) -> None:
        """The call runs unfused where a tensor has another dtype or layout than Dynamo's."""
        for node in filter(is_tensor, nodes):
            self._members["expected_arguments"][self.place_of(node)] = _layout_of(node)

    def expect_as_product(self, node: Node) -> None:
        self._members["expected_product"] = _layout_of(node)

    def expect_within(self, number: Node, low: float, high: float) -> None:
        self._members["ranges"].append((self.place_of(number), low, high))

    def install(
        self, node: Node, rules: Rules, unfused: Callable[..., Tensor], source: str
    ) -> None:
        """Makes the node run this call, which then runs no Python code.

        After a refusal, `unfused` gets the head's result or None, and then all the arguments.
        Errors show `source`, the user's "path:line".
        """
        self.handle = _C.prepare_call(
            **self._members, **vars(rules), argument_count=len(self.arguments)
        )
        first = function_at(source, _C.run_here), self.handle, _logging(unfused)
        replace_nodes([node], named("fused_call", _C.run_call, *first), self.arguments)


class _Place(int):
    pass


def _layout_of(node: Node) -> tuple[Any, list[int]]:
    """The dtype, and the dimensions that have a say in an elementwise result's strides."""
    tensor = example(node)
    sizes, strides = (
        [pytorch.size_hint(n) or 0 for n in numbers] for numbers in (tensor.shape, tensor.stride())
    )
    dims = (d for d, size in enumerate(sizes) if size > 1 and strides[d] > 0)
    return tensor.dtype, sorted(dims, key=strides.__getitem__)


def _logging(unfused: Callable[..., Tensor]) -> Callable[..., Tensor]:
    reasons = set()

    def run_unfused(reason: str, *arguments: Any) -> Tensor:
        if reason not in reasons:
            reasons.add(reason)
            _log.info("a fused chain ran unfused: %s", reason)
        return unfused(*arguments)

    return run_unfused
