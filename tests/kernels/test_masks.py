"""The steps that read a boolean mask: `masked_fill`, and `dropout` with its generator."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import (
    FLOATS,
    INTEGERS,
    assert_equal,
    cases,
    each_dtype,
    freshly_compiled,
    kept_bytes,
    randn,
    thread_count,
    with_gradients,
)
from torch.utils.checkpoint import checkpoint

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.kernel


def test_random_masked_fills(device, rng):
    x = cases.random_input(rng, device, FLOATS * 2 + INTEGERS)
    like, _ = cases.random_operand(rng, x)
    if like.dim() == 1 and like.shape != x.shape[-1:]:
        like = x
    mask = cases.random_tensor(rng, like.shape, torch.uint8, device).gt(100)
    if not x.is_floating_point():
        assert_equal(tp.fused_postops(x, [steps.masked_fill(mask, 7)]), x.masked_fill(mask, 7))
        return
    value = rng.choice([-math.inf, 0, 1.5, math.nan])
    chain = [steps.mul(2), steps.masked_fill(mask, value), steps.mul(0.5)]
    found = with_gradients(tp.fused_postops(x.requires_grad_(), chain), [x])
    assert_equal(found, with_gradients((x.double() * 2).masked_fill(mask, value).to(x) / 2, [x]))


@each_dtype(FLOATS)
@pytest.mark.parametrize("length", [7, 8, 9, 197])
@pytest.mark.parametrize("kind", ["padding", "causal", "rows", "gaps", "offset"])
def test_a_broadcast_mask_on_rows_of_any_length(device, dtype, length, kind):
    x = randn(2, 3, 8, length, device=device, dtype=dtype, grad=True)
    masks = randn(2, 1, 8, 2 * length, device=device) > 0
    mask = {
        "padding": masks[:, :, :1, :length].contiguous(),
        "causal": masks[0, 0, :, :length].contiguous(),
        "rows": masks[..., :1].contiguous(),
        "gaps": masks[..., ::2],
        "offset": masks[..., 1 : length + 1],
    }[kind]
    found = tp.fused_postops(x, [steps.masked_fill(mask, 3)])
    assert_equal(with_gradients(found, [x]), with_gradients(x.masked_fill(mask, 3), [x]))


@pytest.mark.parametrize("length", [1, 8], ids=["one pass", "several"])
def test_a_mask_before_a_step_that_needs_its_value(device, length):
    x = randn(9, 130, device=device, dtype=torch.float64, grad=True)
    mask = randn(130, device=device) > 0
    chain = [steps.masked_fill(mask, 1.0), steps.silu()] * length
    assert torch.autograd.gradgradcheck(lambda x: tp.fused_postops(x, chain), [x], fast_mode=True)
    expected = x
    for _ in range(length):
        expected = F.silu(expected.masked_fill(mask, 1.0))
    found = tp.fused_postops(x, chain)
    torch.testing.assert_close(with_gradients(found, [x]), with_gradients(expected, [x]))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: steps.masked_fill(torch.ones(3), 0), TypeError, "must be a boolean tensor"),
        (lambda: steps.masked_fill(1, 0), TypeError, "must be a boolean tensor"),
        (lambda: steps.masked_fill(torch.ones(2) > 0, 0), ValueError, "must broadcast"),
        (lambda: steps.masked_fill(torch.ones(3) > 0, "0"), TypeError, "value must be a real"),
        (lambda: steps.dropout(1.5), ValueError, "from 0 to 1, got 1.5"),
        (lambda: steps.dropout(math.nan), ValueError, "from 0 to 1, got nan"),
        (lambda: steps.dropout(torch.tensor(0.5)), TypeError, "p must be a real number"),
        (lambda: steps.dropout(0.5, "no"), TypeError, "training must be a bool"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        tp.fused_postops(torch.ones(3), [make()])


def dropped(x, *rates):
    return tp.fused_postops(x, [steps.dropout(p) for p in rates])


def philox(counter, key):
    """Philox4x32-10, on Python's integers."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        low, high = 0xD2511F53 * a, 0xCD9E8D57 * c
        a, b, c, d = high >> 32 ^ b ^ k0, high % 2**32, low >> 32 ^ d ^ k1, low % 2**32
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return [a, b, c, d]


