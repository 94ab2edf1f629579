"""Finds the rows of the pattern tables in a graph. Whether they may be used is for `safety`."""

import heapq
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops._compiler.graph.calls import Call, example, is_tensor, on_gpu, same_sizes
from torch_postops._compiler.graph.operators import operator_of
from torch_postops._compiler.match.chain_steps import ChainStep
from torch_postops._compiler.match.links import Link
from torch_postops._compiler.match.patterns import (
    FORMULAS,
    GATES,
    PATTERNS,
    Pattern,
)
from torch_postops._compiler.match.polynomial import NotPolynomial, Polynomial, X
from torch_postops._compiler.match.rounding import as_eager_computes
from torch_postops._compiler.match.written_rms import match_written_rms
from torch_postops._functional.norm_call import Norm

Calls = Mapping[Node, Call | None]

_ARITHMETIC: dict[str, Callable[[Any, Any], Polynomial]] = {
    "add": operator.add,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
}
_MAX_FORMULA_NODES = 16


def is_candidate(node: Node, call: Call) -> bool:
    """Whether a user would want to know why this call is in no chain."""
    if not is_tensor(node) or operator_of(call).is_cast or not _patterns_for(call):
        return False
    does_nothing = any(isinstance(way, Link) and way.does_nothing for way in match_call(node, call))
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
        built: Any = pattern.build(**arguments)
        if isinstance(built, list):
            built = [ChainStep.of(step) for step in built]
            if len(built) == 1 and _is_16_bit(node):
                built = as_eager_computes(built[0], call, example(node))
        if isinstance(built, str):
            yield built
            continue
        head, chain = (built, ()) if isinstance(built, Norm) else (None, tuple(built))
        pays_alone = _pays_alone(pattern, call, example(value), node, is_norm=head is not None)
        yield Link(call.name, value, (node,), chain, pays_alone, pattern.standard_layout, head)


def _is_16_bit(node: Node) -> bool:
    return is_tensor(node) and example(node).dtype in (torch.float16, torch.bfloat16)


def _casts_a_copy(node: Node) -> bool:
    """On the CPU, PyTorch promotes a whole 16-bit argument in a pass of its own."""
    result = example(node)
    if not (is_tensor(node) and result.dtype == torch.float32):
        return False
    tensors = [example(source) for source in node.all_input_nodes if is_tensor(source)]
    halves = (torch.float16, torch.bfloat16)
    return any(t.dtype in halves and same_sizes(t.shape, result.shape) for t in tensors)


def _pays_alone(pattern: Pattern, call: Call, value: Tensor, node: Node, is_norm: bool) -> bool:
    if not on_gpu(value):
        is_faster = pattern.use == "alone" or (
            pattern.use == "alone32" and not is_cpu_float64(value)
        )
        return is_faster or (not operator_of(call).is_cast and _casts_a_copy(node))
    if is_norm:
        return True
    # PyTorch's own step is one launch too, so ours has to move fewer bytes.
    saves_bits = call.name == "leaky_relu" or operator_of(call).quantizes
    copies_input = call.inplace and call.name in ("silu", "mish", "hardswish")
    # In evaluation mode, it keeps its input only if its own weight is trained.
    drops_input = call.name == "batch_norm"
    return value.requires_grad and (saves_bits or copies_input or drops_input)


def is_cpu_float64(tensor: Tensor) -> bool:
    return not on_gpu(tensor) and tensor.dtype == torch.float64


def _patterns_for(call: Call) -> list[Pattern]:
    # With a tensor for `other`, and only then, max and min are elementwise.
    is_extremum = call.name in ("max", "min") and is_tensor(call.argument(1, "other"))
    name = f"{call.name}imum" if is_extremum else call.name
    return [pattern for pattern in PATTERNS if pattern.name == name]


def match_bias(producer: Node, call: Call | None) -> ChainStep | None:
    """The step that adds a product's bias, if it has one that is worth taking."""
    row, result = operator_of(call).bias, example(producer)
    if call is None or row is None:
        return None
    bias = call.argument(2, "bias")
    if not is_tensor(bias) or example(bias).dim() != 1 or result.dim() < -row.dim:
        return None
    # PyTorch adds the bias before it rounds the product to 16 bits.
    if result.itemsize < 4:
        return None
    # On the CPU, its gradient costs PyTorch a pass too. A GPU would spend a launch more on ours.
    learns = example(bias).requires_grad and result.requires_grad
    pays = not row.is_fused_on_gpu if on_gpu(result) else row.is_fused_on_gpu or learns
    return ChainStep("add", bias, 1, row.dim) if pays else None


def match_formulas(calls: Calls) -> dict[Node, Link]:
    """The hand-written activations and normalisations, by their last node. No two share a node."""
    order = {node: position for position, node in enumerate(calls)}
    found = [link for node in calls if is_tensor(node) for link in _formulas_of(node, calls, order)]
    found += match_written_rms(calls)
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
