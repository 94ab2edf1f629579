"""`tp.linear_cross_entropy` beside `F.linear` and `F.cross_entropy`, forward and backward.

There are 1,536 rows of 384 features and 49,152 classes, in float32, so the logits take 288 MiB and
the gradients 74. The loss is halved, as under gradient accumulation, so backward must scale those.
`PyTorch` is `F.linear_cross_entropy`, with its default options and with chunks of 512 rows. The
last row is `tp.linear_log_probs`, beside `log_softmax`, `gather` and `logsumexp`.
"""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_postops as tp
from benchmarks.harness.functions import Functions, Peer
from benchmarks.harness.modules import HAS_CHUNKED_LOSS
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


def _in_pytorchs_chunks(**options: int) -> Peer:
    chosen = nn.LinearCrossEntropyOptions(**options)
    return lambda *tensors: lambda: F.linear_cross_entropy(*tensors, options=chosen) / 2


def _plain_z_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logits = F.linear(x, weight)
    log_probs = logits.log_softmax(-1).gather(-1, target[:, None])[:, 0]
    return (1e-4 * logits.logsumexp(-1).square() - log_probs).mean()


def _our_z_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    rows = tp.linear_log_probs(x, weight, target)
    return (1e-4 * rows.logsumexp.square() - rows.log_probs).mean()


def cases(settings: Settings) -> Iterator[Functions]:
    peers = {}
    if HAS_CHUNKED_LOSS:
        peers["PyTorch"] = _in_pytorchs_chunks()
        peers["PyTorch, 512 rows"] = _in_pytorchs_chunks(batch_chunk_size=512)
    for work, ignored, is_frozen, cap in [
        ("Every target counts", 0, False, None),
        ("85% of the targets ignored", 0.85, False, None),
        ("A soft cap on the logits", 0, False, 30),
        ("A frozen weight", 0, True, None),
    ]:
        make = partial(_tensors, ignored, is_frozen)
        yield Functions(
            work,
            make=make,
            eager=partial(_plain, cap),
            ours=partial(_ours, cap),
            peers={} if cap else peers,
            rounds=5,
        )
    make = partial(_tensors, 0, False)
    yield Functions("With a z-loss", make=make, eager=_plain_z_loss, ours=_our_z_loss, rounds=5)


SUBJECT = Subject(__doc__, cases)
