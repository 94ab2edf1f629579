"""Cross-entropy, with as much as it can take of what leads to it (csrc/ops/loss/loss_call.h).

Matches: `cross_entropy`, and `nll_loss` of a `log_softmax`. The search goes back through views,
         casts and steps for as long as nothing else reads them, and then to a linear layer.
Saves:   the logits, which backward overwrites with their gradient. With the layer, none exist.
Calls:   `_C.loss_of_product` if it has the layer, and otherwise `_C.loss_of_logits`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torch_postops import steps
from torch_postops._compiler.chains import safety
from torch_postops._compiler.chains.links import Link
from torch_postops._compiler.chains.patterns import match_call
from torch_postops._compiler.chains.prepared import PreparedCall
from torch_postops._compiler.chains.rounding import steps_of
from torch_postops._compiler.chains.steps import ChainStep, fits_one_pass
from torch_postops._compiler.fusions.base import Fusion, Search
from torch_postops._compiler.fusions.product import linear_function
from torch_postops._compiler.graph.calls import Call
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import (
    HALVES,
    example,
    is_tensor,
    kernels_take,
    same_sizes,
    why_not_device,
)
from torch_postops._compiler.graph.operators import Rows, operator_of
from torch_postops._compiler.graph.rewriting import copy_of, inputs_of, replace_nodes
from torch_postops._compiler.graph.rows import (
    follow_view,
    number_rows,
    reshape_rows,
    shape_of,
    shape_of_product,
)
from torch_postops._compiler.graph.targets import function_at, named
from torch_postops._compiler.memory.saves import Saves
from torch_postops._compiler.report import entry_at
from torch_postops._extension import _C
from torch_postops._functional.losses import REDUCTIONS


class Criterion(NamedTuple):
    """With nodes for its tensors, and for the numbers that change from call to call."""

    input: Node
    target: Node
    weight: Node | None
    reduction: int
    ignore_index: Any
    label_smoothing: Any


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


class Loss(NamedTuple):
    node: Node
    criterion: Criterion
    logits: Node
    class_dim: int
    is_new: bool  # The graph made the logits. csrc/ops/loss/logits_node.h explains these two.
    is_private: bool
    linear: Linear | None  # It makes the logits, and nothing else reads them.
    stages: tuple[Stage, ...]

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


def find(search: Search) -> None:
    for node, call in search.calls_named("cross_entropy", "nll_loss"):
        if node.target not in (F.cross_entropy, F.nll_loss):  # Its namesakes take other arguments.
            continue
        if isinstance(loss := _match(node, call, search.effects), str):
            search.leave(node, call.name, loss)
        elif loss.may_pay:
            search.take(LossCall(loss, call.name, search))
        else:
            # It still keeps its nodes from the chains. A checkpoint may recompute it through a
            # graph for any size, which would run those nodes as they are.
            search.reserved.update(loss.nodes)
            search.leave(node, call.name, "it has too few logits or classes to gain")


class LossCall(Fusion):
    def __init__(self, loss: Loss, name: str, search: Search) -> None:
        names = ["linear"] * bool(loss.linear) + [stage.name for stage in loss.stages if stage.name]
        saves = Saves(recompute="it is the loss", exposed=inputs_of(loss.nodes))
        super().__init__(entry_at(loss.node, [*names, name]), loss.nodes, saves)
        self._loss, self._own_products = loss, search.options.products
        self._dtype, self._logits_dtype = example(loss.node).dtype, example(loss.logits).dtype
        self._linear: Callable[..., Tensor | None] = F.linear
        call = search.effects.calls[loss.logits]
        if loss.linear and call and not loss.linear.is_transposed and self._own_products:
            self._linear = linear_function(loss.logits, call)

    def replace_nodes(self) -> None:
        loss = self._loss
        members = loss.criterion._asdict() | {"rows": _replace_shape_readers(loss)}
        del members["input"]
        # The arguments start with the logits, or with the tensors of their linear layer.
        call = PreparedCall(None, loss.linear[:3] if loss.linear else [loss.logits])
        for step in _chain_of(loss.stages):
            call.add_step(step)
        self._chain_of, self._names = call.chain_getter(), list(members)
        self._values_of = operator.itemgetter(*map(call.place_of, members.values()))
        after_logits = self.nodes[bool(loss.linear) :]
        others = [node for node in inputs_of(after_logits) if node is not loss.logits]
        self._unfused = copy_of(after_logits, [loss.logits, *others])
        self._other_places = list(map(call.place_of, others))
        target = named("fused_loss", function_at(self.entry.source, self._run))
        replace_nodes(self.nodes, target, call.arguments)

    def _run(self, *arguments: Any) -> Tensor:
        loss, logits, result = self._loss, arguments[0], None
        members = self._chain_of(arguments) | {"logits_dtype": self._logits_dtype}
        members.update(zip(self._names, self._values_of(arguments), strict=True))
        if loss.linear:
            input, weight, bias = arguments[:3]
            layer = input, weight.t() if loss.linear.is_transposed else weight, bias
            result = self.attempt(_C.loss_of_product, members, *layer, self._own_products)
            if result is None:
                logits = input @ weight if loss.linear.is_transposed else self._linear(*layer)
                logits = F.linear(*layer) if logits is None else logits
        if result is None:
            facts = loss.class_dim, loss.is_new, loss.is_private
            result = self.attempt(_C.loss_of_logits, members, logits, *facts)
        if result is None:
            return self._unfused(logits, *(arguments[place] for place in self._other_places))
        return result.to(self._dtype)


def _match(node: Node, call: Call, effects: Effects) -> Loss | str:
    """The loss that ends at this node, or why it stays PyTorch's."""
    criterion = _read_criterion(call)
    if isinstance(criterion, str):
        return criterion
    if objection := _why_not(node, criterion, effects):
        return objection
    stages: list[Stage] = []
    value, reader, class_dim = criterion.input, node, 1
    needs_softmax = call.name == "nll_loss"
    while _is_only_for(value, reader, node, effects):
        stage = _as_stage(value, class_dim, needs_softmax, effects)
        if stage is None or not kernels_take(example(stage.source)):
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
    is_private &= is_new
    return Loss(node, criterion, value, class_dim, is_new, is_private, linear, tuple(stages))


