"""Our max pooling gives PyTorch's bits, choices and strides."""

import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, assert_equal, channels_last, sized_strides, thread_count
from support.backend_support import through_backend
from support.profiling import profiled

from torch_postops import _C

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("recomputation_everywhere")]


def random_pooling(rng):
    kernel = [rng.choice([1, 2, 3, 3, 5, 16]) for _ in "yx"]
    stride = [rng.choice([1, 2, 2, 3, 7]) for _ in "yx"]
    padding = [rng.randint(0, size // 2) for size in kernel]
    plane = [
        max(k - 2 * p, 1) + rng.choice([0, 1, 6, 37]) for k, p in zip(kernel, padding, strict=True)
    ]
    x = torch.randint(-2, 3, (rng.choice([1, 3]), rng.choice([1, 5, 16, 37]), *plane))
    x = x.to(rng.choice(FLOATS))
    for value, share in [(-torch.inf, rng.choice([0, 0.9])), (torch.nan, rng.choice([0, 0.1]))]:
        x[torch.rand(x.shape) < share] = value
    lay_out = rng.choice(
        [torch.clone, channels_last, lambda x: x[0], lambda x: x.mT.contiguous().mT]
    )
    return lay_out(x).requires_grad_(), (kernel, stride, padding), rng.random() < 0.5


def test_random_windows(backend, rng):
    if backend != "cpu":
        pytest.skip("this kernel is the CPU's")
    x, windows, ceil_mode = random_pooling(rng)
    expected = F.max_pool2d(x, *windows, ceil_mode=ceil_mode)
    grad = torch.randint_like(expected, -1, 2).requires_grad_()

    def derivatives(y):
        (first,) = torch.autograd.grad(y, x, grad, retain_graph=True)
        (recorded,) = torch.autograd.grad(y, x, grad, create_graph=True)
        return y, first, recorded, *torch.autograd.grad(recorded.square().sum(), grad)

    with thread_count(rng.choice([1, 2, 7])):
        with profiled() as profile:
            y = _C.lean_max_pool2d(x, *windows, ceil_mode)
        assert profile.our_operators == ["max_pool"]
        found, eagers = derivatives(y), derivatives(expected)
        assert_equal(_C.lean_max_pool2d(x.detach(), *windows, ceil_mode), expected)
    assert_equal(found, eagers)
    assert list(map(sized_strides, found[:2])) == list(map(sized_strides, eagers[:2]))


@pytest.mark.parametrize("windows", [(3, 0, 1), (3, 1, 2), (0, 1, 0), (9, 1, 0), (3, 1, -1)])
def test_bad_windows_get_pytorchs_refusal(windows):
    with pytest.raises(RuntimeError):
        _C.lean_max_pool2d(torch.ones(1, 2, 8, 8), *([n, n] for n in windows), False)


@pytest.mark.slow
def test_the_backend_takes_it_in_inference():
    x, compiled = torch.randn(2, 8, 64, 64), through_backend(lambda x: F.max_pool2d(x, 3, 2, 1))
    compiled(x)
    with profiled() as profile:
        y = compiled(x)
    assert profile.our_operators == ["max_pool"]
    assert_equal(y, F.max_pool2d(x, 3, 2, 1))
