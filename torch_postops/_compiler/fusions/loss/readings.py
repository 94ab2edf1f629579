"""A reading is a call that turns each row of logits into one number, as a cross-entropy does."""

import re
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torch_postops._compiler.fusions.loss.stages import (
    Stage,
    as_view_or_cast,
    keeps_values,
    passes_gradient,
)
from torch_postops._compiler.graph.calls import Call
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import (
    example,
    is_contiguous,
    is_tensor,
    kernels_take,
    needs_grad,
    same_sizes,
)
from torch_postops._compiler.graph.operators import Rows
from torch_postops._functional.losses import REDUCTIONS

NAMES = (
    *("cross_entropy", "nll_loss", "gather", "take_along_dim"),
    *("logsumexp", "argmax", "max", "sum", "mean"),
)
SHARED_SOFTMAX = "its input is not a log_softmax that nothing else reads"

# What a path can lead to, by the names of its stages.
_LOGITS = ""
_LOG_PROBS = "log_softmax (neg )*"
_PROBS = "(softmax|log_softmax exp) (neg )*"


class Criterion(NamedTuple):
    """With nodes for its tensors, and for the numbers that change from call to call."""

    target: Any
    weight: Any
    reduction: int
    ignore_index: Any
    label_smoothing: Any


class Path(NamedTuple):
    """How some logits become an argument of a reading."""

    source: Node
    class_dim: int  # of the source
    stages: tuple[Stage, ...]

    @property
    def plain_stages(self) -> tuple[Stage, ...]:
        """The first ones, whose results are still logits."""
        return self.stages[: next((i for i, s in enumerate(self.stages) if s.name), None)]

    def without_first(self, count: int) -> "Path":
        if count == 0:
            return self
        last = self.stages[count - 1]
        return Path(last.node, last.class_dim, self.stages[count:])


class Reading(NamedTuple):
    node: Node
    name: str  # for the report
    quantity: str  # as results.py calls it
    paths: tuple[Path, ...]  # The entropy has two, with the same rows.
    between: tuple[Node, ...] = ()  # the nodes from their ends to `node`
    keeps_dim: bool = False
    is_negated: bool = False
    criterion: Criterion | None = None
    gather_index: Node | None = None

    @property
    def source(self) -> Node:
        return self.paths[0].source

    @property
    def stages(self) -> list[Stage]:
        return [stage for path in self.paths for stage in path.stages]

    @property
    def inner_nodes(self) -> list[Node]:
        return [*(stage.node for stage in self.stages), *self.between]

    @property
    def normalises(self) -> bool:
        """Whether eager computes a softmax for it, and keeps that for backward."""
        return bool(self.criterion) or any(stage.name for stage in self.stages)


def read(node: Node, call: Call, effects: Effects) -> Reading | str | None:
    """A string says why a loss stays PyTorch's."""
    if call.name in ("cross_entropy", "nll_loss"):
        # Their namesakes take other arguments.
        is_functional = node.target in (F.cross_entropy, F.nll_loss)
        return _read_criterion(node, call, effects) if is_functional else None
    if call.written is not None or not kernels_take(example(call.first)):
        return None
    if call.name in ("gather", "take_along_dim"):
        reading = _read_gather(node, call, effects)
    else:
        reading = _read_reduction(node, call, effects)
    if reading is None or not is_contiguous(example(reading.node)):
        return None
    signs = [stage.name == "neg" for stage in reading.stages]
    return reading._replace(is_negated=(sum(signs) + reading.is_negated) % 2 == 1)


def _read_criterion(node: Node, call: Call, effects: Effects) -> Reading | str:
    input, target, weight = call.first, call.argument(1, "target"), call.argument(2, "weight")
    reduction = call.argument(6, "reduction", "mean")
    if call.argument(3, "size_average") is not None or call.argument(5, "reduce") is not None:
        return "it uses a deprecated argument"
    if not is_tensor(target) or example(target).dtype != torch.int64:
        return "its targets are not int64 class indices"
    if reduction not in REDUCTIONS or example(input).dim() < 2:
        return "no kernel takes these arguments"
    if not kernels_take(example(input)) or has_free_unbacked_symbols(example(target)):
        return "it takes something other than a dense floating tensor of known shape"
    if weight is not None and example(weight).dtype != example(node).dtype:
        return "its class weights have another dtype than the loss"
    ignore_index, smoothing, kind = call.argument(4, "ignore_index", -100), 0.0, "log_softmax "
    if call.name == "cross_entropy":
        smoothing, kind = call.argument(7, "label_smoothing", 0.0), _LOGITS
    if (path := _path_to(input, 1, kind, node, effects)) is None:
        return SHARED_SOFTMAX
    criterion = Criterion(target, weight, REDUCTIONS[reduction], ignore_index, smoothing)
    return Reading(node, call.name, "cross_entropy", (path,), criterion=criterion)


