"""What a GPU would launch and move for a block, forward and backward. These are not timings.

The backend takes a GPU's decisions, and its CUDA kernels run on the simulated grid. ATen's kernels
are modelled, as [counting.py](../simulated_cuda/counting.py) describes. Bytes are for each element
of the input. The blocks run under bfloat16 autocast.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from benchmarks.harness import machine
from benchmarks.harness.agreement import check_agreement, gradient_tolerance
from benchmarks.harness.contest import Step
from benchmarks.harness.results import EAGER, OURS, Row
from benchmarks.harness.subject import Case, Settings, Subject
from benchmarks.models.blocks import BLOCKS, Block
from benchmarks.models.weights import randomize_gains_and_biases

if TYPE_CHECKING:
    from simulated_cuda.counting import Counts


def _step(module: nn.Module, call: Callable, x: Tensor, autocast: bool) -> Step:
    def forward() -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return call(x)

    return Step(forward, [x, *(p for p in module.parameters() if p.requires_grad)])


def _counted(step: Step) -> "Counts":
    from simulated_cuda.counting import counting  # This import looks for a CUDA toolkit.

    with counting() as counts:
        step.backward(step.forward())
    return counts


def count(block: Block) -> tuple["Counts", "Counts", int]:
    """Returns eager's counts, ours, and the elements of the block's input."""
    torch.manual_seed(0)
    module, x = block.build()
    randomize_gains_and_biases(module)
    x = x.requires_grad_().clone()  # Autocast would share its copies of a leaf, as of a weight.
    own = copy.deepcopy(module)
    with machine.using("simulated"):
        torch.compiler.reset()
        options = {"fast_dropout": block.fast_dropout}
        compiled = torch.compile(own, backend="postops", fullgraph=True, options=options)
        eager = _step(module, module, x, block.autocast)
        ours = _step(own, compiled, x, block.autocast)
        exact = _step(module, module, x.detach().float().requires_grad_(), autocast=False)
        actual, rounded = ours.seeded(), eager.seeded()
        if not block.fast_dropout:
            check_agreement(actual, exact.seeded(), rounded, gradient_tolerance(module))
        results = _counted(eager), _counted(ours), x.numel()
        torch.compiler.reset()
    return results


@dataclass(frozen=True, kw_only=True)
class Count(Case):
    block: Block

    def measure(self, settings: Settings, row: Row) -> None:
        eager, ours, elements = count(self.block)
        for name, counts in [(EAGER, eager), (OURS, ours)]:
            row.add(name, launches=counts.launches, bytes=counts.bytes / elements)


def cases(settings: Settings) -> list[Count]:
    return [Count(block.title, block=block) for block in BLOCKS.values()]


SUBJECT = Subject(__doc__, cases, devices=("cpu",))
