"""Finds a graph's bodies: the graphs that a checkpoint, a hook or control flow takes."""

import functools
import operator
from collections.abc import Callable, Mapping

from torch.fx import Graph, GraphModule, Node

from torch_postops._compat import pytorch

Bodies = Mapping[Node, GraphModule]


def find_bodies(module: GraphModule) -> Bodies:
    """The nodes that stand for graphs."""
    nodes = module.graph.find_nodes(op="get_attr")
    found = {node: getattr(module, str(node.target), None) for node in nodes}
    return {node: value for node, value in found.items() if isinstance(value, GraphModule)}


def copy_for_later(module: GraphModule) -> Callable[[], GraphModule]:
    """Copies the graph and its bodies as they are now. Their code is generated only on demand."""
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    pytorch.forget_real_inputs(graph)
    names = (str(node.target) for node in graph.nodes if node.op in ("get_attr", "call_module"))
    members = {name: operator.attrgetter(name)(module) for name in names}
    bodies = {str(node.target): copy_for_later(x) for node, x in find_bodies(module).items()}
    return functools.partial(_build, graph, members, bodies, dict(module.meta))


def _build(
    graph: Graph,
    members: dict[str, object],
    bodies: Mapping[str, Callable[[], GraphModule]],
    meta: dict[str, object],
) -> GraphModule:
    module = GraphModule(members | {name: build() for name, build in bodies.items()}, graph)
    module.meta = meta
    return module
