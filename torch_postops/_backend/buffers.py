"""The rules for what a chain may overwrite, and for what it may keep until backward."""

from collections.abc import Sequence

from torch.fx import Node

from torch_postops._backend.calls import example, same_sizes
from torch_postops._backend.effects import Effects
from torch_postops._backend.matching import Link, name_of, tensor_operand, tensors_in
from torch_postops._backend.patterns import Derived
from torch_postops._extension import _C
from torch_postops.steps import Step

# Tensors to copy. Each may have a witness: if that needs a gradient, eager keeps the tensor too.
Copies = dict[Node, Node | Derived | None]


def may_overwrite(links: Sequence[Link], chain: Sequence[Step], effects: Effects) -> bool:
    """Whether the chain's input is dead, for backward too."""
    source = links[0].value
    if not effects.is_private(source, links[0].nodes):
        return False
    if example(source).requires_grad and not effects.forgets_result(source):
        return False
    return _last_value_needed(links, chain) is None


def needs_copies(links: Sequence[Link], chain: Sequence[Step], effects: Effects) -> Copies:
    """The tensors that our backward may keep though PyTorch's does not, and that others can reach.

    The program is free to overwrite those before backward, so the chain gets copies.
    """
    last = _last_value_needed(links, chain)
    if last is None:
        return {}
    source, nodes = links[0].value, [node for link in links for node in link.nodes]
    # Backward recomputes through small operands, and never through one as large as the input.
    exposed: Copies = {
        operand: None
        for operand in map(tensor_operand, chain[:last])
        if isinstance(operand, Node)
        and not same_sizes(example(operand).shape, example(source).shape)
    }
    exposed[source] = _witness(links[0])
    return {node: exposed[node] for node in exposed if not effects.is_private(node, nodes)}


def _witness(link: Link) -> Node | Derived | None:
    """The tensor for whose gradient eager PyTorch keeps the link's input."""
    step = link.steps[0]
    code = step._spec[0]
    # For these, eager keeps the result.
    if len(link.nodes) > 1 or code in _C.FROM_OUTPUT or name_of(step) == "div_reverse":
        return None
    if code in _C.GRAD_READS_VALUE:
        return link.value
    return tensor_operand(step) if code in _C.OPERAND_GRAD_READS_VALUE else None


def _last_value_needed(links: Sequence[Link], chain: Sequence[Step]) -> int | None:
    if not example(links[-1].nodes[-1]).requires_grad:
        return None
    needy = [k for k, step in enumerate(chain) if _needs_value(step)]
    if needy == [len(chain) - 1] and chain[-1]._spec[0] in _C.FROM_OUTPUT:
        return None  # We keep the result, as eager does.
    return max(needy, default=None)


def _needs_value(step: Step) -> bool:
    learns = any(tensor.requires_grad for tensor in tensors_in(tensor_operand(step)))
    code = step._spec[0]
    return code in _C.GRAD_READS_VALUE or (learns and code in _C.OPERAND_GRAD_READS_VALUE)
