"""Gives checkpoints and custom autograd functions their eager meaning back.

Dynamo turns each into a higher-order operator that is meant to be traced by AOTAutograd. Run as it
is, a checkpoint draws new random numbers when it recomputes. A custom function hides its saved
tensors from version checks and hooks, and its backward cannot be differentiated.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from torch_postops._backend.calls import example, is_plain, read_call
from torch_postops._backend.effects import may_enter_a_context
from torch_postops._platform import pytorch

Bodies = Mapping[Node, GraphModule]


def find_bodies(module: GraphModule, inputs: Sequence[object] = ()) -> Bodies:
    """The nodes that stand for graphs. Where DDP splits a graph, one can arrive as an input."""
    found = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
    for node in module.graph.find_nodes(op="get_attr"):
        found[node] = getattr(module, str(node.target), None)
    return {node: value for node, value in found.items() if isinstance(value, GraphModule)}


def restore(module: GraphModule, bodies: Bodies) -> None:
    for body in bodies.values():
        restore(body, find_bodies(body))
    for node in module.graph.nodes:
        name = getattr(node.target, "__name__", None)
        if name in pytorch.CHECKPOINTS:
            node.target = _eager_checkpoint(bodies[node.args[0]], dict(node.kwargs))
            node.kwargs = {}
        elif name == pytorch.CUSTOM_FUNCTION:
            node.target = _eager_function(node, bodies[node.args[0]], bodies[node.args[1]])
    module.recompile()


def is_checkpoint(node: Node) -> bool:
    return getattr(node.target, "__name__", None) == "eager_checkpoint"


def _eager_checkpoint(body: GraphModule, options: dict[str, Any]) -> Callable[..., Any]:
    # Dynamo has traced the body with autograd on, which is the non-reentrant kind's way.
    was_reentrant = options.get("use_reentrant") is not False
    options["use_reentrant"] = False
    if context := pytorch.checkpoint_context(body):
        options["context_fn"] = context
    # Recomputation stops early by raising, and a graph's `with` blocks have no `finally`.
    graphs = [inner.graph for inner in body.modules() if isinstance(inner, GraphModule)]
    if was_reentrant or any(may_enter_a_context(node) for graph in graphs for node in graph.nodes):
        options["early_stop"] = False

    places = _places_of_inputs(body)

    def eager_checkpoint(body: GraphModule, *args: Any) -> Any:
        others = [None if place in places else arg for place, arg in enumerate(args)]
        strides = [args[place].stride() for place in places]

        def run(*inputs: Tensor) -> Any:
            arguments = list(others)
            for place, tensor, stride in zip(places, inputs, strides, strict=True):
                arguments[place] = _with_strides(tensor, stride)
            return body.forward(*arguments)

        return checkpoint(run, *(args[place] for place in places), **options)

    return eager_checkpoint


def _places_of_inputs(body: GraphModule) -> list[int]:
    """Dynamo passes what the body closed over too. A checkpoint would save that, through hooks."""
    written = {call.written for node in body.graph.nodes if (call := read_call(node))}
    return [
        place
        for place, node in enumerate(body.graph.find_nodes(op="placeholder"))
        if is_plain(example(node)) and node not in written and not pytorch.is_module_state(node)
    ]


def _with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """An offloading hook may hand an input back in another layout than the body was made for."""
    if tensor.stride() == strides:
        return tensor
    # Forward's values fit forward's strides, even where several shared an address.
    shape = [1 if stride == 0 else size for size, stride in zip(tensor.shape, strides, strict=True)]
    distinct = tensor[tuple(slice(size) for size in shape)]
    return tensor.new_empty_strided(shape, strides).copy_(distinct).expand(tensor.shape)


@dataclass(frozen=True)
class _Traced:
    forward: GraphModule  # returns the outputs, and the values that backward reads
    backward: GraphModule  # takes the gradients, then those values
    saved: Sequence[int]  # places among those values
    dirty: Sequence[int]  # places among the outputs
    non_differentiable: Sequence[int]


class CustomFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: _Traced, *args: Any) -> Any:
        result, values = traced.forward.forward(*args)
        outputs = result if isinstance(result, (tuple, list)) else [result]
        ctx.traced = traced
        ctx.values = [None if i in traced.saved else value for i, value in enumerate(values)]
        ctx.save_for_backward(*(values[i] for i in traced.saved))
        ctx.mark_dirty(*(outputs[i] for i in traced.dirty))
        ctx.mark_non_differentiable(*(outputs[i] for i in traced.non_differentiable))
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        values = list(ctx.values)
        for i, tensor in zip(ctx.traced.saved, ctx.saved_tensors, strict=True):
            values[i] = tensor
        return None, *ctx.traced.backward.forward(*grads, *values)


def _eager_function(node: Node, forward: GraphModule, backward: GraphModule) -> Callable[..., Any]:
    _follow_the_callers_grad_mode(backward)
    traced = _Traced(forward, backward, *pytorch.custom_function_marks(node))
    dynamos: Any = node.target

    def eager_function(*args: Any, **marks: Any) -> Any:
        if pytorch.in_func_transform():  # It has no saved-tensor hooks, and rules of its own.
            return dynamos(*args, **marks)
        return CustomFunction.apply(traced, *args[2:])

    return eager_function


def _follow_the_callers_grad_mode(backward: GraphModule) -> None:
    """Dynamo brackets a backward with `no_grad`, where `create_graph=True` should decide."""
    switches = backward.graph.find_nodes(op="call_function", target=pytorch.SET_GRAD_ENABLED)
    if switches and switches[0].args == (False,) and switches[-1].args == (True,):
        with backward.graph.inserting_before(switches[0]):
            callers_mode = backward.graph.call_function(torch.is_grad_enabled)
        for switch in switches[1:-1]:  # The end of an `enable_grad` block goes back to it.
            switch.args = (switch.args[0] or callers_mode,)
        backward.graph.erase_node(switches[0])
        backward.graph.erase_node(switches[-1])
        backward.recompile()
