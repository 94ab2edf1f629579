"""Has a graph call the very functions that were traced.

FX writes PyTorch's functions by name. Where a program has put a wrapper under such a name, Dynamo
traces the wrapper, and the graph would then run it a second time. FX also writes a power of a
negative number without brackets, as `-1 ** n`.
"""

import functools
import inspect
import operator
from typing import Any

from torch.fx import Graph

from torch_postops._compat import pytorch


class _Bound(functools.partial[Any]):
    __name__: str  # for the graph's code


def bind_targets(graph: Graph) -> None:
    """No rule can read the graph's calls afterwards."""
    for node in graph.nodes:
        is_named = inspect.isroutine(node.target) and pytorch.is_in_pytorch(node.target)
        if is_named or node.target is operator.pow:
            bound = _Bound(node.target)
            bound.__name__, node.target = node.target.__name__, bound
