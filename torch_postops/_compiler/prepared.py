"""Describes one fused call to the C++ object that runs it (csrc/call/prepared_call.h)."""

import builtins
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from torch_postops._compat import pytorch
from torch_postops._compiler.graph.calls import example, is_tensor
from torch_postops._compiler.match.chain_steps import ChainStep, KeepMask
from torch_postops._compiler.plan.buffers import Buffers
from torch_postops._extension import _C

_log = logging.getLogger("torch_postops")

# It takes the head's result, or None if the head has not run, and then all the call's arguments.
Unfused = Callable[..., Tensor]


class Description:
    """A "place" is a position among the call's `arguments`, which are nodes and constants."""

    def __init__(self, head: object, leading: Sequence[Any]) -> None:
        """`leading` has the head's arguments, or without a head the chain's input."""
        self.arguments = list(leading)
        self._members: dict[str, Any] = {
            "head": head,
            **asdict(Buffers()),
            **{"offers_recipe": False, "kept_anyway": 0, "needs_recipe": False},
            **{"codes": [], "numbers": [], "operand_places": [], "number_places": []},
            **{"expected_arguments": {}, "expected_product": None, "ranges": []},
            **{"recipe_places": [], "fast_dropout": False, "recipe_share": 0.0, "lowered": None},
            "is_read_once": False,
        }

    def set(self, **members: Any) -> None:
        self._members |= members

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

    def expect_as_example(self, node: Node) -> None:
        if is_tensor(node):
            self._members["expected_arguments"][self.place_of(node)] = layout_of(node)

    def prepare(self, unfused: Unfused, source: str) -> "PreparedCall":
        """`source` is the user's "path:line", which errors then show."""
        handle = _C.prepare_call(**self._members, argument_count=len(self.arguments))
        return PreparedCall(
            _C.run_call, function_at(source, _C.run_here), handle, _logging(unfused)
        )


class PreparedCall(functools.partial[Any]):
    """Calling it runs no Python code."""

    __name__ = "fused_call"  # for the graph's code

    @property
    def refusal(self) -> str | None:
        """Why the last call ran unfused."""
        return _C.last_refusal(self.args[1])

    @property
    def head_was_on_our_kernels(self) -> bool:
        return _C.head_was_on_our_kernels(self.args[1])

    def set_functions_replaced(self, are_replaced: bool) -> None:
        _C.set_functions_replaced(self.args[1], are_replaced)


class _Place(int):
    pass


def layout_of(node: Node) -> tuple[Any, list[int]]:
    """The dtype, and the dimensions that have a say in an elementwise result's strides."""
    tensor = example(node)
    sizes, strides = (
        [pytorch.size_hint(n) or 0 for n in numbers] for numbers in (tensor.shape, tensor.stride())
    )
    dims = (d for d, size in enumerate(sizes) if size > 1 and strides[d] > 0)
    return tensor.dtype, sorted(dims, key=strides.__getitem__)


def _logging(unfused: Unfused) -> Callable[..., Tensor]:
    reasons = set()

    def run_unfused(reason: str, *arguments: Any) -> Tensor:
        if reason not in reasons:
            reasons.add(reason)
            _log.info("a fused chain ran unfused: %s", reason)
        return unfused(*arguments)

    return run_unfused


def function_at(source: str, run: Callable[..., Any]) -> FunctionType:
    """It calls `run`, and seems to be on the user's line."""
    return FunctionType(_code_at(source), {"run": run, "__builtins__": builtins})


@functools.lru_cache(maxsize=256)
def _code_at(source: str) -> CodeType:
    path, _, line = source.rpartition(":")
    template = compile("lambda *arguments: run(*arguments)", path or "<fused call>", "eval")
    code: CodeType = template.co_consts[0]
    return code.replace(co_name="fused_call", co_firstlineno=int(line or 1))
