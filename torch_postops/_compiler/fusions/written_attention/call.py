"""Reads the values of one call as attention's arguments, and lays its result out as eager does."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from torch_postops._compat import pytorch
from torch_postops._compiler.fusions.base import FunctionCall
from torch_postops._compiler.fusions.written_attention.batches import (
    Batch,
    Regrouping,
    Shape,
    regroupings,
)
from torch_postops._compiler.fusions.written_attention.pattern import Mask, Pattern, Reshape, Step
from torch_postops._compiler.fusions.written_attention.products import Dims
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import example, needs_grad
from torch_postops._compiler.graph.rewriting import copy_of
from torch_postops._compiler.memory.planner import MemoryPlan
from torch_postops._compiler.memory.saves import Saves
from torch_postops._extension import _C

TOO_SMALL = "it has too few scores to gain, or its sequences are too short"
KEEPS_MORE = "its masks, its copies and its result would take more memory than the scores"


class Operand(NamedTuple):
    """A tensor that is not yet regrouped, since that may copy it and the call may be declined."""

    view: Tensor
    regrouping: Regrouping

    @property
    def shape(self) -> Shape:
        return (*self.regrouping.groups, *self.view.shape[-2:])

    @property
    def may_be_copied(self) -> bool:
        """Whether the kernel may need a copy with other strides, or of a larger size."""
        view = self.view
        if view.is_contiguous() and view.numel() == math.prod(self.shape):
            return False
        long_sizes = [[size for size in shape if size != 1] for shape in (view.shape, self.shape)]
        return view.stride(-1) != 1 or long_sizes[0] != long_sizes[1]

    def regrouped(self) -> Tensor:
        return self.regrouping(self.view)


class Arguments(NamedTuple):
    query: Operand
    key: Operand
    value: Operand
    steps: list[Step]
    masks: list[Operand]  # one for each of the pattern's masks
    fillers: list[float | None]  # likewise
    rate: float
    batch: Shape  # the result's

    @property
    def score_count(self) -> int:
        return math.prod(self.query.shape[:-1]) * self.key.view.size(-2)

    @property
    def is_recorded(self) -> bool:
        operands = self.query, self.key, self.value, *self.masks
        return torch.is_grad_enabled() and any(x.view.requires_grad for x in operands)

    @property
    def shorter_length(self) -> int:
        return min(self.query.view.size(-2), self.key.view.size(-2))


class WrittenAttention(FunctionCall):
    def __init__(self, pattern: Pattern, effects: Effects) -> None:
        self.pattern = pattern
        self.dtype: torch.dtype = example(pattern.nodes[-1]).dtype
        self._device = example(pattern.nodes[-1]).device.type
        self._last_declined: tuple[object, str] = None, ""
        self.inputs = pattern.query, pattern.key, pattern.value
        self.masks = [x for x in pattern.operations if isinstance(x, Mask)]
        tensors = [x.node for x in (*self.inputs, *(mask.tensor for mask in self.masks))]
        numbers = [pattern.rate, *(number for x in pattern.operations for number in _numbers(x))]
        arguments = [x for x in dict.fromkeys(tensors + numbers) if isinstance(x, Node)]
        # Several masks become a new one.
        saves = Saves([*(tensors if len(self.masks) == 1 else tensors[:3]), pattern.nodes[-1]])
        super().__init__("attention", pattern.nodes, self._run, arguments, saves)

    @staticmethod
    def why_not(pattern: Pattern) -> str | None:
        return None

    @abstractmethod
    def why_not_faster(self, arguments: Arguments) -> str | None: ...

    @abstractmethod
    def spare_bytes(self, arguments: Arguments) -> int:
        """What only the nodes would hold, less what only the call would."""

    @abstractmethod
    def attend(self, arguments: Arguments) -> Tensor | str | None:
        """A string says why it declines."""

    def why_never(self) -> str | None:
        """Why each call would be declined, where the sizes are fixed and that would cost memory."""
        if not self.pattern.makes_values_late:
            return None
        values = [example(node) for node in self.arguments]
        # The value of a number, or of a tensor of rank 0, may change from call to call.
        has_numbers = not all(isinstance(x, Tensor) and x.dim() > 0 for x in values)
        if has_numbers or has_free_symbols(values):
            return None
        with torch.set_grad_enabled(needs_grad(self.nodes[-1])):
            arguments = self._read(dict(zip(self.arguments, values, strict=True)))
        return arguments if isinstance(arguments, str) else None

    def copy_nodes(self, arguments: Sequence[Any]) -> Callable[..., Tensor]:
        return copy_of(self.nodes, arguments, empties_a_list=True)

    def emit(self, recipes: Sequence[Node], plan: MemoryPlan) -> None:
        # A caller holds its arguments until the call ends, where eager frees a temporary query
        # before the softmax. So they travel in a list, which the original nodes empty.
        last = self.nodes[-1]
        last.args = (last.graph.call_function(list, (last.args,)),)
        super().emit(recipes, plan)

    def run(self, *lists: Any) -> Tensor:
        (values,) = lists
        result = self.attempt(self._run, *values[: len(self.arguments)])
        return self._unfused(values) if result is None else result

    def _run(self, *values: Any) -> Tensor | str | None:
        # The kernels always follow autocast, and `einsum` does not at every size.
        if pytorch.autocast_dtype(self._device) not in (None, self.dtype):
            return None
        # A call that is declined at every step must not pay for the decision each time.
        facts = _C.switches.products_must_pay, torch.is_grad_enabled(), *map(_outline, values)
        declined, reason = self._last_declined
        if facts == declined:
            return reason
        arguments = self._read(dict(zip(self.arguments, values, strict=True)))
        if isinstance(arguments, str):
            self._last_declined = facts, arguments
            return arguments
        result = self.attend(arguments)
        return self._laid_out(result, arguments.batch) if isinstance(result, Tensor) else result

    def _read(self, values: dict[Node, Any]) -> Arguments | str:
        query, key, value = (_arranged(values[x.node], x.dims) for x in self.inputs)
        queries, keys = query.size(-2), key.size(-2)
        whole = tuple(b if a == 1 else a for a, b in zip(query.shape[:-2], key.shape, strict=False))
        if not (query.numel() and key.numel() and value.numel()):
            return TOO_SMALL

        def number(operand: Any) -> float:
            return float(values[operand] if isinstance(operand, Node) else operand)

        batches = [Batch(x.shape[:-2], whole) for x in (query, key)]
        steps, masks = [], []
        for operation in self.pattern.operations:
            if isinstance(operation, Step):
                steps.append(Step(operation.name, tuple(map(number, operation.numbers))))
            elif isinstance(operation, Mask):
                mask = _arranged(values[operation.tensor.node], operation.tensor.dims)
                masks.append(_without_repeats(mask))
                batches.append(Batch(masks[-1].shape[:-2], whole))
            else:
                matrix = (keys, queries) if operation.is_transposed else (queries, keys)
                scores = torch.empty((), device="cpu").expand(*whole, *matrix)
                whole = operation.run(scores, *map(values.get, operation.sizes)).shape[:-2]
        batches.insert(2, Batch(value.shape[:-2], whole))
        if (ways := regroupings(*batches)) is None:
            return "it views its batch in ways that have no common factors"
        q, k, v, *rest = map(Operand, (query, key, value, *masks), ways)
        fillers = [None if x.kind == "add" else number(x.filler) for x in self.masks]
        arguments = Arguments(q, k, v, steps, rest, fillers, number(self.pattern.rate), whole)
        if _C.switches.products_must_pay and (reason := self.why_not_faster(arguments)):
            return reason
        return arguments if self.spare_bytes(arguments) >= 0 else KEEPS_MORE

    def _laid_out(self, result: Tensor, batch: Shape) -> Tensor:
        if result.shape[:-2] != batch:
            result = result.reshape(*batch, *result.shape[-2:])
        dims, memory_order = self.pattern.result_dims, self.pattern.memory_order
        result = _permuted(result, [dims.index(dim) for dim in memory_order]).contiguous()
        return _permuted(result, [memory_order.index(dim) for dim in range(len(dims))])


def take_scale(steps: list[Step]) -> float:
    """Removes the leading factors, which the kernels apply for free."""
    scale = 1.0
    while steps and steps[0].name != "tanh" and 1e-6 < (number := steps[0].numbers[0]) < 1e6:
        scale = scale * number if steps.pop(0).name == "mul" else scale / number
    return scale


def _outline(value: Any) -> object:
    """All that a decision on sizes reads."""
    if not isinstance(value, Tensor):
        return value
    return value.shape, value.stride(), value.requires_grad, value.untyped_storage().nbytes()


def _numbers(operation: Step | Mask | Reshape) -> Sequence[Any]:
    if isinstance(operation, Mask):
        return [operation.filler]
    return operation.numbers if isinstance(operation, Step) else operation.sizes


def _permuted(tensor: Tensor, dims: list[int]) -> Tensor:
    return tensor if dims == sorted(dims) else tensor.permute(dims)


def _arranged(tensor: Tensor, dims: Dims) -> Tensor:
    tensor = _permuted(tensor, [dim for dim in dims if dim is not None])
    return (
        tensor[tuple(None if dim is None else slice(None) for dim in dims)]
        if None in dims
        else tensor
    )


def _without_repeats(mask: Tensor) -> Tensor:
    if 0 not in mask.stride() or mask.requires_grad:
        return mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
