"""Changes the graph: puts one node in the place of a chain's nodes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_postops._compiler.graph.calls import example, is_tensor, read_call
from torch_postops._compiler.graph.targets import bind_targets
from torch_postops._compiler.match.chain_steps import ChainStep
from torch_postops._compiler.plan.fusion import Fused, Fusion


def thread_writes(graph: Graph) -> None:
    """Turns `v.add_(1); f(v)` into `f(v.add_(1))`, which hands `f` the same object."""
    origin: dict[Node, Node] = {}  # of each write: the node that first gave its tensor
    latest: dict[Node, Node] = {}  # of each origin: the last write so far
    for node in graph.nodes:
        for source in node.all_input_nodes:
            if (write := latest.get(origin.get(source, source), source)) is not source:
                node.replace_input_with(source, write)
        call = read_call(node)
        if call and call.inplace and is_tensor(node) and example(node) is example(call.first):
            origin[node] = origin.get(call.first, call.first)
            latest[origin[node]] = node


def rewrite(fusion: Fusion) -> None:
    *inner, last = fusion.nodes
    for node in inner:  # Their other users read only the shape.
        node.replace_all_uses_with(fusion.source, lambda user: user not in fusion.nodes)
    bias = [fusion.steps[0].first] if fusion.takes_bias else []
    read = [source for node in fusion.nodes for source in node.all_input_nodes]
    others = [source for source in read if source not in fusion.nodes]
    arguments = tuple(dict.fromkeys([fusion.source, *bias, *others]))
    # The last node stays the same object, since other chains have it as an input or an operand.
    target: Any = Fused(fusion, copy_of(fusion.nodes, arguments, *fusion.steps[: len(bias)]))
    last.op, last.target, last.args, last.kwargs = "call_function", target, arguments, {}
    for node in reversed(inner):
        node.graph.erase_node(node)
    if fusion.takes_bias:
        _remove_bias(fusion.source)


def copy_of(
    nodes: Sequence[Node], arguments: Sequence[Node], bias: ChainStep | None = None
) -> Callable[..., Tensor]:
    """Runs the nodes as they are now. The `bias` is first added to the first argument."""
    graph = Graph()
    copies = {node: graph.placeholder(f"argument_{place}") for place, node in enumerate(arguments)}
    if bias is not None:
        addition = (copies[arguments[0]], copies[bias.first], bias.dim)
        copies[arguments[0]] = graph.call_function(_add_bias, addition)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[nodes[-1]])
    bind_targets(graph)
    # Most chains never need the code, which takes a while to generate.
    module = functools.cache(lambda: GraphModule({}, graph))
    return lambda *values: module().forward(*values)


def _add_bias(product: Tensor, bias: Tensor, dim: int) -> Tensor:
    return product + bias.view(-1, *[1] * (-1 - dim))


def _remove_bias(producer: Node) -> None:
    if len(producer.args) > 2:
        producer.update_arg(2, None)
    else:
        producer.update_kwarg("bias", None)
