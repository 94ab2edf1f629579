"""Lowers the entries of a user's chain to the operator's steps.

An entry is a step, or a front end's object that stands for up to three. The front ends subclass the
two bases here, so the functions take their objects without importing them.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn import Parameter

from torch_postops._extension import _C
from torch_postops._extension.step_table import ROWS, TAKE_OPERANDS
from torch_postops._operators import dispatch, quantization
from torch_postops._operators.encoding import describe, encode
from torch_postops.steps import Step, _is_quantizer

MAX_STEPS = _C.MAX_STEPS
PLAIN_TYPES = (Tensor, Parameter)


class Compound(ABC):
    """An entry that is not itself a step. It has at most one operand."""

    @abstractmethod
    def _steps(self) -> list[Step]: ...

    @abstractmethod
    def _operand(self) -> object: ...

    @abstractmethod
    def _with_operand(self, operand: Any) -> "Compound": ...


class CompoundList(ABC):
    """A front end's own container of entries."""

    @abstractmethod
    def get_list(self) -> Sequence[Compound]: ...


Entry = Step | Compound
PostOps = Sequence[Entry] | CompoundList


def checked(op: str, post_ops: PostOps) -> Sequence[Entry]:
    """The entries of `post_ops`, once their number and types are known to be right."""
    entries = post_ops.get_list() if isinstance(post_ops, CompoundList) else post_ops
    if not isinstance(entries, Sequence) or isinstance(entries, (str, bytes)):
        raise TypeError(
            f"{op}: post_ops must be a sequence of steps or a PostOpList, got {describe(post_ops)}"
        )
    if len(entries) > _C.MAX_ENTRIES:
        raise ValueError(f"{op}: a chain has at most {_C.MAX_ENTRIES} entries, got {len(entries)}")
    for position, entry in enumerate(entries):
        if not isinstance(entry, (Step, Compound)):
            raise TypeError(
                f"{op}: step {position} must be an Arm post-op or a Step, made by calling a "
                f"function of torch_postops.steps, got {describe(entry)}"
            )
    return entries


def operand_of(entry: Entry) -> object:
    """The entry's operand, or None if it takes none."""
    if not isinstance(entry, Step):
        return entry._operand()
    return entry._first if entry._code in TAKE_OPERANDS else None


def with_operand(entry: Entry, operand: Any) -> Entry:
    """The same entry on another operand."""
    if not isinstance(entry, Step):
        return entry._with_operand(operand)
    return entry._with_first(operand)


def check_arguments(op: str, entries: Sequence[Entry]) -> None:
    """Makes the checks of `run` that need no input."""
    try:
        encode(lower(entries))
    except (TypeError, ValueError) as error:
        reword(error, op, entries)
        raise


def run(
    op: str,
    input: Tensor,
    entries: Sequence[Entry],
    inplace: bool,
    out: Tensor | None,
    bias: Step | None = None,
) -> Tensor:
    """Runs `bias`, then the checked `entries`. Errors name `op`, and count in entries."""
    chain = lower(entries)
    if bias is not None:
        if len(chain) == _C.MAX_STEPS:
            return run(op, run(op, input, (), inplace, None, bias), entries, inplace, out)
        chain = [bias, *chain]
    if is_dynamo_compiling():
        return dispatch.fused_postops(input, chain, inplace, out)
    try:
        return run_steps(input, chain, inplace, out)
    except (TypeError, ValueError) as error:
        reword(error, op, entries, has_bias=bias is not None)
        raise


def run_steps(
    input: Tensor, chain: Sequence[Step], inplace: bool = False, out: Tensor | None = None
) -> Tensor:
    """Not for Dynamo, which cannot see into the direct entry."""
    result = _C.fused_postops(input, chain, inplace, out)
    if result is not NotImplemented:
        return result
    return dispatch.fused_postops(input, chain, inplace, out)


def check(input: Tensor, chain: Sequence[Step]) -> None:
    """Raises what `run_steps` would, and computes nothing."""
    _C.check_chain(input, *encode(chain))


def lower(entries: Sequence[Entry]) -> list[Step]:
    chain = []
    for entry in entries:
        if not isinstance(entry, Step):
            chain.extend(entry._steps())
        elif _is_quantizer(entry):
            chain.extend(quantization.expanded(entry))
        else:
            chain.append(entry)
    return chain


def as_one_traced_call(function: Callable[..., Tensor], *args: Any) -> Any:
    """The call's node, if `torch.fx` is tracing one of the arguments. None otherwise."""
    for value in args:
        if isinstance(value, Proxy):
            return value.tracer.create_proxy("call_function", function, args, {})
    return None


def reword(error: Exception, op: str, entries: Sequence[Entry], has_bias: bool = False) -> None:
    """Puts a refusal in the caller's terms: the operator knows only its own name and steps."""
    match = re.fullmatch(rf"(?s)(?:fused_postops|{op}): (?:step (\d+) \(\w+\): )?(.*)", str(error))
    if match is None:
        return
    index, rule = match.groups()
    if index is None:
        error.args = (f"{op}: {rule}",)
        return
    culprits = ["bias"] if has_bias else []
    for position, entry in enumerate(entries):
        name = ROWS[entry._code].function if isinstance(entry, Step) else repr(entry)
        culprits += [f"step {position} ({name})"] * len(lower([entry]))
    error.args = (f"{op}: {culprits[int(index)]}: {rule}",)