def _read_criterion(call: Call) -> Criterion | str:
    """The loss's arguments, or why it stays PyTorch's."""
    input, target, weight = call.first, call.argument(1, "target"), call.argument(2, "weight")
    reduction = call.argument(6, "reduction", "mean")
    if call.argument(3, "size_average") is not None or call.argument(5, "reduce") is not None:
        return "it uses a deprecated argument"
    if not is_tensor(target) or example(target).dtype != torch.int64:
        return "its targets are not int64 class indices"
    if reduction not in REDUCTIONS or example(input).dim() < 2:
        return "no kernel takes these arguments"
    ignore_index, smoothing = call.argument(4, "ignore_index", -100), 0.0
    if call.name == "cross_entropy":
        smoothing = call.argument(7, "label_smoothing", 0.0)
    return Criterion(input, target, weight, REDUCTIONS[reduction], ignore_index, smoothing)


def _is_log_softmax(call: Call, class_dim: int) -> bool:
    if call.name != "log_softmax" or not is_tensor(call.first):
        return False
    dim = call.argument(1, "dim")
    return type(dim) is int and dim % example(call.first).dim() == class_dim


def _as_stage(node: Node, class_dim: int, needs_softmax: bool, effects: Effects) -> Stage | None:
    if (call := effects.calls[node]) is None:
        return None
    stage = Stage(node, class_dim, call.first, class_dim)
    if view := follow_view(node, call, class_dim):
        return stage._replace(rows=view[0], source_class_dim=view[1])
    if needs_softmax and _is_log_softmax(call, class_dim):
        return stage._replace(name=call.name) if _keeps_values(call.first, node) else None
    if link := _as_link(node, call, class_dim, effects, takes_steps=not needs_softmax):
        return stage._replace(source=link.value, link=link, name=link.name if link.steps else "")
    return None


