"""NaN, infinity and the sign of zero, in the vector loops and in their remainders."""

import math

import pytest
import torch
from support import (
    FLOATS,
    assert_equal,
    assert_relu_bits,
    assert_same_bits,
    each_dtype,
)
from support.formulas import ACTIVATIONS, BINARY, Call

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.kernel

# Whole tiles and then a remainder, on every instruction set and on CUDA.
LENGTH = 2048 + 128 + 3


def filled(value, device, dtype=torch.float32, grad=False):
    return torch.full([LENGTH], value, dtype=dtype, device=device, requires_grad=grad)


def with_nans(device, dtype):
    x = torch.full([LENGTH], 0.5, dtype=dtype)
    x[[0, 77, 2047, LENGTH - 1]] = math.nan
    return x.to(device)


@each_dtype(FLOATS)
def test_nan_passes_through_every_activation(device, dtype):
    x = with_nans(device, dtype)
    for call in ACTIVATIONS:
        assert_equal(tp.fused_postops(x, [call.step()]).isnan(), x.isnan(), call)


@each_dtype(FLOATS)
def test_nan_passes_through_either_side_of_a_binary_step(device, dtype):
    x, other = with_nans(device, dtype), filled(-1.0, device, dtype)
    for name in BINARY:
        for v, operand in [(x, other), (x, -1.0), (other, x)]:
            y = tp.fused_postops(v, [Call(name, operand, dim=None).step()])
            assert_equal(y.isnan(), x.isnan(), name)
        assert tp.fused_postops(other, [Call(name, math.nan, dim=None).step()]).isnan().all(), name


@each_dtype(FLOATS)
def test_nan_passes_through_a_longer_chain(device, dtype):
    x = with_nans(device, dtype)
    chain = [steps.relu(), steps.clamp(0.25, 1), steps.minimum(2), steps.maximum(0), steps.relu6()]
    assert_equal(tp.fused_postops(x, chain), x)


def test_prelu_ignores_a_nan_on_the_side_it_does_not_select(device):
    nans, ones = filled(math.nan, device), filled(1.0, device)
    assert_equal(tp.fused_postops(ones, [steps.prelu(nans, dim=None)]), ones)
    assert_equal(tp.fused_postops(nans, [steps.prelu(ones, dim=None, reverse=True)]), ones)


@each_dtype(FLOATS)
def test_relu_of_negative_zero(backend, device, dtype):
    x = filled(-0.0, device, dtype)
    y = tp.relu(x)
    assert_relu_bits(y, torch.relu(x), backend)
    # Whatever the sign, it is the same at every position, and in training.
    assert_same_bits(y, y[0].expand_as(y))
    assert_same_bits(tp.relu(x.requires_grad_()), y)


@each_dtype(FLOATS)
def test_slope_zero_is_not_relu(device, dtype):
    assert tp.leaky_relu(filled(-math.inf, device, dtype), 0.0).isnan().all()
    assert_same_bits(tp.leaky_relu(filled(-1.0, device, dtype), 0.0), filled(-0.0, device, dtype))


@each_dtype(FLOATS)
def test_slope_above_one_is_not_a_maximum(device, dtype):
    assert_equal(tp.leaky_relu(filled(-1.0, device, dtype), 2.0), filled(-2.0, device, dtype))
    assert_equal(tp.leaky_relu(filled(1.0, device, dtype), 2.0), filled(1.0, device, dtype))


@each_dtype(FLOATS)
def test_gradient_at_a_nan_input(device, dtype):
    x = filled(math.nan, device, dtype, grad=True)
    frozen, trained = (filled(0.25, device, dtype, grad) for grad in (False, True))
    for step, slope in [
        (steps.relu(), 1.0),
        (steps.leaky_relu(0.5), 0.5),
        (steps.prelu(frozen, dim=None), 0.25),
        (steps.prelu(trained, dim=None), 0.25),
    ]:
        (grad,) = torch.autograd.grad(tp.fused_postops(x, [step]), x, torch.ones_like(x))
        assert_equal(grad, filled(slope, device, dtype), step)


@each_dtype(FLOATS)
@pytest.mark.parametrize("recomputed", [False, True], ids=["from_mask", "recomputed"])
def test_infinite_gradient_into_an_inactive_step_is_zero(device, dtype, recomputed):
    x = filled(-2.0, device, dtype, grad=True)
    # A scale that needs a gradient makes backward work from values.
    prefix = [steps.mul(filled(1.0, device, dtype, grad=True))] * recomputed
    for step in (steps.relu(), steps.relu6(), steps.hardtanh(), steps.clamp(max=-3)):
        y = tp.fused_postops(x, [*prefix, step])
        (grad,) = torch.autograd.grad(y, x, filled(math.inf, device, dtype))
        assert_equal(grad, torch.zeros_like(x), step)
