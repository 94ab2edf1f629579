"""The ways to compile a model."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch._dynamo.utils import counters


@contextlib.contextmanager
def compiling(contender: str, model: nn.Module) -> Iterator[Callable]:
    """The model under that backend. Its first step, which compiles it, belongs in the block."""
    graphs = counters["stats"]["unique_graphs"]
    with _settings(contender, model.training):
        # With fullgraph, a graph break or the recompile limit raises instead of running eagerly.
        yield torch.compile(model, backend=contender, fullgraph=True, dynamic=False)
    if counters["stats"]["unique_graphs"] == graphs:
        raise RuntimeError(f"Dynamo compiled no graph for {contender}")


def _settings(contender: str, training: bool) -> contextlib.AbstractContextManager:
    if contender != "inductor":
        return contextlib.nullcontext()
    from torch._inductor import config

    # Dynamo reads `freezing` too, and does not see torch.compile's `options`.
    # Without `fallback_random`, Inductor draws other dropout masks and cannot be checked.
    return config.patch(fallback_random=True) if training else config.patch(freezing=True)
