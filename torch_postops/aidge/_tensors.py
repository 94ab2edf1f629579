"""The part of an operator that an implementation sees: its attributes, input and output."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from torch_postops._operators.encoding import describe, is_tensor
from torch_postops.aidge._attributes import Attributes, LeakyReLUAttr


class OperatorTensor(ABC):
    """An operator with one input and one output of the same shape."""

    Type: ClassVar[str]

    def __init__(self, attr: Attributes) -> None:
        self.attr = attr
        self._input: Tensor | None = None
        self._output: Tensor | None = None
        self._backend = ""
        # These are the output's device and dtype. None leaves what the implementation made.
        self._device: torch.device | None = None
        self._dtype: torch.dtype | None = None

    @abstractmethod
    def _compute(self, input: Tensor) -> Tensor: ...

    def type(self) -> str:
        return self.Type

    @staticmethod
    def get_inputs_name() -> list[str]:
        return ["data_input"]

    @staticmethod
    def get_outputs_name() -> list[str]:
        return ["data_output"]

    def nb_inputs(self) -> int:
        return 1

    def nb_data(self) -> int:
        return 1

    def nb_param(self) -> int:
        return 0

    def nb_outputs(self) -> int:
        return 1

    def get_attr(self, key: LeakyReLUAttr | str) -> float:
        return self.attr.get_attr(key)

    def set_attr(self, key: LeakyReLUAttr | str, value: float) -> None:
        self.attr.set_attr(key, value)

    def associate_input(self, i: int, t: Tensor) -> None:
        """Keeps `t` itself, and reads it at each `forward`."""
        self._check_index("input", i)
        self._input = self._checked_tensor("input", t)

    set_input = associate_input

    def get_input(self, i: int) -> Tensor | None:
        self._check_index("input", i)
        return self._input

    def get_inputs(self) -> list[Tensor | None]:
        return [self._input]

    def set_output(self, i: int, t: Tensor) -> None:
        self._check_index("output", i)
        self._output = self._checked_tensor("output", t)

    def get_output(self, i: int) -> Tensor | None:
        self._check_index("output", i)
        return self._output

    def get_outputs(self) -> list[Tensor | None]:
        return [self._output]

    def forward_dims(self, allow_data_dependency: bool = False) -> bool:
        """Gives the output the input's shape. An output of another shape is replaced by zeros.

        No shape here depends on values, so the argument changes nothing and the result is True.
        """
        if not isinstance(allow_data_dependency, int):
            raise TypeError(
                f"{self.Type}: allow_data_dependency must be a bool, "
                f"got {describe(allow_data_dependency)}"
            )
        input = self._required_input("forward_dims")
        if input.is_nested:
            raise TypeError(f"{self.Type}: forward_dims needs one shape, got a nested tensor")
        if self._output is None or self._output.shape != input.shape:
            self._output = torch.zeros(
                input.shape, dtype=self._dtype or input.dtype, device=self._device or input.device
            )
        return True

    def dims_forwarded(self) -> bool:
        """Whether there is an input and an output. As in Aidge, their shapes are not compared."""
        return self._input is not None and self._output is not None

    def set_datatype(self, dtype: torch.dtype) -> None:
        """Sets the output's dtype, which is otherwise the input's."""
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"{self.Type}: dtype must be a torch.dtype, got {describe(dtype)}")
        self._dtype = dtype
        self._place_output()

    def backend(self) -> str:
        return self._backend

    def _placed(self, output: Tensor) -> Tensor:
        if self._device is None and self._dtype is None:
            return output
        return output.to(device=self._device, dtype=self._dtype)

    def _place_output(self) -> None:
        if self._output is not None:
            self._output = self._placed(self._output)

    def _required_input(self, method: str) -> Tensor:
        if self._input is None:
            raise RuntimeError(f"{self.Type}: {method} needs an input; call associate_input first")
        return self._input

    def _check_index(self, role: str, i: int) -> None:
        if i != 0:
            raise IndexError(f"{self.Type}: the only {role} has index 0, got {i!r}")

    def _checked_tensor(self, role: str, t: Tensor) -> Tensor:
        if not is_tensor(t):
            raise TypeError(f"{self.Type}: the {role} must be a tensor, got {describe(t)}")
        return t
