"""Chains that quantise.

Eager PyTorch runs `torch.fake_quantize_per_tensor_affine`, or the same arithmetic in plain
operators. The results must be equal bit for bit.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import torch_postops as tp
from benchmarks.harness.functions import Functions, trained
from benchmarks.harness.subject import Settings, Subject, shape_name
from torch_postops import steps

SCALE, ZERO_POINT = 2**-4, -20


def _fake_quantize(x: Tensor) -> Tensor:
    return tp.fused_postops(x, [steps.relu(), steps.fake_quantize(SCALE, ZERO_POINT, -128, 127)])


def _plain_fake_quantize(x: Tensor) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(x.relu(), SCALE, ZERO_POINT, -128, 127)


def _requantize(sums: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    chain = [steps.dequantize(scale), steps.add(bias), steps.relu()]
    return tp.fused_postops(sums, [*chain, steps.quantize(SCALE, ZERO_POINT)])


def _plain_requantize(sums: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    levels = ((sums * scale + bias).relu() * (1 / SCALE)).round() + ZERO_POINT
    return levels.clamp(-128, 127).to(torch.int8)


def _values(rows: int, width: int, shrink: int) -> list[Tensor]:
    return trained([torch.randn(rows // shrink, width)])


def _sums(rows: int, width: int, shrink: int) -> list[Tensor]:
    sums = (torch.randn(rows // shrink, width) * 3e4).int()
    return [sums, torch.rand(width) * 1e-4, torch.randn(width)]


def _check_bits(tensors: list[Tensor], found: list[Tensor], eager: list[Tensor]) -> None:
    torch.testing.assert_close(found, eager, rtol=0, atol=0)


def cases(settings: Settings) -> Iterator[Functions]:
    for work, make, eager, ours in [
        ("ReLU, `fake_quantize`; with backward", _values, _plain_fake_quantize, _fake_quantize),
        ("`dequantize`, bias, ReLU, `quantize`", _sums, _plain_requantize, _requantize),
    ]:
        case = partial(Functions, work, eager=eager, ours=ours, check=_check_bits)
        for shape in [(512, 512), (1024, 1024), (4096, 2048)]:
            yield case(shape_name(*shape), make=partial(make, *shape))


SUBJECT = Subject(__doc__, cases, devices=("cpu",), unit="µs")
