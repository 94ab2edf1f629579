"""`tp.scaled_dot_product_attention`, forward and backward, in float32 unless marked bfloat16.

A size is the batch, the heads, the tokens and a head's width. The tensors are transposed views, as
in a model. Eager is PyTorch's function, or with a cap the same attention written out. Dropout has
eager's masks.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_postops as tp
from benchmarks.harness.functions import Functions, trained
from benchmarks.harness.subject import Settings, Subject, shape_name
from torch_postops import steps

Shape = tuple[int, int, int, int]

LONG: list[Shape] = [(4, 6, 512, 64), (1, 4, 1024, 128), (1, 9, 2048, 64)]
SHORT: list[Shape] = [(8, 8, 128, 32), (8, 6, 197, 64), (64, 3, 49, 32)]
CAP = 50


def _tensors(shape: Shape, dtype: torch.dtype, has_bias: bool, shrink: int) -> list[Tensor]:
    batch, heads, tokens, width = shape
    tokens = max(tokens // shrink, 16)
    qkv = [torch.randn(batch, tokens, heads, width, dtype=dtype).transpose(1, 2) for _ in "qkv"]
    return trained(qkv + [torch.randn(1, heads, tokens, tokens)] * has_bias)


def _capped(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = query @ key.mT * query.size(-1) ** -0.5
    return ((scores / CAP).tanh() * CAP).softmax(-1) @ value


def cases(settings: Settings) -> Iterator[Functions]:
    for work, shapes, options in [
        ("Attention", LONG[:2], {}),
        ("Attention, short", SHORT, {}),
        ("Attention, causal", LONG, {"is_causal": True}),
        ("Attention, causal, bfloat16", LONG, {"is_causal": True}),
        ("Attention with dropout", [(4, 6, 256, 64), LONG[0]], {"dropout_p": 0.1}),
        ("Attention with a trained bias", [(4, 6, 256, 64), LONG[0]], {}),
        ("Attention with a cap", [(4, 6, 256, 64), LONG[0]], {}),
    ]:
        dtype = torch.bfloat16 if "bfloat16" in work else torch.float32
        eager, ours = (
            partial(module.scaled_dot_product_attention, **options) for module in (F, tp)
        )
        if "cap" in work:
            eager = _capped
            ours = partial(ours, post_ops=[steps.div(CAP), steps.tanh(), steps.mul(CAP)])
        for shape in shapes:
            make = partial(_tensors, shape, dtype, "bias" in work)
            yield Functions(work, shape_name(*shape), make=make, eager=eager, ours=ours)


SUBJECT = Subject(__doc__, cases, devices=("cpu",))
