"""Puts a call of `fused_postops` in the place of a chain's nodes."""

from typing import Any

from torch.fx import Node

from torch_postops._backend import runtime
from torch_postops._backend.chains import Fusion
from torch_postops._backend.patterns import Derived
from torch_postops._functional import fused_postops
from torch_postops.steps import Step, _call_that_made


def rewrite(fusion: Fusion) -> None:
    *inner, last = fusion.nodes
    graph = last.graph
    emitted: dict[Any, Node] = {}

    def emit(value: Any) -> Any:
        if value in emitted:
            return emitted[value]
        if isinstance(value, Step):
            function, args, kwargs = _call_that_made(value)
            keywords = {name: emit(argument) for name, argument in kwargs.items()}
            return graph.call_function(function, tuple(map(emit, args)), keywords)
        if isinstance(value, Derived):
            emitted[value] = graph.call_function(value.function, tuple(map(emit, value.args)))
        elif value in fusion.copied:
            emitted[value] = graph.call_method("clone", (value,))
        return emitted.get(value, value)

    with graph.inserting_before(last):
        source = emit(fusion.source)
        chain = [emit(step) for step in fusion.steps]
        inplace = fusion.inplace and graph.call_function(runtime.may_overwrite, (source,))
    # The last node stays the same object, since other chains have it as an input or an operand.
    last.op, last.target = "call_function", fused_postops
    last.args, last.kwargs = (source, chain, inplace), {}
    for node in reversed(inner):
        node.replace_all_uses_with(fusion.source)  # Those that are left read only its shape.
        graph.erase_node(node)
    if fusion.takes_bias:
        _remove_bias(fusion.source)


def _remove_bias(producer: Node) -> None:
    if len(producer.args) > 2:
        producer.update_arg(2, None)
    else:
        producer.update_kwarg("bias", None)
