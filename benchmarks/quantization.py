"""Times the chains that quantise or change the dtype, beside eager."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import torch_postops as tp
from benchmarks import machine, tables
from benchmarks.measure import bind
from benchmarks.timing import Call, time_interleaved
from torch_postops import steps

ROUNDS = 9
SCALE, ZERO_POINT = 2**-4, -20
Row = tuple[str, float | None, Call, Call]  # its title, its target, ours and eager's


def fake_quantize(x: Tensor) -> Tensor:
    return tp.fused_postops(x, [steps.relu(), steps.fake_quantize(SCALE, ZERO_POINT, -128, 127)])


def plain_fake_quantize(x: Tensor) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(x.relu(), SCALE, ZERO_POINT, -128, 127)


def requantize(sums: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    chain = [steps.dequantize(scale), steps.add(bias), steps.relu()]
    return tp.fused_postops(sums, [*chain, steps.quantize(SCALE, ZERO_POINT)])


def plain_requantize(sums: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    levels = ((sums * scale + bias).relu() * (1 / SCALE)).round() + ZERO_POINT
    return levels.clamp(-128, 127).to(torch.int8)


def residual(product: Tensor, stream: Tensor) -> Tensor:
    return tp.fused_postops(product, [steps.add(stream), steps.to(torch.float32)])


def rows(shape: tuple[int, int]) -> Iterator[Row]:
    x, stream, grad = torch.randn(3, *shape)
    pair = (bind(chain, "train", [x, grad]) for chain in (fake_quantize, plain_fake_quantize))
    yield "ReLU, fake_quantize; forward and backward", 5.0, *pair
    tensors = (x * 3e4).int(), torch.rand(shape[1]) * 1e-4, torch.randn(shape[1])
    pair = (partial(chain, *tensors) for chain in (requantize, plain_requantize))
    yield "dequantize, bias, ReLU, quantize; int32 to int8", 3.0, *pair
    pair = (bind(chain, "train", [x.bfloat16(), stream, grad]) for chain in (residual, torch.add))
    yield "bfloat16 plus a float32 residual; forward and backward", None, *pair


def main() -> None:
    machine.warm_allocator()
    print(tables.machine_line(machine.describe("cpu")))
    columns = ["work", "shape", "ours, µs", "eager, µs", "speed over eager's"]
    print(tables.heading("Quantisation and casts", columns), flush=True)
    score = tables.Score()
    for shape in [(512, 512), (1024, 1024), (4096, 2048)]:
        for title, target, ours, eager in rows(shape):
            torch.testing.assert_close(ours(), eager(), rtol=0, atol=0)
            seconds = time_interleaved({"ours": ours, "eager": eager}, "cpu", ROUNDS)
            cells = [title, " x ".join(map(str, shape))]
            cells += [tables.time_cell(samples, 1e-6) for samples in seconds.values()]
            print(tables.row([*cells, score.speed_cell(*seconds.values(), target)]), flush=True)
    print(score.summary())


if __name__ == "__main__":
    main()
