"""Makes a chain round its 16-bit values, and their gradients, wherever eager PyTorch does.

A chain computes in float32. A step can be told to round the value that enters it, which stands for
eager's 16-bit tensor at that place. A cast in the middle of a chain is just such a rounding.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from torch_postops import steps
from torch_postops._compiler.chains.links import Link
from torch_postops._compiler.chains.steps import ChainStep, Derived
from torch_postops._compiler.graph.calls import Call
from torch_postops._compiler.graph.examples import example, is_tensor, on_gpu
from torch_postops._extension import _C

_FLAGS = {torch.float16: _C.FROM_FLOAT16, torch.bfloat16: _C.FROM_BFLOAT16}

_ARITHMETIC = ("add", "sub", "sub_reverse", "mul", "div", "div_reverse")
_ROUND_THEIR_NUMBERS = (*_ARITHMETIC, "clamp", "clamp_min", "clamp_max", "dropout")


def steps_of(links: Sequence[Link]) -> tuple[ChainStep, ...]:
    """One cast at the chain's end gives the last dtype."""
    chain: list[ChainStep] = []
    pending = 0
    for position, link in enumerate(links):
        if position > 0:
            pending = _flag_of(link.value) or pending
        if link.steps:
            chain += [_flagged(link.steps[0], pending), *link.steps[1:]]
            pending = 0
    result = links[-1].nodes[-1]
    # A normalisation that autocast widens needs no step for that.
    if any(link.casts and (chain or link.head is None) for link in links):
        cast = ChainStep.of(steps.to(example(result).dtype))
        chain.append(cast if pending == _flag_of(result) else _flagged(cast, pending))
    return tuple(chain)


def rounds_twice(links: Sequence[Link], link: Link) -> bool:
    """Whether joining would put both 16-bit dtypes between two steps, which can round once."""
    flags = {_flag_of(link.value)}
    for earlier in reversed(links[1:]):
        if earlier.steps:
            break
        flags.add(_flag_of(earlier.value))
    return len(flags - {0}) > 1


def as_eager_computes(step: ChainStep, call: Call, result: Tensor) -> list[ChainStep] | str:
    """The only step of a call with a 16-bit result. Eager rounds some of its arguments first."""
    name, operand = step.name, step.first
    flag = _FLAGS[result.dtype]
    if name == "add" and step.second not in (1, -1):
        return "in 16 bits, PyTorch's own roundings with an alpha vary"
    if name == "div_reverse" and call.is_operator and not is_tensor(operand):
        # This is how Tensor.__rtruediv__ computes.
        return [ChainStep("div_reverse", 1), ChainStep("mul", operand, rounding=flag)]
    if name == "dropout" and on_gpu(result):
        return [step]
    if name in _ARITHMETIC and _reads_in_float32(name, operand, call, result):
        return [step]
    if isinstance(tensor := example(operand), Tensor):
        # In place, a wider tensor widens the arithmetic, unless it alone has rank 0.
        promotes = name != "prelu" and (tensor.dim() > 0 or result.dim() == 0)
        if promotes or tensor.dtype in (result.dtype, torch.bool):
            return [step]
        return [replace(step, first=Derived(_cast, (operand, result.dtype)))]
    return [_flagged(step, flag | _C.ROUNDS_NUMBERS) if name in _ROUND_THEIR_NUMBERS else step]


def _reads_in_float32(name: str, operand: object, call: Call, result: Tensor) -> bool:
    tensor = example(operand)
    if on_gpu(result):
        return not (isinstance(tensor, Tensor) and on_gpu(tensor))
    # `2 * x` is `x.mul(2)`, and `-x` has no operand.
    comes_first = call.first is operand and (is_tensor(operand) or not call.is_operator)
    return name in ("mul", "div") and not comes_first


def _flag_of(node: object) -> int:
    return _FLAGS.get(example(node).dtype, 0)


def _flagged(step: ChainStep, flags: int) -> ChainStep:
    return replace(step, rounding=step.rounding | flags)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)
