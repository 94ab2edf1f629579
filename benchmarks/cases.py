"""Which rows the tables have, and which peers each row is timed against."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from benchmarks.inputs import DTYPES, LAYOUTS, K, M
from benchmarks.works import WORKS

SIZES = {"cpu": (K, 64 * K, M, 32 * M), "cuda": (K, 64 * K, M, 16 * M, 256 * M)}

# "compiled" is our chain inside torch.compile; "add" and "copy" are what the memory system allows.
NEED_INDUCTOR = ("inductor", "compiled")

_MAIN_LAYOUTS = ("nchw", "rows")
_BROADCASTING = ("residual", "stylegan", "train")
# Each compilation takes seconds, and each row of 32M too, so a few works stand for the rest.
_TYPICAL = ("residual", "gelu_tanh", "train")
# Sums whose operand repeats only once or twice, for which CUDA threads are placed differently.
_LONG_PERIODS = {
    "train": ("batch1", "batch2"),
    "train_gate": ("nchw", "nchw7", "nhwc"),
    "train_modulation": ("tokens",),
}


@dataclass(frozen=True)
class Case:
    device: str
    work: str
    size: int
    dtype: str
    layout: str
    allocator: str = "default"
    peers: tuple[str, ...] = ()

    @property
    def mode(self) -> str:
        return WORKS[self.work].mode

    def without(self, *peers: str) -> "Case":
        return replace(self, peers=tuple(peer for peer in self.peers if peer not in peers))


def grid(device: str, sizes: Sequence[int]) -> Iterator[Case]:
    """Every combination, with every peer that can run it."""
    # A warm allocator cannot be undone, so those rows come last.
    allocators = ("default", "warm") if device == "cpu" else ("default",)
    for allocator, size, work, dtype in itertools.product(allocators, sizes, WORKS, DTYPES):
        if work == "penalty" and dtype != "float32":
            continue  # Eager rounds before it clamps, and so computes another gradient.
        for layout in LAYOUTS[WORKS[work].input]:
            yield Case(device, work, size, dtype, layout, allocator, _peers(device, work, size))


def table(device: str) -> Iterator[Case]:
    """The published rows: the part of the grid that runs in a few minutes."""
    for case in grid(device, SIZES[device]):
        if device == "cpu" and _in_cpu_table(case):
            yield case.without(*_skipped_on_cpu(case))
        elif device == "cuda" and _in_gpu_table(case):
            yield case.without(*_skipped_on_gpu(case))


def _peers(device: str, work: str, size: int) -> tuple[str, ...]:
    mode = WORKS[work].mode
    if mode == "out":
        return ("add",)
    if mode == "penalty":
        return ("eager",)  # Inductor has no double backward.
    if device == "cpu":
        return ("eager", "inductor", "compiled")
    # A smaller copy measures the launch or the cache, not the memory.
    return ("eager", "inductor", "copy") if size >= 16 * M else ("eager", "inductor")


def _has_long_period(case: Case) -> bool:
    return case.work in ("train_gate", "train_modulation") or case.layout in ("batch1", "batch2")


def _in_cpu_table(case: Case) -> bool:
    # Under the default allocator, large rows would time page faults.
    if case.allocator != "warm" or _has_long_period(case):
        return False
    main_layout = case.layout in _MAIN_LAYOUTS
    if case.work == "residual_out":
        return case.size == 32 * M and case.dtype == "float32"
    if case.size == 32 * M:
        return case.work in ("relu", *_TYPICAL) and main_layout and case.dtype == "float32"
    if case.dtype != "float32":
        return case.work == "residual" and main_layout
    if main_layout:
        return case.work != "penalty" or case.size >= M
    return case.work in _BROADCASTING and case.size > K


def _skipped_on_cpu(case: Case) -> tuple[str, ...]:
    main = case.layout in _MAIN_LAYOUTS and case.dtype == "float32"
    if case.size == M and main:
        return ()
    with_inductor = case.work == "residual" if case.size == M else main and case.work in _TYPICAL
    return ("compiled",) if with_inductor else NEED_INDUCTOR


def _in_gpu_table(case: Case) -> bool:
    if case.dtype == "float16":
        return False
    if _has_long_period(case):
        return case.size == 256 * M and case.layout in _LONG_PERIODS.get(case.work, ())
    if case.work in ("gelu_tanh", "train_gelu", "swiglu"):
        return case.size == 256 * M
    if case.work in _BROADCASTING:
        return case.layout == "nchw" or case.size == 256 * M
    return case.work in ("relu", "leaky_relu") and case.layout == "nchw"


def _skipped_on_gpu(case: Case) -> tuple[str, ...]:
    if _has_long_period(case):
        return () if case.dtype == "bfloat16" else ("inductor",)
    smallest = 16 * M if case.work == "train" else 256 * M
    return (
        () if case.size >= smallest and case.layout in ("nchw", "nhwc", "rows") else ("inductor",)
    )
