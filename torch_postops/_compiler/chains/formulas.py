"""Finds activations that are written out in several calls. A new one is a row of `FORMULAS`."""

import heapq
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from torch_postops import steps
from torch_postops._compiler.chains.links import Link
from torch_postops._compiler.chains.polynomial import NotPolynomial, Polynomial, X
from torch_postops._compiler.chains.steps import ChainStep
from torch_postops._compiler.graph.calls import Call, Calls
from torch_postops._compiler.graph.examples import example, is_tensor
from torch_postops.steps import Step

_ARITHMETIC: dict[str, Callable[[Any, Any], Polynomial]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
}
_MAX_FORMULA_NODES = 16


@dataclass(frozen=True)
class Formula:
    """An activation written out in several calls. `k` is the factor of `x` inside its gate."""

    expand: Callable[[Polynomial, float], Polynomial]
    build: Callable[[float], list[Step]]


GATES = ("sigmoid", "tanh", "erf")

FORMULAS = (
    Formula(lambda x, k: x * x, lambda k: [steps.square()]),
    Formula(lambda x, k: x * x.through("sigmoid"), lambda k: [steps.silu()]),
    Formula(lambda x, k: x * (k * x).through("sigmoid"), lambda k: [steps.swish(k)]),
    Formula(lambda x, k: x / 2 * (1 + (x / math.sqrt(2)).through("erf")), lambda k: [steps.gelu()]),
    Formula(
        lambda x, k: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).through("tanh")),
        lambda k: [steps.gelu("tanh")],
    ),
)


def match_formulas(calls: Calls) -> list[Link]:
    """They may share nodes, as SiLU's do with those of a longer formula."""
    order = {node: position for position, node in enumerate(calls)}
    return [link for node in calls if is_tensor(node) for link in _formulas_of(node, calls, order)]


def _formulas_of(x: Node, calls: Calls, order: Mapping[Node, int]) -> Iterator[Link]:
    if not example(x).is_floating_point():
        return
    # Constants are as good as exact where the arithmetic cannot tell them apart.
    tolerance = 4 * torch.finfo(torch.float64).eps if example(x).itemsize == 8 else 2.0**-24
    forms = {x: X}
    needs: dict[Node, frozenset[Node]] = {x: frozenset()}
    waiting = sorted((order[user], user) for user in x.users)
    while waiting and len(forms) <= _MAX_FORMULA_NODES:
        _, node = heapq.heappop(waiting)
        if node in forms or (form := _evaluate(calls[node], forms)) is None:
            continue
        forms[node] = form
        needs[node] = frozenset({node}).union(*(needs[arg] for arg in node.all_input_nodes))
        for user in node.users:
            heapq.heappush(waiting, (order[user], user))
        for formula in FORMULAS:
            if form.is_close(formula.expand(X, form.gate_slope), tolerance):
                nodes = tuple(sorted(needs[node], key=order.__getitem__))
                (step,) = map(ChainStep.of, formula.build(form.gate_slope))
                yield Link(step.name, x, nodes, (step,), len(nodes) > 1)
                break


def _evaluate(call: Call | None, forms: Mapping[Node, Polynomial]) -> Polynomial | None:
    if call is None or call.inplace or call.kwargs:
        return None
    args = [forms.get(arg) if isinstance(arg, Node) else arg for arg in call.args]
    if not all(isinstance(arg, (Polynomial, int, float)) for arg in args):
        return None
    try:
        if call.name in GATES and isinstance(args[0], Polynomial):
            return args[0].through(call.name)
        if call.name in _ARITHMETIC and len(args) == 2:
            return _ARITHMETIC[call.name](*args)
    except (NotPolynomial, TypeError):  # The latter for a number over, or to the power of, x.
        pass
    return None
