"""Puts one call in the place of a loss's nodes."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg

from torch_postops._compiler.chains.prepared import PreparedCall
from torch_postops._compiler.fusions.base import Fusion, Search
from torch_postops._compiler.fusions.loss import results
from torch_postops._compiler.fusions.loss.match import Loss
from torch_postops._compiler.fusions.loss.readings import Criterion, Reading
from torch_postops._compiler.fusions.loss.results import Wanted
from torch_postops._compiler.fusions.loss.stages import Stage, chain_of, passes_gradient
from torch_postops._compiler.fusions.product import linear_function
from torch_postops._compiler.graph.calls import function_of
from torch_postops._compiler.graph.examples import example, needs_grad
from torch_postops._compiler.graph.operators import Rows
from torch_postops._compiler.graph.rewriting import copy_of, inputs_of
from torch_postops._compiler.graph.rows import number_rows, reshape_rows, shape_of, shape_of_product
from torch_postops._compiler.graph.targets import function_at, named
from torch_postops._compiler.memory.saves import Saves
from torch_postops._compiler.report import Entry, entry_at
from torch_postops._extension import _C
from torch_postops._functional.losses import REDUCTIONS

# For each node of a loss, a stand-in with its shape, and the numbers of its rows if some are gone.
StandIns = dict[Node, tuple[Node, Node | None]]


class LossCall(Fusion):
    def __init__(self, loss: Loss, search: Search) -> None:
        readings, calls = loss.readings, search.effects.calls
        names = ["linear"] * bool(loss.linear) + [s.name for s in loss.trunk.stages if s.name]
        later = [s.name for x in readings if len(x.paths) == 1 for s in x.stages if s.name]
        names += [*dict.fromkeys(later), *(reading.name for reading in readings)]
        main = next((reading for reading in readings if reading.normalises), readings[0])
        saves = Saves(recompute="it is the loss", exposed=inputs_of(loss.nodes))
        super().__init__(replace(entry_at(main.node, names), _is_loss=True), loss.nodes, saves)
        self._loss, self._options = loss, search.options
        self._logits_dtype, self._device = example(loss.logits).dtype, example(loss.logits).device
        self._dtypes = [example(reading.node).dtype for reading in readings]
        self._trained = [needs_grad(reading.node) for reading in readings]
        # The nodes may span a `no_grad` block, or detach what they read.
        self._sets_grad_mode = not search.effects.is_quiet_between(self.nodes[0], self.nodes[-1])
        self._sets_grad_mode |= needs_grad(saves.exposed) and not any(self._trained)
        self._linear: Callable[..., Tensor | None] = F.linear
        call = calls[loss.logits]
        if loss.linear and call and not loss.linear.is_transposed and self._options.products:
            self._linear = linear_function(loss.logits, call)
        self._why_logits, self._logits_count = _why_logits_exist(loss, search), 0

    def replace_nodes(self) -> None:
        loss, graph = self._loss, self._loss.logits.graph
        ends = [reading.node for reading in loss.readings]
        after_logits = loss.after_logits
        # The call stands where the first reading did, and all that it needs comes before that.
        for node in sorted([*loss.moved, *(x for x in after_logits if x > ends[0])]):
            if node not in ends:
                ends[0].prepend(node)
        self._stop_returning()
        stand_ins = _replace_shape_readers(loss)

        # The arguments start with the logits, or with the tensors of their linear layer.
        call = PreparedCall(None, loss.linear[:3] if loss.linear else [loss.logits])
        for step in chain_of(loss.trunk.stages):
            call.add_step(step)
        self._chain_of = call.chain_getter()
        self._readings_of = call.getter([_wanted(x, loss, stand_ins) for x in loss.readings])
        self._gather = next((_gather_of(x, call) for x in loss.readings if x.gather_index), None)
        others = [node for node in inputs_of(after_logits) if node is not loss.logits]
        cut = [stage.node for stage in loss.stages if not passes_gradient(stage)]
        cut += [node for node in after_logits if not needs_grad(node)]
        self._unfused = copy_of(after_logits, [loss.logits, *others], ends, without_grad=cut)
        self._other_places = list(map(call.place_of, others))

        with graph.inserting_before(ends[0]):
            target = named("fused_loss", function_at(self.entry.source, self._run))
            fused = graph.call_function(target, tuple(call.arguments))
        # The readings stay the same objects, since other fusions and the memory plan name them.
        for place, end in enumerate(ends):
            end.op, end.target = "call_function", operator.getitem
            end.args, end.kwargs = (fused, place), {}
        for node in sorted(set(self.nodes).difference(ends), reverse=True):
            graph.erase_node(node)
        self.nodes = (fused,)

    def _stop_returning(self) -> None:
        unreturned, output = self._loss.unreturned, self._loss.logits.graph.output_node()
        self.omits_outputs = any(node in unreturned for node in output.all_input_nodes)
        output.args = map_arg(output.args, lambda node: None if node in unreturned else node)

    def name_saved(self, tensor: Tensor) -> Entry | None:
        is_logits = tensor.dtype == self._logits_dtype and tensor.numel() == self._logits_count
        if not is_logits or tensor.dim() < 2:
            return None
        return Entry(("logits",), self.entry.source, self._why_logits)

    def _run(self, *arguments: Any) -> Sequence[Tensor]:
        if not self._sets_grad_mode:
            return self._results(arguments)
        with torch.set_grad_enabled(any(self._trained)):
            return self._results(arguments)

    def _results(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        loss, logits, found = self._loss, arguments[0], None
        readings: list[Wanted] = self._readings_of(arguments)
        members = self._members(readings, arguments)
        if loss.linear:
            input, weight, bias = arguments[:3]
            layer = input, weight.t() if loss.linear.is_transposed else weight, bias
            flags = self._options.products, not self._options.return_logits
            found = self.attempt(_unless_unusual, _C.loss_of_product, members, *layer, *flags)
            if found is None:
                logits = input @ weight if loss.linear.is_transposed else self._linear(*layer)
                logits = F.linear(*layer) if logits is None else logits
        self._logits_count = logits.numel() if found is None else 0
        if found is None:
            facts = loss.trunk.class_dim, loss.is_new, loss.is_private, loss.eager_keeps_them
            found = self.attempt(_unless_unusual, _C.loss_of_logits, members, logits, *facts)
        if members is None or found is None:
            unfused: Any = self._unfused(logits, *(arguments[i] for i in self._other_places))
            return list(unfused)
        if loss.is_cross_entropy:
            return [found[0].to(self._dtypes[0])]
        statistics = dict(zip(members["names"], found, strict=True))
        return [self._finish(i, results.result_of(x, statistics)) for i, x in enumerate(readings)]

    def _members(self, readings: list[Wanted], arguments: Sequence[Any]) -> dict[str, Any] | None:
        """Those of csrc/ops/loss/loss_call.h, or None if an argument is unusual."""
        members = self._chain_of(arguments) | {"logits_dtype": self._logits_dtype}
        if criterion := self._loss.is_cross_entropy and readings[0].criterion:
            return members | criterion._asdict() | {"rows": readings[0].rows, "statistics": 0}
        if not results.are_usual(readings, self._device):
            return None
        readings = [
            x._replace(gather_index=results.checked_index(partial(self._gather, arguments), x))
            if self._gather and x.gather_index is not None
            else x
            for x in readings
        ]
        shape = list(arguments[0].shape)
        del shape[self._loss.trunk.class_dim]
        labels = results.labels_for(readings, torch.Size(shape).numel(), self._device)
        names = results.statistics_for(readings)
        members |= Criterion(labels, None, REDUCTIONS["none"], results.SKIPPED, 0.0)._asdict()
        bits = sum(_C.row_statistics[name] for name in names)
        return members | {"rows": None, "names": names, "statistics": bits}

    def _finish(self, place: int, result: Tensor) -> Tensor:
        if any(self._trained) and not self._trained[place]:
            result = result.detach()
        result = -result if self._loss.readings[place].is_negated else result
        return result.to(self._dtypes[place], copy=True)  # Readings may share a statistic.


def _unless_unusual(function: Callable[..., Any], members: object, *arguments: Any) -> Any:
    return None if members is None else function(members, *arguments)


def _why_logits_exist(loss: Loss, search: Search) -> str:
    if loss.linear and search.options.return_logits and not loss.is_cross_entropy:
        return 'making them twice may take longer: see options={"return_logits": False}'
    if loss.linear:
        return "here the loss would take more memory or time without them, or is in a checkpoint"
    for reader in loss.other_readers:
        if reader.op == "output" and search.options.return_logits:
            return 'they are returned: to avoid them, pass options={"return_logits": False}'
    for reader in loss.other_readers:
        if reader.op == "output":
            return "they are stored, or read after a graph break: to avoid them, only return them"
        if call := search.effects.calls[reader]:
            return f"`{call.name}` reads them too: to avoid them, see `tp.linear_log_probs`"
    return "to avoid them, make them by a linear layer right before the loss, in the same graph"


def _wanted(reading: Reading, loss: Loss, stand_ins: StandIns) -> Wanted:
    """With nodes for its tensors."""
    path = reading.paths[0]
    end = path.without_first(len(path.stages))
    parts: Any = stand_ins.get(end.source, (None, None))
    shape, rows = (None if loss.is_cross_entropy else parts[0]), parts[1]
    others: Any = reading.keeps_dim, rows, reading.criterion, reading.gather_index
    return Wanted(reading.quantity, shape, end.class_dim, *others)  # type: ignore[arg-type]


def _gather_of(reading: Reading, call: PreparedCall) -> Callable[[Sequence[Any], Tensor], Tensor]:
    """A function of the call's arguments, which gathers from another tensor as the reading does."""
    node, function = reading.node, function_of(reading.node)
    keywords = {name: value for name, value in node.kwargs.items() if name != "input"}
    others = call.getter((tuple(node.args[1:]), keywords))

    def gather(arguments: Sequence[Any], tensor: Tensor) -> Tensor:
        args, kwargs = others(arguments)
        result: Tensor = function(tensor, *args, **kwargs)
        return result

    return gather


