"""Chains whose result has another dtype than their input, and the quantisation steps."""

import math
from fractions import Fraction

import pytest
import torch
from support import (
    FLOATS,
    assert_equal,
    assert_same_bits,
    cases,
    each_dtype,
    each_layout,
    kept_bytes,
    oracle,
    randn,
    small_integers,
)
from support.formulas import Call, build
from support.quantizers import QUANTIZED, dequantized, quantized, random_levels

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.kernel

SINGLE = (torch.float32, torch.bfloat16, torch.float16)
SOURCES = (torch.int8, torch.uint8, torch.int16, torch.int32)


def by_engine_and_plain_form(x, chain):
    """`vmap` gets the chain in PyTorch operators."""
    y = tp.fused_postops(x, chain)
    assert_equal(torch.vmap(lambda v: tp.fused_postops(v, chain))(x[None])[0], y)
    return y


@pytest.mark.parametrize("repeats", [1, 1001], ids=["remainder", "body"])
@pytest.mark.parametrize(
    ("values", "chain", "expected"),
    [
        ([0.5, 1.5, 2.5], [steps.quantize(1, 1)], [1, 3, 3]),
        ([-5, 5], [steps.relu(), steps.quantize(1, -20)], [-20, -15]),
        ([math.nan, math.inf, -math.inf, 1e30], [steps.quantize(0.5, 7)], [7, 127, -128, 127]),
        ([-1, 300, math.nan], [steps.quantize(1, 9, torch.uint8)], [8, 255, 9]),
        ([-4e4, 4e4, 1234.5], [steps.quantize(1, 0, torch.int16)], [-32768, 32767, 1234]),
        (
            [math.inf, -math.inf, math.nan],
            [steps.fake_quantize(0.5, 0, -128, 127)],
            [63.5, -64, -64],
        ),
        ([-2.5, -0.5, 0.5, 1.5, 2**23 + 1], [steps.round()], [-2, 0, 0, 2, 2**23 + 1]),
    ],
    ids=repr,
)
def test_known_values(device, values, chain, expected, repeats):
    x = torch.tensor(values * repeats, dtype=torch.float32, device=device)
    assert by_engine_and_plain_form(x, chain).tolist() == expected * repeats


@each_dtype(FLOATS)
def test_round_is_pytorchs(device, dtype):
    x = torch.cat([torch.arange(-600, 600) / 4, torch.tensor([-0.0, math.inf, math.nan, 1e30])])
    x = x.to(device, dtype).requires_grad_()
    y = tp.fused_postops(x, [steps.round()])
    assert_same_bits(y, x.round())
    (grad,) = torch.autograd.grad(y, x, torch.full_like(y, math.inf))
    assert_equal(grad, torch.zeros_like(x))


def test_fake_quantize_passes_the_gradient_on_a_bound(device):
    x = torch.tensor([126, 127, 127.4, 128, -128.5, -129], device=device, requires_grad=True)
    y = tp.fused_postops(x, [steps.fake_quantize(1, 0, -128, 127)])
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1, 1, 1, 0, 1, 0]


def test_fake_quantize_is_pytorchs(device, rng):
    x = cases.random_input(rng, device, SINGLE).requires_grad_()
    low, high = rng.choice([(-128, 127), (0, 255), (0, 15), (-2, 1)])
    scale, zero_point, dim = random_levels(rng, x, low, high)
    grad = cases.similar_tensor(rng, x, x.dtype)
    chain = [steps.relu()] * rng.randint(0, 1)
    wide = (x.relu() if chain else x).float()
    if dim is not None:
        expected = torch.fake_quantize_per_channel_affine(
            wide, scale, zero_point, dim % x.dim(), low, high
        )
    else:
        numbers = float(scale), int(zero_point)
        expected = torch.fake_quantize_per_tensor_affine(wide, *numbers, low, high)
    chain.append(steps.fake_quantize(scale, zero_point, low, high, dim=dim))
    y = by_engine_and_plain_form(x, chain)
    assert_same_bits(y, expected.to(x.dtype))
    wanted = torch.autograd.grad(expected, x, grad.float())
    assert_equal(torch.autograd.grad(y, x, grad, create_graph=rng.random() < 0.3), wanted)
    assert_equal(torch.func.vjp(lambda v: tp.fused_postops(v, chain), x)[1](grad), wanted)


