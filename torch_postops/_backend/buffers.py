"""The rules for what a chain may overwrite, and for what it may keep until backward.

The graph tells who else can reach a tensor. What backward keeps is asked of the library at each
call, since that depends on sizes and on which tensors need a gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from torch_postops._backend.calls import example
from torch_postops._backend.effects import Effects
from torch_postops._backend.links import Link, name_of, tensor_operand
from torch_postops.steps import Step


@dataclass(frozen=True)
class Buffers:
    may_overwrite: bool
    must_overwrite: bool  # eager does, so another buffer would raise the peak
    # The tensors that others can reach: bit 0 is the input, and bit 1 + i is operand i. The program
    # is free to overwrite what eager does not keep for backward, so ours must keep a copy of it.
    exposed: int
    # Eager keeps the input where the first step's derivative reads it, with these two exceptions.
    eager_drops_input: bool
    batch_norm_steps: int  # it always keeps the input of these first steps, if they need a gradient


def plan(links: Sequence[Link], chain: Sequence[Step], effects: Effects) -> Buffers:
    first, nodes = links[0], [node for link in links for node in link.nodes]
    operands = [operand for step in chain if (operand := tensor_operand(step)) is not None]
    exposed = [
        isinstance(tensor, Node) and not effects.is_private(tensor, nodes)
        for tensor in (first.value, *operands)
    ]
    bits = sum(is_exposed << bit for bit, is_exposed in enumerate(exposed))
    if first.head is not None:
        return Buffers(False, False, bits, first.widens_input, batch_norm_steps=0)
    keeps_dtype = not any(link.casts for link in links)
    return Buffers(
        keeps_dtype and may_overwrite(first, effects),
        keeps_dtype and writes_its_input(first, effects),
        bits,
        first.casts or len(first.nodes) > 1 or name_of(first.steps[0]) == "div_reverse",
        len(first.steps) if first.name == "batch_norm" else 0,
    )


def may_overwrite(first: Link, effects: Effects) -> bool:
    """Whether the chain's input is dead, for the backward of earlier nodes too."""
    source = first.value
    if not effects.is_private(source, first.nodes):
        return False
    is_forgotten = not example(source).requires_grad or effects.forgets_result(source)
    return is_forgotten or writes_its_input(first, effects)


def writes_its_input(link: Link, effects: Effects) -> bool:
    """Whether eager PyTorch runs the link in place."""
    call = effects.calls[link.nodes[0]]
    return call is not None and call.written is link.value
