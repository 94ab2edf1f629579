"""What a rewritten graph calls in the place of a chain's nodes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from torch_postops._backend.buffers import Buffers
from torch_postops._backend.replacements import Watch
from torch_postops._functional import lowering
from torch_postops._functional.chains import fused_postops
from torch_postops._functional.dead_buffers import as_destination
from torch_postops._platform import pytorch
from torch_postops._platform.extension import _C
from torch_postops.steps import Step

_log = logging.getLogger("torch_postops")

_INPUT = 1  # its bit, in a set of a chain's tensors


class Expected:
    """What the safety rules took a tensor to be. Some operators' fake results differ from it."""

    def __init__(self, example: Tensor) -> None:
        self._dtype, self._order = example.dtype, _memory_order(example)
        self._strides_seen: tuple[int, ...] | None = None

    def why_not(self, tensor: Tensor) -> str | None:
        if type(tensor) not in (Tensor, Parameter):
            return "one of its tensors is a subclass, which may redefine any operator"
        if tensor.dtype is not self._dtype:
            return "one of its tensors has another dtype than Dynamo predicted"
        if (strides := tensor.stride()) != self._strides_seen:
            if _memory_order(tensor) != self._order:
                return "one of its tensors has other strides than Dynamo predicted"
            self._strides_seen = strides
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

    step_makers: Sequence[Callable[[Sequence[Any]], Step]]  # from the arguments
    unfused: Callable[..., Tensor]  # the original nodes
    expected: Sequence[tuple[int, Expected]]  # by the argument's place
    functions: Watch
    buffers: Buffers
    refusal: str | None = None  # why the last call ran unfused

    __name__ = "fused_chain"  # for the graph's code

    def __call__(self, *arguments: Any) -> Tensor:
        if objection := self._why_not(arguments):
            return self._run_unfused(objection, arguments)
        source, buffers = arguments[0], self.buffers
        chain = [make(arguments) for make in self.step_makers]
        kept, only_ours = _C.kept_for_backward(source, chain)
        destination = None
        if buffers.may_overwrite and not kept & _INPUT:
            destination = as_destination(source)
            if destination is None and buffers.must_overwrite:
                return self._run_unfused("it could not work in place, as eager does", arguments)
        if kept & buffers.exposed:
            copied = buffers.exposed & self._dropped_by_eager(kept, only_ours, source, chain)
            source, chain = _with_copies(copied, source, chain)
        self.refusal = None
        # A dispatch mode may have kept the buffer, as selective checkpointing does. It must not
        # decide whether we fuse, since a checkpoint has to recompute what forward saved.
        if destination is None or pytorch.dispatch_mode_count():
            return fused_postops(source, chain)
        return fused_postops(destination, chain, True)

    def _dropped_by_eager(self, kept: int, only_ours: int, source: Tensor, chain: list[Any]) -> int:
        if self.buffers.eager_drops_input:
            return only_ours | kept & _INPUT
        if count := self.buffers.batch_norm_steps:
            tensors: list[Any] = [source, *map(lowering.operand_of, chain[:count])]
            if any(tensor.requires_grad for tensor in tensors):
                return only_ours & ~_INPUT
        return only_ours

    def _why_not(self, arguments: Sequence[Any]) -> str | None:
        for place, expected in self.expected:
            if objection := expected.why_not(arguments[place]):
                return objection
        return "one of its functions has been replaced" if self.functions.sees_a_change() else None

    def _run_unfused(self, objection: str, arguments: Sequence[Any]) -> Tensor:
        if objection != self.refusal:
            _log.info("a fused chain ran unfused: %s", objection)
        self.refusal = objection
        return self.unfused(*arguments)


def _with_copies(bits: int, source: Tensor, chain: list[Any]) -> tuple[Tensor, list[Step]]:
    source = source.clone() if bits & _INPUT else source
    for k, step in enumerate(chain):
        if isinstance(operand := lowering.operand_of(step), Tensor):
            bits >>= 1
            if bits & 1:
                chain[k] = lowering.with_operand(step, operand.clone())
    return source, chain
