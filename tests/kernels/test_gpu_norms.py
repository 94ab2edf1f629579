"""What is particular to normalisations on a GPU: autocast's dtypes, and faults that others had."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, channels_last, each_dtype, each_layout, randn
from support.formulas import Call
from support.norms import KINDS, Case, assert_near, random_case

import torch_postops as tp
from simulated_cuda.counting import counting
from torch_postops import steps

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("own_norms_everywhere")]

HALVES = (torch.bfloat16, torch.float16)


def test_random_cases_under_autocast(gpu, rng):
    case = random_case(rng, gpu, HALVES)
    half = case.x.dtype
    if rng.random() < 0.7:
        case.weight, case.bias = (t if t is None else t.float() for t in (case.weight, case.bias))
    wanted = [t.requires_grad_() for t in case.tensors() if rng.random() < 0.7]
    with torch.autocast(gpu.type, half):
        y, dtype = case.fused(), case.call(F).dtype
    expected = case.exact()
    assert y.dtype == dtype
    assert_near(y, expected, dtype, case)
    if not wanted:
        return
    grad = case.upstream()
    pairs = zip(*(torch.autograd.grad(z, wanted, grad.to(z)) for z in (y, expected)), strict=True)
    for tensor, (found, exact) in zip(wanted, pairs, strict=True):
        scale = 1 + (y.numel() / tensor.numel()) ** 0.5 / 4
        # Where autocast widens, a float32 parameter's gradient meets no 16-bit value.
        precision = torch.float32 if tensor.dtype == dtype == torch.float32 else half
        assert_near(found / scale, exact / scale, precision, case)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("chain", [[], [Call("silu")]], ids=["alone", "silu"])
def test_a_gradient_penalty_under_autocast(gpu, kind, chain):
    x = randn(3, 4, 4, 8, device=gpu, dtype=torch.bfloat16, grad=True)
    weight = randn(4 if kind == "group" else 8, device=gpu, grad=True)
    case = Case(kind, x, 2 if kind == "group" else [8], weight, None, chain)
    direction = randn(*x.shape, device=gpu)

    def penalty_gradients(y):
        (slope,) = torch.autograd.grad(y, x, direction.to(y), create_graph=True)
        return torch.autograd.grad((slope * direction).sum(), [x, weight])

    with torch.autocast(gpu.type, torch.bfloat16):
        y = case.fused()
    for pair in zip(penalty_gradients(y), penalty_gradients(case.exact()), strict=True):
        assert_near(*pair, torch.bfloat16)


@pytest.mark.parametrize("kind", ["group", "layer"])
def test_a_wider_weight_needs_autocast_as_in_pytorch(cuda, kind):
    x, weight = torch.ones(2, 4, 4, device=cuda).bfloat16(), torch.ones(4, device=cuda)
    case = Case(kind, x, 2 if kind == "group" else [4], weight, chain=[Call("relu")])
    with pytest.raises(RuntimeError):
        case.fused()


@pytest.mark.parametrize("kind", KINDS)
@each_layout
def test_parameters_may_change_before_backward(gpu, kind, layout):
    x = randn(4, 8, 4, 8, device=gpu)
    x = (x if kind in ("layer", "rms") else layout(x)).requires_grad_()
    weight, bias = (randn(8, device=gpu, grad=True) for _ in range(2))
    size = 2 if kind == "group" else [8]
    case = Case(kind, x, size, weight, None if kind == "rms" else bias, [Call("silu")])
    expected = torch.autograd.grad(case.fused().sum(), case.tensors())
    y = case.fused()
    with torch.no_grad():
        weight.zero_(), bias.zero_()
    assert_equal(torch.autograd.grad(y.sum(), case.tensors()), expected)


def test_layer_norm_of_65536_rows(gpu):
    x = torch.tensor([0.0, 2.0], device=gpu).repeat(65536, 1)
    y = tp.layer_norm(x, [2], eps=0, post_ops=[steps.mul(1)])
    assert_equal(y, torch.tensor([-1.0, 1.0], device=gpu).expand_as(y))


def test_the_bias_of_1025_rows(gpu):
    x = torch.tensor([0.0, 2.0], device=gpu).repeat(1025, 1)
    weight, bias = (torch.ones(2, device=gpu, requires_grad=True) for _ in range(2))
    tp.layer_norm(x, [2], weight, bias, post_ops=[steps.mul(1)]).sum().backward()
    assert bias.grad.tolist() == [1025, 1025]


@pytest.mark.parametrize("kind", KINDS)
@each_dtype(HALVES)
def test_zeros_with_a_tiny_eps(gpu, kind, dtype):
    x = torch.zeros(2, 4, 16, device=gpu, dtype=dtype)
    case = Case(kind, x, 2 if kind == "group" else [16], chain=[Call("silu")], eps=1e-12)
    assert_equal(case.fused(), x)


@pytest.mark.parametrize("kind", ["batch", "group"])
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_a_mean_of_10000_does_not_cancel(gpu, kind, layout):
    """The mean itself is a float32, as in PyTorch's kernels, and so may be off by 0.0005."""
    x = layout(randn(4, 6, 40, 40, device=gpu) + 1e4).requires_grad_()
    weight, bias = (torch.ones(6, device=gpu, requires_grad=True) for _ in range(2))
    case = Case(kind, x, 2, weight, bias, [Call("mul", 1.0)])
    grad = randn(*x.shape, device=gpu) * 0.1 + (x.detach() - 1e4)
    found, exact = (
        [y, *torch.autograd.grad(y, weight, grad.to(y))] for y in (case.fused(), case.exact())
    )
    torch.testing.assert_close(found[0].double(), exact[0], rtol=0, atol=3e-3)
    torch.testing.assert_close(found[1], exact[1], rtol=1e-3, atol=0)


