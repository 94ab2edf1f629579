"""Traces a call into a graph of its own, and adds one node for it to the frame's graph.

A "variable" is the object that stands for a Python value while Dynamo traces.
"""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import exc, variables
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy
from torch._dynamo.variables.higher_order_ops import make_attr
from torch.fx import GraphModule, Proxy
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torch_postops._compat import pytorch
from torch_postops._compat.dynamo.traces import Proceed, Trace, intercepts

_IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Refusal(Exception):
    """Says why a call cannot be a node of the graph."""


@contextlib.contextmanager
def breaking_on_refusal(trace: Trace, name: str) -> Iterator[None]:
    """After a graph break, eager PyTorch makes the call."""
    try:
        if pytorch.in_func_transform() or pytorch.in_forward_ad():
            raise Refusal("it is called under `torch.func` or forward AD")
        yield
    except Refusal as refusal:
        trace.break_graph(name, str(refusal))


@dataclass(frozen=True)
class Subgraph:
    body: GraphModule  # returns a tuple of the tensors in `result`
    inputs: tuple[Proxy, ...]  # what the body's placeholders stand for, in the graph around it
    result: Any  # a variable: a tensor, a constant, or a tuple of those

    def installed(self, tx: Any) -> Any:
        """The body, as an argument for a node."""
        return make_attr(tx, tx.output.install_subgraph("body", self.body))


def trace_apart(tx: Any, call: Callable[[], Any], grad_enabled: bool) -> Subgraph:
    """Dynamo lets the call change no Python object but those that the call itself makes."""
    output = tx.output
    with output.subtracer("torch_postops", None) as tracer, torch.set_grad_enabled(grad_enabled):
        try:
            result = call().realize()
        except (exc.Unsupported, exc.ObservedException, exc.UserError) as error:
            raise Refusal("it changes a Python object, or Dynamo cannot trace it") from error
        items = items_of(result)
        if not all(_is_ordinary_tensor(item) or is_constant(item) for item in items):
            raise Refusal("it returns something other than ordinary tensors and constants")
        tensors = [item.as_proxy() for item in items if is_tensor(item)]
        nodes = [tracer.maybe_lift_tracked_freevar_to_input(tensor).node for tensor in tensors]
        output.create_node("output", "output", (tuple(nodes),), {})
    outer = {inner.node: proxy for proxy, inner in tracer.lifted_freevars.items()}
    inputs = tuple(outer[node] for node in tracer.graph.find_nodes(op="placeholder"))
    return Subgraph(GraphModule(output.nn_modules, tracer.graph), inputs, result)


@intercepts(VariableBuilder, "wrap_symfloat")
def _float_that_may_change(trace: Trace, proceed: Proceed, *_: Any) -> Any:
    """Reads it in the frame's own graph, where every body can reach it.

    Dynamo reads such a number once, in the body that first needs it, and reuses that node.
    """
    output = trace.translator.output
    output.tracers.append(output.root_tracer)
    try:
        return proceed()
    finally:
        output.tracers.pop()


def constant_result(tx: Any, call: Callable[[], Any]) -> Any:
    """The variable of a call's result, if that is a constant and the call does nothing else."""
    try:
        traced = trace_apart(tx, call, torch.is_grad_enabled())
    except Refusal:
        return None
    has_calls = any(node.op.startswith("call") for node in traced.body.graph.nodes)
    return traced.result if is_constant(traced.result) and not has_calls else None


def add_call(tx: Any, proxy: Proxy, result: Any, examples: Sequence[Tensor]) -> Any:
    """The variable for a node that returns the tensors in `result`, as a tuple."""
    tensors = iter(items_of(wrap_fx_proxy(tx, proxy, example_value=tuple(examples))))
    items = [next(tensors) if is_tensor(item) else item for item in items_of(result)]
    return variables.TupleVariable(items) if is_tuple(result) else items[0]


def examples_with_history(
    tx: Any,
    result: Any,
    arguments: Sequence[Any],
    dirty: Sequence[Any] = (),
    non_differentiable: Sequence[Any] = (),
) -> Sequence[Tensor]:
    """The tensors in `result`, as autograd hands them back from any custom function."""
    marked = [_examples(group) for group in (items_of(result), dirty, non_differentiable)]
    try:
        with tx.fake_mode:
            examples: Sequence[Tensor] = _History.apply(marked, *_examples(arguments))
    except RuntimeError as error:
        raise Refusal("autograd rejects its results") from error
    return examples


class _History(torch.autograd.Function):
    """Runs on fake tensors only, so that the user's own code never has to."""

    @staticmethod
    def forward(ctx: Any, marked: Sequence[Sequence[Tensor]], *arguments: Tensor) -> Any:
        results, dirty, non_differentiable = marked
        twins = {id(x): x.detach() for x in results} | {id(x): x for x in arguments}
        ctx.mark_dirty(*dirty)
        ctx.mark_non_differentiable(*(twins.get(id(x), x) for x in non_differentiable))
        return tuple(twins[id(x)] for x in results)


def items_of(variable: Any) -> list[Any]:
    return [item.realize() for item in variable.items] if is_tuple(variable) else [variable]


def is_tuple(variable: Any) -> bool:
    return type(variable) is variables.TupleVariable


def is_tensor(variable: Any) -> bool:
    """Dynamo's subclasses of this stand for NumPy arrays, numbers and tensor subclasses."""
    return type(variable) is variables.TensorVariable


def is_constant(variable: Any) -> bool:
    return variable.is_python_constant() and _is_immutable(variable.as_python_constant())


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def _is_ordinary_tensor(variable: Any) -> bool:
    return any(
        type(example) is pytorch.FakeTensor and not has_free_unbacked_symbols(example)
        for example in _examples([variable])
    )


def _examples(group: Sequence[Any]) -> list[Tensor]:
    return [pytorch.example_value(item.as_proxy().node) for item in group if is_tensor(item)]
