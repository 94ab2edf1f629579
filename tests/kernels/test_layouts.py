"""Overlapping, misaligned, expanded and empty tensors."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    FLOATS,
    assert_equal,
    channels_last,
    each_dtype,
    eager_residual,
    fused_residual,
    randn,
    residual_inputs,
    small_integers,
)

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("size", [33, 200])
def test_out_may_be_the_transposed_input(device, size):
    x = randn(size, size, device=device)
    expected = torch.relu(x)
    tp.relu(x, out=x.t())
    assert_equal(x.t(), expected)


@pytest.mark.parametrize("size", [9, 70_001])
def test_out_may_be_the_shifted_input(device, size):
    for source, target in [(slice(0, -1), slice(1, None)), (slice(1, None), slice(0, -1))]:
        buffer = randn(size, device=device)
        expected = buffer.clone()
        expected[target] = torch.relu(buffer[source])
        tp.relu(buffer[source], out=buffer[target])
        assert_equal(buffer, expected)


def test_out_may_overlap_an_operand_of_another_dtype(device):
    x = small_integers(4, 1024, device=device, dtype=torch.bfloat16)
    out = torch.zeros_like(x)
    bias = out.view(-1).view(torch.float32)[:1024].copy_(small_integers(1024, device=device))
    expected = (x + bias).bfloat16()
    assert_equal(tp.fused_postops(x, [steps.add(bias)], out=out), expected)


def test_gradient_with_stride_zero(device):
    inputs = residual_inputs(device, grad=True)
    found = torch.autograd.grad(fused_residual(*inputs).sum(), inputs)
    assert_equal(found, torch.autograd.grad(eager_residual(*inputs).sum(), inputs))


@pytest.mark.parametrize("smooth", [False, True], ids=["masks", "values"])
@pytest.mark.parametrize(
    "relayout", [channels_last, lambda t: t.mT.contiguous().mT], ids=["channels_last", "permuted"]
)
def test_layout_of_the_gradient_does_not_matter(device, relayout, smooth):
    x, bias, grad, weight = residual_inputs(device, (2, 24, 7, 5), grad=True)
    chain = [steps.add(bias, dim=1), steps.leaky_relu(0.5)] + [steps.square()] * smooth
    weights = [small_integers(*x.shape, device=device), weight.detach()]

    def both_orders(relayout):
        y = tp.fused_postops(x, chain)
        first = torch.autograd.grad(y, [x, bias], relayout(grad), create_graph=True)
        wrt = [grad, x, bias] if smooth else [grad]
        return first, torch.autograd.grad(first, wrt, [relayout(weights[0]), weights[1]])

    assert_equal(both_orders(relayout), both_orders(lambda t: t))


@each_dtype(FLOATS)
@pytest.mark.parametrize("shifted", ["input", "operand", "out", "grad"])
def test_one_misaligned_pointer(device, dtype, shifted):
    def make(name):
        buffer = small_integers(1025, device=device, dtype=dtype)
        return buffer[1:] if name == shifted else buffer[:-1]

    x, skip, out, grad = map(make, ["input", "operand", "out", "grad"])
    chain = [steps.add(skip), steps.leaky_relu(0.5)]
    assert_equal(tp.fused_postops(x, chain, out=out), F.leaky_relu(x + skip, 0.5))
    (found,) = torch.autograd.grad(tp.fused_postops(x.requires_grad_(), chain), x, grad)
    assert_equal(found, torch.where(x + skip > 0, grad, grad / 2))


@pytest.mark.parametrize("shape", [(0, 3, 7, 7), (2, 3, 0, 7), (2, 0, 7, 7)], ids=str)
def test_empty_input(device, shape):
    inputs = residual_inputs(device, shape, grad=True)
    y = fused_residual(*inputs)
    assert y.shape == shape
    assert_equal(torch.autograd.grad(y.sum(), inputs), [torch.zeros_like(t) for t in inputs])
