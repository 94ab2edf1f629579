"""Through the backend, a 16-bit value is rounded wherever eager PyTorch rounds it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, each_dtype, kept_bytes, on_gpu
from support.backend_support import logged, through_backend
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = [pytest.mark.slow, pytest.mark.kernel]

HALVES = (torch.bfloat16, torch.float16)


def spread(dtype, device, count=1027):
    """Over so many magnitudes that float16 overflows and underflows."""
    return (torch.randn(count) * 10 ** torch.empty(count).uniform_(-5, 3)).to(device, dtype)


class ArithmeticOfCuda(TorchDispatchMode):
    """Beside 16 bits, CUDA reads a Python number in float32, and rounds a tensor of rank 0."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket.__name__ not in ("add", "sub", "rsub", "mul") or result.itemsize != 2:
            return result
        first, second = (
            x.to(result.dtype).float() if torch.is_tensor(x) else torch.tensor(float(x))
            for x in args[:2]
        )
        return getattr(torch, op.overloadpacket.__name__)(first, second).to(result.dtype)


def assert_eagers_bits(function, *tensors, chains=1, gradients=True):
    def observe(f):
        leaves = [t.clone().requires_grad_(t.shape == tensors[0].shape) for t in tensors]
        y = f(*leaves)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        torch.manual_seed(1)
        upstream = torch.randn(y.shape).to(y)
        return y, gradients and torch.autograd.grad(y, wanted, upstream, allow_unused=True)

    is_simulated = tensors[0].is_cpu and on_gpu("cpu")
    with ArithmeticOfCuda() if is_simulated else contextlib.nullcontext():
        expected = observe(function)
    with logged() as log:
        assert_equal(observe(through_backend(function)), expected)
    assert len(log.operators) == chains


@each_dtype(HALVES)
@pytest.mark.parametrize(
    "code",
    [
        "(x * 0.3 + y) * 1000 - 0.3",
        "0.3 - F.leaky_relu(x * 1.7 + 0.1, 0.3).abs()",
        "(x * 1e-3).relu().clamp(1e-4, 0.3) * y",
        "F.hardtanh(x - y, -0.3, 0.3) * 3",
        "torch.maximum(x * 3, y) * 0.7",
        "(x * 1000).float() * 1e-3",
        "((x.float() * 3).half().float() * 0.3).bfloat16() * 3",
        "(x * scalar + scalar) * 3",
        "(x * 3).masked_fill(mask, 0.3) * 3",
    ],
)
def test_values_and_gradients(device, dtype, code):
    x, y, scalar = spread(dtype, device), spread(dtype, device), torch.tensor(0.3).to(device)
    function = eval(f"lambda x, y, scalar: {code}", {"torch": torch, "F": F, "mask": y > 0})
    assert_eagers_bits(function, x, y, scalar)


@each_dtype(HALVES)
@pytest.mark.parametrize(
    "code", ["F.hardsigmoid(x) * 1", "scalar * x * 3", "torch.mul(0.3, x) * 3", "3 / x * 0.5"]
)
def test_every_value(device, dtype, code):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).to(device)
    function = eval(f"lambda x, scalar: {code}")
    assert_eagers_bits(function, x, torch.tensor(0.3).to(device), gradients=False)


def test_two_roundings_in_a_row(device):
    def function(x):
        return (x * 3).bfloat16().half().float() * 3

    assert_eagers_bits(function, spread(torch.float32, device), chains=2)


def test_compensated_summation(device):
    def step(p, u, comp):
        y = u + comp
        comp.copy_(y - ((p + y) - p))
        p.add_(y)

    p, u, comp = (torch.full([64], n, dtype=torch.bfloat16, device=device) for n in (256, 0.25, 0))
    compiled = through_backend(step)
    with logged() as log:
        for _ in range(100):
            compiled(p, u, comp)
    assert log.operators
    assert p.tolist() == [280] * 64


def test_two_equal_products_round_alike(device):
    x = torch.randn(500).to(device, torch.bfloat16)
    y = through_backend(lambda x: ((x * 0.3).amax() - x * 0.3).sqrt())(x)
    assert y.min() == 0


@each_dtype(HALVES)
def test_the_result_of_a_norm_is_rounded_before_its_chain(device, dtype):
    def function(x, weight):
        wide = x.float()
        normalised = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return weight * normalised.to(x.dtype), normalised.shape

    x, weight = torch.randn(32, 64).to(device, dtype), torch.randn(64).to(device, dtype)
    with logged() as log:
        ours = through_backend(function)(x, weight)[0]
    assert log.operators == ["rms_norm, mul"]
    # Without the rounding, a quarter differ. The norm's own last bit can still decide a tie.
    assert (ours != function(x, weight)[0]).float().mean() < 0.005


@each_dtype(HALVES)
def test_a_value_from_the_middle_is_kept_in_16_bits(dtype):
    def function(x, y):
        return F.gelu(x + y).float() * 2

    x, y = (torch.randn(2**15).to(dtype).requires_grad_() for _ in range(2))
    compiled = through_backend(function)
    torch.testing.assert_close(compiled(x, y).to(dtype), function(x, y).to(dtype))
    assert kept_bytes(lambda: compiled(x, y)) <= kept_bytes(lambda: function(x, y))


@each_dtype(HALVES)
def test_a_wider_operand_in_place_is_not_rounded_first(device, dtype):
    x, row = torch.ones(4, 64).to(device, dtype), torch.full([64], -0.999).to(device)
    assert_eagers_bits(lambda x, row: x.abs().add_(row), x, row)
