"""One training step of a model that returns its loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Step:
    model: nn.Module
    batch: dict[str, Tensor]
    autocast: bool

    @property
    def device(self) -> str:
        return next(self.model.parameters()).device.type

    def forward(self) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.autocast):
            return self.model(**self.batch).loss  # The logits go, as in a Trainer.

    def backward(self, loss: Tensor) -> Sequence[Tensor]:
        return torch.autograd.grad(loss, [p for p in self.model.parameters() if p.requires_grad])

    def __call__(self) -> list[Tensor]:
        torch.manual_seed(0)  # The same dropout masks for every contender.
        loss = self.forward()
        return [loss.detach(), *self.backward(loss)]
