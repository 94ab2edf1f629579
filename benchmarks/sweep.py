"""Looks for cliffs: speed over eager's on the shapes, layouts and steps that the table lacks."""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_postops as tp
from benchmarks import machine, tables
from benchmarks.inputs import K, M, parse_size, size_name
from benchmarks.measure import bind, check
from benchmarks.timing import time_interleaved
from benchmarks.works import SLOPE, Chain
from torch_postops import steps

SIZES = (4 * K, 24 * K, 256 * K, 4 * M)
# A loop over one tensor finds it in the cache, which a network's residuals and saved values do not.
COLD_SIZE = 256 * K
COLD_COPIES = 192


@dataclass(frozen=True)
class Row:
    name: str
    make: Callable[[int], list[Tensor]]  # The input and operands, for about that many elements.
    ours: Chain
    plain: Chain


def batch(size: int, *item: int) -> Tensor:
    return torch.randn(max(1, round(size / math.prod(item))), *item)


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def beside(x: Tensor, *shape: int) -> list[Tensor]:
    """`x`, and an operand of this shape, in which -1 stands for the batch."""
    return [x, torch.randn([len(x) if size == -1 else size for size in shape]).to(x.dtype)]


def positive(*shape: int) -> Tensor:
    return torch.rand(shape) + 0.25


def square(size: int) -> Tensor:
    return torch.randn(math.isqrt(size), math.isqrt(size))


LAYOUTS: dict[str, Callable[[int], list[Tensor]]] = {
    "planes of 2x2": lambda n: beside(batch(n, 512, 2, 2), 512, 1, 1),
    "planes of 3x3": lambda n: beside(batch(n, 64, 3, 3), 64, 1, 1),
    "planes of 14x14": lambda n: beside(batch(n, 20, 14, 14), 20, 1, 1),
    "rows of 2": lambda n: beside(batch(n, 2), 2),
    "rows of 4099": lambda n: beside(batch(n, 4099), 4099),
    "a value for each row of 3": lambda n: beside(batch(n, 3), -1, 1),
    "a value for each row of 50": lambda n: beside(batch(n, 50), -1, 1),
    "a gate for each image, NCHW": lambda n: beside(batch(n, 24, 7, 7), -1, 24, 1, 1),
    "a gate for each image, NHWC": lambda n: beside(
        channels_last(batch(n, 24, 7, 7)), -1, 24, 1, 1
    ),
    "a mask for each image, NCHW": lambda n: beside(batch(n, 24, 7, 7), -1, 1, 7, 7),
    "a mask for each image, NHWC": lambda n: beside(channels_last(batch(n, 24, 7, 7)), -1, 1, 7, 7),
    "NHWC beside NCHW": lambda n: beside(channels_last(batch(n, 16, 16, 16)), -1, 16, 16, 16),
    "a transposed operand": lambda n: [square(n), square(n).t()],
    "halves of rows of 16": lambda n: list(batch(2 * n, 16).chunk(2, -1)),
    "halves of rows of 600": lambda n: list(batch(2 * n, 600).chunk(2, -1)),
    "every second element": lambda n: beside(torch.randn(2 * n)[::2], 1),
    "an expanded input": lambda n: [torch.randn(64).expand(n // 64, 64), batch(n, 64)],
    "float64": lambda n: beside(batch(n, 16, 16, 16).double(), 16, 1, 1),
    "bfloat16, rows of 96": lambda n: beside(batch(n, 96).bfloat16(), 96),
    "float16, planes of 7x7": lambda n: beside(batch(n, 24, 7, 7).half(), 24, 1, 1),
}
ACTIVATIONS = (
    *("relu6", "leaky_relu", "elu", "hardswish", "hardsigmoid", "gelu", "silu", "mish"),
    *("softplus", "sigmoid", "tanh", "abs", "square", "sqrt", "exp", "log"),
)


def rows() -> Iterator[Row]:
    """Chains of two steps, the shortest that should win."""
    for name, make in LAYOUTS.items():
        yield Row(
            name,
            make,
            lambda x, other: tp.fused_postops(x, [steps.add(other), steps.leaky_relu(SLOPE)]),
            lambda x, other: F.leaky_relu(x + other, SLOPE),
        )
    for dtype in (torch.int8, torch.int64):
        yield Row(
            str(dtype).removeprefix("torch."),
            lambda n, dtype=dtype: beside(batch(n, 16, 16, 16).mul(9).to(dtype), 16, 1, 1),
            lambda x, other: tp.fused_postops(x, [steps.add(other), steps.relu()]),
            lambda x, other: F.relu(x + other),
        )
    for name in ACTIVATIONS:
        step, function = getattr(steps, name), getattr(F, name, None) or getattr(torch, name)
        draw = positive if name in ("sqrt", "log") else torch.randn
        yield Row(
            name,
            lambda n, draw=draw: [draw(n // 64, 64), draw(64)],
            lambda x, bias, step=step: tp.fused_postops(x, [steps.add(bias), step()]),
            lambda x, bias, function=function: function(x + bias),
        )


def in_turn(chain: Chain, mode: str, copies: list[list[Tensor]]) -> Callable[[], object]:
    calls = itertools.cycle([bind(chain, mode, inputs) for inputs in copies])
    return lambda: next(calls)()


def speed_cell(row: Row, mode: str, size: int, copy_count: int) -> str:
    torch.manual_seed(0)
    copies = [row.make(size) for _ in range(copy_count)]
    first = copies[0]
    if mode == "train":
        if not first[0].is_floating_point():
            return ""
        for inputs in copies:
            inputs.append(torch.randn_like(inputs[0]))
    result = bind(row.ours, mode, first)()
    if first[0].is_floating_point():
        check(result, bind(row.plain, mode, [t.double() for t in first])())
    else:
        torch.testing.assert_close(result, row.plain(*first))
    # Each has half of the copies, so that neither fetches the other's into the cache.
    halves = (copies[::2], copies[1::2] or copies)
    calls = {
        "ours": in_turn(row.ours, mode, halves[0]),
        "eager": in_turn(row.plain, mode, halves[1]),
    }
    seconds = time_interleaved(calls, "cpu", budget=0)
    if not tables.is_steady(*seconds.values()):
        return tables.WITHHELD
    ratio = tables.speedup(seconds["ours"], seconds["eager"])
    return f"{ratio:.1f}" + "!" * (ratio < 0.95)


def print_table(sizes: list[int], only: str) -> None:
    machine.warm_allocator()
    print(tables.machine_line(machine.describe("cpu")))
    loads = [*((size, 1) for size in sizes), (COLD_SIZE, COLD_COPIES)]
    columns = [(mode, *load) for mode in ("forward", "train") for load in loads]
    names = [f"{mode} {size_name(size)}" + " cold" * (copies > 1) for mode, size, copies in columns]
    print(
        tables.heading("Other shapes and steps, speed over eager's", ["case", *names]), flush=True
    )
    for row in rows():
        if only in row.name:
            cells = [speed_cell(row, *column) for column in columns]
            print(tables.row([row.name, *cells]), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--size", nargs="+", type=parse_size, default=SIZES)
    parser.add_argument("--case", default="", help="only the cases whose name has this in it")
    args = parser.parse_args()
    print_table(args.size, args.case)
