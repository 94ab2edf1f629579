"""Reads a node of Dynamo's graph as a call of PyTorch, however that is spelled."""

import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops._compiler.graph.examples import is_tensor
from torch_postops._compiler.graph.replacements import NAMESPACES, is_replaced

T = TypeVar("T")

# Those with in-place and reflected forms, such as `__iadd__` and `__radd__`.
_BINARY_OPERATORS = frozenset(
    ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "matmul")
) | {"and", "or", "xor", "lshift", "rshift"}

_SYNONYMS = {
    "absolute": "abs",
    "clip": "clamp",
    "divide": "div",
    "expit": "sigmoid",
    "multiply": "mul",
    "negative": "neg",
    "subtract": "sub",
    "true_divide": "div",
    "truediv": "div",
}

# torch.batch_norm takes its tensors in another order than its namesake in torch.nn.functional.
_BATCH_NORM_PARAMETERS = (
    *("input", "weight", "bias", "running_mean", "running_var"),
    *("training", "momentum", "eps", "cudnn_enabled"),
)


@dataclass(frozen=True)
class Call:
    """`x += y`, `x.add_(y)` and `torch.add(x, y)` are all named "add"."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    inplace: bool
    is_operator: bool = False  # It is spelled with a symbol, such as `*`.

    @property
    def first(self) -> Any:
        """The tensor that a method is called on, and that an in-place form writes."""
        return self.argument(0, "input")

    @property
    def written(self) -> Any:
        """The argument that the call announces it overwrites, or None."""
        return self.first if self.inplace else self.kwargs.get("out")

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(name, default)

    def bind(self, function: Callable[..., T]) -> T | None:
        """Calls a function that has the operator's parameters. None if it lacks one of them."""
        try:
            inspect.signature(function).bind(*self.args, **self.kwargs)
        except TypeError:
            return None
        return function(*self.args, **self.kwargs)


Calls = Mapping[Node, Call | None]


def read_call(node: Node) -> Call | None:
    """None for whatever is not a public function, method or operator of PyTorch."""
    spelling = spelling_of(node)
    return None if spelling is None or is_replaced(spelling) else _read(node, spelling)


def replaced_call(node: Node) -> Call | None:
    """What the node would be, had the program not replaced the function."""
    spelling = spelling_of(node)
    return _read(node, spelling) if spelling and is_replaced(spelling) else None


def _read(node: Node, name: str) -> Call | None:
    args, kwargs = node.args, dict(node.kwargs)
    if name.startswith("__"):
        return _read_operator(name.strip("_"), args, kwargs)
    if name.startswith("_"):
        return None
    inplace = name.endswith("_")
    if inspect.isfunction(node.target):
        # These take `inplace` by position too.
        signature = inspect.signature(node.target)
        if "inplace" in signature.parameters:
            args, kwargs = (), signature.bind(*args, **kwargs).arguments
            inplace = bool(kwargs.pop("inplace", False))
    if node.target is torch.batch_norm:
        args, kwargs = (), dict(zip(_BATCH_NORM_PARAMETERS, args, strict=False)) | kwargs
    if kwargs.get("out") is None:
        kwargs.pop("out", None)
    name = name.removesuffix("_")
    return Call(_SYNONYMS.get(name, name), args, kwargs, inplace)


def spelling_of(node: Node) -> str | None:
    if node.op == "call_method" and is_tensor(node.args[0]):
        return str(node.target)
    if node.op != "call_function":
        return None
    name: str = getattr(node.target, "__name__", "")
    if getattr(operator, name, None) is node.target:
        return f"__{name.strip('_')}__"
    # torch.special calls its functions special_expit and so on.
    for short in (name, name.partition("_")[2]):
        if any(getattr(namespace, short, None) is node.target for namespace in NAMESPACES):
            return short
    return None


def _read_operator(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    inplace = name == "setitem"
    if "other" in kwargs:
        args = (*args, kwargs.pop("other"))
    if name[1:] in _BINARY_OPERATORS and name[0] in "ir":
        # `total += x` makes a new tensor where `total` is a number.
        inplace = name[0] == "i" and is_tensor(args[0])
        name, args = name[1:], args[::-1] if name[0] == "r" else args
    return Call(_SYNONYMS.get(name, name), args, kwargs, inplace, is_operator=True)


def names_a_dtype(call: Call) -> bool:
    return any(isinstance(x, torch.dtype) for x in (*call.args, *call.kwargs.values()))


def is_graph_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def function_of(node: Node) -> Any:
    """What the node calls, as a function that takes all of its arguments."""
    return getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