def _replace_shape_readers(loss: Loss) -> StandIns:
    """Gives them stand-ins, which have the right shape and no memory."""
    graph, taken, stages = loss.logits.graph, set(loss.nodes), loss.stages
    ends = [reading.node for reading in loss.readings]
    selects = any(stage.rows is Rows.SELECTED for stage in stages)
    has_readers = any(user not in taken for node in taken.difference(ends) for user in node.users)
    if loss.is_cross_entropy and not (selects or has_readers):
        return {}

    def viewed(stage: Stage, tensor: Node) -> Node:
        return graph.node_copy(stage.node, lambda x: tensor if x is stage.source else x)

    def stand_in_for(node: Node, shape: Node) -> None:
        node.replace_all_uses_with(shape, lambda user: user not in taken)

    with graph.inserting_before(loss.nodes[0] if loss.linear else loss.after_logits[0]):
        if loss.linear:
            input, weight, _, is_transposed = loss.linear
            shape = graph.call_function(shape_of_product, (input, weight, int(is_transposed)))
            stand_in_for(loss.logits, shape)
        else:
            shape = graph.call_function(shape_of, (loss.logits,))
        numbering = shape, loss.trunk.class_dim, example(loss.logits).device
        rows = graph.call_function(number_rows, numbering) if selects else None
    stand_ins: StandIns = {loss.logits: (shape, rows)}
    for stage in stages:
        shape, rows = stand_ins[stage.source]
        with graph.inserting_before(stage.node):
            if stage.rows is not Rows.SAME:
                shape = viewed(stage, shape)
            if rows is not None and stage.rows is Rows.RESHAPED:
                rows = graph.call_function(reshape_rows, (rows, shape, stage.class_dim))
            elif rows is not None and stage.rows is not Rows.SAME:
                rows = viewed(stage, rows)
        stand_in_for(stage.node, shape)
        stand_ins[stage.node] = shape, rows
    for reading in loss.readings:
        if len(reading.paths) > 1:
            for node in reading.between:
                stand_in_for(node, stand_ins[reading.paths[0].stages[-1].node][0])
    return stand_ins
