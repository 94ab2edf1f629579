"""Gathers the readings of the same logits into one loss, and checks that one call can run it."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import SymInt
from torch.fx import Node

from torch_postops._compiler.chains.steps import fits_one_pass
from torch_postops._compiler.fusions.loss.readings import SHARED_SOFTMAX, Path, Reading
from torch_postops._compiler.fusions.loss.returned import Readers
from torch_postops._compiler.fusions.loss.stages import (
    Linear,
    Stage,
    as_linear,
    as_step,
    as_view_or_cast,
    chain_of,
    passes_gradient,
)
from torch_postops._compiler.graph.calls import is_graph_input
from torch_postops._compiler.graph.effects import Effects, is_inert
from torch_postops._compiler.graph.examples import (
    example,
    is_contiguous,
    is_tensor,
    kernels_take,
    needs_grad,
    why_not_device,
)
from torch_postops._compiler.graph.operators import Rows
from torch_postops._compiler.graph.rewriting import inputs_of
from torch_postops._extension import _C


class Loss(NamedTuple):
    readings: Sequence[Reading]  # in the graph's order
    trunk: Path  # from the logits to where the readings' own paths start
    is_new: bool  # The graph made the logits. csrc/ops/loss/logits_node.h explains these.
    is_private: bool
    eager_keeps_them: bool
    linear: Linear | None  # It makes the logits, and nothing else reads them.
    other_readers: Sequence[Node]  # of the logits
    unreturned: Sequence[Node] = ()  # The graph returns None for any of these.
    moved: Sequence[Node] = ()  # They come after the first reading, but the call needs them.

    @property
    def logits(self) -> Node:
        return self.trunk.source

    @property
    def stages(self) -> list[Stage]:
        later = {stage.node: stage for reading in self.readings for stage in reading.stages}
        return [*self.trunk.stages, *(later[node] for node in sorted(later))]

    @property
    def after_logits(self) -> list[Node]:
        """The nodes that compute the readings from the logits."""
        nodes = {node for x in self.readings for node in (*x.inner_nodes, x.node)}
        return sorted(nodes.union(stage.node for stage in self.trunk.stages))

    @property
    def nodes(self) -> list[Node]:
        """The last is a reading's."""
        nodes = {*[self.logits] * bool(self.linear), *self.after_logits}
        nodes.update(node for node in self.unreturned if node is not self.logits)
        last = self.readings[-1].node
        return [*sorted(nodes - {last}), last]

    @property
    def is_cross_entropy(self) -> bool:
        """If not, the kernels give statistics of each row."""
        return len(self.readings) == 1 and self.readings[0].criterion is not None

    @property
    def may_pay(self) -> bool:
        """A size that changes is judged at each call."""
        logits = example(self.logits)
        shape = list(logits.shape)
        classes = shape.pop(self.trunk.class_dim)
        rows = math.prod(shape)
        if criterion := self.is_cross_entropy and self.readings[0].criterion:
            rows = example(criterion.target).numel()
        rows, classes = (size if isinstance(size, int) else 1 << 30 for size in (rows, classes))
        return _C.loss_pays(rows, classes, logits.dtype, logits.device, not self.is_cross_entropy)


def sharing_logits(
    readings: Sequence[Reading], readers: Readers
) -> tuple[list[list[Reading]], list[tuple[Reading, str]]]:
    """The groups that one call each could replace, and the readings that cannot be replaced.

    The paths of a group start at one node, and no node on them has a reader outside the group.
    """
    refusals: list[tuple[Reading, str]] = []
    while True:
        shared = _read_by_others(readings, readers)
        groups: dict[tuple[Node, int], list[Reading]] = defaultdict(list)
        refused = []
        for reading in readings:
            paths = [_after_last_of(shared, path) for path in reading.paths]
            starts = {path[:2] for path in paths if path}
            if None in paths or len(starts) > 1 or not shared.isdisjoint(reading.between):
                refused.append(reading)
            else:
                groups[starts.pop()].append(reading._replace(paths=tuple(filter(None, paths))))
        if not refused:
            return [sorted(group, key=lambda x: x.node) for group in groups.values()], refusals
        refusals += [(reading, SHARED_SOFTMAX) for reading in refused]
        readings = [reading for reading in readings if reading not in refused]


def _read_by_others(readings: Sequence[Reading], readers: Readers) -> set[Node]:
    """The nodes on the readings' paths that must stay in the graph."""
    effects = readers.effects
    logits = {s.node for x in readings for path in x.paths for s in path.plain_stages}
    inner = {node for reading in readings for node in reading.inner_nodes}
    taken, shared = {reading.node for reading in readings}, set[Node]()
    weights = {reading.criterion.weight for reading in readings if reading.criterion}
    for node in sorted(inner, reverse=True):
        users = readers.of(node) if node in logits else effects.readers(node)
        stays = node in weights or effects.lends_its_dtype(node) or effects.meets_reshaped(node)
        (taken if taken.issuperset(users) and not stays else shared).add(node)
    return shared


def _after_last_of(shared: Collection[Node], path: Path) -> Path | None:
    """None if that would be past the softmax."""
    count = max((i + 1 for i, stage in enumerate(path.stages) if stage.node in shared), default=0)
    return path.without_first(count) if count <= len(path.plain_stages) else None


