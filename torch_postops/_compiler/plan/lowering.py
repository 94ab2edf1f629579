"""Finds the float32 tensors that autocast casts to 16 bits, once for each product that reads them.

Those products can share one copy. Where nothing else reads a normalisation's result, a GPU stores
it in 16 bits from the start.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch.fx import Node

from torch_postops._compat import pytorch
from torch_postops._compiler.analysis.effects import Effects
from torch_postops._compiler.graph.calls import example, is_dense_example, read_call
from torch_postops._compiler.graph.operators import Keeps, Result, operator_of


class SharedCast(NamedTuple):
    argument: Node
    dtype: torch.dtype
    readers: tuple[Node, ...]  # in the graph's order


SharedCasts = dict[tuple[Node, Node], SharedCast]  # by a reader and the argument


def find_shared_casts(effects: Effects, gone: Collection[Node]) -> SharedCasts:
    """The nodes that are `gone` will run inside other calls."""
    casts = (cast for node in effects.calls for cast in _shared_casts_of(node, effects, gone))
    return {(reader, cast.argument): cast for cast in casts for reader in cast.readers}


def lowered_dtype(
    node: Node, effects: Effects, gone: Collection[Node], is_view: bool = False
) -> torch.dtype | None:
    """The one to which all readers of the node and of its views cast it, if there is one."""
    readers = list(effects.readers(node))
    if effects.lends_its_dtype(node) or effects.is_reshaped(node):
        return None
    # The gradients of a view's readers would be added in 16 bits.
    if is_view and readers and not is_read_once(node, effects):
        return None
    if any(reader in gone for reader in readers):
        return None
    dtypes = {
        lowered_dtype(reader, effects, gone, True)
        if _only_moves(reader)
        else _cast_by(reader, node)
        for reader in readers
    }
    return dtypes.pop() if len(dtypes) == 1 else None


def is_read_once(node: Node, effects: Effects) -> bool:
    readers = effects.readers(node)
    uses = (x for reader in readers for x in pytorch.tree_leaves((reader.args, reader.kwargs)))
    return sum(x is node for x in uses) == 1


def _shared_casts_of(node: Node, effects: Effects, gone: Collection[Node]) -> Iterator[SharedCast]:
    # Autocast itself shares the copy of a weight.
    if len(node.users) < 2 or pytorch.is_parameter(node) or effects.is_reshaped(node):
        return
    groups: list[SharedCast] = []
    for reader in sorted(user for user in node.users if user not in gone):
        dtype = _cast_by(reader, node)
        # Without gradients, eager holds no copy from one product to the next.
        if dtype is None or not example(reader).requires_grad or _copies_again(reader, node):
            continue
        last = groups[-1] if groups else None
        if last and last.dtype == dtype and effects.is_quiet_between(last.readers[0], reader):
            groups[-1] = last._replace(readers=(*last.readers, reader))
        else:
            groups.append(SharedCast(node, dtype, (reader,)))
    yield from (group for group in groups if len(group.readers) > 1)


def _cast_by(reader: Node, argument: Node) -> torch.dtype | None:
    call, tensor, result = read_call(reader), example(argument), example(reader)
    if call is None or call.written is not None or not operator_of(call).lowers:
        return None
    if not (is_dense_example(tensor) and is_dense_example(result)):
        return None
    is_lowered = tensor.dtype == torch.float32 and result.dtype in (torch.float16, torch.bfloat16)
    return result.dtype if is_lowered and result.device == tensor.device else None


def _copies_again(reader: Node, argument: Node) -> bool:
    """Whether it keeps a contiguous copy of its cast, for which there is another recipe."""
    call = read_call(reader)
    is_contiguous = pytorch.is_laid_out_as(example(argument), memory_format=torch.contiguous_format)
    return call is not None and call.name in ("linear", "matmul") and not is_contiguous


def _only_moves(node: Node) -> bool:
    call = read_call(node)
    row = operator_of(call)
    if (
        call is None
        or call.inplace
        or (row.result, row.keeps) != (Result.WHOLE_INPUT, Keeps.NOTHING)
    ):
        return False
    return not any(isinstance(x, torch.dtype) for x in (*call.args, *call.kwargs.values()))
