"""Gradients of broadcast operands: accurate over many terms, and the same from run to run."""

import math

import pytest
import torch
from support import (
    FLOATS,
    assert_equal,
    assert_same_bits,
    channels_last,
    each_dtype,
    each_layout,
    oracle,
    randn,
    small_integers,
    with_gradients,
)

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


# The input's shape and layout, the operands' shapes, and how many of their sums no cut of the
# CUDA planner serves.
LONG_PERIODS = {
    "bias_at_batch_1": ((1, 6, 32, 32), torch.clone, [(6, 1, 1)], 0),
    "bias_at_batch_2": ((2, 6, 32, 32), torch.clone, [(6, 1, 1)], 0),
    "bias_on_odd_planes": ((1, 40, 15, 15), torch.clone, [(40, 1, 1)], 1),
    "gate": ((3, 5, 28, 28), torch.clone, [(3, 5, 1, 1)], 0),
    "gate_on_small_planes": ((9, 20, 8, 8), torch.clone, [(9, 20, 1, 1)], 0),
    "gate_on_odd_planes": ((9, 21, 7, 7), torch.clone, [(9, 21, 1, 1)], 1),
    "gate_channels_last": ((5, 40, 7, 7), channels_last, [(5, 40, 1, 1)], 0),
    "gate_on_3_channels": ((3, 3, 36, 36), channels_last, [(3, 3, 1, 1)], 0),
    "modulation": ((3, 77, 48), torch.clone, [(3, 1, 48)], 0),
    "short_modulation": ((5, 7, 200), torch.clone, [(5, 1, 200)], 0),
    "row_scale": ((37, 264), torch.clone, [(37, 1)], 0),
    "pixel_scale": ((3, 24, 12, 12), torch.clone, [(3, 1, 12, 12)], 0),
    "two_summed_dims": ((3, 2, 5, 320), torch.clone, [(3, 1, 5, 1)], 0),
    "scale_and_shift": ((3, 64, 48), torch.clone, [(3, 1, 48), (3, 1, 48)], 0),
    "gate_bias_gain": ((3, 5, 24, 24), torch.clone, [(3, 5, 1, 1), (5, 1, 1), ()], 0),
    "gate_bias_channels_last": ((3, 16, 16, 16), channels_last, [(3, 16, 1, 1), (16, 1, 1)], 0),
    "odd_gate_and_bias": ((64, 8, 7, 7), torch.clone, [(64, 8, 1, 1), (8, 1, 1)], 1),
    "crossed": ((4, 64, 32), torch.clone, [(4, 1, 32), (64, 32), (4, 64, 1), (32,)], 2),
}


def scaled_or_shifted(device, name, dtype, step):
    """The gradients of a ReLU and then a `step` for each operand: ours, and from float64."""
    shape, layout, operand_shapes, _ = LONG_PERIODS[name]
    x = layout(small_integers(*shape, device=device, dtype=dtype)).requires_grad_()
    operands = [small_integers(*s, device=device, dtype=dtype, grad=True) for s in operand_shapes]
    chain = [steps.relu(), *(getattr(steps, step)(operand) for operand in operands)]
    found = with_gradients(tp.fused_postops(x, chain), [x, *operands])
    y = x.double().relu()
    for operand in operands:
        y = getattr(torch, step)(y, operand.double())
    expected = with_gradients(y, [x, *operands])
    return found[1:], expected[1:]


each_long_period = pytest.mark.parametrize("name", LONG_PERIODS)
# An addition's backward reads no values, and a product's does. They are different CUDA kernels.
each_backward = pytest.mark.parametrize("step", ["add", "mul"])


@pytest.mark.kernel
@each_dtype(FLOATS)
@each_backward
@each_long_period
def test_sums_with_long_periods(device, name, step, dtype):
    assert_equal(*scaled_or_shifted(device, name, dtype, step))


@pytest.mark.kernel
@each_dtype([torch.float32, torch.bfloat16])
@each_backward
@each_long_period
def test_long_periods_keep_cuda_threads_busy(simulator, name, step, dtype):
    scaled_or_shifted("cpu", name, dtype, step)
    visited, partials = simulator.last_backward()
    shape, _, operand_shapes, unserved = LONG_PERIODS[name]
    numel = math.prod(shape)
    assert numel <= visited <= 1.4 * numel
    # Threads take at least two rows at a time, of which the last may be short.
    assert partials <= numel * (unserved + 0.6 * (len(operand_shapes) - unserved))


@pytest.mark.kernel
@each_dtype([torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [512, 4096])
def test_bias_gradient_does_not_stall_in_16_bits(device, dtype, rows):
    x = torch.ones(rows, 8, dtype=dtype, device=device)
    bias = torch.zeros(8, dtype=dtype, device=device, requires_grad=True)
    tp.fused_postops(x, [steps.add(bias), steps.relu()]).backward(x)
    assert bias.grad.tolist() == [rows] * 8


@pytest.mark.kernel
@each_dtype([torch.bfloat16, torch.float16])
def test_16_bit_input_with_a_float32_bias(device, dtype):
    # 2049 fits neither 16-bit type, as a bias or as its gradient.
    x = torch.full((2049, 8), -2048.0, dtype=dtype, device=device)
    bias = torch.full([8], 2049.0, device=device, requires_grad=True)
    y = tp.fused_postops(x, [steps.add(bias), steps.relu()])
    assert_equal(y, torch.ones_like(x))
    y.sum().backward()
    assert_equal(bias.grad, torch.full_like(bias, 2049.0))
