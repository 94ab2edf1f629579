"""Finds the float32 tensors that autocast casts to 16 bits, once for each product that reads them.

Those products can share one copy. Where nothing else reads a normalisation's result, a GPU stores
it in 16 bits from the start.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from torch_postops._compat import pytorch
from torch_postops._compiler.graph.calls import names_a_dtype, read_call
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import HALVES, example, is_contiguous, is_dense_example
from torch_postops._compiler.graph.operators import Keeps, Result, operator_of


class SharedCast(NamedTuple):
    argument: Node
    dtype: torch.dtype
    readers: tuple[Node, ...]  # in the graph's order


SharedCasts = dict[tuple[Node, Node], SharedCast]  # by a reader and the argument


def find_shared_casts(effects: Effects, fused: Collection[Node]) -> SharedCasts:
    """The `fused` nodes will run inside other calls, so they share nothing."""
    casts = (cast for node in effects.calls for cast in _shared_casts_of(node, effects, fused))
    return {(reader, cast.argument): cast for cast in casts for reader in cast.readers}


def dtype_of_readers(
    node: Node, effects: Effects, fused: Collection[Node], is_view: bool = False
) -> torch.dtype | None:
    """The one to which all readers of the node and of its views cast it, if there is one."""
    readers = list(effects.readers(node))
    if effects.lends_its_dtype(node) or effects.is_reshaped(node):
        return None
    # The gradients of a view's readers would be added in 16 bits.
    if is_view and readers and not is_read_once(node, effects):
        return None
    if any(reader in fused for reader in readers):
        return None
    dtypes = {
        dtype_of_readers(reader, effects, fused, True)
        if _only_moves(reader)
        else _cast_by(reader, node)
        for reader in readers
    }
    return dtypes.pop() if len(dtypes) == 1 else None


def is_read_once(node: Node, effects: Effects) -> bool:
    readers = effects.readers(node)
    uses = (x for reader in readers for x in pytorch.tree_leaves((reader.args, reader.kwargs)))
    return sum(x is node for x in uses) == 1


def _shared_casts_of(node: Node, effects: Effects, fused: Collection[Node]) -> Iterator[SharedCast]:
    # Autocast itself shares the copy of a weight.
    if len(node.users) < 2 or pytorch.is_parameter(node) or effects.is_reshaped(node):
        return
    groups: list[SharedCast] = []
    for reader in sorted(user for user in node.users if user not in fused):
        dtype = _cast_by(reader, node)
        # Without gradients, eager holds no copy from one product to the next.
        if dtype is None or not example(reader).requires_grad:
            continue
        # Such a reader would copy the shared cast again.
        if operator_of(read_call(reader)).copies_strided_input and not is_contiguous(example(node)):
            continue
        last = groups[-1] if groups else None
        if last and last.dtype == dtype and effects.is_quiet_between(last.readers[0], reader):
            groups[-1] = last._replace(readers=(*last.readers, reader))
        else:
            groups.append(SharedCast(node, dtype, (reader,)))
    yield from (group for group in groups if len(group.readers) > 1)


def _cast_by(reader: Node, argument: Node) -> torch.dtype | None:
    call, tensor, result = read_call(reader), example(argument), example(reader)
    if call is None or call.written is not None or not operator_of(call).autocasts_down:
        return None
    if not (is_dense_example(tensor) and is_dense_example(result)):
        return None
    is_cast = tensor.dtype == torch.float32 and result.dtype in HALVES
    return result.dtype if is_cast and result.device == tensor.device else None


def _only_moves(node: Node) -> bool:
    call = read_call(node)
    row = operator_of(call)
    if (
        call is None
        or call.inplace
        or (row.result, row.keeps) != (Result.WHOLE_INPUT, Keeps.NOTHING)
    ):
        return False
    return not names_a_dtype(call)
