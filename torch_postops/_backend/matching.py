"""Finds the rows of the pattern tables in a graph. Whether they may be used is for `safety`."""

import heapq
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops import steps
from torch_postops._backend.calls import Call, example, is_tensor
from torch_postops._backend.patterns import (
    CASTS,
    FORMULAS,
    GATES,
    PATTERNS,
    PRODUCERS,
    Derived,
    Pattern,
)
from torch_postops._backend.polynomial import NotPolynomial, Polynomial, X
from torch_postops._functional import lowering
from torch_postops._platform.step_table import ROWS
from torch_postops.steps import Step

Calls = Mapping[Node, Call | None]

_ARITHMETIC: dict[str, Callable[[Any, Any], Polynomial]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
}
_MAX_FORMULA_NODES = 16


@dataclass(frozen=True)
class Link:
    """Nodes that take `value` through `steps`. The last node has the result."""

    name: str  # of the operator, or of the activation that the nodes write out
    value: Node
    nodes: tuple[Node, ...]
    steps: tuple[Step, ...]
    pays_alone: bool
    standard_layout: bool = False


def tensor_operand(step: Step) -> Node | Derived | None:
    operand = lowering.operand_of(step)
    if isinstance(operand, Derived) or (isinstance(operand, Node) and is_tensor(operand)):
        return operand
    return None


def tensors_in(operand: object) -> list[Tensor]:
    if isinstance(operand, Derived):
        return [tensor for arg in operand.args for tensor in tensors_in(arg)]
    return [example(operand)] if is_tensor(operand) else []


def name_of(step: Step) -> str:
    return ROWS[step._code].name


def is_candidate(node: Node, call: Call) -> bool:
    """Whether a user would want to know why this call is in no chain."""
    if not is_tensor(node) or call.name in CASTS or not _patterns_for(call):
        return False
    does_nothing = any(isinstance(way, Link) and not way.steps for way in match_call(node, call))
    result = example(node)
    return (result.is_floating_point() or result.is_complex()) and not does_nothing


def match_call(node: Node, call: Call) -> Iterator[Link | str]:
    """Each way to read one call as steps, or why it fails. A binary call has one for each side."""
    for pattern in _patterns_for(call):
        try:
            arguments = inspect.signature(pattern.build).bind(*call.args, **call.kwargs).arguments
        except TypeError:
            yield "no step takes these arguments"
            continue
        value = arguments[pattern.value]
        if not is_tensor(value):
            continue
        built = pattern.build(**arguments)
        if isinstance(built, str):
            yield built
        else:
            pays_alone = pattern.use == "alone" or (
                pattern.use == "alone32" and not is_cpu_float64(example(value))
            )
            yield Link(call.name, value, (node,), tuple(built), pays_alone, pattern.standard_layout)


def is_cpu_float64(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float64


def _patterns_for(call: Call) -> list[Pattern]:
    # With a tensor for `other`, and only then, max and min are elementwise.
    is_extremum = call.name in ("max", "min") and is_tensor(call.argument(1, "other"))
    name = f"{call.name}imum" if is_extremum else call.name
    return [pattern for pattern in PATTERNS if pattern.name == name]


def match_bias(producer: Node, call: Call | None) -> Step | None:
    """The step that adds a product's bias, if it has one that is worth taking."""
    if call is None or call.name not in PRODUCERS:
        return None
    row, result = PRODUCERS[call.name], example(producer)
    bias = call.argument(2, "bias")
    if not is_tensor(bias) or example(bias).dim() != 1 or result.dim() < -row.dim:
        return None
    # PyTorch adds the bias before it rounds the product to 16 bits.
    if result.itemsize < 4:
        return None
    # Its gradient costs PyTorch a pass on any device.
    learns = example(bias).requires_grad and result.requires_grad
    return steps.add(bias, dim=row.dim) if learns or result.device.type in row.pays_on else None


def match_formulas(calls: Calls) -> dict[Node, Link]:
    """The hand-written activations, by their last node. No two share a node."""
    order = {node: position for position, node in enumerate(calls)}
    found = [link for node in calls if is_tensor(node) for link in _formulas_of(node, calls, order)]
    links: dict[Node, Link] = {}
    taken: set[Node] = set()
    for link in sorted(found, key=lambda link: -len(link.nodes)):
        if taken.isdisjoint(link.nodes):
            taken.update(link.nodes)
            links[link.nodes[-1]] = link
    return links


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
                (step,) = formula.build(form.gate_slope)
                yield Link(name_of(step), x, nodes, (step,), len(nodes) > 1)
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
