"""Lets backward compute a tensor again, where autograd would keep it.

A recipe hangs on its result's storage, so it serves every view. An operator that runs inside
`saving()` stores the recipe in the place of such a tensor.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from torch_postops._platform import pytorch

# Below this, a recipe's Python would take longer than the operators around it.
LEAST_BYTES = 64 << 10

AS_IS = nullcontext()

_ATTRIBUTE = "_postops_recipe"


class Held:
    """A tensor that is kept until backward. Autograd checks no versions behind a hook."""

    __slots__ = ("_tensor", "_version")
    depth = 0

    def __init__(self, tensor: Tensor) -> None:
        # A node's own result would form a cycle. A leaf may be given new memory, as by sharding.
        self._tensor = tensor if tensor.is_leaf else tensor.detach()
        self._version = pytorch.version(tensor)

    def get(self) -> Tensor:
        tensor = self._tensor
        if (version := pytorch.version(tensor)) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: [{tensor.dtype} {list(tensor.shape)}] is at version "
                f"{version}; expected version {self._version} instead"
            )
        return tensor


class Recipe:
    """`compute(*ingredients)` gives the result again, with its strides."""

    def __init__(
        self, result: Tensor, compute: Callable[..., Tensor], ingredients: Sequence["Ingredient"]
    ) -> None:
        self._compute, self._ingredients = compute, ingredients
        self.dtype, self.version = result.dtype, pytorch.version(result)
        self.depth: int = 1 + max(ingredient.depth for ingredient in ingredients)
        self._readers = self._waiting = 0
        self._value: Tensor | None = None
        setattr(result.untyped_storage(), _ATTRIBUTE, self)

    def add_reader(self) -> None:
        self._readers += 1
        self._waiting += 1

    def value(self, for_reader: bool) -> Tensor:
        """Computed once for all the nodes that saved it, and dropped after the last."""
        value, builds_graph = self._value, torch.is_grad_enabled()
        if value is None:
            with torch.no_grad() if builds_graph else AS_IS:
                value = self._compute(*[ingredient.get() for ingredient in self._ingredients])
        self._waiting -= for_reader
        # With `create_graph=True`, a later backward comes through the same nodes.
        self._value = value if self._waiting > 0 or builds_graph else None
        if self._waiting == 0:
            self._waiting = self._readers
        return value


class Recomputed:
    """A view of a recipe's result."""

    __slots__ = ("_geometry", "_is_reader", "_recipe", "depth")

    def __init__(self, recipe: Recipe, tensor: Tensor, is_reader: bool = False) -> None:
        self._recipe, self._is_reader, self.depth = recipe, is_reader, recipe.depth
        self._geometry = _geometry_of(tensor)
        if is_reader:
            recipe.add_reader()

    def get(self) -> Tensor:
        value = self._recipe.value(self._is_reader)
        # Mostly it is the whole result, and an operator costs more than this comparison.
        return value if _geometry_of(value) == self._geometry else value.as_strided(*self._geometry)


def _geometry_of(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], Any]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


Ingredient = Held | Recomputed


def is_trainable(tensor: Tensor) -> bool:
    """A parameter or a view of one, which `.data` and fused optimisers write unseen."""
    base = tensor if tensor._base is None else tensor._base
    return base.is_leaf and base.requires_grad


def are_possible(result: Tensor) -> bool:
    """Whether to make a recipe for a tensor like this. The user's own hooks come first."""
    return result.nbytes >= LEAST_BYTES and _may_set_hooks()


def _may_set_hooks() -> bool:
    return torch.is_grad_enabled() and pytorch.saved_tensor_hooks_are_free()


def find(tensor: Any) -> Recipe | None:
    if type(tensor) is not Tensor or not pytorch.has_storage(tensor):
        return None
    recipe: Recipe | None = getattr(tensor.untyped_storage(), _ATTRIBUTE, None)
    if recipe is None or (tensor.dtype, pytorch.version(tensor)) != (recipe.dtype, recipe.version):
        return None
    return recipe


def forget(tensor: Tensor) -> None:
    """Before a write that the tensor's version would not show."""
    vars(tensor.untyped_storage()).pop(_ATTRIBUTE, None)


def are_among(values: Iterable[object]) -> bool:
    """Whether an operator that reads these should run inside `saving()`."""
    return any(map(find, values)) and _may_set_hooks()


def saving() -> saved_tensors_hooks:
    return saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Ingredient:
    recipe = find(tensor)
    return Held(tensor) if recipe is None else Recomputed(recipe, tensor, is_reader=True)


def _unpack(saved: Ingredient) -> Tensor:
    return saved.get()


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, with a recipe if the tensor has one."""
    result = tensor.to(dtype)
    if result is not tensor and (recipe := find(tensor)):
        Recipe(result, lambda value: value.to(dtype), [Recomputed(recipe, tensor, is_reader=True)])
    return result
