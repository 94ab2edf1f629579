"""Looks ahead from a result, before any chain is made, at whether a later layer keeps it."""

from torch.fx import Node

from torch_postops._compiler.graph.calls import example, read_call, storages_of, tensors_of
from torch_postops._compiler.graph.operators import Keeps, Result, operator_of


def is_kept_later(node: Node) -> bool:
    """Whether a trained node keeps it or a copy, and it neither escapes nor is written."""
    return any(map(_keeps_input, _readers(node) or ()))


def is_only_added(node: Node) -> bool:
    """As a shortcut is. The recipe of the sum would then read it."""
    return all(call and call.name == "add" for call in map(read_call, node.users))


def is_read_by_frozen_layers_only(node: Node) -> bool:
    """Whether it needs a gradient, and goes to layers whose backward ignores its values."""
    readers = _readers(node) if example(node).requires_grad else None
    return bool(readers) and all(map(_ignores_values, readers or ()))


def _readers(node: Node) -> set[Node] | None:
    """Those of the tensor, its views and its casts. None if one of them escapes, or is written."""
    readers: set[Node] = set()
    views, seen = [node], {node}
    while views:
        view = views.pop()
        for user in view.users:
            call = read_call(user)
            if call is None or call.written is view or "out" in call.kwargs:
                return None
            is_view = not set(storages_of(view)).isdisjoint(storages_of(user))
            if is_view or operator_of(call).result is Result.WHOLE_INPUT:
                views += {user} - seen
                seen.add(user)
            elif operator_of(call).reads_values:
                readers.add(user)
    return readers


def _keeps_input(reader: Node) -> bool:
    is_trained = any(tensor.requires_grad for tensor in tensors_of(reader))
    call = read_call(reader)
    if call and call.name == "mul":  # Each factor is kept for the other's gradient.
        return sum(tensor.requires_grad for tensor in tensors_of(reader.all_input_nodes)) == 2
    return is_trained and operator_of(call).keeps_an_input


def _ignores_values(reader: Node) -> bool:
    call = read_call(reader)
    assert call is not None
    keeps = operator_of(call).keeps
    if keeps is Keeps.INPUT_FOR_WEIGHT or call.name == "linear":
        return not example(call.argument(1, "weight")).requires_grad
    return keeps is Keeps.SHAPE
