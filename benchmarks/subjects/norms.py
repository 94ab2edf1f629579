"""Normalisations and dropout with their chains, forward and backward in float32.

Batch norm is in training, and group norm has 32 groups. Dropout is `steps.dropout(0.1)`, which uses
the library's own generator.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_postops as tp
from benchmarks.harness.agreement import check_agreement
from benchmarks.harness.functions import Functions, noise, trained
from benchmarks.harness.subject import Settings, Subject, shape_name
from benchmarks.models import layers
from torch_postops import steps

Shape = tuple[int, ...]

# These are early, middle and late layers of classifiers, of diffusion U-Nets and of transformers.
FEATURE_MAPS = ((8, 32, 112, 112), (8, 128, 28, 28), (16, 512, 7, 7))
LATENTS = ((2, 128, 64, 64), (4, 320, 32, 32), (4, 640, 16, 16))
TOKENS = ((1024, 384), (1024, 768), (1024, 4096))
DROPOUT = 0.1


def _normalised(shape: Shape, count: int, channels_last: bool, shrink: int) -> list[Tensor]:
    """The input, the gain and the bias, or the first `count` of those."""
    x = noise((max(shape[0] // shrink, 1), *shape[1:]), channels_last=channels_last) * 2 + 1
    return trained([x, torch.rand(shape[1]) + 0.5, torch.randn(shape[1])][:count])


def _pair(shape: Shape, shrink: int) -> list[Tensor]:
    return trained([torch.randn(shape[0] // shrink, shape[1]) for _ in range(2)])


def _check_dropout(tensors: list[Tensor], found: list[Tensor], eager: list[Tensor]) -> None:
    """Our masks are not eager's, so this reads the mask from the gradient."""
    (x, skip), incoming, mask = tensors, eager[2], found[1] != 0
    if abs((dropped := 1 - mask.float().mean().item()) - DROPOUT) > 0.01:
        raise AssertionError(f"dropout({DROPOUT}) dropped {dropped:.3f} of the elements")
    scale = mask / (1 - DROPOUT)
    check_agreement(found, [x * scale + skip, incoming * scale, incoming])


def cases(settings: Settings) -> Iterator[Functions]:
    for work, forms, shapes, count in [
        ("Batch norm, ReLU", layers.BATCH_NORM_RELU, FEATURE_MAPS, 3),
        ("Batch norm, ReLU, channels-last", layers.BATCH_NORM_RELU, FEATURE_MAPS, 3),
        ("Group norm, SiLU", layers.GROUP_NORM_SILU, LATENTS, 3),
        ("Group norm, SiLU, channels-last", layers.GROUP_NORM_SILU, LATENTS, 3),
        ("RMS norm", layers.RMS_NORM, TOKENS, 2),
        ("Layer norm", layers.LAYER_NORM, TOKENS, 3),
    ]:
        for shape in shapes:
            make = partial(_normalised, shape, count, work.endswith("channels-last"))
            yield Functions(work, shape_name(*shape), make=make, eager=forms.plain, ours=forms.ours)
    for shape in TOKENS:
        yield Functions(
            "Dropout, add",
            shape_name(*shape),
            make=partial(_pair, shape),
            eager=lambda x, skip: F.dropout(x, DROPOUT) + skip,
            ours=lambda x, skip: tp.fused_postops(x, [steps.dropout(DROPOUT), steps.add(skip)]),
            check=_check_dropout,
        )


SUBJECT = Subject(__doc__, cases)