def test_fake_quantize_in_float64_has_a_float32_scale(device):
    x = randn(50, 4, device=device, dtype=torch.float64)
    scale, zero_point = torch.full([4], 0.1), torch.full([4], 3).int()
    # PyTorch's CUDA kernel also rounds the result to float32.
    expected = torch.fake_quantize_per_channel_affine(x.cpu(), scale, zero_point, 1, -9, 9).to(
        device
    )
    assert_equal(tp.fused_postops(x, [steps.fake_quantize(0.1, 3, -9, 9)]), expected)


def test_fake_quantize_keeps_one_bit_an_element():
    x = torch.randn(2**16, requires_grad=True)
    chain = [steps.fake_quantize(0.1, 0, -128, 127)]
    assert kept_bytes(lambda: tp.fused_postops(x, chain)) == x.nbytes + x.numel() // 8


def test_quantize_against_python_integers(device, rng):
    x = cases.random_input(rng, device, (torch.float32, *FLOATS), limit=5000)
    dtype = rng.choice(QUANTIZED)
    levels = random_levels(rng, x, torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    scale, zero_point, dim = levels
    chain = [steps.quantize(scale, zero_point, dtype, dim=dim)]
    expected = quantized(x, *levels, dtype)
    y = by_engine_and_plain_form(x.requires_grad_(), chain)
    assert_equal(y, expected)
    assert y.stride() == torch.empty_like(x).stride()
    out = cases.similar_tensor(rng, x, dtype, writable=True)
    assert_equal(tp.fused_postops(x, chain, out=out), expected)


def test_dequantize_against_python_integers(device, rng):
    x = cases.random_input(rng, device, SOURCES, limit=5000)
    levels = random_levels(rng, x, torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    scale, zero_point, dim = levels
    dtype = rng.choice([None, None, *FLOATS])
    chain = [steps.dequantize(scale, zero_point, dim=dim), *([steps.to(dtype)] if dtype else [])]
    y = by_engine_and_plain_form(x, chain)
    assert_equal(y, dequantized(x, *levels).to(dtype))
    assert y.stride() == torch.empty_like(x).stride()


def test_dequantize_subtracts_an_int32_exactly(device):
    x = torch.tensor([2**30 + 1, -(2**31)], dtype=torch.int32, device=device)
    assert tp.fused_postops(x, [steps.dequantize(1, 2**30)]).tolist() == [1, -3 * 2**30]


def test_a_chain_between_integers(device, rng):
    """It has the bits of its three parts, which other tests check."""
    x = cases.random_input(rng, device, SOURCES)
    largest = torch.iinfo(x.dtype).max
    first = steps.dequantize(4 / largest, rng.choice([0, 0, 5]))
    value = tp.fused_postops(x, [first])
    calls = cases.random_chain(rng, value)[:30]
    last = steps.quantize(0.05, 3, rng.choice(QUANTIZED))
    between = tp.fused_postops(value, build(calls))
    assert_equal(
        tp.fused_postops(x, [first, *build(calls), last]), tp.fused_postops(between, [last])
    )
    if wrt := [t.requires_grad_() for t in cases.tensors_of(value, calls)[1:]]:
        grad = cases.similar_tensor(rng, value, value.dtype)
        found = torch.autograd.grad(tp.fused_postops(x, [first, *build(calls)]), wrt, grad)
        for actual, bounded in zip(found, oracle.gradients(value, calls, grad, wrt), strict=True):
            bounded.check(actual, cases.report(x, calls))


def test_out_may_be_the_int32_inputs_own_memory(device):
    x = torch.arange(-3000, 3000, dtype=torch.int32, device=device)
    expected = x / 2
    assert_equal(tp.fused_postops(x, [steps.dequantize(0.5)], out=x.view(torch.float32)), expected)
    x = expected.clone()
    out = x.view(torch.int16)[6000:]
    assert_equal(tp.fused_postops(x, [steps.quantize(0.5, 0, torch.int16)], out=out), out)
    assert_equal(out, (expected * 2).short())


def test_random_casts(device, rng):
    x = cases.random_input(rng, device, (*SINGLE, *FLOATS))
    dtype = rng.choice([torch.float32, *FLOATS])
    computed = torch.promote_types(torch.promote_types(x.dtype, dtype), torch.float32)
    # The oracle sees the input in the computed type, and operands are drawn for the result's.
    wide, like_result = x.to(computed), x.to(dtype, copy=True)
    calls = [c for c in cases.random_chain(rng, like_result)[:31] if c.operand is not like_result]
    wrt = cases.require_some_gradients(rng, wide, calls)
    x = x.detach().requires_grad_(wide.requires_grad)
    grad = cases.similar_tensor(rng, x, dtype)
    context = cases.report(x, calls, grad=grad)

    y = tp.fused_postops(x, [*build(calls), steps.to(dtype)])
    assert (y.dtype, y.stride()) == (dtype, torch.empty_like(x).stride())
    if computed == torch.float32 or dtype.itemsize > 2:  # The oracle's own cast rounds twice.
        oracle.value(wide, calls).check(y, context)
    real = [x if tensor is wide else tensor for tensor in wrt]
    found = torch.autograd.grad(y, real, grad, create_graph=rng.random() < 0.3, allow_unused=True)
    expected = oracle.gradients(wide, calls, grad, wrt)
    for actual, bounded, tensor in zip(found, expected, real, strict=True):
        actual = torch.zeros_like(tensor) if actual is None else actual
        assert actual.dtype == tensor.dtype
        if computed == torch.float32 or tensor.itemsize > 2:
            bounded.check(actual, context)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float16, 11), (torch.bfloat16, 8)])