def check_case(case):
    wanted = [t.requires_grad_() for t in case.tensors()]
    y, exact, grad = case.fused(), case.exact(), case.upstream()
    assert_near(y, exact, y.dtype, case)
    pairs = zip(*(torch.autograd.grad(z, wanted, grad.to(z)) for z in (y, exact)), strict=True)
    for tensor, (found, expected) in zip(wanted, pairs, strict=True):
        scale = 1 + (y.numel() / tensor.numel()) ** 0.5 / 4
        assert_near(found / scale, expected / scale, y.dtype, case)


def noise_at(offset, shape, device, dtype):
    """It starts so many elements past an aligned address."""
    return randn(math.prod(shape) + offset, device=device, dtype=dtype)[offset:].view(shape)


# Several rows for a warp, for a block and for each team; and rows that no block can hold.
@pytest.mark.parametrize(
    "shape", [(700, 12), (70, 197), (19, 768), (9, 3000), (10, 8200), (3, 16391)], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.bfloat16, 0), (torch.float32, 1), (torch.float64, 0)], ids=str
)
@pytest.mark.parametrize("kind", ["layer", "rms", "written rms"])
def test_rows_of_any_length_and_alignment(gpu, kind, shape, dtype, offset):
    x = noise_at(offset, shape, gpu, dtype)
    weight, bias = (noise_at(offset, shape[1:], gpu, dtype) for _ in range(2))
    if kind == "written rms":
        check_case(Case("rms", x, shape[1:], chain=[Call("mul", weight)]))
    else:
        check_case(Case(kind, x, shape[1:], weight, bias if kind == "layer" else None))


# Planes in several pieces, short planes side by side, and columns in several parts and tiles.
@pytest.mark.parametrize(
    "shape",
    [(2, 2, 70, 68), (3, 6, 13, 17), (40, 18, 7, 7), (9, 264, 4, 4), (70, 72, 3, 3)],
    ids=str,
)
@each_layout
@pytest.mark.parametrize("chain", ["", "silu", "add relu"])
@pytest.mark.parametrize("kind", ["batch", "group"])
def test_channels_of_any_shape(gpu, kind, chain, layout, shape):
    x, skip = (layout(randn(*shape, device=gpu)) for _ in range(2))
    calls = [Call("add", skip) if name == "add" else Call(name) for name in chain.split()]
    weight, bias = (randn(shape[1], device=gpu) for _ in range(2))
    check_case(Case(kind, x, 2, weight, bias, calls))


@pytest.mark.parametrize("kind", KINDS)
@each_layout
def test_a_first_element_far_from_the_others(gpu, kind, layout):
    x = randn(4, 4, 32, 32, device=gpu)
    x[0, :, 0, 0] = 1e4
    x = x if kind in ("layer", "rms") else layout(x)
    case = Case(kind, x, 2 if kind == "group" else [32, 32])
    torch.testing.assert_close(case.fused().double(), case.exact(), rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_constant_becomes_exactly_zero(gpu, kind):
    x = torch.full((5, 6, 7, 197), 1234.567, device=gpu)
    assert not Case(kind, x, 2 if kind == "group" else [197], eps=1e-12).fused().any()


def test_both_ways_to_normalise_rows_give_the_same_bits(gpu):
    x, weight, bias = randn(9, 200, device=gpu), randn(200, device=gpu), randn(200, device=gpu)
    by_a_pass = tp.layer_norm(x, [200], weight, bias, post_ops=[steps.mul(1)])
    assert_equal(tp.layer_norm(x, [200], weight, bias), by_a_pass)


@pytest.mark.parametrize(("kind", "launches"), [("layer", 1), ("rms", 1), ("batch", 3)])
def test_frozen_parameters_cost_no_launch(simulator, kind, launches):
    x, weight = randn(64, 32, device="cpu", grad=True), randn(32, device="cpu")
    case = Case(kind, x, [32], weight, None if kind == "rms" else weight + 1)
    y, grad = case.fused(), randn(64, 32, device="cpu")
    with counting() as counts:
        found = torch.autograd.grad(y, x, grad)
    assert counts.launches == launches
    assert_near(*found, *torch.autograd.grad(case.exact(), x, grad.double()), x.dtype)
