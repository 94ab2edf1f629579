"""Finds each cross-entropy, and takes in as much as it can of what leads to it.

The search goes back through views, casts and steps for as long as nothing else reads them. Where it
reaches a linear layer that way, the logits need never exist.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torch_postops import steps
from torch_postops._compiler.analysis.effects import Effects
from torch_postops._compiler.graph.calls import Call, example, is_tensor, same_sizes
from torch_postops._compiler.graph.operators import operator_of
from torch_postops._compiler.match.chain_steps import ChainStep, fits_one_pass
from torch_postops._compiler.match.links import Link
from torch_postops._compiler.match.losses import (
    Criterion,
    Rows,
    follow_view,
    is_log_softmax,
    read_criterion,
)
from torch_postops._compiler.match.matching import match_call
from torch_postops._compiler.match.ranges import ranges_of
from torch_postops._compiler.match.rounding import steps_of
from torch_postops._compiler.plan import safety
from torch_postops._compiler.report import Entry, source_line
from torch_postops._extension import _C
from torch_postops._functional.losses import REDUCTIONS


class Stage(NamedTuple):
    """A node between the logits and the loss."""

    node: Node
    class_dim: int
    source: Node
    source_class_dim: int
    rows: Rows = Rows.SAME
    link: Link | None = None
    name: str = ""  # for the report, which leaves out views and casts


class Linear(NamedTuple):
    input: Node
    weight: Node
    bias: Node | None
    is_transposed: bool  # The weight has a column for each class.


class Origin(NamedTuple):
    """What is known about the logits. csrc/loss/logits_node.h explains these."""

    is_new: bool
    is_private: bool


@dataclass(frozen=True)
class Loss:
    node: Node
    criterion: Criterion
    logits: Node
    class_dim: int
    origin: Origin
    linear: Linear | None  # It makes the logits, and nothing else reads them.
    stages: tuple[Stage, ...]
    steps: tuple[ChainStep, ...]
    entry: Entry

    @property
    def nodes(self) -> list[Node]:
        return [self.logits] * bool(self.linear) + [s.node for s in self.stages] + [self.node]

    @property
    def may_pay(self) -> bool:
        """A size that changes is judged at each call."""
        classes = example(self.logits).shape[self.class_dim]
        sizes = example(self.criterion.target).numel(), classes
        rows, classes = (size if isinstance(size, int) else 1 << 30 for size in sizes)
        return _C.loss_pays(rows, classes, example(self.logits).dtype, example(self.logits).device)


def plan_loss(node: Node, effects: Effects) -> Loss | str:
    """The loss that ends at this node, or why it stays PyTorch's."""
    call = effects.calls[node]
    assert call is not None
    criterion = read_criterion(call)
    if isinstance(criterion, str):
        return criterion
    if objection := _why_not(node, criterion, effects):
        return objection
    stages: list[Stage] = []
    value, reader, class_dim = criterion.input, node, 1
    needs_softmax = call.name == "nll_loss"
    while _is_only_for(value, reader, node, effects):
        stage = _as_stage(value, class_dim, needs_softmax, effects)
        if stage is None or not safety.kernels_take(example(stage.source)):
            break
        if not fits_one_pass(_chain_of([stage, *stages])):
            break
        # A step's derivative would meet the rows that the program dropped.
        if stage.rows is Rows.SELECTED and _chain_of(stages):
            break
        stages.insert(0, stage)
        needs_softmax &= stage.name != "log_softmax"
        value, reader, class_dim = stage.source, value, stage.source_class_dim
    if needs_softmax:
        return "its input is not a log_softmax that nothing else reads"
    is_new, is_private = effects.has_own_memory(value), _is_only_for(value, reader, node, effects)
    linear = None
    if is_private:
        linear = _as_linear(value, effects.calls[value], class_dim, criterion, node)
    origin = Origin(is_new, is_new and is_private)
    names = ["linear"] * bool(linear) + [stage.name for stage in stages if stage.name]
    entry = Entry((*names, call.name), source_line(node))
    chain = _chain_of(stages)
    return Loss(node, criterion, value, class_dim, origin, linear, tuple(stages), chain, entry)


