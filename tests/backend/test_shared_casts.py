"""Under autocast, products share the 16-bit copy of an argument, and nothing else changes."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, kept_bytes, randn, switches
from support.backend_support import through_backend

pytestmark = pytest.mark.slow

WIDTH = 32


def weights(device, count, trained=True):
    """Each picks and scales features, so that no product rounds, whatever its order of terms."""
    eye = torch.eye(WIDTH, device=device)
    return [(eye.roll(n, 0) * 2.0**-n).requires_grad_(trained) for n in range(count)]


def observe(function, x, ws, create_graph=False):
    torch.manual_seed(0)
    with torch.autocast(x.device.type, torch.bfloat16):
        results = function(x.clone(), *ws)
    results = [y for y in results if y.requires_grad]
    upstream = [torch.randn(y.shape).to(y) for y in results]
    (grad,) = torch.autograd.grad(results, x, upstream, create_graph=create_graph)
    return [*results, grad, *(torch.autograd.grad(grad.square().sum(), ws) if create_graph else ())]


def read_by_all(h, *ws):
    return [F.linear(h, w) for w in ws]


def written_between(h, first, second, third):
    before = F.linear(h, first)
    h.mul_(3)
    return before, F.linear(h, second), F.linear(h, third)


def under_another_mode(h, first, second, third):
    before = F.linear(h, first)
    with torch.autocast(h.device.type, enabled=False):
        wide = F.linear(h, second)
    with torch.no_grad():
        constant = F.linear(h, second)
    return before, wide, constant + F.linear(h, third)


def one_is_dropped(h, first, second, third):
    F.linear(h, second)
    return F.linear(h, first), F.linear(h, third)


@pytest.mark.parametrize(
    "function", [read_by_all, written_between, under_another_mode, one_is_dropped]
)
@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_have_eagers_bits(device, function, recompute):
    x, ws = randn(64, WIDTH, device=device, grad=True), weights(device, 3)
    with switches.recomputation_everywhere():
        found = observe(through_backend(function, options={"recompute": recompute}), x, ws)
    assert_equal(found, observe(function, x, ws))


def test_many_readers_and_a_second_derivative(device):
    x, ws = randn(64, WIDTH, device=device, grad=True), weights(device, 7)
    found, expected = (observe(f, x, ws, True) for f in (through_backend(read_by_all), read_by_all))
    assert_equal(found[:7], expected[:7])
    torch.testing.assert_close(found[7], expected[7])
    torch.testing.assert_close(found[8:], expected[8:], rtol=0.02, atol=0.02)


def test_one_copy_is_kept():
    h, ws = torch.randn(1024, WIDTH, requires_grad=True).clone(), weights("cpu", 3)
    compiled = through_backend(read_by_all)
    with torch.autocast("cpu", cache_enabled=False):
        compiled(h, *ws)
        eager, ours = (kept_bytes(lambda f=f: f(h, *ws)) for f in (read_by_all, compiled))
    assert eager - ours == 2 * h.nbytes // 2


AFTER_A_NORM = {
    "three readers": lambda n, a, b, c: read_by_all(n, a, b, c),
    "a view": lambda n, a, b, c: [F.linear(n.view(8, 8, WIDTH), a)],
    "a view with two readers": lambda n, a, b, c: read_by_all(n.view(8, 8, WIDTH), a, b),
    "a view and itself": lambda n, a, b, c: [F.linear(n.reshape(8, 8, -1), a), F.linear(n, b)],
    "a residual": lambda n, a, b, c: [F.linear(n, a) + n],
    "returned": lambda n, a, b, c: [F.linear(n, a), n],
    "its dtype": lambda n, a, b, c: [F.linear(n, a) + n.new_empty(WIDTH).fill_(0.3)],
    "its bits": lambda n, a, b, c: [F.linear(n, a) + F.linear(n.view(torch.float32), b)],
    "a sigmoid": lambda n, a, b, c: read_by_all(n.sigmoid(), a, b),
}


@pytest.mark.parametrize("case", AFTER_A_NORM)
@pytest.mark.usefixtures("recomputation_everywhere")
def test_the_gradient_of_a_lowered_norm_is_added_in_float32(device, case):
    def function(x, *ws):
        return AFTER_A_NORM[case](F.layer_norm(x, [WIDTH]), *ws)

    x, ws = randn(64, WIDTH, device=device, grad=True), weights(device, 3)
    (*found, grad), (*expected, eagers) = (
        observe(f, x, ws) for f in (through_backend(function), function)
    )
    # The norm's own last bit can decide a rounding to 16 bits.
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert ((ours - theirs).abs() > 1e-5).float().mean() < 0.005
    torch.testing.assert_close(grad, eagers, rtol=1e-4, atol=1e-5)
