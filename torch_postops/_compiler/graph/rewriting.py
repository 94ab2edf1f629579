"""Changes the graph: puts one call in the place of several nodes."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torch_postops._compiler.graph.calls import read_call
from torch_postops._compiler.graph.examples import example, is_tensor
from torch_postops._compiler.graph.operators import Keeps, Rows, operator_of
from torch_postops._compiler.graph.targets import bind_targets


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


def drop_unused(graph: Graph) -> None:
    """Erases views, sums and the like that nothing reads, so that they count as no reader."""
    for node in reversed(graph.nodes):
        if not node.users and (call := read_call(node)) and call.written is None:
            row = operator_of(call)
            if row.keeps is Keeps.NOTHING or row.rows in (Rows.RESHAPED, Rows.PERMUTED):
                graph.erase_node(node)


def inputs_of(nodes: Sequence[Node]) -> list[Node]:
    """What the nodes read besides each other."""
    read = (source for node in nodes for source in node.all_input_nodes)
    return [source for source in dict.fromkeys(read) if source not in nodes]


def replace_nodes(nodes: Sequence[Node], target: Any, arguments: Sequence[Any]) -> None:
    """The last node stays the same object, since other fusions and the memory plan name it."""
    *inner, last = nodes
    last.op, last.target, last.args, last.kwargs = "call_function", target, tuple(arguments), {}
    for node in reversed(inner):
        node.graph.erase_node(node)


def copy_of(
    nodes: Sequence[Node],
    arguments: Sequence[Any],
    results: Sequence[Node] | None = None,
    without_grad: Container[Node] = (),
    empties_a_list: bool = False,
) -> Callable[..., Tensor]:
    """A function of the arguments that runs the nodes as they are now.

    It returns the last node's value, or else those of the `results`. The nodes `without_grad` get
    their tensors detached. A function that `empties_a_list` takes the arguments in one, and so can
    free each after its last reader.
    """

    def input_for(node: Node, source: Node) -> Node:
        is_cut = node in without_grad and is_tensor(source)
        return graph.call_method("detach", (copies[source],)) if is_cut else copies[source]

    graph = Graph()
    if empties_a_list:
        given = graph.placeholder("arguments")
        places = [graph.call_method("pop", (given, 0)) for _ in arguments]
    else:
        places = [graph.placeholder(f"argument_{place}") for place in range(len(arguments))]
    copies = {x: place for x, place in zip(arguments, places, strict=True) if isinstance(x, Node)}
    for node in nodes:
        copies[node] = graph.node_copy(node, functools.partial(input_for, node))
    graph.output(copies[nodes[-1]] if results is None else [copies[node] for node in results])
    bind_targets(graph)
    # Most fusions never need the code, which takes a while to generate.
    module = functools.cache(lambda: GraphModule({}, graph))
    return lambda *values: module().forward(*values)
