"""The operators, and how they choose and run an implementation."""

import copy
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from torch_postops._functional.chains import leaky_relu, relu
from torch_postops._operators.encoding import describe
from torch_postops.aidge._attributes import Attributes, LeakyReLUAttributes
from torch_postops.aidge._registry import BuiltIn, OperatorImpl, Registry
from torch_postops.aidge._tensors import OperatorTensor

_Self = TypeVar("_Self", bound="Operator")


class Operator(OperatorTensor):
    """What `LeakyReLUOp` and `ReLUOp` share: they choose an implementation, and run it."""

    _registry: ClassVar[Registry]

    def __init__(self, attr: Attributes) -> None:
        super().__init__(attr)
        self._impl: OperatorImpl | None = None

    def set_backend(self, name: str, device: int = 0) -> None:
        """Picks the implementation. "cpu" and "cuda" also put the output on that device."""
        if not isinstance(name, str):
            raise TypeError(f"{self.Type}: the backend must be a string, got {describe(name)}")
        cls = self._registry.find(name)
        target = self._device_of(name, device)
        self._change_impl(cls(self), name, target)

    def get_impl(self) -> OperatorImpl | None:
        return self._impl

    def set_impl(self, implementation: OperatorImpl | None) -> None:
        """Picks an implementation that was made for this operator, or with None removes it.

        The backend becomes "", unless the implementation came from `set_backend`.
        """
        if implementation is None:
            self._change_impl(None, "", None)
            return
        if not isinstance(implementation, OperatorImpl):
            raise TypeError(
                f"{self.Type}: the implementation must be an instance of OperatorImpl or None, "
                f"got {describe(implementation)}"
            )
        # Any other would read and write that operator's tensors, and leave ours stale.
        if getattr(implementation, "_op", None) is not self:
            raise ValueError(
                f"{self.Type}: the implementation must be made for this operator, "
                "which it passes to OperatorImpl.__init__"
            )
        if implementation is not self._impl:
            self._change_impl(implementation, *implementation._backend_and_device)

    def forward(self) -> None:
        """Computes the output from the input. Gradients flow from `get_output(0)` by autograd."""
        self._required_input("forward")
        if self._impl is None:
            raise RuntimeError(
                f"{self.Type}: forward needs a backend; call set_backend or set_impl first"
            )
        self._run(self._impl)

    def clone(self: _Self) -> _Self:
        """Copies the attributes and the output. The copy has no input.

        Its implementation is a new one for the same backend, or None if the backend is "".
        """
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.attr = copy.copy(self.attr)
        twin._input = None
        if self._output is not None:
            twin._output = self._output.detach().clone()
        twin._impl = self._registry.find(self._backend)(twin) if self._backend else None
        return twin

    def __copy__(self: _Self) -> _Self:
        return self.clone()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.attr})"

    def _change_impl(
        self, impl: OperatorImpl | None, backend: str, device: torch.device | None
    ) -> None:
        if self._impl is not None:
            self._impl._backend_and_device = self._backend, self._device
        self._impl, self._backend, self._device = impl, backend, device
        self._place_output()

    def _call(self, input: Tensor) -> Tensor:
        """The output for `input`, with the operator's own tensors left as they were."""
        self._checked_tensor("input", input)
        impl = self._impl
        if impl is None and input.device.type in self._registry.registered:
            impl = self._registry.registered[input.device.type](self)
        if impl is None or type(impl) is BuiltIn:
            # Nothing is stored on the way, so threads can share the operator.
            return self._placed(self._compute(input))
        held = self._input, self._output
        self._input, self._output = input, None
        try:
            return self._run(impl)
        finally:
            self._input, self._output = held

    def _run(self, impl: OperatorImpl) -> Tensor:
        impl.forward()
        if self._output is None:
            raise RuntimeError(
                f"{self.Type}: {type(impl).__name__}.forward did not call set_output(0, y)"
            )
        self._output = self._placed(self._output)
        return self._output

    def _device_of(self, backend: str, index: int) -> torch.device | None:
        if type(index) is not int:
            raise TypeError(f"{self.Type}: device must be an int, got {describe(index)}")
        if index < 0 or (backend == "cuda" and index >= torch.cuda.device_count()):
            raise ValueError(
                f"{self.Type}: device must be the index of a {backend} device, got {index}"
            )
        if backend == "cuda":
            return torch.device("cuda", index)
        return torch.device("cpu") if backend == "cpu" else None


class LeakyReLUOp(Operator):
    """`x if x > 0 else negative_slope * x`, with the slope rounded to float32."""

    Type = "LeakyReLU"
    _registry = Registry(Type)
    attr: LeakyReLUAttributes

    def __init__(self, negative_slope: float) -> None:
        super().__init__(LeakyReLUAttributes(negative_slope))

    def _compute(self, input: Tensor) -> Tensor:
        return leaky_relu(input, self.attr.negative_slope)


LeakyReLU_Op = LeakyReLUOp


class ReLUOp(Operator):
    """`max(x, 0)`."""

    Type = "ReLU"
    _registry = Registry(Type)

    def __init__(self) -> None:
        super().__init__(Attributes())

    def _compute(self, input: Tensor) -> Tensor:
        return relu(input)


def register_LeakyReLUOp(key: str, cls: type[OperatorImpl]) -> None:
    """Makes `cls` the implementation that `LeakyReLUOp.set_backend(key)` picks from now on."""
    LeakyReLUOp._registry.register(key, cls)


def register_ReLUOp(key: str, cls: type[OperatorImpl]) -> None:
    """Makes `cls` the implementation that `ReLUOp.set_backend(key)` picks from now on."""
    ReLUOp._registry.register(key, cls)


def get_keys_LeakyReLUOp() -> list[str]:
    """The names that `LeakyReLUOp.set_backend` takes."""
    return LeakyReLUOp._registry.list_keys()


def get_keys_ReLUOp() -> list[str]:
    """The names that `ReLUOp.set_backend` takes."""
    return ReLUOp._registry.list_keys()
