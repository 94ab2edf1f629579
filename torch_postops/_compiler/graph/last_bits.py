"""Finds the values whose last bit could move an index, a bucket or a comparison.

Ours may differ from eager's there, and index arithmetic lands exactly on whole numbers: `log(8192)
/ log(2)` is just below 13 in one and 13 in the other.
"""

import operator
from collections.abc import Mapping

from torch import SymFloat, Tensor, UntypedStorage
from torch.fx import GraphModule, Node

from torch_postops._compat import pytorch
from torch_postops._compiler.graph.bodies import Bodies, find_bodies
from torch_postops._compiler.graph.calls import Call, is_graph_input, read_call
from torch_postops._compiler.graph.examples import example, is_tensor, storages_of
from torch_postops._compiler.graph.operators import LastBits, operator_named, operator_of


def find_rounded_later(
    module: GraphModule, bodies: Bodies, use_of_outputs: str | None = None
) -> Mapping[Node, str]:
    """For each such value, the name of the operator that makes whole numbers of it."""
    sensitive: dict[Node, str] = {}
    read_later: dict[UntypedStorage, str] = {}  # for writes, whose readers need not be their users
    for node in reversed(module.graph.nodes):
        call = read_call(node)
        if is_graph_input(node):
            continue
        if node.op == "output":
            use = use_of_outputs
        elif any(source in bodies for source in node.all_input_nodes):
            use = _use_inside(node, bodies, sensitive.get(node))
        elif operator_of(call).last_bits in (LastBits.MIXED, LastBits.IGNORED):
            continue
        else:
            # An unknown call may write any of its arguments.
            written = storages_of(call.written if call else node.all_input_nodes)
            later = next((read_later[s] for s in written if s in read_later), None)
            use = _own_use(node, call) or sensitive.get(node) or later
        for source in node.all_input_nodes:
            if use and _has_floats(source):
                sensitive[source] = use
                read_later.update(dict.fromkeys(storages_of(source), use))
    return sensitive


def _use_inside(node: Node, bodies: Bodies, use_of_result: str | None) -> str | None:
    for body in (bodies[source] for source in node.all_input_nodes if source in bodies):
        for inner, use in find_rounded_later(body, find_bodies(body), use_of_result).items():
            if inner.op == "placeholder":
                return use
    return None


def _own_use(node: Node, call: Call | None) -> str | None:
    name = call.name if call else getattr(node.target, "__name__", str(node.target))
    if node.target is operator.getitem and not is_tensor(node.args[0]):
        return None  # It only picks one of several results.
    bare = name.partition(".")[0].removeprefix("_foreach_").strip("_")
    is_decisive = operator_named(bare).last_bits is LastBits.DECISIVE
    if is_decisive or node.kwargs.get("rounding_mode"):
        return name
    results = pytorch.tree_leaves([example(node), example(call and call.written)])
    return name if any(map(_is_discrete, results)) else None


def _is_discrete(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, SymFloat)  # Python may do anything with the result of `item`.


def _has_floats(node: Node) -> bool:
    leaves = pytorch.tree_leaves(example(node))
    return any(isinstance(leaf, Tensor) and not _is_discrete(leaf) for leaf in leaves)
