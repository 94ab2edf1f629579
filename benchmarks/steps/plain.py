"""Checks, measures and times a step of three plain PyTorch models under bfloat16 autocast."""

import argparse
import copy
import sys
import time
import traceback

import torch

import torch_postops as tp
from benchmarks import machine, tables
from benchmarks.agreement import check_agreement, exact_convolutions
from benchmarks.allocations import footprint
from benchmarks.models.measure import gradient_tolerance
from benchmarks.steps.plain_models import MODELS
from benchmarks.steps.step import Step
from benchmarks.timing import time_interleaved

COLUMNS = ["model", "first step, s", "kept, MiB: eager", "ours", "peak, MiB: eager", "ours"]
SPEEDUPS = {"Llama": 1.2}


def row_of(name: str, device: str, is_tiny: bool, score: tables.Score) -> list[str]:
    torch.manual_seed(0)
    with torch.device(device):
        model, batch = MODELS[name](is_tiny)
    compiled = tp.compile(copy.deepcopy(model))
    steps = {
        "eager": Step(model, batch, autocast=True),
        "ours": Step(compiled, batch, autocast=True),
    }
    start = time.perf_counter()
    actual = steps["ours"]()
    cells = [name, f"{time.perf_counter() - start:.1f}"]
    with exact_convolutions():
        expected = Step(model, batch, autocast=False)()
    check_agreement(actual, expected, steps["eager"](), gradient_tolerance(model))
    del actual, expected
    memory = [footprint(step.forward, step.backward, device) for step in steps.values()]
    sizes = [*(each.kept for each in memory), *(each.peak for each in memory)]
    cells += [f"{size / tables.MIB:.1f}" for size in sizes]
    seconds = time_interleaved(steps, device, min_rounds=2 if is_tiny else 15)
    cells += [tables.time_cell(samples, 1e-3) for samples in seconds.values()]
    return [*cells, score.speed_cell(seconds["ours"], seconds["eager"], SPEEDUPS.get(name, 1.0))]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps.plain", description=__doc__)
    machine.add_device_options(parser, scales=False)
    args = parser.parse_args()
    device, is_tiny = machine.use(args.device), args.device != "cuda"
    print(tables.machine_line(machine.describe(args.device)))
    title = "One step under bfloat16 autocast" + (", of tiny models" if is_tiny else "")
    print(tables.heading(title, [*COLUMNS, "ms: eager", "ours", "x"]), flush=True)
    score, has_failed = tables.Score(), False
    for name in MODELS:
        try:
            print(tables.row(row_of(name, device, is_tiny, score)), flush=True)
        except Exception:  # One broken model should not cost the others' rows.
            traceback.print_exc()
            has_failed = True
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
