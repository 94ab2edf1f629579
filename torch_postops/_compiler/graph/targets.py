"""Has a graph call the very functions that were traced.

FX writes PyTorch's functions by name. Where a program has put a wrapper under such a name, Dynamo
traces the wrapper, and the graph would then run it a second time. FX also writes a power of a
negative number without brackets, as `-1 ** n`.
"""

import builtins
import functools
import inspect
import operator
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from torch.fx import Graph

from torch_postops._compat import pytorch


class _Named(functools.partial[Any]):
    __name__: str


def named(name: str, function: Callable[..., Any], *first: Any) -> functools.partial[Any]:
    """A target that the graph's code calls by this name. It adds no Python frame."""
    target = _Named(function, *first)
    target.__name__ = name
    return target


def bind_targets(graph: Graph) -> None:
    """No rule can read the graph's calls afterwards."""
    for node in graph.nodes:
        is_named = inspect.isroutine(node.target) and pytorch.is_in_pytorch(node.target)
        if is_named or node.target is operator.pow:
            node.target = named(node.target.__name__, node.target)


def function_at(source: str, run: Callable[..., Any]) -> FunctionType:
    """It calls `run`, and seems to be on the user's line."""
    return FunctionType(_code_at(source), {"run": run, "__builtins__": builtins})


@functools.lru_cache(maxsize=256)
def _code_at(source: str) -> CodeType:
    path, _, line = source.rpartition(":")
    template = compile("lambda *arguments: run(*arguments)", path or "<fused call>", "eval")
    code: CodeType = template.co_consts[0]
    return code.replace(co_name="fused_call", co_firstlineno=int(line or 1))