def _why_not(node: Node, criterion: Criterion, effects: Effects) -> str | None:
    logits = example(criterion.input)
    if not kernels_take(logits) or has_free_unbacked_symbols(example(criterion.target)):
        return "it takes something other than a dense floating tensor of known shape"
    if objection := effects.why_not_merge([node]):
        return objection
    if criterion.weight is not None and example(criterion.weight).dtype != example(node).dtype:
        return "its class weights have another dtype than the loss"
    return why_not_device(logits)


def _is_only_for(value: Node, reader: Node, loss: Node, effects: Effects) -> bool:
    """Whether the loss can compute the value when it runs, with nobody the wiser."""
    return (
        all(user is reader for user in effects.readers(value))
        and sum(argument is value for argument in (*reader.args, *reader.kwargs.values())) == 1
        and not effects.lends_its_dtype(value)
        and not effects.writes(value)
        and effects.is_quiet_between(value, loss)
        and not effects.meets_reshaped(value)
    )


def _keeps_values(source: Node, result: Node) -> bool:
    before, after = example(source), example(result)
    widens = before.dtype in HALVES and after.dtype == torch.float32
    return bool(before.device == after.device and (widens or before.dtype == after.dtype))


def _as_link(
    node: Node, call: Call, class_dim: int, effects: Effects, takes_steps: bool
) -> Link | None:
    if operator_of(call).is_cast:
        is_free = is_tensor(call.first) and _keeps_values(call.first, node)
        return Link(call.name, call.first, (node,), (), pays_alone=False) if is_free else None
    for link in match_call(node, call) if takes_steps else ():
        if isinstance(link, str) or link.draws or link.operator.quantizes:
            continue
        has_range_to_check = any(isinstance(number, Node) for number, *_ in link.ranges())
        suits = all(_is_alike_in_each_row(step, node, class_dim) for step in link.steps)
        if suits and not has_range_to_check and not safety.why_not_link(link, effects):
            return link
    return None


def _is_alike_in_each_row(step: ChainStep, result: Node, class_dim: int) -> bool:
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
    if not all(map(kernels_take, tensors)) or tensors[1].dim() != 2:
        return None
    if linear.bias is not None and not same_sizes(tensors[2].shape, logits.shape[-1:]):
        return None
    # Backward would have to multiply again.
    is_late = criterion.reduction == REDUCTIONS["none"] or logits.dtype == torch.float16
    return None if is_late and example(loss).requires_grad else linear


def _replace_shape_readers(loss: Loss) -> Node | None:
    """Gives them stand-ins, which have the right shape and no memory.

    If the views drop or reorder rows, it returns a node that numbers the rows which are left.
    """
    graph, taken = loss.node.graph, set(loss.nodes)
    selects = any(stage.rows is Rows.SELECTED for stage in loss.stages)
    if not selects and all(user in taken for node in loss.nodes[:-1] for user in node.users):
        return None

    def stand_in_for(node: Node) -> None:
        node.replace_all_uses_with(shape, lambda user: user not in taken)

    def viewed(view: Node, tensor: Node) -> Node:
        return graph.node_copy(view, lambda x: tensor if x is stage.source else x)

    with graph.inserting_before(loss.nodes[0]):
        if loss.linear:
            input, weight, _, is_transposed = loss.linear
            shape = graph.call_function(shape_of_product, (input, weight, int(is_transposed)))
        else:
            shape = graph.call_function(shape_of, (loss.logits,))
        numbering = shape, loss.class_dim, example(loss.logits).device
        rows = graph.call_function(number_rows, numbering) if selects else None
    if loss.linear:
        stand_in_for(loss.logits)
    for stage in loss.stages:
        node, change = stage.node, stage.rows
        with graph.inserting_before(node):
            if change is not Rows.SAME:
                shape = viewed(node, shape)
            if rows is not None and change is Rows.RESHAPED:
                rows = graph.call_function(reshape_rows, (rows, shape, stage.class_dim))
            elif rows is not None and change is not Rows.SAME:
                rows = viewed(node, rows)
        stand_in_for(node)
    return rows
