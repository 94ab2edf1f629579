"""The rules for what a chain may overwrite, and for what it may keep until backward.

The graph tells who else can reach a tensor. What backward keeps is decided at each call,
since that depends on sizes and on which tensors need a gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops._compat import pytorch
from torch_postops._compiler.analysis.effects import Effects
from torch_postops._compiler.graph.calls import example, on_gpu
from torch_postops._compiler.match.chain_steps import ChainStep, tensor_operands
from torch_postops._compiler.match.links import Link
from torch_postops._functional.norm_call import Kind


@dataclass(frozen=True)
class Buffers:
    """csrc/call/rules.h explains these. The integers are sets of a chain's tensors."""

    may_overwrite: bool = False
    must_overwrite: bool = False
    exposed: int = 0
    eager_drops_input: bool = False
    eager_keeps_input_for: int = 0


def plan(links: Sequence[Link], chain: tuple[ChainStep, ...], effects: Effects) -> Buffers:
    first, nodes = links[0], [node for link in links for node in link.nodes]
    exposed = sum(
        (isinstance(tensor, Node) and not effects.is_private(tensor, nodes)) << bit
        for bit, tensor in enumerate([first.value, *tensor_operands(chain)])
    )
    if first.head is not None:
        return replace(_of_norm(first, example(first.value)), exposed=exposed)
    keeps_dtype = not any(link.casts for link in links)
    # A batch norm in evaluation mode keeps its input for any gradient of its own.
    its_operands = len(tensor_operands(chain)) - sum(
        len(tensor_operands(link.steps)) for link in links[1:]
    )
    return Buffers(
        keeps_dtype and may_overwrite(first, effects),
        keeps_dtype and writes_its_input(first, effects),
        exposed,
        first.casts or len(first.nodes) > 1 or first.steps[0].name == "div_reverse",
        (2 << its_operands) - 1 if first.operator.keeps_an_input else 0,
    )


def _of_norm(link: Link, input: Tensor) -> Buffers:
    norm = link.head
    assert norm is not None
    is_contiguous = pytorch.is_laid_out_as(input, memory_format=torch.contiguous_format)
    if link.casts or (norm.kind == Kind.GROUP and on_gpu(input) and not is_contiguous):
        return Buffers(eager_drops_input=True)  # It keeps a float32 or contiguous copy.
    if not (norm.is_written_out or (norm.kind == Kind.RMS and not on_gpu(input))):
        return Buffers()
    # An RMS norm in separate operators keeps its input only for that input's own gradient.
    # In 16 bits, it keeps a float32 copy.
    return Buffers(eager_drops_input=input.itemsize < 4, eager_keeps_input_for=1)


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
