"""`tp.scaled_dot_product_attention`, forward and backward, in float32 unless marked bfloat16.

A size is the batch, the heads, the tokens and a head's width. The tensors are transposed views, as
in a model. Eager is PyTorch's function, or with a cap the same attention written out. Dropout has
eager's masks. Inductor compiles eager's code, on some rows. The rows for inference are
forward alone. There ONNX Runtime gets contiguous tensors, and runs its fused `Attention` operator.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_postops as tp
from benchmarks.harness.functions import Functions, by_inductor, trained
from benchmarks.harness.modules import by_onnx_runtime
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


_ours_capped = partial(
    tp.scaled_dot_product_attention, post_ops=[steps.div(CAP), steps.tanh(), steps.mul(CAP)]
)


class _Attention(nn.Module):
    def __init__(self, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, is_causal=self.is_causal)


def _by_onnx_runtime(is_causal: bool, *qkv: Tensor) -> Callable[[], Tensor]:
    module = _Attention(is_causal).eval()
    by_onnx_runtime(module, dict(zip(("query", "key", "value"), qkv, strict=True)), opset=23)
    return module.forward


def _by_flex_attention(is_causal: bool, has_cap: bool, *qkv: Tensor) -> Callable[[], Tensor]:
    options, tokens = {}, qkv[0].size(-2)
    if is_causal:
        options["block_mask"] = create_block_mask(
            lambda batch, head, query, key: query >= key, None, None, tokens, tokens, "cpu"
        )
    if has_cap:
        options["score_mod"] = lambda score, *place: (score / CAP).tanh() * CAP
    return by_inductor(partial(flex_attention, **options))(*qkv)


def _inference(work: str, shape: Shape) -> Functions:
    is_causal, has_cap = "causal" in work, "cap" in work
    peers = {"FlexAttention": partial(_by_flex_attention, is_causal, has_cap)}
    if not has_cap:
        peers["ONNX Runtime"] = partial(_by_onnx_runtime, is_causal)
    return Functions(
        work,
        shape_name(*shape),
        make=lambda shrink: trained(_tensors(shape, torch.float32, False, shrink), False),
        eager=_capped if has_cap else _Attention(is_causal).forward,
        ours=_ours_capped
        if has_cap
        else partial(tp.scaled_dot_product_attention, is_causal=is_causal),
        peers=peers,
    )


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
            eager, ours = _capped, _ours_capped
        for shape in shapes:
            make = partial(_tensors, shape, dtype, "bias" in work)
            # Inductor's own masks would leave nothing of a lone attention's result to check.
            has_peer = shape == LONG[0] and "dropout" not in work
            peers = {"Inductor": by_inductor(eager)} if has_peer else {}
            yield Functions(
                work, shape_name(*shape), make=make, eager=eager, ours=ours, peers=peers
            )
    yield _inference("Inference", LONG[0])
    yield _inference("Inference, causal", LONG[2])
    yield _inference("Inference with a cap", LONG[0])


SUBJECT = Subject(__doc__, cases, devices=("cpu",))
