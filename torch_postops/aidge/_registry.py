"""Implementations, and the table from a backend's name to one."""

import torch

from torch_postops._operators.encoding import describe
from torch_postops.aidge._tensors import OperatorTensor


class OperatorImpl:
    """The base of a backend's implementation of an operator."""

    # An operator leaves its backend and output device here when it changes implementation, so
    # that `set_impl` can restore them.
    _backend_and_device: tuple[str, torch.device | None] = ("", None)

    def __init__(self, op: OperatorTensor) -> None:
        self._op = op

    def get_operator(self) -> OperatorTensor:
        return self._op

    def forward(self) -> None:
        """Reads `get_operator().get_input(0)`, and calls its `set_output(0, y)`."""
        raise NotImplementedError(f"{type(self).__name__} must override OperatorImpl.forward")


class BuiltIn(OperatorImpl):
    """This package's kernels, under the keys "cpu" and "cuda"."""

    def forward(self) -> None:
        self._op.set_output(0, self._op._compute(self._op._required_input("forward")))


class Registry:
    """One operator's implementations."""

    def __init__(self, op_type: str) -> None:
        self._op_type = op_type
        self.registered: dict[str, type[OperatorImpl]] = {}

    def register(self, key: str, cls: type[OperatorImpl]) -> None:
        op = f"register_{self._op_type}Op"
        if not isinstance(key, str):
            raise TypeError(f"{op}: key must be a string, got {describe(key)}")
        if not key:
            raise ValueError(f"{op}: key must not be empty, which stands for no backend")
        if not (isinstance(cls, type) and issubclass(cls, OperatorImpl)):
            raise TypeError(f"{op}: cls must be a subclass of OperatorImpl, got {describe(cls)}")
        self.registered[key] = cls

    def list_keys(self) -> list[str]:
        # Not at import: asking for a GPU starts the driver, which a forked worker cannot use.
        built_in = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        return sorted({*built_in, *self.registered})

    def find(self, key: str) -> type[OperatorImpl]:
        if key in self.registered:
            return self.registered[key]
        if key != "cpu" and key not in self.list_keys():
            raise RuntimeError(
                f"{self._op_type}: the backend must be one of {self.list_keys()}, got {key!r}"
            )
        return BuiltIn
