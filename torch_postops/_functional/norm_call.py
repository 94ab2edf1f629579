"""A normalisation's arguments, and the two ways to run it: on our kernels, or by PyTorch."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_postops._functional import lowering, recipes
from torch_postops._functional.dead_buffers import destination_in
from torch_postops._functional.recipes import Held, Recipe
from torch_postops._platform import pytorch
from torch_postops._platform.extension import _C
from torch_postops.steps import Step

# Tests turn this off, to reach the kernels with any shape.
MUST_PAY = True


class Kind(enum.IntEnum):
    """As in csrc/norm/shape.h."""

    BATCH = 0
    GROUP = 1
    LAYER = 2
    RMS = 3


class Norm(NamedTuple):
    kind: Kind
    size: Any  # the number of groups, or the normalised shape
    eps: Any
    weight: Any = None
    bias: Any = None
    running_mean: Any = None
    running_var: Any = None
    momentum: Any = 0.0
    measures: Any = True  # A batch norm in evaluation mode does not.
    is_written_out: bool = False  # in other operators, whose result autocast does not widen

    def on_kernels(
        self, input: Tensor, chain: Sequence[Step], statistics: Tensor | None = None
    ) -> tuple[Tensor, Tensor] | None:
        """The result and the statistics. Given those, it normalises again, with no gradient."""
        kind, size, eps, weight, bias, mean, variance, momentum, measures, _ = self
        if kind >= Kind.LAYER:
            if not isinstance(size, (tuple, list)) or input.shape[-len(size) :] != tuple(size):
                return None
            size = len(size)
        if eps is None and kind is Kind.RMS:
            eps = torch.finfo(torch.float64 if input.itemsize == 8 else torch.float32).eps
        if type(size) is not int or not isinstance(eps, (int, float)) or momentum is None:
            return None
        if not 0 <= size < 2**63 or not (kind is not Kind.BATCH or eps > 0):
            return None
        if not (measures is True and needs_grad(input, weight, bias)):
            # Our node keeps the input, and differentiates through the batch's statistics.
            if type(measures) is not bool or needs_grad(input, weight, bias):
                return None
            if needs_grad(*map(lowering.operand_of, chain)):
                return None
        rate = momentum if measures else None
        found = _C.norm(
            kind, input, size, eps, weight, bias, mean, variance, rate, chain, statistics, MUST_PAY
        )
        return None if found is NotImplemented else found

    def by_pytorch(self, input: Tensor) -> Tensor:
        kind, size, eps, weight, bias, mean, variance, momentum, measures, _ = self
        if kind is Kind.BATCH:
            result = F.batch_norm(input, mean, variance, weight, bias, measures, momentum, eps)
        elif kind is Kind.GROUP:
            result = F.group_norm(input, size, weight, bias, eps)
        elif kind is Kind.LAYER:
            result = F.layer_norm(input, size, weight, bias, eps)
        else:
            result = F.rms_norm(input, size, weight, eps)
        return _laid_out_like(input, result.to(input.dtype) if self.is_written_out else result)

    def again(self, weight: Tensor | None, bias: Tensor | None) -> "Norm":
        """The same values, without moving the running statistics."""
        return Norm(
            self.kind, self.size, self.eps, weight, bias, is_written_out=self.is_written_out
        )


def needs_grad(*values: object) -> bool:
    if torch.is_grad_enabled():
        for value in values:
            if isinstance(value, Tensor) and value.requires_grad:
                return True
    return False


def then_chain(norm: Norm, input: Tensor, chain: Sequence[Step]) -> Tensor:
    """The normalisation, and the chain as a pass of its own. Backward keeps nothing in between."""
    alone = norm.on_kernels(input, ()) if chain else None
    normalised = norm.by_pytorch(input) if alone is None else alone[0]
    if not chain:
        return normalised
    operands = [lowering.operand_of(step) for step in chain]
    if not _keeps_input(normalised, chain, operands):
        destination = destination_in(normalised, chain)
        if destination is not None:
            return lowering.run_steps(destination, chain, inplace=True)
    tensors = [tensor for tensor in (input, norm.weight, norm.bias) if tensor is not None]
    is_plain = all(type(t) in lowering.PLAIN_TYPES and not t.is_inference() for t in tensors)
    is_trained = norm.measures and normalised.requires_grad
    is_cheap = sum(t.nbytes for t in tensors[1:]) <= input.nbytes / 2
    is_safe = is_plain and not recipes.is_trainable(input)
    if not (is_safe and is_trained and is_cheap and recipes.are_possible(normalised)):
        return lowering.run_steps(normalised, chain)
    again = Replay(norm, input, None if alone is None else alone[1])
    # A later write to the weight or the bias then has no effect, as in PyTorch's own chain.
    Recipe(normalised, again, [Held(input), *(Held(t.detach().clone()) for t in tensors[1:])])
    with recipes.saving():
        return lowering.run_steps(normalised, chain)


def _keeps_input(input: Tensor, chain: Sequence[Step], operands: Sequence[object]) -> bool:
    """It may, for all that is known of a chain of several passes or of subclasses."""
    count = sum(isinstance(operand, Tensor) for operand in operands)
    if len(chain) > _C.MAX_PASS_STEPS or count > _C.MAX_PASS_OPERANDS:
        return True
    lowering.check(input, chain)
    kept = _C.kept_for_backward(input, chain, False)
    return kept is NotImplemented or bool(kept[0] & 1)


class Replay:
    """Normalises again in backward, from the input, then the weight and the bias that exist."""

    def __init__(self, norm: Norm, input: Tensor, statistics: Tensor | None) -> None:
        self._norm, self._statistics = norm.again(None, None), statistics
        self._has_weight, self._has_bias = norm.weight is not None, norm.bias is not None
        self._autocast = pytorch.autocast_dtype(input.device.type)

    def __call__(self, input: Tensor, *parameters: Tensor, chain: Sequence[Step] = ()) -> Tensor:
        weight = parameters[0] if self._has_weight else None
        norm = self._norm.again(weight, parameters[-1] if self._has_bias else None)
        found = self._statistics is not None and norm.on_kernels(input, chain, self._statistics)
        if found:
            return found[0]
        # Backward may run under another autocast than forward did.
        with torch.autocast(input.device.type, self._autocast, enabled=self._autocast is not None):
            normalised = norm.by_pytorch(input)
        return lowering.run_steps(normalised, chain, inplace=True) if chain else normalised


def _laid_out_like(input: Tensor, result: Tensor) -> Tensor:
    """PyTorch makes some results contiguous, such as a group norm's on CUDA."""
    if type(input) not in lowering.PLAIN_TYPES or pytorch.in_func_transform():
        return result
    if input.is_nested or input.layout != torch.strided or result.stride() == input.stride():
        return result
    if input.is_contiguous() and result.is_contiguous():
        return result
    return torch.empty_like(input, dtype=result.dtype).copy_(result)