def test_float64_is_rounded_once(device, dtype, bits):
    unit, tiny = Fraction(2, 2**bits), Fraction(1, 2**40)
    values = [1 + unit / 2 + tiny, 1 + unit / 2, 1 + 3 * unit / 2 - tiny, 1 + 3 * unit / 2]
    x = torch.tensor([*map(float, values), math.inf], dtype=torch.float64, device=device)
    y = by_engine_and_plain_form(x, [steps.to(dtype)])
    assert y.tolist() == [1 + unit, 1, 1 + unit, 1 + 2 * unit, math.inf]


@each_layout
@each_dtype([torch.bfloat16, torch.float16])
def test_a_16_bit_product_takes_a_float32_residual(device, dtype, layout):
    x = layout(small_integers(2, 24, 9, 9, device=device, dtype=dtype)).requires_grad_()
    stream = (1000 + randn(2, 24, 9, 9, device=device)).requires_grad_()
    y = tp.fused_postops(x, [steps.relu(), steps.add(stream), steps.to(torch.float32)])
    assert_equal(y, x.relu() + stream)
    grad = randn(*y.shape, device=device)
    expected = ((grad * (x > 0)).to(dtype), grad)
    assert_equal(torch.autograd.grad(y, (x, stream), grad), expected)


@pytest.mark.parametrize("name", ["relu", "tanh", "gelu"])
def test_second_gradients_through_a_cast(device, name):
    x = randn(300, device=device, dtype=torch.bfloat16, grad=True)
    skip, grad = (randn(300, device=device, grad=True) for _ in range(2))
    calls = [Call("add", skip), Call(name)]
    weight = randn(300, device=device)
    y = tp.fused_postops(x, [*build(calls), steps.to(torch.float32)])
    (first,) = torch.autograd.grad(y, skip, grad, create_graph=True)
    found = torch.autograd.grad(first, (skip, grad), weight)
    expected = oracle.second_gradients(x.float(), calls, grad, [skip], [weight])
    for actual, bounded in zip(found, expected, strict=True):
        bounded.check(actual)
