"""Gradients of broadcast operands: accurate over many terms, and the same from run to run."""

import oracle
import pytest
import torch
from support import FLOATS, assert_same_bits, each_dtype, each_layout, randn

import torch_postops as tp
from torch_postops import steps


@pytest.mark.slow
@each_dtype([torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((1, 36_000_000), 0), ((2, 18_000_000), 0), ((18_000_000, 2), 1), ((360_000, 2, 49), 1)],
    ids=["single", "rows", "columns", "planes"],
)
def test_sum_over_tens_of_millions_of_terms(device, shape, dim, dtype):
    # All terms are positive, so a lone float32 accumulator would stall at 2 ** 24.
    period = (torch.rand(9800) + 1).to(dtype).to(device)
    x = torch.ones(shape, dtype=dtype, device=device)
    grad = period.repeat(x.numel() // len(period) + 1)[: x.numel()].view(shape)
    bias = torch.zeros(shape[dim], device=device, requires_grad=True)
    tp.fused_postops(x, [steps.add(bias, dim=dim), steps.relu()]).backward(grad)
    expected = torch.stack([part.sum(dtype=torch.float64) for part in grad.unbind(dim)])
    rtol = oracle.SUM_ROUNDINGS * oracle.roundoff(torch.float32)
    torch.testing.assert_close(bias.grad.double(), expected, rtol=rtol, atol=0)


@pytest.mark.kernel
@each_dtype(FLOATS)
@each_layout
def test_sums_have_the_same_bits_in_every_run(backend, device, layout, dtype):
    batch = {"cpu": 128, "simulated": 16, "cuda": 1024}[backend]
    x, grad = (layout(randn(batch, 24, 7, 7, device=device, dtype=dtype)) for _ in range(2))
    bias, weight, gain = (randn(*s, device=device, grad=True) for s in [(24,), (24,), ()])
    chain = [steps.add(bias, dim=1), steps.silu(), steps.prelu(weight), steps.mul(gain)]

    def run():
        y = tp.fused_postops(x, chain)
        return torch.hstack(torch.autograd.grad(y, [bias, weight, gain], grad))

    first = run()
    for _ in range(4):
        assert_same_bits(run(), first)


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [(5, 3, 7, 7), (37, 131), (2, 3, 1030)], ids=str)
def test_padding_adds_nothing_to_a_sum(device, shape):
    # Unused lanes hold zeros or stale values, for which this chain's terms are inf or NaN.
    x = torch.full(shape, 2.0, device=device)
    scale = torch.ones(shape[1], device=device, requires_grad=True)
    chain = [steps.mul(scale, dim=1), steps.div(4, reverse=True), steps.div(x)]
    tp.fused_postops(x, chain).sum().backward()
    assert scale.grad.tolist() == [-x.numel() / shape[1]] * shape[1]


@pytest.mark.kernel
@each_layout
def test_nan_stays_in_its_own_channel(device, layout):
    x, grad = (layout(torch.ones(9, 3, 7, 7, device=device)) for _ in range(2))
    grad[4, 1, 6, 6] = torch.nan
    bias = torch.zeros(3, device=device, requires_grad=True)
    tp.fused_postops(x, [steps.add(bias, dim=1), steps.relu()]).backward(grad)
    assert_same_bits(bias.grad, torch.tensor([441, torch.nan, 441], device=device))
