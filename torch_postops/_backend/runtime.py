"""What a rewritten graph calls in the place of a chain's nodes."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from torch_postops._backend import ingredients
from torch_postops._backend.buffers import Buffers
from torch_postops._backend.ranges import Range
from torch_postops._backend.replacements import Watch
from torch_postops._functional import lowering, recipes
from torch_postops._functional.chains import fused_postops
from torch_postops._functional.dead_buffers import as_destination, has_destination
from torch_postops._functional.norm_call import Norm, needs_grad, then_chain
from torch_postops._functional.recipes import Ingredient
from torch_postops._platform import pytorch
from torch_postops._platform.extension import _C
from torch_postops.steps import Step

_log = logging.getLogger("torch_postops")

_INPUT = 1  # its bit, in a set of a chain's tensors


class Expected:
    """What the safety rules took some values to be. Some operators' fake results differ from it."""

    def __init__(self, examples: Iterable[object]) -> None:
        self._tensors = [
            (place, example.dtype, _memory_order(example))
            for place, example in enumerate(examples)
            if isinstance(example, Tensor)
        ]
        self._accepted: bytes | None = None

    def why_not(self, values: Sequence[Any]) -> str | None:
        if (layouts := _C.layouts_of(*values)) == self._accepted:
            return None
        for place, dtype, order in self._tensors:
            tensor = values[place]
            if type(tensor) not in (Tensor, Parameter):
                return "one of its tensors is a subclass, which may redefine any operator"
            if tensor.dtype is not dtype:
                return "one of its tensors has another dtype than Dynamo predicted"
            if _memory_order(tensor) != order:
                return "one of its tensors has other strides than Dynamo predicted"
        self._accepted = layouts
        return None


def _memory_order(tensor: Tensor) -> list[int]:
    """The dimensions that have a say in the strides of an elementwise result, innermost first."""
    sizes, strides = (
        [pytorch.size_hint(n) or 0 for n in numbers] for numbers in (tensor.shape, tensor.stride())
    )
    dims = (d for d, size in enumerate(sizes) if size > 1 and strides[d] > 0)
    return sorted(dims, key=strides.__getitem__)


