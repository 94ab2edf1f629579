"""Shows how the residual chain's time and memory grow with the size, with and without `out=`."""

from functools import partial

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import report
from benchmarks.inputs import M, make_inputs, size_name
from benchmarks.timing import Call, medians
from benchmarks.works import WORKS, residual

SIZES = (32 * M, 320 * M)


def allocated_bytes(call: Call) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())


def main() -> None:
    columns = ["size", "ns an element", "allocated / input", "with `out=`: ns", "allocated / input"]
    print(report.heading("Growth of the residual chain, default allocator", columns))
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
        for name, seconds in medians(calls).items():
            memory = allocated_bytes(calls[name]) / x.nbytes
            cells += [f"{seconds / x.numel() * 1e9:.2f}", f"{memory:.2f}"]
        print(report.row(cells), flush=True)


def last_images(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor[-1:] if tensor.dim() == 4 else tensor for tensor in inputs]


if __name__ == "__main__":
    main()
