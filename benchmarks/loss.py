"""Times `tp.linear_cross_entropy` and reads its peak, beside eager."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_postops as tp
from benchmarks import machine, tables
from benchmarks.agreement import check_agreement
from benchmarks.allocations import footprint
from benchmarks.timing import time_interleaved
from torch_postops import steps

ROWS, FEATURES, CLASSES = 1536, 384, 49152
ROUNDS = 7
CAP = 30
QUARTER_MIB = ROWS * CLASSES / tables.MIB

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Work:
    title: str
    speedup: float | None = None
    most_mib: float | None = None
    rows: int = ROWS
    ignored: float = 0.0
    is_capped: bool = False
    is_frozen: bool = False
    trains: bool = True

    def eager(self, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        logits = F.linear(x, weight)
        return F.cross_entropy(torch.tanh(logits / CAP) * CAP if self.is_capped else logits, target)

    def ours(self, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        chain = [steps.div(CAP), steps.tanh(), steps.mul(CAP)] if self.is_capped else []
        return tp.linear_cross_entropy(x, weight, target, post_ops=chain)


WORKS = [
    Work("Training", 1.2, QUARTER_MIB),
    Work("85% of the targets ignored", 3.0, QUARTER_MIB, ignored=0.85),
    Work("A soft cap on the logits", is_capped=True),
    Work("A frozen weight", is_frozen=True),
    Work("Without gradients", trains=False),
]


class Step:
    def __init__(self, work: Work, device: str) -> None:
        torch.manual_seed(0)
        with torch.device(device):
            x = torch.randn(work.rows, FEATURES, requires_grad=work.trains)
            weight = torch.randn(CLASSES, FEATURES) / FEATURES**0.5
            weight.requires_grad_(work.trains and not work.is_frozen)
            target = torch.randint(CLASSES, (work.rows,))
            target = target.masked_fill(torch.rand(work.rows) < work.ignored, -100)
        self._arguments, self._device = (x, weight, target), device
        self._leaves = [tensor for tensor in (x, weight) if tensor.requires_grad]

    def _gradients(self, loss: Tensor) -> Sequence[Tensor]:
        # As under gradient accumulation, so that backward has to scale them.
        return torch.autograd.grad(loss / 2, self._leaves) if self._leaves else []

    def __call__(self, function: Loss) -> list[Tensor]:
        loss = function(*self._arguments)
        return [loss.detach(), *self._gradients(loss)]

    def mib_beyond_gradients(self, function: Loss) -> float:
        peak = footprint(lambda: function(*self._arguments), self._gradients, self._device).peak
        return (peak - sum(leaf.nbytes for leaf in self._leaves)) / tables.MIB


def row_of(work: Work, device: str, score: tables.Score) -> list[str]:
    step, functions = Step(work, device), {"eager": work.eager, "ours": work.ours}
    check_agreement(step(work.ours), step(work.eager))
    calls = {name: partial(step, function) for name, function in functions.items()}
    seconds = time_interleaved(calls, device, ROUNDS)
    mib = {name: step.mib_beyond_gradients(function) for name, function in functions.items()}
    cells = [work.title, f"{mib['eager']:.0f}", score.cell(mib["ours"], work.most_mib, ".0f", True)]
    cells += [tables.time_cell(seconds[name], 1e-3) for name in ("eager", "ours")]
    return [*cells, score.speed_cell(seconds["ours"], seconds["eager"], work.speedup)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loss", description=__doc__)
    machine.add_device_options(parser)
    args = parser.parse_args()
    device, rows = machine.use(args.device), ROWS * args.scale
    machine.warm_allocator()
    print(tables.machine_line(machine.describe(args.device)))
    columns = ["work", "MiB: eager", "MiB: ours", "ms: eager", "ms: ours", "x"]
    title = f"{rows:,} rows of {FEATURES} features, and {CLASSES:,} classes, float32"
    print(tables.heading(title, columns), flush=True)
    score = tables.Score()
    for work in WORKS:
        work = replace(work, rows=rows)
        if args.device != "cpu":  # A GPU multiplies the ignored rows too, in larger chunks.
            work = replace(work, speedup=work.speedup and 1.0, most_mib=None)
        print(tables.row(row_of(work, device, score)), flush=True)
    tall = Work("Ten times the rows", rows=10 * rows)
    most = QUARTER_MIB if args.device == "cpu" else None
    peak = score.cell(Step(tall, device).mib_beyond_gradients(tall.ours), most, ".0f", at_most=True)
    print(tables.row([tall.title, "", peak, *[""] * 3]))
    print(score.summary())


if __name__ == "__main__":
    main()
