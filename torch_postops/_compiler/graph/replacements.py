"""Notices where a program has put a function of its own in the place of one of PyTorch's.

A call counts as replaced if any function or method of its name is, since one often calls another:
`F.sigmoid` calls `Tensor.sigmoid`, and `F.relu` calls `torch.relu`.
"""

import inspect
import operator
from collections.abc import Callable

import torch

from torch_postops._compat import pytorch

# Parameter shows the methods of Tensor too.
NAMESPACES = (
    *(torch, torch.nn.functional, torch.special, torch.linalg),
    *(torch.nn.Parameter, pytorch.BUILTIN_LAYER_FUNCTIONS),
)


def is_replaced(spelling: str) -> bool:
    return not all(
        _is_pytorchs(getattr(namespace, name, None), name)
        for namespace in NAMESPACES
        for name in _related(spelling)
    )


class Watch:
    """Tells of later replacements. Dynamo has no guard on methods, nor on what PyTorch calls."""

    def __init__(self) -> None:
        self._listeners: list[tuple[set[str], Callable[[bool], None]]] = []
        self._names: set[str] = set()
        self._seen: list[tuple[Callable[[object], object], object, object]] = []

    def add(self, spellings: set[str], tell: Callable[[bool], None]) -> None:
        """After a change, `tell` learns whether any of these functions is now replaced."""
        self._listeners.append((spellings, tell))
        if new := {name for spelling in spellings for name in _related(spelling)} - self._names:
            self._names |= new
            self._look()

    def check(self) -> None:
        for get, namespace, functions in self._seen:
            if get(namespace) != functions:
                for spellings, tell in self._listeners:
                    tell(any(map(is_replaced, spellings)))
                return self._look()

    def _look(self) -> None:
        seen = []
        for namespace in NAMESPACES:
            if present := [name for name in self._names if hasattr(namespace, name)]:
                get = operator.attrgetter(*present)
                seen.append((get, namespace, get(namespace)))
        self._seen = list(seen)


def _related(spelling: str) -> tuple[str, ...]:
    name = spelling.strip("_")
    if not spelling.startswith("__"):
        return name, f"{name}_"
    # `2 / x` is `x.reciprocal() * 2`.
    return spelling, f"__r{name}__", *(("reciprocal", "__mul__") if "div" in name else ())


def _is_pytorchs(value: object, name: str) -> bool:
    if not callable(value) or isinstance(value, type):
        return True  # A namesake, as the dtype `torch.float` is of the method.
    if not inspect.isroutine(value):
        return False
    # `functools.wraps` copies a function's name and module, but not its code.
    for layer in (value, inspect.unwrap(value)):
        if hasattr(layer, "__code__") and not layer.__code__.co_filename.startswith(pytorch.FOLDER):
            return False
    # PyTorch itself binds operators to methods of other names.
    return name.startswith("__") or value.__name__.endswith(name)
