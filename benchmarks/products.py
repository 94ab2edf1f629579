"""Times `tp.linear` and `tp.conv2d` beside oneDNN's own post-ops, which run inside the product."""

from functools import partial

import torch
import torch.nn.functional as F

import torch_postops as tp
from benchmarks import machine, tables
from benchmarks.measure import check
from benchmarks.timing import Call, time_interleaved
from benchmarks.works import SLOPE
from torch_postops import steps

Contenders = dict[str, Call]

_onednn = torch.ops.mkldnn


def linear_gelu(rows: int, features: int, outputs: int) -> Contenders:
    x, bias = torch.randn(rows, features), torch.randn(outputs)
    weight = torch.randn(outputs, features) / features**0.5
    packed = _onednn._reorder_linear_weight(weight, rows)
    fused = partial(_onednn._linear_pointwise, attr="gelu", scalars=[], algorithm="tanh")
    return {
        "ours": lambda: tp.linear(x, weight, bias, post_ops=[steps.gelu("tanh")]),
        "eager": lambda: F.gelu(F.linear(x, weight, bias), approximate="tanh"),
        "oneDNN": partial(fused, x, weight, bias),
        "oneDNN, packed": partial(fused, x, packed, bias),
    }


def convolution(channels: int, outputs: int, side: int, kernel: int, residual: bool) -> Contenders:
    """Of a channels-last batch of 8. Then leaky ReLU, or else an addition and ReLU."""
    x, skip, weight = (
        torch.randn(shape).contiguous(memory_format=torch.channels_last)
        for shape in [
            (8, channels, side, side),
            (8, outputs, side, side),
            (outputs, channels, kernel, kernel),
        ]
    )
    weight /= kernel * channels**0.5
    bias, padding = torch.randn(outputs), kernel // 2
    geometry = ([padding] * 2, [1, 1], [1, 1], 1)
    packed = _onednn._reorder_convolution_weight(weight, *geometry, x.shape)

    def ours() -> torch.Tensor:
        chain = [steps.add(skip), steps.relu()] if residual else [steps.leaky_relu(SLOPE)]
        return tp.conv2d(x, weight, bias, padding=padding, post_ops=chain)

    def eager() -> torch.Tensor:
        y = F.conv2d(x, weight, bias, padding=padding)
        return F.relu(y + skip) if residual else F.leaky_relu(y, SLOPE)

    def onednn(weight: torch.Tensor) -> torch.Tensor:
        if residual:
            tail = ("add", None, "relu", [], None)
            return _onednn._convolution_pointwise.binary(x, skip, weight, bias, *geometry, *tail)
        return _onednn._convolution_pointwise(x, weight, bias, *geometry, "leaky_relu", [SLOPE], "")

    return {
        "ours": ours,
        "eager": eager,
        "oneDNN": partial(onednn, weight),
        "oneDNN, packed": partial(onednn, packed),
    }


ROWS = {
    "linear 64 to 256, 32 rows; GELU": partial(linear_gelu, 32, 64, 256),
    "linear 128 to 512, 4096 rows; GELU": partial(linear_gelu, 4096, 128, 512),
    "linear 768 to 3072, 512 rows; GELU": partial(linear_gelu, 512, 768, 3072),
    "1x1, 16 to 96, 56x56; leaky ReLU": partial(convolution, 16, 96, 56, 1, residual=False),
    "3x3, 64 to 64, 56x56; leaky ReLU": partial(convolution, 64, 64, 56, 3, residual=False),
    "1x1, 64 to 256, 56x56; add, ReLU": partial(convolution, 64, 256, 56, 1, residual=True),
    "1x1, 512 to 2048, 7x7; add, ReLU": partial(convolution, 512, 2048, 7, 1, residual=True),
}
PEERS = ("eager", "oneDNN", "oneDNN, packed")


def main() -> None:
    machine.warm_allocator()
    print(tables.machine_line(machine.describe("cpu")))
    title = "Products with a bias and a chain, our speed over the peer's"
    print(tables.heading(title, ["product; chain", "ours, µs", *PEERS]), flush=True)
    for name, make in ROWS.items():
        torch.manual_seed(0)
        calls = make()
        for call in calls.values():
            check(call(), calls["eager"]())
        seconds = time_interleaved(calls, "cpu")
        ratios = [tables.Score().speed_cell(seconds["ours"], seconds[peer]) for peer in PEERS]
        print(tables.row([name, tables.time_cell(seconds["ours"], 1e-6), *ratios]), flush=True)


if __name__ == "__main__":
    main()