def match(readings: Sequence[Reading], readers: Readers) -> Loss | str:
    """The loss that consists of one group of `sharing_logits`, or why that stays PyTorch's."""
    effects, readings = readers.effects, _without_common_start(readings)
    if objection := _why_not(readings, effects):
        return objection
    own = {node for reading in readings for node in (*reading.inner_nodes, reading.node)}
    trunk, is_private = _trunk_of(readings, own, readers)
    logits, is_new = trunk.source, effects.has_own_memory(trunk.source)
    ways = [(*trunk.stages, *x.stages) for x in readings if x.quantity == "logsumexp"]
    eager_keeps_them = is_contiguous(example(logits)) and any(
        x.quantity == "logsumexp" and needs_grad(x.node) and _are_views([*trunk.stages, *x.stages])
        for x in readings
    )
    if not any(reading.normalises for reading in readings):
        # Our copy of shared logits must stand in for one that eager makes.
        widens = any(example(s.node).itemsize > example(logits).itemsize for x in ways for s in x)
        if not ways or not (eager_keeps_them or widens or (is_private and is_new)):
            return "it would gain nothing"
    linear = as_linear(logits, effects.calls[logits], trunk.class_dim) if is_private else None
    own.update(stage.node for stage in trunk.stages)
    others = [reader for reader in readers.of(logits) if reader not in own]
    loss = Loss(readings, trunk, is_new, is_private and is_new, eager_keeps_them, linear, others)
    if (moved := _needed_later(loss, effects)) is None:
        return "its targets are computed after another use of the logits, and cannot be moved"
    paths = [path for reading in readings for path in reading.paths]
    stages = [*trunk.stages, *(stage for path in paths for stage in path.plain_stages)]
    values = [*[logits] * is_private, *(stage.node for stage in stages)]
    unreturned = [x for value in values for x in (value, *readers.on_the_way_out(value))]
    return loss._replace(unreturned=list(dict.fromkeys(unreturned)), moved=moved)


def _are_views(stages: Sequence[Stage]) -> bool:
    """Whatever the strides. A reshape may copy."""
    return all(stage.rows in (Rows.SELECTED, Rows.PERMUTED) for stage in stages)


def _without_common_start(readings: Sequence[Reading]) -> list[Reading]:
    starts = [path.plain_stages for reading in readings for path in reading.paths]
    count = sum(len({stage.node for stage in level}) == 1 for level in zip(*starts, strict=False))
    return [x._replace(paths=tuple(p.without_first(count) for p in x.paths)) for x in readings]


def _why_not(readings: Sequence[Reading], effects: Effects) -> str | None:
    nodes = sorted(node for reading in readings for node in (*reading.inner_nodes, reading.node))
    if any(map(effects.meets_reshaped, nodes)):
        return "the graph changes the shape or the autograd state of one of its tensors in place"
    # The call reads the targets where the first reading stands.
    later = (node for node in effects.calls if readings[0].node < node < nodes[-1])
    writes_late = any(effects.writes(node) and effects.calls[node] for node in later)
    if writes_late or not effects.keeps_floats_between(nodes[0], nodes[-1]):
        return "something between its nodes may write a tensor or change a mode"
    if sum(bool(reading.criterion or reading.gather_index) for reading in readings) > 1:
        return "the same logits are judged by several targets"
    criteria = (reading.criterion for reading in readings if len(readings) > 1)
    if any(x and x.weight is not None and x.label_smoothing != 0 for x in criteria):
        return "it shares its logits with a loss that has class weights and smoothing"
    return why_not_device(example(readings[0].source))


def _trunk_of(
    readings: Sequence[Reading], own: Collection[Node], readers: Readers
) -> tuple[Path, bool]:
    """The longest that nothing else reads, and whether that holds for its source too."""
    effects, last = readers.effects, readings[-1].node
    trunk = readings[0].paths[0]._replace(stages=())
    trains = needs_grad([reading.node for reading in readings])
    while True:
        value, stages = trunk.source, trunk.stages
        if stages:
            reader, own = stages[0].node, [stages[0].node]
            if sum(x is value for x in (*reader.args, *reader.kwargs.values())) > 1:
                return trunk, False
        if (
            not all(reader in own for reader in readers.of(value))
            or effects.lends_its_dtype(value)
            or effects.writes(value)
            or not effects.keeps_floats_between(value, last)
            or effects.meets_reshaped(value)
        ):
            return trunk, False
        stage = as_view_or_cast(value, trunk.class_dim, effects)
        stage = stage or as_step(value, trunk.class_dim, effects)
        # The call has one grad mode, so a value that lacks a gradient must be made without it.
        if trains and not _has_every_gradient(value, stage):
            return trunk, False
        if stage is None or not kernels_take(example(stage.source)):
            return trunk, True
        # A step's derivative would meet the rows that the program dropped.
        if not fits_one_pass(chain_of([stage, *stages])) or (
            stage.rows is Rows.SELECTED and chain_of(stages)
        ):
            return trunk, True
        trunk = Path(stage.source, stage.source_class_dim, (stage, *stages))


def _has_every_gradient(node: Node, stage: Stage | None) -> bool:
    if needs_grad(node):
        return stage is None or passes_gradient(stage)
    return not needs_grad(node.all_input_nodes)


def _needed_later(loss: Loss, effects: Effects) -> list[Node] | None:
    """What has to move before the first reading, where the call will be. None if it cannot.

    Only sizes and integers move, since no other fusion takes those.
    """
    first, own = loss.readings[0].node, set(loss.after_logits)
    results = {reading.node for reading in loss.readings}
    waiting, found = inputs_of(loss.after_logits), set()
    waiting += [node for node in results if not own.isdisjoint(node.users)]
    while waiting:
        if (node := waiting.pop()) < first or node in found:
            continue
        if node in results:
            return None
        if node not in own:  # A reader of its shape will get a stand-in.
            is_floating = is_tensor(node) and example(node).is_floating_point()
            is_size = isinstance(example(node), SymInt)
            is_pure = is_size or is_inert(node) or not effects.may_draw(node)
            if not is_pure or (is_floating and not is_graph_input(node)):
                return None
            found.add(node)
            waiting += node.all_input_nodes
    return sorted(found)
