"""Interleaved timing, so that drift in the machine's speed falls on every contender alike."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]

BATCH_SECONDS = 0.008
BUDGET_SECONDS = {"cpu": 0.15, "cuda": 0.06}  # For each contender, once it has its rounds.


def time_interleaved(
    calls: Mapping[str, Call],
    device: str,
    min_rounds: int,
    budget: float | None = None,
    is_long: bool = False,
) -> dict[str, list[float]]:
    """Seconds per call for each contender: one sample, a batch of calls, in each round.

    A call that `is_long` is a batch by itself, and the caller has warmed it up.
    """
    names = list(calls)
    samples: dict[str, list[float]] = {name: [] for name in names}
    budget = BUDGET_SECONDS[device] if budget is None else budget
    gc.disable()
    try:
        counts = {name: 1 if is_long else _batch_size(calls[name], device) for name in names}
        deadline = time.perf_counter() + budget * len(names)
        rounds = 0
        while rounds < min_rounds or time.perf_counter() < deadline:
            # Reversing changes whose leftovers each contender finds in the cache and the heap.
            for name in reversed(names) if rounds % 2 else names:
                samples[name].append(_time_batch(calls[name], counts[name], device))
            rounds += 1
    finally:
        gc.enable()
    return samples


def spread(samples: Sequence[float]) -> float:
    """Half the interquartile range, as a fraction of the median."""
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return (high - low) / 2 / median


def _batch_size(call: Call, device: str) -> int:
    """How many calls fill a batch. Finding out also warms the call up."""
    count = 1
    while (seconds := _time_batch(call, count, device)) * count < BATCH_SECONDS / 4:
        count *= 4
    return math.ceil(BATCH_SECONDS / seconds)


def _time_batch(call: Call, count: int, device: str) -> float:
    # Launches run back to back, so this gives the slower of the host's work and the GPU's.
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    _synchronize(device)
    return (time.perf_counter() - start) / count


def _synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()
