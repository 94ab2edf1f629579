"""Reads `matmul`, `bmm`, `baddbmm` and `einsum` alike, as two factors with labelled dimensions."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from torch_postops._compiler.graph.calls import Call
from torch_postops._compiler.graph.examples import example, is_dense_example

Labels = tuple[Hashable, ...]
# For each dimension that attention expects, the tensor's own. None stands for one that it lacks.
Dims = tuple[int | None, ...]


class Arranged(NamedTuple):
    node: Node
    dims: Dims


class Factor(NamedTuple):
    node: Node
    labels: Labels

    def arranged(self, batch: Sequence[Hashable], *matrix: Hashable) -> Arranged | None:
        """None unless it has both dimensions of the matrix, and otherwise only the batch's."""
        wanted = (*batch, *matrix)
        if not set(matrix) <= set(self.labels) <= set(wanted):
            return None
        dims = (self.labels.index(x) if x in self.labels else None for x in wanted)
        return Arranged(self.node, tuple(dims))


class Product(NamedTuple):
    factors: tuple[Factor, Factor]
    result: Labels
    summed: Hashable


def read_product(call: Call) -> Product | None:
    """None unless it sums over one dimension of two batches of matrices."""
    if call.written is not None:
        return None
    match call.name, call.args:
        case ("matmul" | "bmm", (left, right)) | ("baddbmm", (_, left, right)):
            equation = "...ik,...kj->...ij"
        case "einsum", (str(equation), left, right) | (str(equation), [left, right]):
            equation = equation.replace(" ", "")
        case _:
            return None
    if call.kwargs and call.name != "baddbmm":
        return None
    if not all(is_dense_example(example(x)) and example(x).dim() >= 3 for x in (left, right)):
        return None
    return _labelled(equation, left, right)


def _labelled(equation: str, left: Any, right: Any) -> Product | None:
    inputs, arrow, output = equation.replace("...", ".").partition("->")
    first, _, second = inputs.partition(",")
    counts = [
        example(x).dim() - len(term.replace(".", ""))
        for x, term in ((left, first), (right, second))
    ]
    lefts, rights, result = map(_labels, (first, second, output), (*counts, max(counts)))
    summed = {*lefts, *rights}.difference(result)
    has_diagonal = any(len(set(labels)) < len(labels) for labels in (lefts, rights))
    if not arrow or has_diagonal or len(summed) != 1:
        return None
    return Product((Factor(left, lefts), Factor(right, rights)), result, summed.pop())


def _labels(term: str, unnamed: int) -> Labels:
    """The dimensions of an ellipsis are numbered from the right, as they broadcast."""
    before, ellipsis, after = term.partition(".")
    return (*before, *range(-unnamed if ellipsis else 0, 0), *after)
