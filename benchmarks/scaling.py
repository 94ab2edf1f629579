"""Shows how the residual chain's time and memory grow with the size, with and without `out=`."""

from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import machine, tables
from benchmarks.inputs import M, make_inputs, size_name
from benchmarks.timing import Call, time_interleaved
from benchmarks.works import WORKS, residual

SIZES = (32 * M, 320 * M)


def allocated_bytes(call: Call) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())


def main() -> None:
    print(tables.machine_line(machine.describe("cpu")))
    columns = ["size", "allocated / input", "the same with `out=`", "ns an element with `out=`"]
    print(tables.heading("Growth of the residual chain", columns))
    for size in SIZES:
        inputs = make_inputs(WORKS["residual"], size, "float32", "nchw", "cpu")
        x = inputs[0]
        calls = {
            "fresh": partial(residual, *inputs),
            "out": partial(residual, *inputs, out=torch.empty_like(x)),
        }
        if not torch.equal(calls["fresh"]()[-1], WORKS["residual"].plain(*last_images(inputs))[0]):
            raise AssertionError(f"the last image of {size_name(size)} elements is wrong")
        cells = [size_name(size)]
        cells += [f"{allocated_bytes(call) / x.nbytes:.2f}" for call in calls.values()]
        # A fresh output of this size would time page faults.
        samples = time_interleaved({"out": calls["out"]}, "cpu")["out"]
        cells.append(tables.time_cell(samples, 1e-9 * x.numel()))
        print(tables.row(cells), flush=True)


def last_images(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor[-1:] if tensor.dim() == 4 else tensor for tensor in inputs]


if __name__ == "__main__":
    main()
