"""Several processes compile their rows side by side, and then take turns on the GPU."""

import itertools
import multiprocessing
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field
from functools import partial
from threading import Barrier, Lock

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import machine
from benchmarks.agreement import check_agreement, errors, exact_convolutions
from benchmarks.allocations import footprint
from benchmarks.gpu.layers import LAYERS
from benchmarks.gpu.models import MODELS
from benchmarks.gpu.work import Step, Work, step_of
from benchmarks.models.measure import gradient_tolerance
from benchmarks.timing import time_interleaved

GROUPS = {name: [work] for name, work in MODELS.items()} | LAYERS

_DRY_RUN_SHRINKS_BY = 16
_ROUNDS = 7
# Other masks would move each gradient by a third.
_TOLERANCE_WITH_EAGERS_MASKS = 0.05
_PEER_TOLERANCE = 0.03


@dataclass
class Figures:
    first_step: float  # in seconds
    peak_bytes: int = 0
    seconds: list[float] = field(default_factory=list)
    kernels: dict[str, list[float]] = field(default_factory=dict)  # the seconds of each launch


@dataclass
class Row:
    title: str
    figures: dict[str, Figures] = field(default_factory=dict)  # by contender
    errors: list[str] = field(default_factory=list)


def measure(
    groups: Sequence[str], contenders: Sequence[str], device: str
) -> Iterator[tuple[str, list[Row]]]:
    """Gives each group's rows as soon as it has had its turn."""
    spawn = multiprocessing.get_context("spawn")
    with (
        spawn.Manager() as manager,
        ProcessPoolExecutor(len(groups), spawn) as pool,
    ):
        turns = manager.Barrier(len(groups)), manager.Lock()
        names = {pool.submit(_measure_group, x, contenders, device, *turns): x for x in groups}
        yield from ((names[future], future.result()) for future in as_completed(names))


def _measure_group(
    name: str, contenders: Sequence[str], device: str, all_are_ready: Barrier, turn: Lock
) -> list[Row]:
    rows = [Row(work.title) for work in GROUPS[name]]
    shrink, device = 1 if device == "cuda" else _DRY_RUN_SHRINKS_BY, machine.use(device)
    torch.set_num_threads(1)
    prepared = [(work, {}, row) for work, row in zip(GROUPS[name], rows, strict=True)]

    def for_each_row(*stages: Callable[[Work, dict[str, Step], Row], None]) -> None:
        for stage, (work, steps, row) in itertools.product(stages, prepared):
            try:
                stage(work, steps, row)
            except Exception:  # One broken row should not cost the rest of the table.
                row.errors.append(traceback.format_exc())
        torch.cuda.empty_cache()

    for_each_row(partial(_prepare, contenders, device, shrink))
    all_are_ready.wait()
    with turn:
        for_each_row(_time)
    all_are_ready.wait()
    # The profiler takes seconds to start, and slows every launch from then on.
    _kernels_of(lambda: None, device)
    all_are_ready.wait()
    with turn:
        for_each_row(_look_inside, _check)
    return rows


def _prepare(
    contenders: Sequence[str],
    device: str,
    shrink: int,
    work: Work,
    steps: dict[str, Step],
    row: Row,
) -> None:
    torch.manual_seed(0)
    with torch.device(device):
        original, batch = work.build(shrink)
    for contender in contenders:
        if contender == "liger" and not work.to_liger:
            continue
        try:
            step, start = step_of(contender, work, original.train(), batch), time.perf_counter()
            _when_there_is_room(step)
            steps[contender], row.figures[contender] = step, Figures(time.perf_counter() - start)
        except Exception:
            row.errors.append(f"{contender}: {traceback.format_exc()}")


def _when_there_is_room(step: Step, attempts: int = 60) -> None:
    """The other processes hold memory only while their own first steps run."""
    for attempt in reversed(range(attempts)):
        try:
            step()
            return
        except torch.OutOfMemoryError:
            if attempt == 0:
                raise
        finally:
            torch.cuda.empty_cache()
        torch.cuda.empty_cache()  # The error held the step's tensors until now.
        time.sleep(1)


def _check(work: Work, steps: dict[str, Step], row: Row) -> None:
    """Ours is held to eager's accuracy. A peer, which may draw other masks, only to its result."""
    eager = steps["eager"].seeded()
    for contender in steps.keys() - {"eager", "postops"}:
        (error,) = errors(steps[contender].seeded()[:1], eager[:1])
        if not error <= _PEER_TOLERANCE:
            row.errors.append(f"{contender}: the output is off by {error:.2g}")
    if work.has_dropout:  # A GPU's masks follow the dtype, so float32 is no reference.
        check_agreement(steps["postops"].seeded(), eager, None, _TOLERANCE_WITH_EAGERS_MASKS)
        return
    with exact_convolutions():
        exact = steps["eager"].in_float32()()
    check_agreement(steps["postops"](), exact, eager, gradient_tolerance(steps["eager"].module))


def _time(work: Work, steps: dict[str, Step], row: Row) -> None:
    device = steps["eager"].device
    for name, seconds in time_interleaved(
        steps, device, _ROUNDS if device == "cuda" else 2
    ).items():
        row.figures[name].seconds = seconds


def _look_inside(work: Work, steps: dict[str, Step], row: Row) -> None:
    for name, step in steps.items():
        row.figures[name].peak_bytes = footprint(step.forward, step.backward, step.device).peak
        row.figures[name].kernels = _kernels_of(step, step.device)


def _kernels_of(step: Callable[[], object], device: str) -> dict[str, list[float]]:
    if device != "cuda":
        return {}
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    kernels = defaultdict(list)
    for event in profiler.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            kernels[event.name()].append(event.duration_ns() * 1e-9)
    return dict(kernels)
