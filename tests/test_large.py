"""Past 2^31 elements, and offsets past 2^32. Each test needs up to 14 GB."""

import pytest
import torch
from support import assert_equal, small_integers

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.large

# A prime, so that an index which wraps at a power of two lands in another column.
COLUMNS = 1009
ROWS = 2**31 // COLUMNS + 1000


@pytest.fixture(autouse=True)
def _return_gpu_memory():
    yield
    torch.cuda.empty_cache()


def assert_every_row(actual, row):
    for index, rows in enumerate(actual.split(100_000)):
        assert torch.equal(rows, row.expand_as(rows)), f"in part {index}"


def test_contiguous_integers(device):
    row = small_integers(COLUMNS, device=device, dtype=torch.int8)
    x = row.repeat(ROWS, 1)
    assert_every_row(tp.relu(x), torch.relu(row))
    tp.fused_postops(x, [steps.mul(3), steps.add(1)], inplace=True)
    assert_every_row(x, 3 * row + 1)


def test_broadcast_operands_along_both_dimensions(device):
    row, bias = (small_integers(COLUMNS, device=device, dtype=torch.float16) for _ in range(2))
    scale = torch.ones(ROWS, device=device)
    scale[-1] = 2
    y = tp.fused_postops(row.repeat(ROWS, 1), [steps.add(bias), steps.mul(scale, dim=0)])
    assert_every_row(y[:-1], row + bias)
    assert_equal(y[-1], 2 * (row + bias))


def test_backward(device):
    row = small_integers(COLUMNS, device=device, dtype=torch.bfloat16)
    x = row.repeat(ROWS, 1).requires_grad_()
    bias = torch.zeros(COLUMNS, device=device, requires_grad=True)
    loss = tp.fused_postops(x, [steps.add(bias), steps.leaky_relu(0.5)]).sum()
    grad_x, grad_bias = torch.autograd.grad(loss, [x, bias])
    slopes = torch.where(row > 0, 1.0, 0.5)
    assert_every_row(grad_x, slopes.bfloat16())
    assert_equal(grad_bias, slopes * ROWS)


@pytest.mark.parametrize("role", ["input", "operand", "out"])
@pytest.mark.parametrize(
    ("stride", "offset"), [(2**30 + 16, 0), (2**30 + 3, 1), (256, 2**32 + 16)], ids=str
)
def test_few_elements_at_far_offsets(device, role, stride, offset):
    buffer = torch.empty(2**32 + 4096, dtype=torch.int8, device=device)
    roles = ["input", "operand", "out"]
    tensors = {name: small_integers(5, 256, device=device, dtype=torch.int8) for name in roles}
    expected = torch.relu(tensors["input"] + tensors["operand"])
    tensors[role] = buffer.as_strided((5, 256), (stride, 1), offset).copy_(tensors[role])
    x, operand, out = tensors.values()
    assert_equal(tp.fused_postops(x, [steps.add(operand), steps.relu()], out=out), expected)
