"""Normalisations with chains, against their definitions in float64."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    FLOATS,
    assert_equal,
    channels_last,
    each_dtype,
    each_layout,
    randn,
    thread_count,
)
from support.formulas import Call
from support.norms import KINDS, Case, assert_near, random_case

import torch_postops as tp
from torch_postops import steps

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("own_norms_everywhere")]
each_kind = pytest.mark.parametrize("kind", KINDS)


def test_random_cases(device, rng):
    case = random_case(rng, device, FLOATS)
    tensors = case.tensors()
    wanted = [t.requires_grad_() for t in tensors if rng.random() < 0.7]
    y, expected, dtype = case.fused(), case.exact(), case.x.dtype
    assert y.dtype == dtype
    sizes = zip(y.shape, y.stride(), torch.empty_like(case.x).stride(), strict=True)
    assert all(size == 1 or ours == theirs for size, ours, theirs in sizes), case
    assert_near(y, expected, dtype, case)
    if not wanted:
        return
    grad = case.upstream()
    pairs = zip(*(torch.autograd.grad(z, wanted, grad.to(z)) for z in (y, expected)), strict=True)
    for tensor, (found, exact) in zip(wanted, pairs, strict=True):
        # A sum's error grows with the root of its length, even where its terms cancel.
        scale = 1 + (y.numel() / tensor.numel()) ** 0.5 / 4
        assert_near(found / scale, exact / scale, dtype, case)


def simple_case(kind, x, chain=(), grad=False):
    size = {"batch": None, "group": 2}.get(kind, x.shape[-1:])
    count = x.shape[1 if kind in ("batch", "group") else -1]
    weight, bias = (randn(count, device=x.device, dtype=x.dtype, grad=grad) for _ in range(2))
    return Case(kind, x, size, weight, None if kind == "rms" else bias, list(chain))


@each_kind
@each_layout
@pytest.mark.parametrize("activation", ["relu", "silu", "tanh"])
def test_higher_derivatives(device, kind, layout, activation):
    x, skip = (layout(randn(3, 4, 4, 5, device=device, dtype=torch.float64)) for _ in range(2))
    x = x.contiguous() if kind in ("layer", "rms") else x
    chain = [Call("add", skip.requires_grad_()), Call(activation)]
    case = simple_case(kind, x.requires_grad_(), chain, grad=True)

    def derivatives(y):
        found, loss = [], (y * weights).square().sum()
        for _ in range(3):
            grads = torch.autograd.grad(loss, case.tensors(), create_graph=True)
            found, loss = [*found, *grads], sum(g.square().sum() for g in grads).sqrt()
        return found

    weights = torch.randn_like(x)
    torch.testing.assert_close(derivatives(case.fused()), derivatives(case.exact()))


@each_kind
@each_layout
def test_threads_do_not_change_the_bits(kind, layout):
    x = torch.randn(5, 24, 37, 41)
    x = (x if kind in ("layer", "rms") else layout(x)).requires_grad_()
    gate = torch.randn(24, requires_grad=True)
    case = simple_case(kind, x, [Call("mul", gate, dim=1), Call("silu")], grad=True)
    grad, results = torch.randn_like(x), []
    for count in (1, 2, 7):
        with thread_count(count):
            y = case.fused()
            results.append([y, *torch.autograd.grad(y, case.tensors(), grad)])
    assert_equal(results[1:], [results[0]] * 2)


@pytest.mark.parametrize("kind", ["batch", "group", "layer"])
@each_layout
def test_a_large_mean_does_not_cancel(kind, layout):
    x = torch.randn(4, 6, 40, 40) + 1e4
    case = simple_case(kind, (x if kind == "layer" else layout(x)).requires_grad_(), grad=True)
    grad = torch.randn_like(x)
    found, exact = (
        [y, *torch.autograd.grad(y, case.tensors(), grad.to(y))]
        for y in (case.fused(), case.exact())
    )
    for ours, theirs in zip(found, exact, strict=True):
        assert_near(ours, theirs, torch.float32)


def test_layer_norm_of_large_neighbours():
    y = tp.layer_norm(10000 + torch.arange(3.0), [3], eps=0)
    torch.testing.assert_close(y, torch.tensor([-(1.5**0.5), 0, 1.5**0.5]))


def test_a_16_bit_batch_of_two(device):
    x = torch.tensor([[31.75], [32.25]], dtype=torch.bfloat16, device=device)
    assert tp.batch_norm(x, None, None, training=True).flatten().tolist() == [-1, 1]


def test_the_running_variance_is_unbiased(device):
    mean, variance = torch.zeros(1, device=device), torch.ones(1, device=device)
    tp.batch_norm(torch.tensor([[0.0], [4.0]], device=device), mean, variance, training=True)
    assert [mean.item(), variance.item()] == pytest.approx([0.2, 1.7])


@each_dtype(FLOATS)
@each_layout
def test_running_statistics_move_once(device, dtype, layout):
    x = layout(randn(8, 16, 12, 12, device=device, dtype=dtype) * 2 + 1).requires_grad_()
    ours = [randn(16, device=device, dtype=dtype).abs() for _ in range(2)]
    exact = [t.to(torch.float64, copy=True) for t in ours]
    y = tp.batch_norm(x, *ours, training=True, momentum=0.3, post_ops=[steps.silu()])
    y.sum().backward()
    F.batch_norm(x.double(), *exact, training=True, momentum=0.3)
    torch.testing.assert_close(ours, [t.to(dtype) for t in exact])


@each_dtype(FLOATS)
@pytest.mark.parametrize("trained", [False, True])
def test_evaluation_mode(device, dtype, trained):
    x, skip = (channels_last(randn(2, 5, 6, 6, device=device, dtype=dtype)) for _ in range(2))
    mean, variance, *affine = (randn(5, device=device, dtype=dtype).abs() + 0.5 for _ in range(4))
    wanted = [t.requires_grad_(trained) for t in (x, skip, *affine)]
    y = tp.batch_norm(x, mean, variance, *affine, post_ops=[steps.add(skip), steps.silu()])
    exact = F.silu(F.batch_norm(*(t.double() for t in (x, mean, variance, *affine))) + skip)
    assert y.stride() == x.stride()
    assert_near(y, exact, dtype)
    if trained:
        for pair in zip(*(torch.autograd.grad(z.sum(), wanted) for z in (y, exact)), strict=True):
            assert_near(*pair, dtype)


def test_rms_norm_with_a_weight_of_zero(device):
    weight = torch.tensor([0.0, 1.0], device=device, requires_grad=True)
    tp.rms_norm(torch.tensor([3.0, 4.0], device=device), [2], weight, eps=0).sum().backward()
    assert weight.grad.tolist() == pytest.approx([0.8485, 1.1314], abs=1e-4)


def test_a_residuals_gradient_is_the_one_that_arrived(device):
    a, b = (randn(4, 33, device=device, grad=True) for _ in range(2))
    grad = randn(4, 33, device=device)
    before = grad.clone()
    tp.rms_norm(a, [33], post_ops=[steps.add(b)]).backward(grad)
    assert_equal([b.grad, grad], [before, before])


@each_dtype(FLOATS)
def test_rms_norms_default_eps_is_pytorchs(device, dtype):
    x = randn(3, 40, device=device, dtype=dtype) * 1e-3
    torch.testing.assert_close(tp.rms_norm(x, [40]), F.rms_norm(x, [40]))


@each_kind
def test_nan_stays_with_its_statistic(device, kind):
    x = randn(3, 4, 5, 21, device=device)
    x[1, 2, 3, 20] = torch.nan
    case = simple_case(kind, x, [Call("relu")])
    assert_equal(case.fused().isnan(), case.exact().isnan())


@each_kind
def test_a_chain_of_several_passes(device, kind):
    x = randn(3, 4, 5, 21, device=device, grad=True)
    case = simple_case(kind, x, [Call("mul", 0.9), Call("tanh")] * 9, grad=True)
    found, exact = (
        [y, *torch.autograd.grad(y.sum(), case.tensors())] for y in (case.fused(), case.exact())
    )
    for pair in zip(found, exact, strict=True):
        assert_near(*pair, torch.float32)
