"""Steps back through a graph, to recognise an expression that is written in several calls."""

from typing import Any

from torch.fx import Node

from torch_postops._compiler.graph.calls import Call, Calls
from torch_postops._compiler.graph.examples import example, is_tensor


class Matcher:
    """Each method takes any value and gives None where that does not match, so calls can nest."""

    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self.matched: set[Node] = set()

    def call(self, node: object, *names: str) -> Call | None:
        """The node's call, if it has one of these names and writes nothing."""
        if not isinstance(node, Node):
            return None
        call = self.calls.get(node)
        if call is None or call.name not in names or call.written is not None:
            return None
        self.matched.add(node)
        return call

    def first(self, node: object, *names: str) -> Any:
        """The first argument of such a call."""
        return (call := self.call(node, *names)) and call.first

    def sides(self, node: object, name: str) -> tuple[Any, ...]:
        """The two arguments of a call that has no others."""
        call = self.call(node, name)
        return call.args if call and len(call.args) == 2 and not call.kwargs else (None, None)

    def other_factor(self, product: object, factor: object) -> Any:
        left, right = self.sides(product, "mul")
        return right if left is factor else left if right is factor else None


def is_last_dim(dim: object, node: object) -> bool:
    return is_tensor(node) and (rank := example(node).dim()) > 0 and dim in (-1, rank - 1)
