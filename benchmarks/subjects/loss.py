"""`tp.linear_cross_entropy` beside `F.linear` and `F.cross_entropy`, forward and backward.

There are 1,536 rows of 384 features and 49,152 classes, in float32, so the logits take 288 MiB and
the gradients 74. The loss is halved, as under gradient accumulation, so backward must scale those.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_postops as tp
from benchmarks.harness.functions import Functions
from benchmarks.harness.subject import Settings, Subject
from benchmarks.models.language import SMOLLM2
from torch_postops import steps

ROWS, FEATURES, CLASSES = 1536, 384, SMOLLM2["vocab_size"]


def _tensors(ignored: float, is_frozen: bool, shrink: int) -> list[Tensor]:
    rows, classes = ROWS // shrink, CLASSES // shrink
    weight = (torch.randn(classes, FEATURES) / FEATURES**0.5).requires_grad_(not is_frozen)
    target = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < ignored, -100)
    return [torch.randn(rows, FEATURES, requires_grad=True), weight, target]


def _plain(cap: float | None, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logits = F.linear(x, weight)
    return F.cross_entropy(torch.tanh(logits / cap) * cap if cap else logits, target) / 2


def _ours(cap: float | None, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    chain = [steps.div(cap), steps.tanh(), steps.mul(cap)] if cap else []
    return tp.linear_cross_entropy(x, weight, target, post_ops=chain) / 2


def cases(settings: Settings) -> Iterator[Functions]:
    for work, ignored, is_frozen, cap in [
        ("Every target counts", 0, False, None),
        ("85% of the targets ignored", 0.85, False, None),
        ("A soft cap on the logits", 0, False, 30),
        ("A frozen weight", 0, True, None),
    ]:
        make = partial(_tensors, ignored, is_frozen)
        yield Functions(
            work, make=make, eager=partial(_plain, cap), ours=partial(_ours, cap), rounds=5
        )


SUBJECT = Subject(__doc__, cases)
