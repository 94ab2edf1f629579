"""What a row of the tables runs, and how each contender runs it."""

import contextlib
import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import torch_postops as tp

Batch = dict[str, Tensor]
Patches = Callable[[], contextlib.AbstractContextManager[Any]]

CONTENDERS = {"eager": "eager", "postops": "ours", "inductor": "Inductor", "liger": "Liger-Kernel"}


@dataclass(frozen=True)
class Work:
    title: str
    # It takes the factor by which a dry run shrinks it. A module gives a tensor or has a `loss`.
    build: Callable[[int], tuple[nn.Module, Batch]]
    autocast: bool = True
    has_dropout: bool = False
    # These change a module in place, and return the patches under which it must run.
    to_liger: Callable[[nn.Module], Patches] | None = None
    by_hand: Callable[[nn.Module], Patches] | None = None  # in the place of `tp.compile`


@dataclass
class Step:
    module: nn.Module
    batch: Batch
    autocast: bool
    patches: Patches = contextlib.nullcontext
    _incoming: Tensor | None = field(default=None, init=False)

    @property
    def device(self) -> str:
        return self._leaves[0].device.type

    def __post_init__(self) -> None:
        self._leaves = [p for p in self.module.parameters() if p.requires_grad]

    def forward(self) -> Tensor:
        with self.patches(), torch.autocast(self.device, torch.bfloat16, enabled=self.autocast):
            result = self.module(**self.batch)
        return getattr(result, "loss", result)  # The logits go, as in a Trainer.

    def backward(self, result: Tensor) -> Sequence[Tensor]:
        if self._incoming is None:
            generator = torch.Generator(result.device).manual_seed(0)
            noise = torch.rand(result.shape, generator=generator, device=result.device)
            self._incoming = torch.empty_like(result).copy_(noise - 0.25 if noise.dim() else 1)
        return torch.autograd.grad(result, self._leaves, self._incoming, materialize_grads=True)

    def __call__(self) -> list[Tensor]:
        result = self.forward()
        return [result.detach(), *self.backward(result)]

    def seeded(self) -> list[Tensor]:
        torch.manual_seed(0)
        return self()

    def in_float32(self) -> "Step":
        wide = {name: t.float() if t.is_floating_point() else t for name, t in self.batch.items()}
        return Step(copy.deepcopy(self.module).float(), wide, autocast=False)


def step_of(contender: str, work: Work, original: nn.Module, batch: Batch) -> Step:
    """All contenders share the original's parameters."""
    module = copy.deepcopy(original, {id(p): p for p in original.parameters()})
    step = Step(module, batch, work.autocast)
    if contender == "postops" and work.by_hand:
        step.patches = work.by_hand(module)
    elif contender == "postops":
        tp.compile(module)
    elif contender == "inductor":
        module.compile(dynamic=False)
    elif contender == "liger" and work.to_liger:
        step.patches = work.to_liger(module)
    return step


def liger_for_transformers(model: nn.Module) -> Patches:
    """Liger-Kernel also replaces names in the model's file, which the other contenders share."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    model = model.get_base_model() if hasattr(model, "peft_config") else model
    names: Mapping[str, object] = vars(sys.modules[type(model).__module__])
    before = dict(names)
    with mock.patch.dict(names):
        _apply_liger_kernel_to_instance(model)
        replaced = {name: value for name, value in names.items() if value is not before.get(name)}
    return lambda: mock.patch.multiple(type(model).__module__, **replaced)
