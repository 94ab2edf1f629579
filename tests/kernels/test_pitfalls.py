"""Kinds of fault that other kernels shipped, each with its right value.

Those that need gigabytes are in test_large.py, streams and graphs in test_cuda.py, checkpoints in
test_autograd_features.py, and fake tensors in test_operators.py.
"""

import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    FLOATS,
    assert_equal,
    assert_relu_bits,
    assert_same_bits,
    channels_last,
    each_dtype,
    eager_residual,
    fused_residual,
    oracle,
    randn,
    residual_inputs,
    small_integers,
)
from support.formulas import ACTIVATIONS, BINARY, Call, build

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.kernel

# Whole tiles and then a tail, on every instruction set and on CUDA.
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


@pytest.mark.parametrize("slope", [-2.0, 0.0])
def test_in_place_leaky_relu_trains_with_any_slope(device, slope):
    x = torch.tensor([-1.0, 1.0], device=device, requires_grad=True)
    tp.leaky_relu(x.clone(), slope, inplace=True).sum().backward()
    assert x.grad.tolist() == [slope, 1.0]


def test_in_place_on_an_expanded_tensor_is_refused(device):
    row = torch.full((1, 6), -1.0, device=device)
    with pytest.raises(ValueError):
        tp.leaky_relu(row.expand(6, 6), 0.5, inplace=True)
    assert (row == -1).all()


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


def test_prelu_channel_is_dimension_one(device):
    x, weight = randn(2, 3, 4, 3, device=device), torch.tensor([0.5, -1.0, 2.0], device=device)
    assert_equal(tp.fused_postops(x, [steps.prelu(weight)]), F.prelu(x, weight))


@each_dtype([torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [512, 4096])
def test_bias_gradient_does_not_stall_in_16_bits(device, dtype, rows):
    x = torch.ones(rows, 8, dtype=dtype, device=device)
    bias = torch.zeros(8, dtype=dtype, device=device, requires_grad=True)
    tp.fused_postops(x, [steps.add(bias), steps.relu()]).backward(x)
    assert bias.grad.tolist() == [rows] * 8


@each_dtype([torch.bfloat16, torch.float16])
def test_16_bit_input_with_a_float32_bias(device, dtype):
    # 2049 fits neither 16-bit type, as a bias or as its gradient.
    x = torch.full((2049, 8), -2048.0, dtype=dtype, device=device)
    bias = torch.full([8], 2049.0, device=device, requires_grad=True)
    y = tp.fused_postops(x, [steps.add(bias), steps.relu()])
    assert_equal(y, torch.ones_like(x))
    y.sum().backward()
    assert_equal(bias.grad, torch.full_like(bias, 2049.0))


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


def test_in_place_on_a_leaf_is_refused(device):
    x = filled(-1.0, device, grad=True)
    with pytest.raises(RuntimeError, match="leaf"):
        tp.relu(x, inplace=True)
    assert (x == -1).all()
    assert x._version == 0


@each_dtype([torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("name", "shape", "reverse"),
    [
        ("add", (2, 1, 1), False),
        ("add", (1, 1, 51), False),
        ("prelu", (1, 37, 51), False),
        ("prelu", (2, 37, 51), True),
    ],
    ids=str,
)
def test_chains_that_arm_compute_library_validated(device, dtype, name, shape, reverse):
    x, operand = (randn(*s, device=device, dtype=dtype) for s in [(2, 37, 51), shape])
    options = {"reverse": True} if reverse else {}
    chain = [Call("mul", 0.5), Call(name, operand, dim=None, **options), Call("relu")]
    oracle.value(x, chain).check(tp.fused_postops(x, build(chain)))


def test_operand_may_not_enlarge_the_result(device):
    x, operand = torch.ones(2, 1, 18, device=device), torch.ones(2, 2, 18, device=device)
    with pytest.raises(ValueError):
        tp.fused_postops(x, [steps.add(operand)])
