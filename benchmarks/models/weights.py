"""Random weights that behave like trained ones."""

import torch
from torch import nn

from benchmarks.harness.modules import Batch, Build


def randomize_gains_and_biases(model: nn.Module) -> None:
    """They start at one and zero, where a contender that lost one would pass the check."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
        elif parameter.dim() == 1:
            nn.init.uniform_(parameter, 0.5, 1.5)


@torch.no_grad()
def as_if_trained(build: Build, shrink: int) -> tuple[nn.Module, Batch]:
    """Randomises the gains and biases, and gives each batch norm the statistics of its input."""
    model, batch = build(shrink)
    randomize_gains_and_biases(model.eval())
    norms = {m: m.momentum for m in model.modules() if isinstance(m, nn.BatchNorm2d)}
    for norm in norms:
        norm.train().momentum = 1.0
    model(**batch)
    for norm, momentum in norms.items():
        norm.momentum = momentum
    return model, batch
