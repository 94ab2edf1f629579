"""Nodes: operators as PyTorch modules."""

from typing import Any, overload

import torch
from torch import Tensor

from torch_postops._operators.encoding import describe
from torch_postops.aidge._operators import LeakyReLUOp, Operator, ReLUOp


class Node(torch.nn.Module):
    """A named operator. `torch.nn.Sequential` is the graph."""

    def __init__(self, op: Operator, name: str = "") -> None:
        super().__init__()
        if not isinstance(op, Operator):
            raise TypeError(f"Node: op must be a LeakyReLUOp or a ReLUOp, got {describe(op)}")
        self._op = op
        self.set_name(name)

    def forward(self, input: Tensor) -> Tensor:
        """Runs the operator's implementation, or the one for the input's device if it has none."""
        return self._op._call(input)

    def name(self) -> str:
        return self._name

    def set_name(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"Node: name must be a string, got {describe(name)}")
        self._name = name

    def get_operator(self) -> Operator:
        return self._op

    def clone(self) -> "Node":
        """A node of the same name, on a clone of the operator."""
        return Node(self._op.clone(), self._name)

    @overload
    def type(self) -> str: ...
    @overload
    def type(self, dst_type: torch.dtype | str) -> "Node": ...
    def type(self, dst_type: torch.dtype | str | None = None) -> Any:
        """The operator's type. Given a dtype, the cast of `torch.nn.Module.type`."""
        return self._op.type() if dst_type is None else super().type(dst_type)

    def extra_repr(self) -> str:
        return f"{self._op}, name={self._name!r}" if self._name else repr(self._op)


def LeakyReLU(negative_slope: float = 0.0, name: str = "") -> Node:
    """A node of a `LeakyReLUOp`. The default slope is Aidge's 0, not PyTorch's 0.01."""
    return Node(LeakyReLUOp(negative_slope), name)


def ReLU(name: str = "") -> Node:
    """A node of a `ReLUOp`."""
    return Node(ReLUOp(), name)
