"""Single layers on a GPU in bfloat16, forward and backward.

Eager's RMS norm is Llama's written-out form. SwiGLU and cross-entropy first copy their inputs,
which Liger-Kernel would write over, and Inductor skips that copy.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.harness.functions import Function, noise
from benchmarks.harness.modules import INDUCTOR, Batch, Modules, by_postops
from benchmarks.harness.subject import Settings, Subject, shape_name
from benchmarks.models import layers

Inputs = tuple[list[Tensor], Batch]
Shape = tuple[int, ...]

_noise = partial(noise, dtype=torch.bfloat16)


class Layer(nn.Module):
    """Its inputs are parameters, so that they get gradients."""

    def __init__(self, function: Function, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.function, self.tensors = function, nn.ParameterList(tensors)

    def forward(self, **others: Tensor) -> Tensor:
        return self.function(*self.tensors, **others)


def _case(
    work: str, forms: layers.Forms, make: Callable[..., Inputs], process: str, shape: Shape
) -> Modules:
    def build(shrink: int) -> tuple[nn.Module, Batch]:
        tensors, batch = make((max(shape[0] // shrink**2, 1), *shape[1:]), shrink)
        return Layer(forms.plain, tensors), batch

    def use(function: Function, layer: Layer, batch: Batch) -> None:
        layer.function = function

    ours = partial(use, forms.ours) if forms.ours else by_postops
    peers = INDUCTOR | ({"Liger-Kernel": partial(use, forms.liger)} if forms.liger else {})
    return Modules(work, shape_name(*shape), build=build, ours=ours, peers=peers, process=process)


def _rows(vectors: int, shape: Shape, shrink: int) -> Inputs:
    return [_noise(shape), *(_noise(shape[1:]) for _ in range(vectors))], {}


def _images(channels_last: bool, dtype: torch.dtype, shape: Shape, shrink: int) -> Inputs:
    gain_and_bias = (_noise(shape[1:2]).to(dtype) for _ in range(2))
    return [_noise(shape, channels_last=channels_last), *gain_and_bias], {}


def _pair(shape: Shape, shrink: int) -> Inputs:
    return [_noise(shape), _noise(shape)], {}


def _logits(shape: Shape, shrink: int) -> Inputs:
    return [_noise(shape)], {"target": torch.randint(shape[1], shape[:1])}


def _head(shape: Shape, shrink: int) -> Inputs:
    count, width, classes = *shape[:2], shape[2] // shrink**2
    tensors = [_noise((count, width)), _noise((classes, width)) / width**0.5]
    return tensors, {"target": torch.randint(classes, (count,))}


def cases(settings: Settings) -> Iterator[Modules]:
    rows, normalised = [(16384, 4096), (32768, 768), (262144, 128), (25216, 197)], partial(_rows, 2)
    for shape in rows:
        yield _case("RMS norm", layers.WRITTEN_RMS_NORM, partial(_rows, 1), "rms", shape)
    for shape in rows:
        yield _case("Layer norm", layers.LAYER_NORM, normalised, "layer", shape)
    yield _case("Layer norm, GELU", layers.LAYER_NORM_GELU, normalised, "layer", rows[1])
    for layout, channels_last in [("", False), (", channels-last", True)]:
        make = partial(_images, channels_last, torch.float32)
        for shape in [(128, 256, 56, 56), (128, 72, 28, 28), (128, 2048, 7, 7)]:
            yield _case(f"Batch norm, ReLU{layout}", layers.BATCH_NORM_RELU, make, "batch", shape)
        make, shape = partial(_images, channels_last, torch.bfloat16), (32, 320, 64, 64)
        yield _case(f"Group norm, SiLU{layout}", layers.GROUP_NORM_SILU, make, "group", shape)
    yield _case("A small layer norm", layers.LAYER_NORM, normalised, "small", (256, 256))
    make = partial(_images, False, torch.float32)
    yield _case("A small batch norm", layers.BATCH_NORM, make, "small", (8, 32, 14, 14))
    yield _case("SwiGLU", layers.SWIGLU, _pair, "gate", (8192, 8192))
    for shape in [(4096, 128256), (8192, 50257), (65536, 1000), (17000, 1000)]:
        yield _case("Cross-entropy", layers.CROSS_ENTROPY, _logits, "loss", shape)
    for shape in [(8192, 2048, 128256), (8192, 768, 50257)]:
        yield _case("Linear, cross-entropy", layers.LINEAR_CROSS_ENTROPY, _head, "head", shape)


SUBJECT = Subject(__doc__, cases, devices=("cuda",), default_on="cuda", side_by_side=True)
