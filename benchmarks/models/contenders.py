"""Each way to run a model, and how long it takes to give its first result.

Nothing here imports torch_postops, so that its import counts in its own first result.
"""

import contextlib
import time
from collections.abc import Callable

import torch
from torch import nn
from torch._dynamo.utils import counters

from benchmarks.models.networks import NETWORKS, Forward

# Dynamo's "eager" backend runs the captured graph as it is.
BACKENDS = {"postops": "postops", "control": "eager", "inductor": "inductor"}


def prepare(contender: str, model: nn.Module, forward: Forward) -> Callable:
    """The model as `contender` runs it, compiled by one call in the present grad mode."""
    if contender == "eager":
        return model
    # With fullgraph, a graph break or the recompile limit raises instead of running eagerly.
    compiled = torch.compile(model, backend=BACKENDS[contender], fullgraph=True, dynamic=False)
    graphs = counters["stats"]["unique_graphs"]
    with _freezing() if contender == "inductor" else contextlib.nullcontext():
        forward(compiled)
    if counters["stats"]["unique_graphs"] == graphs:
        raise RuntimeError(f"Dynamo compiled no graph for {contender}")
    return compiled


@torch.no_grad()
def first_result_seconds(name: str, contender: str) -> float:
    """From `torch.compile` to the first output. Means something only in a fresh process."""
    model, forward = NETWORKS[name].build()
    start = time.perf_counter()
    prepare(contender, model, forward)
    return time.perf_counter() - start


def _freezing() -> contextlib.AbstractContextManager:
    from torch._inductor import config

    # Dynamo reads this setting too, and does not see torch.compile's `options`.
    return config.patch(freezing=True)
