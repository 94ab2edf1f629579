"""`tp.linear` and `tp.conv2d` with a bias and ReLU6, in float32.

A linear layer's size is its rows, inputs and outputs. A convolution's is its input's shape and then
its output channels, and it is channels-last unless marked NCHW. oneDNN runs the chain inside the
product too, on weights that it has reordered beforehand, but has no backward. The product of a tiny
linear layer is PyTorch's, and our chain follows it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_postops as tp
from benchmarks.harness.functions import Functions, noise, trained
from benchmarks.harness.subject import Settings, Subject, shape_name
from torch_postops import steps

_ONEDNN_RELU6 = ("hardtanh", [0.0, 6.0], "")


@dataclass(frozen=True)
class Layer:
    shape: tuple[int, ...]  # the input's, which is a matrix for a linear layer
    outputs: int
    kernel: int = 1
    stride: int = 1
    groups: int = 1
    channels_last: bool = True

    @property
    def is_linear(self) -> bool:
        return len(self.shape) == 2

    def tensors(self, trains: bool, shrink: int) -> list[Tensor]:
        like = partial(noise, channels_last=self.channels_last and not self.is_linear)
        window = () if self.is_linear else (self.kernel, self.kernel)
        weight = like((self.outputs, self.shape[1] // self.groups, *window))
        weight /= weight[0].numel() ** 0.5
        x = like((max(self.shape[0] // shrink, 1), *self.shape[1:]))
        return trained([x, weight, torch.randn(self.outputs)], trains)

    def by_onednn(self, x: Tensor, weight: Tensor, bias: Tensor) -> Callable[[], Tensor]:
        onednn = torch.ops.mkldnn
        if self.is_linear:
            packed = onednn._reorder_linear_weight(weight, len(x))
            return partial(onednn._linear_pointwise, x, packed, bias, *_ONEDNN_RELU6)
        geometry = ([self.kernel // 2] * 2, [self.stride] * 2, [1, 1], self.groups)
        packed = onednn._reorder_convolution_weight(weight, *geometry, x.shape)
        return partial(onednn._convolution_pointwise, x, packed, bias, *geometry, *_ONEDNN_RELU6)

    def case(self, work: str, trains: bool, beside_onednn: bool) -> Functions:
        ours, plain = (tp.linear, F.linear) if self.is_linear else (tp.conv2d, F.conv2d)
        options = () if self.is_linear else (self.stride, self.kernel // 2, 1, self.groups)
        size = f"{shape_name(*self.shape)} to {self.outputs:,}"
        size += f", stride {self.stride}" * (self.stride > 1) + ", NCHW" * (not self.channels_last)
        return Functions(
            work + "; with backward" * trains,
            size,
            make=partial(self.tensors, trains),
            eager=lambda *tensors: F.relu6(plain(*tensors, *options)),
            ours=lambda *tensors: ours(*tensors, *options, post_ops=[steps.relu6()]),
            peers={"oneDNN": self.by_onednn} if beside_onednn and not trains else {},
        )


def _depthwise(shape: tuple[int, ...], kernel: int, **options: int) -> Layer:
    return Layer(shape, shape[1], kernel, groups=shape[1], **options)


LAYERS = {
    "Linear": [Layer((32, 768), 768), Layer((512, 768), 3072), Layer((20000, 24), 144)],
    "A tiny linear layer": [Layer((1, 768), 768), Layer((8, 64), 64)],
    "1x1 convolution": [
        Layer((8, 16, 112, 112), 96),
        Layer((8, 144, 56, 56), 24),
        Layer((4, 512, 7, 7), 2048),
        Layer((8, 576, 14, 14), 96, channels_last=False),
    ],
    "Depthwise 3x3": [
        _depthwise((8, 144, 56, 56), 3),
        _depthwise((8, 72, 56, 56), 3),
        _depthwise((8, 96, 112, 112), 3, stride=2),
        _depthwise((8, 144, 56, 56), 3, channels_last=False),
    ],
    "Depthwise 5x5": [_depthwise((8, 240, 28, 28), 5), _depthwise((8, 72, 56, 56), 5, stride=2)],
    "Dense 3x3": [
        Layer((8, 64, 56, 56), 64, 3),
        Layer((8, 64, 56, 56), 64, 3, channels_last=False),
        Layer((8, 128, 48, 48), 128, 3),
        Layer((2, 320, 32, 32), 320, 3),
    ],
    "Dense 3x3, few pixels": [
        Layer((1, 64, 56, 56), 64, 3),
        Layer((8, 256, 14, 14), 256, 3),
        Layer((8, 256, 14, 14), 256, 3, channels_last=False),
        Layer((8, 72, 13, 17), 72, 3),
        Layer((8, 512, 7, 7), 512, 3),
    ],
}


def cases(settings: Settings) -> Iterator[Functions]:
    has_onednn = settings.device == "cpu" and torch.backends.mkldnn.is_available()
    for trains in (False, True):
        for work, layers in LAYERS.items():
            yield from (layer.case(work, trains, has_onednn) for layer in layers)


SUBJECT = Subject(__doc__, cases, unit="µs")
