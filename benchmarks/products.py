"""Times `tp.linear` and `tp.conv2d` beside eager, oneDNN's post-ops and the processor's limits."""

import argparse
import statistics
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_postops as tp
from benchmarks import limits, machine, tables
from benchmarks.agreement import check_agreement
from benchmarks.measure import bind
from benchmarks.timing import Call, time_interleaved
from torch_postops import steps

_onednn = torch.ops.mkldnn
ROUNDS = 9
FLOOR = 0.97  # of eager's speed, for any product


@dataclass(frozen=True)
class Layer:
    """With a bias and ReLU6. A linear layer has no `side`, and `batch` rows."""

    batch: int
    inputs: int
    outputs: int
    side: int = 0
    kernel: int = 1
    stride: int = 1
    is_depthwise: bool = False
    channels_last: bool = True
    dtype: torch.dtype = torch.float32

    @property
    def is_matrix_product(self) -> bool:
        """One that the targets against oneDNN are for."""
        rows = self.batch * max(self.side // self.stride, 1) ** 2
        return self.kernel == 1 and self.dtype == torch.float32 and rows >= 32

    @property
    def title(self) -> str:
        dtype = "" if self.dtype == torch.float32 else f", {str(self.dtype)[6:]}"
        if not self.side:
            return f"linear {self.inputs} to {self.outputs}, {self.batch} rows{dtype}"
        channels = (
            f"depthwise {self.inputs}" if self.is_depthwise else f"{self.inputs} to {self.outputs}"
        )
        return (
            f"{self.kernel}x{self.kernel}{'' if self.stride == 1 else f' stride {self.stride}'}, "
            f"{channels}, {self.batch} x {self.side} x {self.side}"
            f"{'' if self.channels_last else ', NCHW'}{dtype}"
        )

    def tensors(self) -> list[Tensor]:
        fan_in = 1 if self.is_depthwise else self.inputs
        x = torch.randn(self.batch, self.inputs, *[self.side] * 2 * bool(self.side))
        weight = torch.randn(self.outputs, fan_in, *[self.kernel] * 2 * bool(self.side))
        weight /= self.kernel * fan_in**0.5
        if self.side and self.channels_last:
            x, weight = (t.to(memory_format=torch.channels_last) for t in (x, weight))
        return [t.to(self.dtype) for t in (x, weight, torch.randn(self.outputs))]

    def options(self) -> tuple[int, ...]:
        groups = self.inputs if self.is_depthwise else 1
        return (self.stride, self.kernel // 2, 1, groups) if self.side else ()

    def chains(self) -> dict[str, Call]:
        ours, eagers = (tp.conv2d, F.conv2d) if self.side else (tp.linear, F.linear)
        options = self.options()
        return {
            "ours": lambda *tensors: ours(*tensors, *options, post_ops=[steps.relu6()]),
            "eager": lambda *tensors: F.relu6(eagers(*tensors, *options)),
        }

    def by_onednn(self, x: Tensor, weight: Tensor, bias: Tensor) -> dict[str, Call]:
        tail = ("hardtanh", [0.0, 6.0], "")
        if not self.side:
            packed, fused = (
                _onednn._reorder_linear_weight(weight, self.batch),
                _onednn._linear_pointwise,
            )
        else:
            stride, padding, dilation, groups = self.options()
            geometry = ([padding] * 2, [stride] * 2, [dilation] * 2, groups)
            packed = _onednn._reorder_convolution_weight(weight, *geometry, x.shape)
            fused, tail = _onednn._convolution_pointwise, (*geometry, *tail)
        weights = {"oneDNN": weight, "packed": packed}
        return {name: partial(fused, x, w, bias, *tail) for name, w in weights.items()}

    def targets(self) -> tuple[float, float]:
        """Over eager's speed: forward, and forward and backward."""
        if self.is_depthwise and self.dtype == torch.float32:
            return 1.15, 1.4 if self.kernel == 3 else 3.0
        return FLOOR, 1.2 if self.is_matrix_product and (self.side or self.batch >= 128) else FLOOR


def depthwise(batch: int, channels: int, side: int, kernel: int, **options: object) -> Layer:
    return Layer(batch, channels, channels, side, kernel, is_depthwise=True, **options)


LAYERS = [
    Layer(32, 768, 768),
    Layer(128, 384, 1536),
    Layer(512, 768, 3072),
    Layer(4096, 128, 512),
    Layer(20000, 24, 144),
    Layer(8, 16, 96, 112),
    Layer(8, 144, 24, 56),
    Layer(4, 256, 512, 56, stride=2),
    Layer(4, 512, 2048, 7),
    Layer(8, 24, 144, 56, channels_last=False),
    Layer(8, 576, 96, 14, channels_last=False),
    depthwise(8, 144, 56, 3),
    depthwise(8, 96, 112, 3, stride=2),
    depthwise(1, 960, 7, 3),
    depthwise(8, 240, 28, 5),
    depthwise(4, 80, 28, 7),
    depthwise(8, 144, 56, 3, channels_last=False),
    depthwise(8, 672, 14, 5, channels_last=False),
    depthwise(1, 64, 28, 3, dtype=torch.bfloat16),
    # These stay PyTorch's products.
    Layer(1, 768, 768),
    Layer(3, 256, 256),
    Layer(8, 64, 64),
    Layer(256, 128, 512, dtype=torch.float64),
    Layer(20000, 24, 144, dtype=torch.float64),
    Layer(64, 128, 128, dtype=torch.bfloat16),
    Layer(4, 64, 64, 56, 3),
    Layer(4, 64, 64, 28, 3, channels_last=False),
]


def measure(layer: Layer, score: tables.Score) -> list[str]:
    torch.manual_seed(0)
    tensors, chains = layer.tensors(), layer.chains()
    calls = {name: partial(chain, *tensors) for name, chain in chains.items()}
    y = calls["eager"]()
    exact = [chains["eager"](*(t.double() for t in tensors))]
    if layer.is_matrix_product:
        calls |= layer.by_onednn(*tensors)
    for call in calls.values():
        check_agreement([call()], exact, [y])
    if layer.dtype == torch.float32:
        calls["arithmetic"] = limits.arithmetic(y.numel() * tensors[1][0].numel())
        calls["memory"] = limits.memory(sum(t.nbytes for t in (y, *tensors)))
    forward = time_interleaved(calls, "cpu", ROUNDS, budget=0.05)

    grad = torch.randn_like(y)
    calls = {name: bind(chain, "train", [*tensors, grad]) for name, chain in chains.items()}
    exact = bind(chains["eager"], "train", [t.double() for t in (*tensors, grad)])()
    check_agreement(calls["ours"](), exact, calls["eager"]())
    training = time_interleaved(calls, "cpu", ROUNDS, budget=0.05)

    ours, targets = forward["ours"], layer.targets()
    cells = [tables.time_cell(ours, 1e-6), score.speed_cell(ours, forward["eager"], targets[0])]
    for peer, goal in [("oneDNN", 1.0), ("packed", 0.9)]:
        cells.append(score.speed_cell(ours, forward[peer], goal) if peer in forward else "")
    cells.append(share_of_limit(forward))
    return [*cells, score.speed_cell(training["ours"], training["eager"], targets[1])]


def share_of_limit(seconds: dict[str, list[float]]) -> str:
    if "memory" not in seconds:
        return ""
    limit = max(("arithmetic", "memory"), key=lambda name: statistics.median(seconds[name]))
    if not tables.is_steady(seconds["ours"], seconds[limit]):
        return tables.WITHHELD
    return f"{tables.speedup(seconds['ours'], seconds[limit]):.0%} of {limit}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.products", description=__doc__)
    parser.add_argument("--only", default="", help="the layers whose title has this text")
    only = parser.parse_args().only
    machine.warm_allocator()
    print(tables.machine_line(machine.describe("cpu")))
    columns = ["layer", "forward, µs", "x eager", "x oneDNN", "x oneDNN, packed", "limit"]
    columns.append("with backward, x eager")
    print(tables.heading("Products with a bias and ReLU6", columns), flush=True)
    score = tables.Score()
    for layer in LAYERS:
        if only in layer.title:
            print(tables.row([layer.title, *measure(layer, score)]), flush=True)
    print(score.summary())


if __name__ == "__main__":
    main()
