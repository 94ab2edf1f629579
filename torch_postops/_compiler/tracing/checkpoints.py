"""Runs a graph's checkpoints with PyTorch's own `checkpoint`, as the program would.

Dynamo turns each into an operator that is meant to be traced by AOTAutograd. Run as it is, that
operator draws new random numbers when it recomputes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from torch_postops._compat import pytorch
from torch_postops._compat.dynamo.reentrant_checkpoints import reentrant_checkpoint
from torch_postops._compiler.graph.bodies import Bodies, find_bodies
from torch_postops._compiler.graph.calls import read_call
from torch_postops._compiler.graph.examples import example, is_dense_example


def restore(module: GraphModule, bodies: Bodies) -> None:
    for body in bodies.values():
        restore(body, find_bodies(body))
    for node in module.graph.nodes:
        if node.target is reentrant_checkpoint:
            node.target, node.kwargs = _reentrant(node), {}
        elif _is_dynamos(node):
            node.target, node.kwargs = _non_reentrant(bodies[node.args[0]], dict(node.kwargs)), {}


def is_checkpoint(node: Node) -> bool:
    return is_reentrant(node) or getattr(node.target, "__name__", None) == "run_non_reentrant"


def is_reentrant(node: Node) -> bool:
    return getattr(node.target, "__name__", None) == "run_reentrant"


def runs_in_forward(body: Node, checkpoint: Node) -> bool:
    return not is_reentrant(checkpoint) or body is checkpoint.args[1]


def _is_dynamos(node: Node) -> bool:
    return getattr(node.target, "__name__", None) in pytorch.CHECKPOINTS


def _reentrant(node: Node) -> Callable[..., Any]:
    options: dict[str, Any] = dict(node.kwargs)
    given: Any = node.args[0]
    read_again: Any = node.args[-1]
    # The recomputation gets new tensors in the place of the checkpoint's own arguments.
    places = {place: given.index(x) for place, x in enumerate(read_again) if x in given}

    def run_reentrant(
        tensors: Sequence[Tensor], forward: GraphModule, inputs: Sequence[Any], *recomputation: Any
    ) -> Any:
        # `checkpoint` keeps the function below, so that must not hold the checkpoint's arguments.
        first_call = [inputs]
        body, inputs_again = recomputation or (forward, inputs)
        others = [None if place in places else x for place, x in enumerate(inputs_again)]
        strides = [tensor.stride() for tensor in tensors]

        def run(*tensors: Tensor) -> Any:
            if first_call:
                return forward.forward(*first_call.pop())
            arguments = list(others)
            for place, index in places.items():
                arguments[place] = _with_strides(tensors[index], strides[index])
            return body.forward(*arguments)

        return checkpoint(run, *tensors, **options)

    return run_reentrant


def _non_reentrant(body: GraphModule, options: dict[str, Any]) -> Callable[..., Any]:
    if context := pytorch.checkpoint_context(body):
        options["context_fn"] = context
    places = _places_of_inputs(body)
    devices = _accelerators_of(body)

    def run_non_reentrant(body: GraphModule, *args: Any) -> Any:
        others = [None if place in places else arg for place, arg in enumerate(args)]
        strides = [args[place].stride() for place in places]

        def run(_: object, *inputs: Tensor) -> Any:
            arguments = list(others)
            for place, tensor, stride in zip(places, inputs, strides, strict=True):
                arguments[place] = _with_strides(tensor, stride)
            return body.forward(*arguments)

        # `checkpoint` restores the generator and the autocast state only for the devices of its
        # arguments. It finds the tensors in a list too, but does not pass those to hooks.
        on_each_device = [torch.empty(0, device=device) for device in devices]
        return checkpoint(run, on_each_device, *(args[place] for place in places), **options)

    return run_non_reentrant


def _accelerators_of(body: GraphModule) -> list[torch.device]:
    examples = pytorch.tree_leaves([example(node) for node in body.graph.nodes])
    devices = dict.fromkeys(x.device for x in examples if isinstance(x, Tensor))
    return [device for device in devices if device.type not in ("cpu", "meta")]


def _places_of_inputs(body: GraphModule) -> list[int]:
    """Dynamo passes what the body closed over too. A checkpoint would save that, through hooks."""
    written = {call.written for node in body.graph.nodes if (call := read_call(node))}
    return [
        place
        for place, node in enumerate(body.graph.find_nodes(op="placeholder"))
        if is_dense_example(example(node))
        and node not in written
        and not pytorch.is_module_state(node)
    ]


def _with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """An offloading hook may hand an input back in another layout than the body was made for."""
    if tensor.stride() == strides:
        return tensor
    # Forward's values fit forward's strides, even where several shared an address.
    shape = [1 if stride == 0 else size for size, stride in zip(tensor.shape, strides, strict=True)]
    distinct = tensor[tuple(slice(size) for size in shape)]
    return tensor.new_empty_strided(shape, strides).copy_(distinct).expand(tensor.shape)
