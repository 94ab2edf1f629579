"""The rules for what a chain may overwrite, and for what it may keep until backward."""

from collections.abc import Sequence

from torch.fx import Node

from torch_postops._backend.calls import example, same_sizes
from torch_postops._backend.effects import Effects
from torch_postops._backend.matching import Link, name_of, tensor_operand, tensors_in
from torch_postops._backend.patterns import Derived
from torch_postops.steps import Step

# Backward needs the running value at every other step: for the products, only to differentiate
# their operand.
_NEED_NO_VALUE = frozenset(
    (
        "relu",
        "relu6",
        "leaky_relu",
        "hardtanh",
        "hardsigmoid",
        "abs",
        "clamp",
        "clamp_min",
        "clamp_max",
    )
) | {"add", "sub", "sub_reverse", "minimum", "maximum"}
_PRODUCTS = ("mul", "div", "prelu")
# Eager PyTorch keeps the result of these, and not their input. So do we, at a chain's end.
_KEEP_THEIR_RESULT = ("sigmoid", "tanh", "sqrt", "exp")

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
    if len(link.nodes) > 1 or name_of(step) in (
        *_NEED_NO_VALUE,
        *_KEEP_THEIR_RESULT,
        "div_reverse",
    ):
        return None
    return tensor_operand(step) if name_of(step) in _PRODUCTS else link.value


def _last_value_needed(links: Sequence[Link], chain: Sequence[Step]) -> int | None:
    if not example(links[-1].nodes[-1]).requires_grad:
        return None
    needy = [k for k, step in enumerate(chain) if _needs_value(step)]
    if needy == [len(chain) - 1] and name_of(chain[-1]) in _KEEP_THEIR_RESULT:
        return None
    return max(needy, default=None)


def _needs_value(step: Step) -> bool:
    if name_of(step) in _PRODUCTS:
        return any(tensor.requires_grad for tensor in tensors_in(tensor_operand(step)))
    return name_of(step) not in _NEED_NO_VALUE
