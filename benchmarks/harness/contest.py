"""The method: contenders do the same work, are checked against eager, and then take turns."""

import abc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import agreement
from benchmarks.harness.allocations import footprint
from benchmarks.harness.results import EAGER, MIB, Row
from benchmarks.harness.subject import Case, Settings
from benchmarks.harness.timing import spread, time_interleaved

COPY = "copy"  # This contender shows what the memory allows, and so has no result to check.
# These draw their own dropout masks, and round in other places than eager does.
_INEXACT_PEERS = ("Inductor", "Liger-Kernel")


@dataclass
class Step:
    """One contender's forward pass, and its backward pass if it has leaves."""

    forward: Callable[[], Tensor]
    leaves: Sequence[Tensor] = ()
    _incoming: Tensor | None = field(default=None, init=False)

    def backward(self, result: Tensor) -> Sequence[Tensor]:
        if self._incoming is None:
            generator = torch.Generator(result.device).manual_seed(0)
            noise = torch.rand(result.shape, generator=generator, device=result.device)
            self._incoming = torch.empty_like(result).copy_(noise - 0.25 if noise.dim() else 1)
        return torch.autograd.grad(result, self.leaves, self._incoming, materialize_grads=True)

    def __call__(self) -> list[Tensor]:
        result = self.forward()
        return [result.detach(), *self.backward(result)] if self.leaves else [result]

    def seeded(self) -> list[Tensor]:
        torch.manual_seed(0)
        return self()


@dataclass(frozen=True)
class Lineup:
    contenders: dict[str, Callable[[], Step]]  # Eager is the first.
    in_float32: Callable[[], Step] | None  # the reference, if eager itself rounds to 16 bits
    gradient_tolerance: float = agreement.GRADIENT_TOLERANCE
    # This takes a contender's results and eager's, and replaces the usual check.
    check: Callable[[list[Tensor], list[Tensor]], None] | None = None

    @property
    def is_16_bit(self) -> bool:
        return self.in_float32 is not None


@dataclass(frozen=True, kw_only=True)
class Comparison(Case):
    rounds: int = 7  # A short step gets more, until its time budget is spent.
    has_dropout: bool = False
    process: str = ""  # Side by side, the cases that have the same name here share a process.

    @abc.abstractmethod
    def lineup(self, settings: Settings) -> Lineup:
        """Makes the tensors, on the default device."""

    def measure(self, settings: Settings, row: Row) -> None:
        # Past its recompile limit Dynamo runs eagerly, so each row starts with an empty cache.
        torch.compiler.reset()
        contest = Contest(self, settings, row)
        contest.prepare()
        contest.check()
        contest.read_memory()
        contest.time()


class Contest:
    """The stages of one comparison. A contender that fails takes no part in the later ones."""

    lineup: Lineup

    def __init__(self, case: Comparison, settings: Settings, row: Row) -> None:
        self.case, self.settings, self.row = case, settings, row
        self.device = settings.tensor_device
        self.steps: dict[str, Step] = {}

    def prepare(self, run: Callable[[Step], object] = Step.__call__) -> None:
        """Takes each contender's first step, which may compile."""
        torch.manual_seed(0)
        with torch.device(self.device):
            self.lineup = self.case.lineup(self.settings)
        for name in filter(self.settings.wants, self.lineup.contenders):
            with self.row.attempt(name):
                step = self.lineup.contenders[name]()
                graphs, start = counters["stats"]["unique_graphs"], time.perf_counter()
                run(step)
                self.steps[name], self.row.figures[name] = step, {}
                if counters["stats"]["unique_graphs"] > graphs:
                    self.row.add(name, first=time.perf_counter() - start)

    def check(self) -> None:
        lineup, has_dropout = self.lineup, self.case.has_dropout
        # A GPU's masks follow the dtype, so float32 is no reference there.
        has_exact = lineup.is_16_bit and not (has_dropout and self.settings.device != "cpu")
        with agreement.exact_convolutions():
            exact = lineup.in_float32().seeded() if has_exact else None
        with agreement.exact_convolutions(not lineup.is_16_bit):
            eager = self.steps[EAGER].seeded()
            for name in [name for name in self.steps if name not in (EAGER, COPY)]:
                step = self.steps.pop(name)
                with self.row.attempt(name):
                    self._compare(name, step.seeded(), eager, exact)
                    self.steps[name] = step

    def _compare(
        self, name: str, found: list[Tensor], eager: list[Tensor], exact: list[Tensor] | None
    ) -> None:
        is_16_bit, tolerance = self.lineup.is_16_bit, self.lineup.gradient_tolerance
        if self.lineup.check:
            self.lineup.check(found, eager)
        elif name.startswith(_INEXACT_PEERS) and (is_16_bit or self.case.has_dropout):
            agreement.check_output(found[0], eager[0])
        elif exact:
            agreement.check_agreement(found, exact, eager, tolerance)
        else:
            tolerance = agreement.SAME_MASKS_TOLERANCE if is_16_bit else tolerance
            agreement.check_agreement(found, eager, None, tolerance)

    def time(self) -> None:
        frames = counters["frames"]["total"]
        calls = {name: step if step.leaves else step.forward for name, step in self.steps.items()}
        rounds, budget = (2, 0) if self.settings.quick else (self.case.rounds, None)
        samples = time_interleaved(calls, self.device, rounds, budget)
        medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
        for name, seconds in samples.items():
            self.row.add(name, seconds=medians[name], spread=spread(seconds))
            if name not in (EAGER, COPY):
                self.row.add(name, speed=medians[EAGER] / medians[name])
        if counters["frames"]["total"] != frames:
            raise RuntimeError("Dynamo compiled again while the steps were timed")

    def read_memory(self) -> None:
        for name, step in self.steps.items():
            if step.leaves:
                memory = footprint(step.forward, step.backward, self.device)
                self.row.add(name, kept=memory.kept / MIB, peak=memory.peak / MIB)

    def read_kernels(self) -> None:
        for name, step in self.steps.items() if self.device == "cuda" else ():
            launches = kernel_seconds(step)
            self.row.add(name, kernels=sum(launches), launches=len(launches))


def kernel_seconds(call: Callable[[], object]) -> list[float]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    events = profiler.profiler.kineto_results.events()
    on_gpu = (event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA)
    return [event.duration_ns() * 1e-9 for event in on_gpu]
