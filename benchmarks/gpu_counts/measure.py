"""One block, forward and backward: checked against eager, and then counted."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import simulated_cuda
from benchmarks.agreement import check_agreement
from benchmarks.allocations import footprint
from benchmarks.gpu_counts.blocks import Block
from benchmarks.models.measure import gradient_tolerance
from benchmarks.models.networks import randomize_gains_and_biases
from simulated_cuda.counting import Counts, counting


@dataclass(frozen=True)
class Counted:
    counts: Counts
    kept_bytes: int


class Step:
    def __init__(self, module: nn.Module, call: Callable, x: Tensor, autocast: bool) -> None:
        self._call, self._x, self._autocast = call, x, autocast
        self._leaves = [x, *(p for p in module.parameters() if p.requires_grad)]
        self._incoming: Tensor | None = None

    def forward(self) -> Tensor:
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=self._autocast):
            return self._call(self._x)

    def backward(self, y: Tensor) -> tuple[Tensor, ...]:
        if self._incoming is None:
            noise = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
            self._incoming = torch.empty_like(y).copy_(noise)
        return torch.autograd.grad(y, self._leaves, self._incoming)

    def __call__(self) -> list[Tensor]:
        y = self.forward()
        return [y.detach(), *self.backward(y)]

    def counted(self) -> Counted:
        with counting() as counts:
            self.backward(self.forward())
        return Counted(counts, footprint(self.forward, self.backward).kept)


def count(block: Block) -> tuple[Counted, Counted, int]:
    """Eager's, ours, and the elements of the block's input."""
    torch.manual_seed(0)
    module, x = block.build()
    randomize_gains_and_biases(module)
    x = x.requires_grad_().clone()  # Autocast would share its copies of a leaf, as of a weight.
    own = copy.deepcopy(module)
    with simulated_cuda.gpu():
        torch.compiler.reset()
        options = {"fast_dropout": block.fast_dropout}
        compiled = torch.compile(own, backend="postops", fullgraph=True, options=options)
        eager = Step(module, module, x, block.autocast)
        ours = Step(own, compiled, x, block.autocast)
        exact = Step(module, module, x.detach().float().requires_grad_(), autocast=False)
        actual, rounded = ours(), eager()
        if not block.fast_dropout:
            check_agreement(actual, exact(), rounded, gradient_tolerance(module))
        results = eager.counted(), ours.counted(), x.numel()
        torch.compiler.reset()
    return results
