"""A product and a sum in one call: the example to copy for a new fusion.

Matches: `a + b * c`, for contiguous float32 tensors of one shape.
Saves:   `b` and `c`.
Calls:   `torch.addcmul`.
"""

import torch

from torch_postops._compiler.fusions.base import FunctionCall, Search
from torch_postops._compiler.graph.examples import example, is_contiguous, is_tensor, same_sizes
from torch_postops._compiler.graph.matching import Matcher
from torch_postops._compiler.memory.saves import Saves


def find(search: Search) -> None:
    for node, _ in search.calls_named("add"):  # the pattern's last call
        matcher = Matcher(search.effects.calls)  # A new one, since it collects what it accepts.
        a, product = matcher.sides(node, "add")
        b, c = matcher.sides(product, "mul")
        if all(_suits(tensor, node) for tensor in (a, b, c)):
            # With `recompute=Recompute([a, b, c])`, backward could run the function again.
            saves = Saves(tensors=[b, c])
            search.propose(
                FunctionCall("addcmul", matcher.matched, torch.addcmul, [a, b, c], saves)
            )


def _suits(value: object, result: object) -> bool:
    """An example is Dynamo's fake tensor, whose sizes may be symbols."""
    if not is_tensor(value) or example(value).dtype != torch.float32:
        return False
    return is_contiguous(example(value)) and same_sizes(example(value).shape, example(result).shape)
