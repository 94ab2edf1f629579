"""Floating values: each activation over its whole range, bits, and the rules for dtypes."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    BITS,
    FLOATS,
    assert_equal,
    assert_relu_bits,
    assert_same_bits,
    cases,
    each_dtype,
    oracle,
    randn,
    thread_count,
)
from support.formulas import ACTIVATIONS, Call, build

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.kernel

each_activation = pytest.mark.parametrize("call", ACTIVATIONS, ids=repr)


@functools.cache
def sweep(dtype):
    """Every 16-bit value; for wider types, every binade and a fine grid where curves bend."""
    if dtype.itemsize == 2:
        return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    bits, info = torch.iinfo(BITS[dtype.itemsize]), torch.finfo(dtype)
    patterns = torch.tensor(range(bits.min, bits.max, 2**bits.bits // 40_009))
    edges = torch.tensor([0, info.tiny * info.eps, info.tiny, info.max, math.inf], dtype=dtype)
    grids = [torch.linspace(-end, end, 8001, dtype=dtype) for end in (8, 110, 760)]
    return torch.cat([patterns.to(BITS[dtype.itemsize]).view(dtype), edges, -edges, *grids])


def finite_sweep(dtype):
    return sweep(dtype)[sweep(dtype).isfinite()]


@each_dtype(FLOATS)
@each_activation
def test_activation_over_the_finite_range(device, call, dtype):
    x = finite_sweep(dtype)
    y = tp.fused_postops(x.to(device), [call.step()])
    torch.testing.assert_close(y.cpu(), oracle.exact(x, [call]).to(dtype), equal_nan=True)


@pytest.mark.slow
@each_dtype([torch.float32, torch.bfloat16, torch.float16])
@each_activation
def test_derivative_over_the_finite_range(backend, device, call, dtype):
    stride = 1 if dtype.itemsize == 2 and backend != "simulated" else 5
    x = finite_sweep(dtype)[::stride].to(device).requires_grad_()
    grad = torch.ones_like(x)
    (found,) = torch.autograd.grad(tp.fused_postops(x, [call.step()]), x, grad)
    oracle.gradients(x, [call], grad, [x])[0].check(found)


@each_dtype(FLOATS)
@pytest.mark.parametrize("name", ["tanh", "elu", "softplus"])
def test_tiny_results_keep_their_relative_accuracy(device, name, dtype):
    small = torch.logspace(-30, 0, 2000, dtype=torch.float64)
    x = torch.linspace(-80, 0, 4000) if name == "softplus" else torch.cat([small, -small])
    x = x.to(dtype).to(device)
    # For these steps the oracle's bound has no absolute term.
    oracle.value(x, [Call(name)]).check(tp.fused_postops(x, [Call(name).step()]))


@each_dtype(FLOATS)
def test_infinite_input_gives_the_limit(device, dtype):
    x = torch.tensor([math.inf, -math.inf] * 70, dtype=dtype)
    names = "relu relu6 leaky_relu elu hardtanh hardsigmoid softplus sigmoid tanh abs sqrt exp log"
    for call in map(Call, names.split()):
        y = tp.fused_postops(x.to(device), [call.step()])
        assert_equal(y.cpu(), oracle.exact(x, [call]).to(dtype), call)


@each_dtype(FLOATS)
def test_gated_activations_pass_the_largest_values_on(device, dtype):
    x = torch.tensor([math.inf, torch.finfo(dtype).max, 1e4] * 50, dtype=dtype, device=device)
    gated = [Call(name) for name in ("gelu", "silu", "mish", "hardswish", "swish")]
    for call in [*gated, Call("gelu", approximate="tanh")]:
        assert_equal(tp.fused_postops(x, [call.step()]), x, call)


@each_dtype(FLOATS)
def test_nan_of_any_sign_and_payload_stays_nan(device, dtype):
    """The float32 exponential and logarithm shift and add the bits of their argument."""
    x = sweep(dtype)[sweep(dtype).isnan()].to(device)
    assert len(x) > 10
    for call in ACTIVATIONS:
        assert tp.fused_postops(x, [call.step()]).isnan().all(), call


def float32_neighbours(*centres):
    bits = torch.tensor(centres).view(torch.int32)[:, None] + torch.arange(-2000, 2000)
    return bits.int().view(torch.float32).flatten()


@pytest.mark.parametrize(
    ("name", "x"),
    [
        # Where the result vanishes, turns subnormal and overflows, and where the argument is cut.
        ("exp", float32_neighbours(-105, -103.97208, -87.33655, 88.37626, 88.72284, 89)),
        ("exp", torch.linspace(-104, -87, 20_000)),
        ("softplus", torch.linspace(-104, -87, 20_000)),
        ("log", float32_neighbours(0.0, -0.0, 2.0**-126, 0.5**0.5, 1, 2**0.5, math.inf)),
        ("tanh", float32_neighbours(0.0, -0.0, 2.0**-126, 9.01, -10, -math.inf)),
        ("elu", float32_neighbours(-0.0, -(2.0**-126), -17.33, -20, -math.inf)),
        ("sigmoid", float32_neighbours(-87.33655, 0.0, 17.33, 20, math.inf, -math.inf)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_float32_functions_at_the_ends_of_their_range(name, x):
    """Within 3 units in the last place, which `assert_close` does not ask of tiny results."""
    y, expected = tp.fused_postops(x, [Call(name).step()]), oracle.exact(x, [Call(name)]).float()
    finite = expected.isfinite()
    assert_equal(y[~finite], expected[~finite])
    spacing = expected.abs() - expected.abs().nextafter(torch.tensor(-1.0))
    assert ((y - expected).abs() <= 3 * spacing)[finite].all()


@each_dtype(FLOATS)
def test_relu_has_pytorchs_bits(backend, device, dtype):
    x = sweep(dtype).to(device)
    y = tp.relu(x)
    assert_relu_bits(y, torch.relu(x), backend)
    assert_same_bits(tp.relu(x.clone(), inplace=True), y)
    assert_same_bits(tp.relu(x, out=torch.empty_like(x)), y)
    assert_same_bits(tp.fused_postops(x, [steps.relu()]), y)


@each_dtype(FLOATS)
@pytest.mark.parametrize("slope", [0.2, 0.0, -1.7, 3])
def test_leaky_relu_has_pytorchs_bits(device, slope, dtype):
    x = sweep(dtype).to(device)
    expected = F.leaky_relu(x, slope)
    assert_same_bits(tp.leaky_relu(x, slope), expected)
    assert_same_bits(tp.leaky_relu(x.clone(), slope, inplace=True), expected)
    assert_same_bits(tp.leaky_relu(x, slope, out=torch.empty_like(x)), expected)
    assert_same_bits(tp.fused_postops(x, [steps.leaky_relu(slope)]), expected)


def test_leaky_relu_has_pytorchs_default_slope(device):
    x = randn(100, device=device)
    assert_same_bits(tp.leaky_relu(x), F.leaky_relu(x))


@each_dtype(FLOATS)
def test_empty_chain_copies(device, dtype):
    x = sweep(dtype).to(device)
    y = tp.fused_postops(x, [])
    assert_same_bits(y, x)
    assert y.data_ptr() != x.data_ptr()


@each_dtype([torch.bfloat16, torch.float16])
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("pairs", [1, 16])
def test_chain_rounds_once_even_when_it_splits(device, pairs, training, dtype):
    x = torch.full([300], 1.0, dtype=dtype, device=device, requires_grad=training)
    # 4097 needs 13 bits, so any 16-bit intermediate would lose the input.
    offsets = [torch.full_like(x, 4096, requires_grad=training) for _ in range(pairs)]
    chain = [steps.add(t) for t in offsets] + [steps.sub(t) for t in offsets]
    assert_equal(tp.fused_postops(x, chain), x)


def test_float64_chain_keeps_its_numbers_in_float64(device):
    x = torch.ones(40, dtype=torch.float64, device=device)
    chain = [steps.add(1e-12), steps.mul(0.1), steps.clamp(max=0.1 + 5e-14)]
    assert_equal(tp.fused_postops(x, chain), torch.full_like(x, 0.1 + 5e-14))


@each_dtype(FLOATS)
@pytest.mark.parametrize("operand_dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(), (24,)], ids=["rank0", "rank1"])
def test_any_floating_operand_is_accepted_up_to_rank_one(device, shape, operand_dtype, dtype):
    x = randn(5, 24, device=device, dtype=dtype, grad=True)
    scale = randn(*shape, device=device, dtype=operand_dtype, grad=True)
    chain, grad = [Call("mul", scale)], torch.ones_like(x)
    y = tp.fused_postops(x, build(chain))
    found = torch.autograd.grad(y, [x, scale], grad)
    assert [t.dtype for t in (y, *found)] == [dtype, dtype, operand_dtype]
    expected = [oracle.value(x, chain), *oracle.gradients(x, chain, grad, [x, scale])]
    for actual, bounded in zip((y, *found), expected, strict=True):
        bounded.check(actual)


def test_lazily_negated_tensors_are_read_as_negated(device):
    x, other = (torch.view_as_complex(randn(40, 2, device=device)).conj().imag for _ in range(2))
    assert x.is_neg()
    expected = torch.relu(x.resolve_neg() + other.resolve_neg())
    assert_equal(tp.fused_postops(x, [steps.add(other), steps.relu()]), expected)


def test_values_do_not_depend_on_position_or_layout(device, rng):
    x = cases.random_input(rng, device, FLOATS, limit=40_000)
    chain = cases.random_chain(rng, x)
    order = torch.randperm(x.numel()).to(device)

    def shuffled(tensor):
        return tensor.expand(x.shape).flatten()[order]

    flat = [
        Call(c.name, shuffled(c.align(c.operand, x.dim())), **c.options | {"dim": None})
        if isinstance(c.operand, torch.Tensor)
        else c
        for c in chain
    ]
    y = tp.fused_postops(x, build(chain))
    assert_same_bits(
        shuffled(y), tp.fused_postops(shuffled(x), build(flat)), cases.report(x, chain)
    )


@each_dtype(FLOATS)
def test_values_do_not_depend_on_the_number_of_threads(dtype):
    x, skip, grad = (randn(11, 24, 29, 29, device="cpu", dtype=dtype) for _ in range(3))
    bias = randn(24, device="cpu")
    chain = [steps.add(bias, dim=1), steps.gelu(), steps.add(skip, alpha=0.3), steps.mish()]

    def run(threads):
        with thread_count(threads):
            y = tp.fused_postops(x.requires_grad_(), chain)
            return torch.stack([y, *torch.autograd.grad(y, x, grad)])

    results = [run(threads) for threads in (1, 2, 3, 7)]
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("bounds", [(torch.nan, 1.0), (0.0, torch.nan), (torch.nan, None)])
def test_a_nan_bound_gives_nan(bounds, device):
    x = torch.linspace(-2, 2, 300, device=device, requires_grad=True)
    y = tp.fused_postops(x, [steps.clamp(*bounds)])
    assert y.isnan().all()
    assert not torch.autograd.grad(y, x, torch.ones_like(y))[0].any()


@pytest.mark.parametrize(
    "shape", [(16, 64, 7, 7), (9, 601, 2, 2), (300, 256), (40, 4, 8, 8), (3, 5, 1100)]
)
@each_dtype([torch.float32, torch.bfloat16])
def test_repeating_operands(shape, dtype, device):
    """The engines lay patterns of these lengths out in tables, of several kinds."""
    x, incoming = (torch.randint(-3, 4, shape).to(device, dtype) for _ in range(2))
    scale = torch.randint(-3, 4, shape[1:2]).to(device, dtype)
    y = tp.fused_postops(x.requires_grad_(), [steps.mul(scale, dim=1)])
    factor = scale.view(-1, *[1] * (len(shape) - 2))
    assert torch.equal(y, x * factor)
    assert torch.equal(torch.autograd.grad(y, x, incoming)[0], incoming * factor)


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0, 1])
@each_dtype([torch.float32, torch.bfloat16, torch.int64])
def test_results_too_large_for_the_cache(dtype, offset, backend, device):
    """At this size, the CPU writes past its caches where it is aligned, and CUDA uses tables."""
    if backend == "simulated":
        pytest.skip("too slow on the simulated grid")
    rows = (32 << 20) // dtype.itemsize // 3 + 5
    x = torch.randint(-9, 10, (rows, 3), dtype=torch.int8).to(device, dtype)
    bias = torch.tensor([1, -2, 3], device=device, dtype=dtype)
    out = x.new_zeros(x.numel() + offset)[offset:].view_as(x)
    tp.fused_postops(x, [steps.add(bias), steps.relu()], out=out)
    assert torch.equal(out, (x + bias).relu())


@pytest.mark.kernel
def test_float64_gelu_keeps_its_relative_accuracy_in_the_tail(backend, device):
    if backend != "cpu":
        pytest.skip("the CUDA kernels use erf, as PyTorch does")
    x = torch.linspace(-37, 9, 5000, dtype=torch.float64)
    expected = x * torch.special.erfc(-x * 0.5**0.5) / 2
    # Both sides round the exponential's argument, which is x^2 / 2.
    bound = (6 + 2 * x * x) * torch.finfo(x.dtype).eps * expected.abs()
    assert ((tp.fused_postops(x, [steps.gelu()]) - expected).abs() <= bound).all()
