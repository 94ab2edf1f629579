"""One family's step: checked against eager, then its memory read."""

import copy
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import torch_postops as tp
from benchmarks.agreement import check_agreement
from benchmarks.allocations import Footprint, footprint
from benchmarks.families import hugging_face, vision
from benchmarks.models.contenders import compiling, nothing_compiles
from benchmarks.models.measure import gradient_tolerance
from benchmarks.models.networks import randomize_gains_and_biases
from benchmarks.steps.language_models import Batch
from benchmarks.steps.step import Step

FAMILIES = vision.FAMILIES | hugging_face.FAMILIES

Group = tuple[tuple[str, ...], str, str]  # Operators, file name and line, and reason.


@dataclass(frozen=True)
class Comparison:
    eager: Footprint
    ours: Footprint


def compare(family: str, autocast: bool, device: str) -> Comparison:
    """Raises if the loss or a gradient disagrees with eager's."""
    model, batch = _build(family, device)
    eager = Step(model, batch, autocast)
    expected = Step(model, batch, autocast=False)()
    rounded = eager() if autocast else None
    with compiling("postops", copy.deepcopy(model)) as compiled:
        ours = Step(compiled, batch, autocast)
        actual = ours()
    check_agreement(actual, expected, rounded, gradient_tolerance(model))
    with nothing_compiles():
        return Comparison(
            *(footprint(step.forward, step.backward, device) for step in (eager, ours))
        )


def kept_groups(family: str, autocast: bool, device: str) -> Counter[Group]:
    """The bytes that the backend keeps for backward, by where they come from and why."""
    model, batch = _build(family, device)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        report = tp.explain(tp.compile(model), **batch)
    groups = Counter[Group]()
    for entry in report.kept:
        groups[entry.operators, Path(entry.source).name, entry.reason] += entry.nbytes
    return groups


def _build(family: str, device: str) -> tuple[nn.Module, Batch]:
    # Families share code, and together would reach Dynamo's limit on recompiling it.
    torch.compiler.reset()
    torch.manual_seed(0)
    model, batch = FAMILIES[family]()
    randomize_gains_and_biases(model)
    return model.to(device).train(), tree_map_only(torch.Tensor, lambda t: t.to(device), batch)
