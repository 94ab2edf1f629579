"""A chain's steps as the backend holds them, with the graph's nodes for tensors and numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from torch_postops._compiler.graph.examples import example, is_tensor
from torch_postops._compiler.memory.saves import as_bits
from torch_postops._extension import _C
from torch_postops._extension.step_table import CODES, ROWS, TAKE_OPERANDS
from torch_postops.steps import Step


@dataclass(frozen=True)
class Derived:
    """A tensor or a number that is computed before each call, so that it follows the weights."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    steps: tuple["ChainStep", ...] = ()  # If given, they compute the same from the first argument.


@dataclass(frozen=True)
class KeepMask:
    """The mask that a dropout draws at each call."""

    rate: Any


@dataclass(frozen=True)
class ChainStep:
    name: str  # as in csrc/kernels/common/step_table.h
    first: Any = 0  # the operand, or the first parameter
    second: Any = 0  # `alpha`, or the second parameter
    dim: int | None = None
    rounding: int = 0  # the flags that ask for eager's 16-bit roundings

    @classmethod
    def of(cls, step: "Step | ChainStep") -> "ChainStep":
        if isinstance(step, ChainStep):
            return step
        return cls(ROWS[step._code].name, step._first, step._second, step._dim)

    @property
    def codes(self) -> list[int]:
        """As in csrc/ops/chain/chain.h."""
        flags = self.rounding | (0 if self.dim is None else _C.HAS_DIM)
        flags |= 0 if self.tensor_operand is None else _C.TENSOR_OPERAND
        return [CODES[self.name], flags, self.dim or 0, 0, 0]

    @property
    def takes_operand(self) -> bool:
        return CODES[self.name] in TAKE_OPERANDS

    @property
    def tensor_operand(self) -> Node | Derived | KeepMask | None:
        is_given = isinstance(self.first, Node) and is_tensor(self.first)
        is_one = self.takes_operand and (is_given or isinstance(self.first, (Derived, KeepMask)))
        return self.first if is_one else None


def tensor_operands(chain: Sequence[ChainStep]) -> list[Node | Derived | KeepMask]:
    """In a set of a chain's tensors, bit 0 is the input, and bit 1 + i is the i-th of these."""
    return [operand for step in chain if (operand := step.tensor_operand) is not None]


def fits_one_pass(chain: Sequence[ChainStep]) -> bool:
    """A longer chain would keep other tensors for backward."""
    operands = len(tensor_operands(chain))
    return len(chain) <= _C.MAX_PASS_STEPS and operands <= _C.MAX_PASS_OPERANDS


def tensors_in(operand: object) -> list[Tensor]:
    if isinstance(operand, Derived):
        return [tensor for arg in operand.args for tensor in tensors_in(arg)]
    return [example(operand)] if is_tensor(operand) else []


class ChainSaves(NamedTuple):
    tensors: int  # as a set of the chain's tensors
    snapshots: list[int]  # the steps whose entering value is saved, or the count for the result


def saved_by_chain(
    chain: Sequence[ChainStep],
    input_needs_grad: bool = True,
    is_large: Callable[[Node], bool] = lambda operand: False,
) -> ChainSaves:
    """Asks the extension. A large operand is a good part of the input's size."""
    operands = tensor_operands(chain)
    trained = (any(tensor.requires_grad for tensor in tensors_in(x)) for x in operands)
    wanted = as_bits([input_needs_grad, *trained])
    large = as_bits(isinstance(x, Node) and is_large(x) for x in operands)
    codes = [code for step in chain for code in step.codes]
    return ChainSaves(*_C.plan_saves(codes, [0.0, 1.0] * len(chain), len(operands), wanted, large))
