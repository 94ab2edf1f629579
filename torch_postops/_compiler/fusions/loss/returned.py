"""Who reads some logits, if the graph may return None in their place."""

from collections.abc import Collection, Iterator

from torch.fx import Node

from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import example, is_tensor, same_sizes
from torch_postops._compiler.graph.operators import operator_of


class Readers:
    """`only_returned` has the graph's outputs that the program does nothing with but return."""

    def __init__(self, effects: Effects, only_returned: Collection[Node]) -> None:
        self.effects, self._only_returned = effects, only_returned

    def of(self, logits: Node) -> list[Node]:
        """Those that are left once the logits are not returned."""
        readers = self.effects.readers(logits)
        return [reader for reader in readers if not self._only_returns(logits, reader)]

    def on_the_way_out(self, logits: Node) -> Iterator[Node]:
        """The views and casts of the logits that are made only to be returned."""
        for user in logits.users:
            if user.op != "output" and self._only_returns(logits, user):
                yield user
                yield from self.on_the_way_out(user)

    def _only_returns(self, logits: Node, user: Node) -> bool:
        if user.op == "output":
            return logits in self._only_returned
        call = self.effects.calls[user]
        if not (self._only_returned and call and call.first is logits and is_tensor(user)):
            return False
        operator = operator_of(call)
        return (
            (operator.rows is not None or operator.is_cast or call.name == "detach")
            and call.written is None
            and same_sizes([example(user).numel()], [example(logits).numel()])
            and bool(user.users)
            and all(self._only_returns(user, later) for later in user.users)
        )