def test_the_generator_is_philox():
    # The known answers that its authors publish with Random123.
    assert philox([0] * 4, [0] * 2) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    full = 2**32 - 1
    assert philox([full] * 4, [full] * 2) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    for seed in (0, -1, 0x0123456789ABCDEF):
        key = seed % 2**32, (seed >> 32) % 2**32
        words = [word for i in range(300) for word in philox([i, 0, 0, 0], key)][:-3]
        mask = torch.ops.torch_postops._keep_mask(torch.empty(len(words)), torch.tensor(seed), 0.25)
        assert mask.tolist() == [word >= 2**30 for word in words]


@pytest.mark.parametrize("number", range(4))
@each_dtype(FLOATS)
def test_a_gpus_pass_draws_from_philox_as_pytorchs_kernels_do(simulator, dtype, number):
    """The grid takes its seed from the CPU's generator, and starts at the fourth counter."""
    torch.manual_seed(number)
    high, low = divmod(torch.randint(-(2**63), 2**63 - 1, ()).item() + 2**63, 2**32)
    torch.manual_seed(number)
    found = dropped(torch.ones(1197, dtype=dtype), 0.25) != 0
    words = [word for i in range(300) for word in philox([3, 0, i, 0], (low, high))][:-3]
    assert found.tolist() == [word >= 2**30 for word in words]


@each_dtype(FLOATS)
def test_dropout_scales_what_it_keeps(device, dtype):
    x = (randn(7, 333, device=device, dtype=dtype).abs() + 1).requires_grad_()
    y = dropped(x, 0.75)
    assert_equal(with_gradients(y, [x]), with_gradients(x * 4 * (y != 0), [x]))


@pytest.mark.parametrize("p", [0, 1e-4, 0.1, 0.5, 1])
def test_the_rate(device, p):
    count = 400_000
    y = dropped(torch.ones(count, device=device), p)
    assert abs((y == 0).sum().item() - count * p) <= 5 * (count * p * (1 - p)) ** 0.5
    assert y[y != 0].tolist()[:1] in ([], [pytest.approx(1 / max(1 - p, 1e-9))])


def test_masks_are_independent(device):
    ones = torch.ones(2, 256, 256, device=device)
    first, second = (dropped(ones, 0.5) != 0 for _ in range(2))
    pairs = [(first, second), *((first, first.roll(1, dim)) for dim in range(3))]
    for one, other in pairs:
        assert (one == other).float().mean().item() == pytest.approx(0.5, abs=0.015)
    assert (dropped(ones, 0.5, 0.5) != 0).float().mean().item() == pytest.approx(0.25, abs=0.01)


def test_a_seed_gives_one_mask_on_any_threads():
    masks = []
    for count in (1, 2, 5):
        torch.manual_seed(3)
        with thread_count(count):
            masks.append(dropped(torch.ones(100_003), 0.3))
    assert_equal(masks[1:], masks[:1] * 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_draws_the_same_mask_again(device, reentrant):
    x = torch.ones(1000, device=device, requires_grad=True)
    y = checkpoint(dropped, x, 0.5, use_reentrant=reentrant)
    y.sum().backward()
    assert_equal(x.grad, y.detach())


def test_backward_keeps_one_bit_an_element():
    x = torch.randn(256, 1024, requires_grad=True)
    for step in (steps.dropout(), steps.masked_fill(x > 0, 0)):
        kept = kept_bytes(lambda step=step: tp.fused_postops(x, [step]))
        assert kept == x.nbytes + x.numel() // 8


def test_the_layer_drops_in_training_only():
    layer, x = pickle.loads(pickle.dumps(tp.nn.FusedPostOps([steps.dropout(0.9)]))), torch.ones(99)
    assert repr(layer) == "FusedPostOps([dropout(p=0.9)])"
    assert (layer(x) == 0).any()
    assert_equal(layer.eval()(x), x)
    assert_equal(tp.fused_postops(x, [steps.dropout(0.9, training=False)]), x)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["aot_eager", "postops", "export", "trace", "vmap"])
def test_each_call_of_a_captured_dropout_draws_anew(route):
    layer, x = tp.nn.FusedPostOps([steps.dropout(0.5)]), torch.ones(4, 500, requires_grad=True)
    if route == "export":
        function = torch.export.export(layer, (x,)).module()
    elif route == "trace":
        function = torch.fx.symbolic_trace(torch.nn.Sequential(layer))
    elif route == "vmap":
        function = torch.vmap(layer, randomness="different")
    else:
        function = freshly_compiled(layer, route)
    y = function(x)
    assert y.unique().tolist() == [0, 2]
    assert not torch.equal(y, function(x))
    assert_equal(torch.autograd.grad(y.sum(), x)[0], y.detach())
