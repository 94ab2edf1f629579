"""Single layers, each as plain PyTorch, as a call of ours, and as Liger-Kernel's."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_postops as tp
from torch_postops import steps


class Forms(NamedTuple):
    plain: Callable[..., Tensor]
    ours: Callable[..., Tensor] | None  # Without it, the backend compiles the plain form.
    liger: Callable[..., Tensor] | None = None


def _liger(name: str, *arguments: object) -> Tensor:
    from liger_kernel.transformers import functional

    return getattr(functional, name)(*arguments)


def _written_rms(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


WRITTEN_RMS_NORM = Forms(
    _written_rms,
    lambda x, w: tp.rms_norm(x, w.shape, w, 1e-6),
    lambda x, w: _liger("liger_rms_norm", x, w, 1e-6, 0.0, "llama", False),
)
RMS_NORM = WRITTEN_RMS_NORM._replace(plain=lambda x, w: F.rms_norm(x, w.shape, w, 1e-6))
LAYER_NORM = Forms(
    lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    lambda x, w, b: tp.layer_norm(x, w.shape, w, b),
    lambda x, w, b: _liger("liger_layer_norm", x, w, b, 1e-5),
)
LAYER_NORM_GELU = Forms(
    lambda *tensors: F.gelu(LAYER_NORM.plain(*tensors)),
    lambda x, w, b: tp.layer_norm(x, w.shape, w, b, post_ops=[steps.gelu()]),
)
BATCH_NORM = Forms(
    lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
    lambda x, w, b: tp.batch_norm(x, None, None, w, b, True),
)
BATCH_NORM_RELU = Forms(
    lambda x, w, b: F.relu(F.batch_norm(x, None, None, w, b, True), inplace=True),
    lambda x, w, b: tp.batch_norm(x, None, None, w, b, True, post_ops=[steps.relu()]),
)
GROUP_NORM_SILU = Forms(
    lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)),
    lambda x, w, b: tp.group_norm(x, 32, w, b, post_ops=[steps.silu()]),
)
# Liger-Kernel's backward writes over its inputs, so every contender works on copies.
SWIGLU = Forms(
    lambda gate, up: F.silu(gate.clone()) * up.clone(),
    lambda gate, up: tp.fused_postops(gate.clone(), [steps.silu(), steps.mul(up.clone())]),
    lambda gate, up: _liger("liger_swiglu", gate.clone(), up.clone()),
)
CROSS_ENTROPY = Forms(
    lambda logits, target: F.cross_entropy(logits.clone().float(), target),
    None,
    lambda logits, target: _liger("liger_cross_entropy", logits.clone(), target),
)
LINEAR_CROSS_ENTROPY = Forms(
    lambda x, weight, target: F.cross_entropy(F.linear(x, weight).float(), target),
    lambda x, weight, target: tp.linear_cross_entropy(x, weight, target),
    lambda x, weight, target: _liger("liger_fused_linear_cross_entropy", x, weight, target),
)
