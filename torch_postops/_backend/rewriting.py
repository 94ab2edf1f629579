"""Changes the graph: puts a call of `fused_postops` in the place of a chain's nodes."""

from typing import Any

from torch.fx import Graph, Node

from torch_postops._backend import runtime
from torch_postops._backend.calls import example, is_tensor, read_call
from torch_postops._backend.chains import Fusion
from torch_postops._backend.patterns import Derived
from torch_postops._functional import fused_postops
from torch_postops.steps import Step, _call_that_made


def thread_writes(graph: Graph) -> None:
    """Turns `v.add_(1); f(v)` into `f(v.add_(1))`, which hands `f` the same object."""
    passed: set[Node] = set()
    for node in graph.nodes:
        passed.add(node)
        call = read_call(node)
        if call and call.inplace and is_tensor(node) and example(node) is example(call.first):
            for user in call.first.users.keys() - passed:
                user.replace_input_with(call.first, node)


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
            witness = fusion.copied[value]
            witness = emit(witness) if isinstance(witness, Derived) else witness
            emitted[value] = graph.call_function(runtime.copy_unless_kept, (value, witness))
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
