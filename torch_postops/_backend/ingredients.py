"""Makes the recipe for one call of a chain, if that holds little besides what is kept anyway."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_postops._functional import lowering, recipes
from torch_postops._functional.norm_call import Norm, Replay
from torch_postops._functional.recipes import Held, Ingredient, Recipe, Recomputed
from torch_postops.steps import Step

# A recipe may read a result that has a recipe, but no further. So a residual stream keeps every
# third block's result, and no recomputation runs through the whole network.
_MAX_DEPTH = 2
# As fractions of the result: what a recipe may hold for itself, and what is cheap to copy.
_OWN_SHARE = 1 / 2
_SMALL = 1 / 8


def tensors_of(source: Tensor, chain: Sequence[Step]) -> list[Tensor]:
    """In the order of their bits."""
    operands = map(lowering.operand_of, chain)
    return [source, *(operand for operand in operands if isinstance(operand, Tensor))]


def may_change_unseen(tensor: Tensor, source: Tensor) -> bool:
    """As parameters and running statistics do. Whatever is small is taken for one of those."""
    return tensor.nbytes <= source.nbytes * _SMALL or recipes.is_trainable(tensor)


def gather(
    tensors: Sequence[Tensor], kept: int, exposed: int, norm: Norm | None
) -> list[Ingredient] | None:
    """Call it before the chain runs, since that may overwrite its input."""
    size = tensors[0].nbytes
    spare = size * _OWN_SHARE
    if norm is not None:
        spare -= sum(tensor.nbytes for tensor in (norm.weight, norm.bias) if tensor is not None)
    ingredients: list[Ingredient] = []
    for bit, tensor in enumerate(tensors):
        if (recipe := recipes.find(tensor)) is not None:
            if recipe.depth >= _MAX_DEPTH:
                return None
            ingredients.append(Recomputed(recipe, tensor))
            continue
        is_kept, is_exposed = kept >> bit & 1, exposed >> bit & 1
        # With a copy, a later write has no effect, even one through `.data`.
        copies = is_exposed and (not is_kept or may_change_unseen(tensor, tensors[0]))
        if copies or not is_kept:
            spare -= tensor.nbytes
        if spare < 0 or (tensor.is_inference() and not copies):
            return None
        ingredients.append(Held(tensor.detach().clone() if copies else tensor))
    return ingredients


def attach(
    result: Tensor,
    ingredients: list[Ingredient],
    chain: Sequence[Step],
    norm: Norm | None = None,
    statistics: Tensor | None = None,
) -> None:
    # The steps themselves would keep their operands alive.
    bare = [
        step._with_first(None) if isinstance(lowering.operand_of(step), Tensor) else step
        for step in chain
    ]
    count = len(ingredients)
    replay = norm and Replay(norm, result, statistics)
    if norm is not None:
        parameters = (tensor for tensor in (norm.weight, norm.bias) if tensor is not None)
        ingredients += [Held(tensor.detach().clone()) for tensor in parameters]

    def compute(source: Tensor, *others: Any) -> Tensor:
        operands = iter(others)
        chain = [step._with_first(next(operands)) if step._first is None else step for step in bare]
        if not replay:
            return lowering.run_steps(source, chain)
        return replay(source, *others[count - 1 :], chain=chain)

    Recipe(result, compute, ingredients)
