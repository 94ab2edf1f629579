"""Finds a graph's bodies: the graphs that a checkpoint, a hook or control flow takes."""

from collections.abc import Mapping, Sequence

from torch.fx import GraphModule, Node

Bodies = Mapping[Node, GraphModule]


def find_bodies(module: GraphModule, inputs: Sequence[object] = ()) -> Bodies:
    """The nodes that stand for graphs. Where DDP splits a graph, one can arrive as an input."""
    found = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False))
    for node in module.graph.find_nodes(op="get_attr"):
        found[node] = getattr(module, str(node.target), None)
    return {node: value for node, value in found.items() if isinstance(value, GraphModule)}