def _as_stage(node: Node, class_dim: int, needs_softmax: bool, effects: Effects) -> Stage | None:
    if (call := effects.calls[node]) is None:
        return None
    stage = Stage(node, class_dim, call.first, class_dim)
    if view := follow_view(node, call, class_dim):
        return stage._replace(rows=view[0], source_class_dim=view[1])
    if needs_softmax and is_log_softmax(call, class_dim):
        return stage._replace(name=call.name) if _keeps_values(call.first, node) else None
    if link := _as_link(node, call, class_dim, effects, takes_steps=not needs_softmax):
        return stage._replace(source=link.value, link=link, name=link.name if link.steps else "")
    return None


def _why_not(node: Node, criterion: Criterion, effects: Effects) -> str | None:
    logits = example(criterion.input)
    if not safety.kernels_take(logits) or has_free_unbacked_symbols(example(criterion.target)):
        return "it takes something other than a dense floating tensor of known shape"
    if safety.meets_reshaped(node, effects):
        return "the graph changes the shape or the autograd state of one of its tensors in place"
    if criterion.weight is not None and example(criterion.weight).dtype != example(node).dtype:
        return "its class weights have another dtype than the loss"
    return safety.why_not_device(logits)


def _is_only_for(value: Node, reader: Node, loss: Node, effects: Effects) -> bool:
    """Whether the loss can compute the value when it runs, with nobody the wiser."""
    return (
        all(user is reader for user in effects.readers(value))
        and sum(argument is value for argument in (*reader.args, *reader.kwargs.values())) == 1
        and not effects.lends_its_dtype(value)
        and not effects.writes(value)
        and effects.is_quiet_between(value, loss)
        and not safety.meets_reshaped(value, effects)
    )


def _keeps_values(source: Node, result: Node) -> bool:
    before, after = example(source), example(result)
    widens = before.dtype in (torch.float16, torch.bfloat16) and after.dtype == torch.float32
    return bool(before.device == after.device and (widens or before.dtype == after.dtype))


def _as_link(
    node: Node, call: Call, class_dim: int, effects: Effects, takes_steps: bool
) -> Link | None:
    if operator_of(call).is_cast:
        is_free = is_tensor(call.first) and _keeps_values(call.first, node)
        return Link(call.name, call.first, (node,), (), pays_alone=False) if is_free else None
    for link in match_call(node, call) if takes_steps else ():
        if isinstance(link, str) or link.head or link.draws or link.operator.quantizes:
            continue
        has_range_to_check = any(isinstance(number, Node) for number, _ in ranges_of(link))
        suits = all(_suits_blocks(step, node, class_dim) for step in link.steps)
        if suits and not has_range_to_check and not safety.why_not_link(link, effects):
            return link
    return None


def _suits_blocks(step: ChainStep, result: Node, class_dim: int) -> bool:
    """Whether its operand has one value, or one for each class."""
    if (operand := step.tensor_operand) is None:
        return True
    if not isinstance(operand, Node) or step.dim is not None:
        return False
    shape = example(operand).shape
    dims = enumerate(shape, start=example(result).dim() - len(shape))
    return all(dim == class_dim or same_sizes([size], [1]) for dim, size in dims)


def _chain_of(stages: Sequence[Stage]) -> tuple[ChainStep, ...]:
    """It ends with a cast to the dtype in which eager holds the last step's result."""
    links = [stage.link for stage in stages if stage.link]
    while links and not links[-1].steps:
        links.pop()
    if not links:
        return ()
    if any(link.casts for link in links):
        return steps_of(links)
    return *steps_of(links), ChainStep.of(steps.to(example(links[-1].nodes[-1]).dtype))


def _as_linear(
    node: Node, call: Call | None, class_dim: int, criterion: Criterion, loss: Node
) -> Linear | None:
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
    if not all(map(safety.kernels_take, tensors)) or tensors[1].dim() != 2:
        return None
    if linear.bias is not None and not same_sizes(tensors[2].shape, logits.shape[-1:]):
        return None
    # Backward would have to multiply again.
    is_late = criterion.reduction == REDUCTIONS["none"] or logits.dtype == torch.float16
    return None if is_late and example(loss).requires_grad else linear
