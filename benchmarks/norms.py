"""Times normalisations and dropout with their chains, forward and backward, beside eager."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_postops as tp
from benchmarks import machine, tables
from benchmarks.agreement import check_agreement
from benchmarks.inputs import noise_like
from benchmarks.measure import bind
from benchmarks.timing import time_interleaved
from benchmarks.works import Chain
from torch_postops import steps

Shape = tuple[int, ...]

# Early, middle and late layers of image classifiers; of diffusion U-Nets; and of transformers.
FEATURE_MAPS = ((8, 32, 112, 112), (8, 128, 28, 28), (16, 512, 7, 7))
LATENTS = ((2, 128, 64, 64), (4, 320, 32, 32), (4, 640, 16, 16))
TOKENS = ((8, 128, 384), (4, 256, 768), (1, 1024, 4096))

GROUPS = 32
DROPOUT = 0.1
ROUNDS = 9


@dataclass(frozen=True)
class Pair:
    inputs: list[Tensor]
    ours: Chain
    plain: Chain


@dataclass(frozen=True)
class Row:
    name: str
    make: Callable[[Shape], Pair]
    shapes: Sequence[Shape]
    target: float
    # For a random chain: what `ours` must equal, given the input's gradient that it gave.
    reference: Callable[[Tensor], Chain] | None = None


def with_gain_and_bias(shape: Shape, dim: int, channels_last: bool = False) -> list[Tensor]:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = noise_like(torch.empty(shape, memory_format=layout)) * 2 + 1
    return [x, torch.rand(shape[dim]) + 0.5, torch.randn(shape[dim])]


def batch_norm(activation: str, channels_last: bool, shape: Shape) -> Pair:
    step, function = getattr(steps, activation), getattr(F, activation)
    running = torch.zeros(shape[1]), torch.ones(shape[1])
    return Pair(
        with_gain_and_bias(shape, 1, channels_last),
        lambda x, w, b: tp.batch_norm(x, *running, w, b, training=True, post_ops=[step()]),
        lambda x, w, b: function(F.batch_norm(x, *running, w, b, training=True)),
    )


def group_norm(channels_last: bool, shape: Shape) -> Pair:
    return Pair(
        with_gain_and_bias(shape, 1, channels_last),
        lambda x, w, b: tp.group_norm(x, GROUPS, w, b, post_ops=[steps.silu()]),
        lambda x, w, b: F.silu(F.group_norm(x, GROUPS, w, b)),
    )


def rms_norm(shape: Shape) -> Pair:
    return Pair(
        with_gain_and_bias(shape, -1)[:2],
        lambda x, w: tp.rms_norm(x, w.shape, w),
        lambda x, w: F.rms_norm(x, w.shape, w),
    )


def layer_norm(shape: Shape) -> Pair:
    return Pair(
        with_gain_and_bias(shape, -1),
        lambda x, w, b: tp.layer_norm(x, w.shape, w, b),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    )


def dropout_add(shape: Shape) -> Pair:
    return Pair(
        [torch.randn(shape), torch.randn(shape)],
        lambda x, skip: tp.fused_postops(x, [steps.dropout(DROPOUT), steps.add(skip)]),
        lambda x, skip: F.dropout(x, DROPOUT) + skip,
    )


def dropout_add_with_mask_of(gradient: Tensor) -> Chain:
    """Our masks are not eager's, so the check reads the mask from the gradient."""
    mask = gradient != 0
    if abs((dropped := 1 - mask.float().mean().item()) - DROPOUT) > 0.01:
        raise AssertionError(f"dropout({DROPOUT}) dropped {dropped:.3f} of the elements")
    return lambda x, skip: x * mask / (1 - DROPOUT) + skip


def rows() -> Iterator[Row]:
    for layout, last in (("channels-last", True), ("NCHW", False)):
        for activation in ("ReLU", "SiLU"):
            make = partial(batch_norm, activation.lower(), last)
            yield Row(f"batch norm, {activation}; {layout}", make, FEATURE_MAPS, 1.5 if last else 2)
        make = partial(group_norm, last)
        yield Row(f"group norm, SiLU; {layout}", make, LATENTS, 2.0 if last else 1.2)
    yield Row("RMS norm", rms_norm, TOKENS, 3.0)
    yield Row("layer norm", layer_norm, TOKENS, 1.0)
    yield Row("dropout, add", dropout_add, TOKENS, 6.0, dropout_add_with_mask_of)


def measure(row: Row, shape: Shape, device: str) -> dict[str, list[float]]:
    torch.manual_seed(0)
    with torch.device(device):
        pair = row.make(shape)
    inputs = [*pair.inputs, noise_like(pair.inputs[0])]  # Last, the gradient that arrives.
    calls = {"ours": bind(pair.ours, "train", inputs), "eager": bind(pair.plain, "train", inputs)}
    actual = calls["ours"]()
    reference = row.reference(actual[1]) if row.reference else pair.plain
    check_agreement(actual, bind(reference, "train", inputs)())
    return time_interleaved(calls, device, min_rounds=ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.norms", description=__doc__)
    machine.add_device_options(parser)
    args = parser.parse_args()
    device = machine.use(args.device)
    machine.warm_allocator()
    print(tables.machine_line(machine.describe(args.device)))
    columns = ["work", "shape", "ours, ms", "eager, ms", "speed over eager's"]
    print(tables.heading("Forward and backward, float32", columns), flush=True)
    score = tables.Score()
    for row in rows():
        target = row.target if args.device == "cpu" else 1.0
        for batch, *rest in row.shapes:
            shape = batch * args.scale, *rest
            seconds = measure(row, shape, device)
            cells = [row.name, " x ".join(map(str, shape))]
            cells += [tables.time_cell(seconds[name], 1e-3) for name in ("ours", "eager")]
            cells.append(score.speed_cell(seconds["ours"], seconds["eager"], target))
            print(tables.row(cells), flush=True)
    print(score.summary())


if __name__ == "__main__":
    main()