@dataclass(eq=False)
class FusedChain:
    """Takes the chain's input, and then whatever else its nodes read."""

    norm_maker: Callable[[Sequence[Any]], Norm] | None  # from the arguments
    step_makers: Sequence[Callable[[Sequence[Any]], Step]]
    unfused: Callable[..., Tensor]  # the original nodes
    expected_input: Expected
    expected_others: Expected
    functions: Watch
    buffers: Buffers
    can_be_hosted: bool  # Its steps can be made without its input, which it may overwrite.
    ranges: Sequence[tuple[int, Range]]  # for the arguments that are numbers, by their places
    needs_recipe: bool  # Without one, it would gain nothing.
    refusal: str | None = None  # why the last call ran unfused
    reads_recipes: bool = False  # An argument may have one.
    # Where the result is to get a recipe: the places of the arguments that other nodes keep.
    _kept_by_others: Sequence[int] | None = None

    __name__ = "fused_chain"  # for the graph's code

    @property
    def has_head(self) -> bool:
        return self.norm_maker is not None

    def offer_recipe(self, kept_by_others: Sequence[int]) -> None:
        self._kept_by_others = kept_by_others

    def __call__(self, *arguments: Any) -> Tensor:
        if objection := self._why_not(arguments):
            return self._run_unfused(objection, arguments)
        self.refusal = None
        chain = [make(arguments) for make in self.step_makers]
        if self.norm_maker is None:
            return self._run_chain(chain, arguments)
        return self._run_norm(self.norm_maker(arguments), chain, arguments)

    def hosted(
        self, host: Callable[[list[Step]], Tensor | None], others: Sequence[Any]
    ) -> Tensor | None:
        """`host` makes the input, and runs the steps on it. None means that nothing was done."""
        if self.expected_others.why_not(others) or self.functions.sees_a_change():
            return None
        arguments = (None, *others)
        if self._is_out_of_range(arguments):
            return None
        result = host([make(arguments) for make in self.step_makers])
        if result is None or self.expected_input.why_not((result,)):
            return None
        self.refusal = None
        return result

    def _run_chain(self, chain: list[Step], arguments: Sequence[Any]) -> Tensor:
        source, buffers = arguments[0], self.buffers
        kept, only_ours, replayed, keeps_result = _C.kept_for_backward(source, chain, False)
        # A dispatch mode may have kept the buffer, as selective checkpointing does. It must not
        # decide whether we fuse, since a checkpoint has to recompute what forward saved.
        is_dead = buffers.may_overwrite and not kept & _INPUT and not pytorch.dispatch_mode_count()
        destination = as_destination(source) if is_dead else None
        if kept & buffers.exposed:
            copied = self._dropped_by_eager(kept, only_ours, source, chain)
            copied |= replayed & _changing_unseen(source, chain)
            source, chain = _with_copies(buffers.exposed & copied, source, chain)
        found = None if keeps_result else self._ingredients(source, chain, kept, arguments)
        with self._saving(arguments):
            if destination is None:
                result = fused_postops(source, chain)
            else:
                recipes.forget(destination)
                result = fused_postops(destination, chain, True)
        if found:
            ingredients.attach(result, found, chain)
        return result

    def _run_norm(self, norm: Norm, chain: list[Step], arguments: Sequence[Any]) -> Tensor:
        source, buffers = arguments[0], self.buffers
        is_trained = needs_grad(source, norm.weight, norm.bias)
        kept, only_ours, replayed, keeps_result = _C.kept_for_backward(source, chain, is_trained)
        copied = only_ours & ~_INPUT | (is_trained and buffers.eager_drops_input)
        copied |= (replayed | kept & _INPUT) & _changing_unseen(source, chain)
        source, chain = _with_copies(copied & buffers.exposed, source, chain)
        found = None
        if is_trained and not keeps_result:
            found = self._ingredients(source, chain, kept | _INPUT, arguments, norm)
        with self._saving(arguments):
            fused = norm.on_kernels(source, chain)
            result, statistics = fused or (then_chain(norm, source, chain), None)
        if found:
            ingredients.attach(result, found, chain, norm, statistics)
        return result

    def _saving(self, arguments: Sequence[Any]) -> AbstractContextManager[Any]:
        reads_one = self.reads_recipes and recipes.are_among(arguments)
        return recipes.saving() if reads_one else recipes.AS_IS

    def _ingredients(
        self,
        source: Tensor,
        chain: list[Step],
        kept: int,
        arguments: Sequence[Any],
        norm: Norm | None = None,
    ) -> list[Ingredient] | None:
        if self._kept_by_others is None or not recipes.are_possible(source):
            return None
        tensors = ingredients.tensors_of(source, chain)
        for place in self._kept_by_others:
            for bit, tensor in enumerate(tensors):
                kept |= (tensor is arguments[place]) << bit
        if self.buffers.must_overwrite:
            kept &= ~_INPUT
        return ingredients.gather(tensors, kept, self.buffers.exposed, norm)

    def _dropped_by_eager(self, kept: int, only_ours: int, source: Tensor, chain: list[Any]) -> int:
        if self.buffers.eager_drops_input:
            return only_ours | kept & _INPUT
        if count := self.buffers.batch_norm_steps:
            tensors: list[Any] = [source, *map(lowering.operand_of, chain[:count])]
            if any(tensor.requires_grad for tensor in tensors):
                return only_ours & ~_INPUT
        return only_ours

    def _why_not(self, arguments: Sequence[Any]) -> str | None:
        objection = self.expected_input.why_not(arguments[:1])
        if objection := objection or self.expected_others.why_not(arguments[1:]):
            return objection
        if self.needs_recipe and not recipes.are_possible(arguments[0]):
            return "alone, it would gain nothing"
        if self._is_out_of_range(arguments):
            return "one of its numbers is a special case in PyTorch"
        if self.buffers.must_overwrite and not has_destination(arguments[0]):
            return "it could not work in place, as eager does"
        return "one of its functions has been replaced" if self.functions.sees_a_change() else None

    def _is_out_of_range(self, arguments: Sequence[Any]) -> bool:
        return any(not allowed.holds(arguments[place]) for place, allowed in self.ranges)

    def _run_unfused(self, objection: str, arguments: Sequence[Any]) -> Tensor:
        if objection != self.refusal:
            _log.info("a fused chain ran unfused: %s", objection)
        self.refusal = objection
        with self._saving(arguments):
            return self.unfused(*arguments)


def _changing_unseen(source: Tensor, chain: list[Step]) -> int:
    tensors = enumerate(ingredients.tensors_of(source, chain))
    return sum(ingredients.may_change_unseen(tensor, source) << bit for bit, tensor in tensors)


def _with_copies(bits: int, source: Tensor, chain: list[Any]) -> tuple[Tensor, list[Step]]:
    if not bits:
        return source, chain
    source = source.clone() if bits & _INPUT else source
    for k, step in enumerate(chain):
        if isinstance(operand := lowering.operand_of(step), Tensor):
            bits >>= 1
            if bits & 1:
                chain[k] = lowering.with_operand(step, operand.clone())
    return source, chain
