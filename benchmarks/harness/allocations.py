"""The memory that a training step takes, read from PyTorch's allocator.

Saved-tensor hooks would miss whatever a backend holds by other means, and would change what it
chooses to keep.
"""

import gc
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile, record_function

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs every start and stop.

_BACKWARD = "benchmarks::backward"


@dataclass(frozen=True)
class Footprint:
    """In bytes, less what was live before the step."""

    kept: int  # Live between forward and backward.
    peak: int


def footprint(
    forward: Callable[[], Tensor], backward: Callable[[Tensor], object], device: str = "cpu"
) -> Footprint:
    if device == "cuda":
        return _on_gpu(forward, backward)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss = forward()
        with record_function(_BACKWARD):
            backward(loss)
        # The profiler would remember a block that outlives it, and count its address next time.
        del loss
    # The raw events, since `profiler.events()` adds up each operator's and so hides the peak.
    events = profiler.profiler.kineto_results.events()
    (turn,) = (event.start_ns() for event in events if event.name() == _BACKWARD)
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return Footprint(
        kept=sum(size for time, size in changes if time < turn),
        peak=max(itertools.accumulate((size for _, size in changes), initial=0)),
    )


def _on_gpu(forward: Callable[[], Tensor], backward: Callable[[Tensor], object]) -> Footprint:
    def requested(figure: str) -> int:
        """Unlike the allocated bytes, these do not depend on which blocks the allocator had."""
        return torch.cuda.memory_stats()[f"requested_bytes.all.{figure}"]

    gc.collect()  # Older garbage that is freed during the step would count in its favour.
    torch.cuda.reset_peak_memory_stats()
    before = requested("current")
    loss = forward()
    kept = requested("current")
    backward(loss)
    return Footprint(kept - before, requested("peak") - before)
