"""The wait for compiling: the seconds that some work takes beyond eager's.

`model.compile` has `backend="postops"`. Each contender runs once, in a fresh process that has
imported its libraries, so a figure can be off by a second or more. Its last result is checked
against eager's.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters

import torch_postops as tp
from benchmarks.harness.agreement import OUTPUT_TOLERANCE
from benchmarks.harness.modules import Batch, Build
from benchmarks.harness.processes import in_fresh_process
from benchmarks.harness.results import EAGER, OURS, Row
from benchmarks.harness.subject import Case, Settings, Subject
from benchmarks.models import language, vision

WHOLE = "`model.compile`"


def _four_lengths(model: nn.Module, batch: Batch) -> Tensor:
    """Trains on four lengths, and then evaluates."""
    tokens = batch["input_ids"]
    for ninths in (6, 7, 8, 9):
        part = tokens[:, : tokens.shape[1] * ninths // 9].clone()
        model(part, labels=part).loss.backward()
    with torch.no_grad():
        return model.eval()(part, labels=part).loss


def _first_step(model: nn.Module, batch: Batch) -> Tensor:
    (loss := model(**batch).square().mean()).backward()
    return loss


@dataclass(frozen=True, kw_only=True)
class Wait(Case):
    build: Build
    run: Callable[[nn.Module, Batch], Tensor]

    def measure(self, settings: Settings, row: Row) -> None:
        eager, _, expected = in_fresh_process(partial(self._time, EAGER, settings.shrink))
        row.add(EAGER, total=eager)
        for name in filter(settings.wants, (OURS, WHOLE)):
            with row.attempt(name):
                seconds, graphs, found = in_fresh_process(
                    partial(self._time, name, settings.shrink)
                )
                if not math.isclose(found, expected, rel_tol=OUTPUT_TOLERANCE):
                    raise AssertionError(f"the result is {found}, and eager's is {expected}")
                row.add(name, wait=seconds - eager, graphs=graphs)

    def _time(self, contender: str, shrink: int) -> tuple[float, int, float]:
        """Returns the seconds, the number of graphs and the result."""
        torch.manual_seed(0)
        model, batch = self.build(shrink)
        start = time.perf_counter()
        if contender == OURS:
            tp.compile(model)
        elif contender == WHOLE:
            model.compile(backend="postops")
        result = self.run(model, batch).item()
        return time.perf_counter() - start, counters["stats"]["unique_graphs"], result


def cases(settings: Settings) -> list[Wait]:
    llama = partial(language.smollm2, shape=(2, 72), use_cache=True)
    images = {"ResNet-50": "resnet50", "Swin-T": "swin_t"}
    return [
        Wait(
            "SmolLM2-135M with a cache",
            "4 lengths, then evaluation",
            build=llama,
            run=_four_lengths,
        ),
        *(
            Wait(work, "the first step", build=partial(vision.network, name, 2), run=_first_step)
            for work, name in images.items()
        ),
    ]


SUBJECT = Subject(__doc__, cases, devices=("cpu",))