def _read_gather(node: Node, call: Call, effects: Effects) -> Reading | None:
    if call.name == "gather":
        found = call.bind(lambda input, dim, index: (dim, index))
    else:
        found = call.bind(lambda input, indices, dim: (dim, indices))
    if found is None or (dim := _class_dim(found[0], call.first)) is None:
        return None
    index, shape = found[1], list(example(call.first).shape)
    shape[dim] = 1
    if not is_tensor(index) or not same_sizes(example(index).shape, shape):
        return None
    for kind, quantity in [(_LOG_PROBS, "log_prob"), (_LOGITS, "label_logit")]:
        if path := _path_to(call.first, dim, kind, node, effects):
            return Reading(node, call.name, quantity, (path,), keeps_dim=True, gather_index=index)
    return None


def _read_reduction(node: Node, call: Call, effects: Effects) -> Reading | None:
    found = call.bind(lambda input, dim, keepdim=False, *, dtype=None: (dim, keepdim))
    if found is None or (dim := _class_dim(found[0], call.first)) is None:
        return None
    if type(found[1]) is not bool:
        return None
    reading = Reading(node, call.name, call.name, (), keeps_dim=found[1])
    kinds = [_LOGITS]
    if call.name in ("sum", "mean"):
        if not keeps_values(call.first, node):
            return None
        if call.name == "sum" and (entropy := _read_entropy(reading, call.first, dim, effects)):
            return entropy
        kinds = [_LOG_PROBS]
    elif call.name in ("argmax", "max"):
        # In 16 bits, rounding would make ties among log-probabilities that the logits lack.
        kinds = ["log_softmax "] * (example(call.first).itemsize > 2) + kinds
        if call.name == "max":
            if (indices := _indices_of(node, effects)) is None:
                return None
            others = (user for user in node.users if user is not indices)
            reading = reading._replace(node=indices, quantity="argmax", between=(node, *others))
    paths = (_path_to(call.first, dim, kind, reading.node, effects) for kind in kinds)
    return next((reading._replace(paths=(path,)) for path in paths if path), None)


def _indices_of(maximum: Node, effects: Effects) -> Node | None:
    """Those that `max` gives, if nothing reads its values."""
    used = [user for user in maximum.users if user.users]
    calls = [effects.calls[user] for user in maximum.users]
    only_picks = all(call and call.name == "getitem" for call in calls)
    return used[0] if only_picks and len(used) == 1 and used[0].args[1] == 1 else None


def _read_entropy(reading: Reading, terms: Node, dim: int, effects: Effects) -> Reading | None:
    """A sum of probabilities times log-probabilities, or times logits."""
    between, call = [terms], effects.calls[terms]
    if call and call.name == "neg" and call.written is None:
        between.insert(0, call.first)
        call = effects.calls[between[0]]
    if not call or call.name != "mul" or call.written is not None or call.kwargs:
        return None
    shapes = [example(x).shape for x in call.args if is_tensor(x) and kernels_take(example(x))]
    if len(shapes) != 2 or not same_sizes(*shapes):
        return None
    for one, other in (call.args, call.args[::-1]):
        if (probs := _path_to(one, dim, _PROBS, reading.node, effects)) is None:
            continue
        for kind, quantity in [(_LOG_PROBS, "expected_log_prob"), (_LOGITS, "expected_logit")]:
            path = _path_to(other, dim, kind, reading.node, effects)
            if path and _rows_of(path) == _rows_of(probs):
                found = reading._replace(name="entropy", quantity=quantity, paths=(probs, path))
                return found._replace(between=tuple(between), is_negated=len(between) == 2)
    return None


def _rows_of(path: Path) -> list[Node]:
    return [path.source, *(stage.node for stage in path.stages if stage.rows is not Rows.SAME)]


def _class_dim(dim: object, input: Node) -> int | None:
    if isinstance(dim, (tuple, list)) and len(dim) == 1:
        dim = dim[0]
    rank: int = example(input).dim()
    return dim % rank if type(dim) is int and rank >= 2 else None


def _path_to(end: Node, class_dim: int, kind: str, reader: Node, effects: Effects) -> Path | None:
    """The longest of this kind."""
    path, found = Path(end, class_dim, ()), None
    while True:
        names = "".join(f"{stage.name} " for stage in path.stages if stage.name)
        if re.fullmatch(kind, names):
            found = path
        elif found:
            return found
        stage = _as_stage(path.source, path.class_dim, effects)
        if stage is None or not kernels_take(example(stage.source)):
            return found
        if needs_grad(reader) and not passes_gradient(stage):
            return found
        path = Path(stage.source, stage.source_class_dim, (stage, *path.stages))


def _as_stage(node: Node, class_dim: int, effects: Effects) -> Stage | None:
    call = effects.calls[node]
    if call is None or call.name not in ("log_softmax", "softmax", "exp", "neg"):
        return as_view_or_cast(node, class_dim, effects)
    if call.written is not None or not is_tensor(call.first) or not keeps_values(call.first, node):
        return None
    if "softmax" in call.name and _class_dim(call.argument(1, "dim"), call.first) != class_dim:
        return None
    return Stage(node, class_dim, call.first, class_dim, name=call.name)
