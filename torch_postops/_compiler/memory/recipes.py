"""Hands recipes to a call that is not a prepared one, as the memory plan says."""

from collections.abc import Sequence

from torch.fx import Node

from torch_postops._compiler.graph.targets import named
from torch_postops._compiler.memory.planner import MemoryPlan
from torch_postops._compiler.memory.saves import Recompute, as_bits
from torch_postops._extension import _C


def pass_recipes(node: Node, recipes: Sequence[Node], plan: MemoryPlan) -> None:
    """Autograd then saves each recipe in the place of its result.

    If the node's own result is to be recomputed, the node gives that result and its recipe.
    """
    if way := plan.recomputed.get(node):
        target = named("with_recipes", _C.call_with_recipe, node.target, holding(way, plan))
    elif recipes:
        target = named("with_recipes", _C.call_saving, node.target)
    else:
        return
    node.op, node.target, node.args = "call_function", target, (tuple(recipes), *node.args)


def holding(way: Recompute, plan: MemoryPlan) -> int:
    """The set of tensors that the recipe copies, since they may change. It holds all the rest."""
    return as_bits(map(plan.may_change, way.tensors))
