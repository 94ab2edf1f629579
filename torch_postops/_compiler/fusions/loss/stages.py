"""The calls between the logits and a loss: views, casts, steps, and the linear layer before all."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from torch_postops import steps
from torch_postops._compiler.chains import safety
from torch_postops._compiler.chains.links import Link
from torch_postops._compiler.chains.patterns import match_call
from torch_postops._compiler.chains.rounding import steps_of
from torch_postops._compiler.chains.steps import ChainStep
from torch_postops._compiler.graph.calls import Call
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import (
    HALVES,
    example,
    is_tensor,
    kernels_take,
    needs_grad,
    same_sizes,
)
from torch_postops._compiler.graph.operators import Rows, operator_of
from torch_postops._compiler.graph.rows import follow_view


class Stage(NamedTuple):
    """A node between the logits and the loss."""

    node: Node
    class_dim: int
    source: Node
    source_class_dim: int
    rows: Rows = Rows.SAME
    link: Link | None = None
    name: str = ""  # Views and casts have none.


class Linear(NamedTuple):
    input: Node
    weight: Node
    bias: Node | None
    is_transposed: bool  # The weight has a column for each class.


def as_view_or_cast(node: Node, class_dim: int, effects: Effects) -> Stage | None:
    """It may cut the gradient, which `passes_gradient` tells."""
    call = effects.calls[node]
    if call is None or call.written is not None or not is_tensor(call.first):
        return None
    stage = Stage(node, class_dim, call.first, class_dim)
    if view := follow_view(node, call, class_dim):
        return stage._replace(rows=view[0], source_class_dim=view[1])
    if operator_of(call).is_cast and keeps_values(call.first, node):
        return stage._replace(link=Link(call.name, call.first, (node,), (), pays_alone=False))
    return stage if call.name == "detach" else None


def as_step(node: Node, class_dim: int, effects: Effects) -> Stage | None:
    call = effects.calls[node]
    if call is None or operator_of(call).is_cast:
        return None
    for link in match_call(node, call):
        if isinstance(link, str) or link.draws or link.operator.quantizes:
            continue
        has_range_to_check = any(isinstance(number, Node) for number, *_ in link.ranges())
        suits = all(_is_alike_in_each_row(step, node, class_dim) for step in link.steps)
        if suits and not has_range_to_check and not safety.why_not_link(link, effects):
            name = link.name if link.steps else ""
            return Stage(node, class_dim, link.value, class_dim, link=link, name=name)
    return None


def keeps_values(source: Node, result: Node) -> bool:
    before, after = example(source), example(result)
    widens = before.dtype in HALVES and after.dtype == torch.float32
    return bool(before.device == after.device and (widens or before.dtype == after.dtype))


def passes_gradient(stage: Stage) -> bool:
    """Whether its source gets one, if it needs one. A view under `no_grad` only claims to."""
    result = example(stage.node)
    is_source = result is example(stage.source)
    return is_source or result.grad_fn is not None or not needs_grad(stage.source)


def _is_alike_in_each_row(step: ChainStep, result: Node, class_dim: int) -> bool:
    """Whether its operand has one value, or one for each class."""
    if (operand := step.tensor_operand) is None:
        return True
    if not isinstance(operand, Node) or step.dim is not None:
        return False
    shape = example(operand).shape
    dims = enumerate(shape, start=example(result).dim() - len(shape))
    return all(dim == class_dim or same_sizes([size], [1]) for dim, size in dims)


def chain_of(stages: Sequence[Stage]) -> tuple[ChainStep, ...]:
    """It ends with a cast to the dtype in which eager holds the last step's result."""
    links = [stage.link for stage in stages if stage.link]
    while links and not links[-1].steps:
        links.pop()
    if not links:
        return ()
    if any(link.casts for link in links):
        return steps_of(links)
    return *steps_of(links), ChainStep.of(steps.to(example(links[-1].nodes[-1]).dtype))


def as_linear(node: Node, call: Call | None, class_dim: int) -> Linear | None:
    logits = example(node)
    if call is None or call.inplace or class_dim != logits.dim() - 1:
        return None
    if call.name == "linear":
        weight, bias = call.argument(1, "weight"), call.argument(2, "bias")
        linear = Linear(call.first, weight, bias, is_transposed=False)
    elif call.name in ("matmul", "mm") and len(call.args) == 2 and not call.kwargs:
        linear = Linear(*call.args, None, is_transposed=True)
    else:
        return None
    tensors = [example(x) for x in linear[:3] if x is not None]
    if not all(map(kernels_take, tensors)) or tensors[1].dim() != 2:
        return None
    if linear.bias is not None and not same_sizes(tensors[2].shape, logits.shape[-1:]):
        return None
    return linear
