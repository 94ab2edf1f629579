"""Single layers in bfloat16. Each one's inputs are parameters, so that they get gradients."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_postops as tp
from benchmarks.gpu.work import Batch, Patches, Work
from torch_postops import steps

Function = Callable[..., Tensor]


class Forms(NamedTuple):
    plain: Function
    liger: Function | None = None
    by_hand: Function | None = None  # Without it, the backend compiles the plain form.


class Layer(nn.Module):
    def __init__(self, function: Function, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.function, self.tensors = function, nn.ParameterList(tensors)

    def forward(self, **others: Tensor) -> Tensor:
        return self.function(*self.tensors, **others)


def _work(title: str, forms: Forms, make: Callable[[int], tuple[list[Tensor], Batch]]) -> Work:
    def build(shrink: int) -> tuple[nn.Module, Batch]:
        tensors, batch = make(shrink)
        return Layer(forms.plain, tensors), batch

    def use(function: Function, layer: nn.Module) -> Patches:
        layer.function = function
        return contextlib.nullcontext

    return Work(
        title,
        build,
        autocast=False,
        to_liger=forms.liger and partial(use, forms.liger),
        by_hand=forms.by_hand and partial(use, forms.by_hand),
    )


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _liger(name: str, *arguments: object) -> Tensor:
    from liger_kernel.transformers import functional

    return getattr(functional, name)(*arguments)


def _rows(count: int, width: int, vectors: int, shrink: int) -> tuple[list[Tensor], Batch]:
    return [_noise(max(count // shrink**2, 1), width), *(_noise(width) for _ in range(vectors))], {}


def _written_rms(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


RMS = Forms(
    _written_rms,
    lambda x, weight: _liger("liger_rms_norm", x, weight, 1e-6, 0.0, "llama", False),
    lambda x, weight: tp.rms_norm(x, weight.shape, weight, 1e-6),
)
LAYER_NORM = Forms(
    lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    lambda x, weight, bias: _liger("liger_layer_norm", x, weight, bias, 1e-5),
    lambda x, weight, bias: tp.layer_norm(x, weight.shape, weight, bias),
)
LAYER_NORM_GELU = Forms(
    lambda *tensors: F.gelu(LAYER_NORM.plain(*tensors)),
    by_hand=lambda x, w, b: tp.layer_norm(x, w.shape, w, b, post_ops=[steps.gelu()]),
)
BATCH_NORM = Forms(
    lambda x, w, b: F.relu(F.batch_norm(x, None, None, w, b, True), inplace=True),
    by_hand=lambda x, w, b: tp.batch_norm(x, None, None, w, b, True, post_ops=[steps.relu()]),
)
LONE_BATCH_NORM = Forms(
    lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
    by_hand=lambda x, w, b: tp.batch_norm(x, None, None, w, b, True),
)
GROUP_NORM = Forms(
    lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)),
    by_hand=lambda x, w, b: tp.group_norm(x, 32, w, b, post_ops=[steps.silu()]),
)
# Liger-Kernel's backward writes over its inputs, so every contender works on copies.
SWIGLU = Forms(
    lambda gate, up: F.silu(gate.clone()) * up.clone(),
    lambda gate, up: _liger("liger_swiglu", gate.clone(), up.clone()),
    lambda gate, up: tp.fused_postops(gate.clone(), [steps.silu(), steps.mul(up.clone())]),
)
CROSS_ENTROPY = Forms(
    lambda logits, target: F.cross_entropy(logits.clone().float(), target),
    lambda logits, target: _liger("liger_cross_entropy", logits.clone(), target),
)
LINEAR_CROSS_ENTROPY = Forms(
    lambda x, weight, target: F.cross_entropy(F.linear(x, weight).float(), target),
    lambda x, weight, target: _liger("liger_fused_linear_cross_entropy", x, weight, target),
    lambda x, weight, target: tp.linear_cross_entropy(x, weight, target),
)


def _images(
    shape: tuple[int, ...], channels_last: bool, dtype: torch.dtype, shrink: int
) -> tuple[list[Tensor], Batch]:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = _noise(max(shape[0] // shrink**2, 1), *shape[1:]).to(memory_format=layout)
    return [x, *(_noise(shape[1]).to(dtype) for _ in range(2))], {}


def _gated(count: int, width: int, shrink: int) -> tuple[list[Tensor], Batch]:
    return [_noise(count // shrink**2, width) for _ in range(2)], {}


def _logits(count: int, classes: int, shrink: int) -> tuple[list[Tensor], Batch]:
    count //= shrink**2
    return [_noise(count, classes)], {"target": torch.randint(classes, (count,))}


def _head(count: int, width: int, classes: int, shrink: int) -> tuple[list[Tensor], Batch]:
    count, classes = count // shrink**2, classes // shrink**2
    tensors = [_noise(count, width), _noise(classes, width) / width**0.5]
    return tensors, {"target": torch.randint(classes, (count,))}


def _size(*sizes: int) -> str:
    return " x ".join(f"{size:,}" for size in sizes)


def _layers() -> dict[str, list[Work]]:
    rows = [(16384, 4096), (32768, 768), (262144, 128), (25216, 197)]
    maps = [(128, 256, 56, 56), (128, 72, 28, 28), (128, 2048, 7, 7)]
    return {
        "rms": [_work(f"RMS norm, {_size(*s)}", RMS, partial(_rows, *s, 1)) for s in rows],
        "layer_norm": [
            *(_work(f"Layer norm, {_size(*s)}", LAYER_NORM, partial(_rows, *s, 2)) for s in rows),
            _work(
                f"Layer norm, GELU, {_size(*rows[1])}", LAYER_NORM_GELU, partial(_rows, *rows[1], 2)
            ),
        ],
        "batch_norm": [
            _work(
                f"Batch norm, ReLU, {_size(*s)}{layout}",
                BATCH_NORM,
                partial(_images, s, bool(layout), torch.float32),
            )
            for s in maps
            for layout in ("", ", channels-last")
        ],
        "small": [
            _work(f"Layer norm, {_size(256, 256)}", LAYER_NORM, partial(_rows, 256, 256, 2)),
            _work(
                f"Batch norm, {_size(8, 32, 14, 14)}",
                LONE_BATCH_NORM,
                partial(_images, (8, 32, 14, 14), False, torch.float32),
            ),
        ],
        "group_norm": [
            _work(
                f"Group norm, SiLU, {_size(32, 320, 64, 64)}{layout}",
                GROUP_NORM,
                partial(_images, (32, 320, 64, 64), bool(layout), torch.bfloat16),
            )
            for layout in ("", ", channels-last")
        ],
        "swiglu": [_work(f"SwiGLU, {_size(8192, 8192)}", SWIGLU, partial(_gated, 8192, 8192))],
        "loss": [
            _work(f"Cross-entropy, {_size(*s)}", CROSS_ENTROPY, partial(_logits, *s))
            for s in [(4096, 128256), (8192, 50257), (65536, 1000), (17000, 1000)]
        ],
        "linear_loss": [
            _work(f"Linear, cross-entropy, {_size(*s)}", LINEAR_CROSS_ENTROPY, partial(_head, *s))
            for s in [(8192, 2048, 128256), (8192, 768, 50257)]
        ],
    }


LAYERS = _layers()
