"""Decides, over the whole graph, which results backward computes again and from what."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Graph, Node

from torch_postops._compat import pytorch
from torch_postops._compiler.analysis.needs import tensor_inputs
from torch_postops._compiler.analysis.values import Value, typical_bytes
from torch_postops._compiler.graph.calls import example, is_tensor, read_call
from torch_postops._compiler.graph.operators import operator_of
from torch_postops._compiler.match.chain_steps import tensor_operands
from torch_postops._compiler.plan import cut, safety
from torch_postops._compiler.plan.fusion import Fused
from torch_postops._compiler.plan.keeping import Copy, Keeping
from torch_postops._compiler.plan.lowering import SharedCasts
from torch_postops._extension import _C

# Recomputing may move this many bytes for each byte that it frees.
_MOVED_FOR_A_FREED_BYTE = 8

MADE_BY_A_PRODUCT = "a product made it, and no product runs twice"


class Holding(NamedTuple):
    """csrc/call/call_recipe.h explains these."""

    kept: int
    exposed: int
    share: float


@dataclass
class Recomputation:
    values: dict[Node, Value] = field(default_factory=dict)
    recipes: dict[Node, Holding] = field(default_factory=dict)  # by the node of their result
    copies: dict[Copy, Holding] = field(default_factory=dict)
    savers: set[Node] = field(default_factory=set)  # PyTorch's nodes that would keep such a result
    shape_readers: set[Node] = field(default_factory=set)
    reasons: dict[Node, str] = field(default_factory=dict)  # why each other result has no recipe


class _Way(NamedTuple):
    """To compute a result. A tensor that is no node of the graph is None."""

    tensors: Sequence[Node | None]
    slowness: float = 1
    own: int = 0  # those of a chain's tensors that its own node keeps


def plan_recomputation(graph: Graph, shared_casts: SharedCasts) -> Recomputation:
    """For a graph whose chains have been rewritten."""
    keeping = Keeping(graph, shared_casts)
    plan = Recomputation(keeping.values, shape_readers=set(keeping.shape_readers))
    if not keeping.needed and not keeping.copies:
        return plan
    ways: dict[Value | Copy, _Way] = {}
    choices: dict[Value | Copy, cut.Choice[Value | Copy]] = {}
    for value in dict.fromkeys(keeping.values.values()):
        way = _way_to(value, keeping)
        if isinstance(way, str):
            plan.reasons[value.node] = way
        else:
            ways[value] = way
        choices[value] = _choice(value.nbytes, ways.get(value), keeping)
        if _is_lost(value) and value not in keeping.needed:
            choices[value] = choices[value]._replace(cost_to_keep=None)
    for copy in keeping.copies:
        if way_to_copy := _way_to_copy(copy, keeping):
            ways[copy] = way_to_copy
            choices[copy] = _choice(_bytes_of(copy), way_to_copy, keeping)

    computed, too_deep = cut.choose(choices, keeping.needed.union(ways.keys() & keeping.copies))
    for result, way in ways.items():
        if isinstance(result, Copy):
            if result in computed:
                plan.copies[result] = _holding(way, _bytes_of(result), computed, keeping)
        elif result in computed:
            plan.recipes[result.node] = _holding(way, result.nbytes, computed, keeping)
        elif result in too_deep:
            plan.reasons[result.node] = "it would take too many recomputations in a row"
        elif result in keeping.needed:
            plan.reasons[result.node] = "recomputing it would free too little"
        else:
            plan.reasons[result.node] = "larger results are recomputed from it"
    plan.savers = {node for node, kept in keeping.savers.items() if not computed.isdisjoint(kept)}
    return plan


def _way_to(value: Value, keeping: Keeping) -> _Way | str:
    node, call = value.node, read_call(value.node)
    if operator_of(call).is_product:
        return MADE_BY_A_PRODUCT
    if node.op in ("placeholder", "get_attr"):
        return "it comes from outside its graph"
    if value in keeping.kept_by_its_maker:
        return "its own operator's backward needs it"
    if isinstance(node.target, Fused):
        fusion = node.target.fusion
        operands = [x if isinstance(x, Node) else None for x in tensor_operands(fusion.steps)]
        way = _Way([fusion.source, *operands], own=keeping.kept_by_chain.get(node, 0))
    elif call is None or not (slowness := operator_of(call).slowness) or not _can_run_again(node):
        return "no recipe can run its operator"
    else:
        way = _Way(_listed_tensors(node), slowness)
    if _may_change(value):
        return "it is written in place" if value.is_written else "other code can reach it"
    return "it is too small to gain" if value.is_small else way


def _listed_tensors(node: Node) -> list[Node]:
    """In the order in which csrc/ops/python_recipes.cpp finds them among the arguments."""
    arguments = *node.args, *node.kwargs.values()
    items = (x for a in arguments for x in (a if isinstance(a, (list, tuple)) else [a]))
    return [item for item in items if isinstance(item, Node) and is_tensor(item)]


def _can_run_again(node: Node) -> bool:
    call, result, tensors = read_call(node), example(node), _listed_tensors(node)
    assert call is not None
    return (
        call.written is None
        and len(tensors) <= _C.MAX_INGREDIENTS
        and safety.kernels_take(result)
        and not safety.why_not_device(result)
        and set(tensors) == set(tensor_inputs(node))
        and all(safety.kernels_take(x, [x.dtype]) for x in map(example, tensors))
        and all(example(tensor).device == result.device for tensor in tensors)
    )


def _way_to_copy(copy: Copy, keeping: Keeping) -> _Way | None:
    # Even a frozen weight may be written without a trace, as when an adapter is merged into it.
    is_weight = pytorch.is_parameter(keeping.values[copy.argument].node)
    return None if is_weight else _Way([copy.argument])


def _bytes_of(copy: Copy) -> int:
    return typical_bytes(copy.argument, copy.dtype.itemsize)


def _is_lost(value: Value) -> bool:
    """Whether a chain overwrites it, as eager does."""
    targets: list[object] = [user.target for user in value.node.users]
    fusions = [target.fusion for target in targets if isinstance(target, Fused)]
    return any(f.source is value.node and f.buffers.must_overwrite for f in fusions)


def _may_change(value: Value) -> bool:
    return value.is_exposed or value.is_written


def _must_be_copied(value: Value, way: _Way, bit: int) -> bool:
    """For one that may change.

    That another node keeps it is not enough, since backward may never run that node. And an
    optimiser writes a trained leaf without leaving a trace.
    """
    tensor = example(value.node)
    is_trained_leaf = value.node.op == "placeholder" and tensor.is_leaf and tensor.requires_grad
    return is_trained_leaf or not way.own >> bit & 1


def _choice(nbytes: int, way: _Way | None, keeping: Keeping) -> cut.Choice[Value | Copy]:
    if way is None:
        return cut.Choice(nbytes, None, ())
    ingredients, moved, copied = [], nbytes, 0
    for bit, tensor in enumerate(way.tensors):
        if tensor is None or (value := keeping.values.get(tensor)) is None:
            continue
        moved += min(size := typical_bytes(tensor), value.nbytes)
        if not _may_change(value):
            ingredients.append(value)
        elif _must_be_copied(value, way, bit):
            copied += size
    cost = copied + int(way.slowness * moved / _MOVED_FOR_A_FREED_BYTE) + 1
    return cut.Choice(nbytes, cost if copied <= nbytes / 2 else None, ingredients)


def _holding(way: _Way, nbytes: int, computed: set[Value | Copy], keeping: Keeping) -> Holding:
    kept, exposed, held = 0, 0, set()
    for bit, tensor in enumerate(way.tensors):
        if tensor is None or (value := keeping.values.get(tensor)) is None:
            continue
        if _may_change(value):
            exposed |= 1 << bit
        elif value in keeping.needed:
            kept |= 1 << bit  # by its readers, even if a call makes no recipe for it
        elif value not in computed:
            held.add(value)
    # Several results may share an ingredient that is larger than each.
    share = max(1, sum(value.nbytes for value in held) / max(nbytes, 1) + 0.01) if held else 0.5
    return Holding(kept, exposed, share)
