"""Past 2^31 elements, and offsets past 2^32. Each test needs up to 14 GB, or 18 GB on a GPU."""

import math
import mmap
import tempfile

import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, INTEGERS, assert_equal, each_dtype, small_integers
from support.backend_support import through_backend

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


def with_far_rows(tensor, misalignment):
    """A copy of a matrix whose last row starts past element 2^32, or 2^31 for 8-byte elements."""
    rows, columns = tensor.shape
    stride = min(2**32, 2**34 // tensor.itemsize) // (rows - 1) + 16 + misalignment
    length = (rows - 1) * stride + columns
    if tensor.is_cuda:
        buffer = tensor.new_empty(length)
    else:
        # Unlike malloc's, a file's untouched pages count against no memory limit.
        with tempfile.TemporaryFile() as file:
            file.truncate(length * tensor.itemsize)
            buffer = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=tensor.dtype)
    return buffer.as_strided(tensor.shape, (stride, 1)).copy_(tensor)


each_alignment = pytest.mark.parametrize("misalignment", [0, 1], ids=["aligned", "misaligned"])


@pytest.mark.kernel
@each_alignment
@each_dtype(FLOATS + INTEGERS)
def test_forward_with_64_bit_indices(device, dtype, misalignment):
    x, bias = (small_integers(*s, device=device, dtype=dtype) for s in [(9, 1200), (1200,)])
    far = with_far_rows(x, misalignment)
    tp.fused_postops(far, [steps.add(bias), steps.relu()], inplace=True)
    assert_equal(far, torch.relu(x + bias))


@pytest.mark.kernel
@each_alignment
@each_dtype(FLOATS)
@pytest.mark.parametrize("step", ["add", "mul"], ids=["from_masks", "from_values"])
@pytest.mark.parametrize("operand_shape", [(1200,), (9, 1)], ids=["columns", "rows"])
def test_backward_with_64_bit_indices(device, operand_shape, step, dtype, misalignment):
    x, operand = leaves = [
        small_integers(*s, device=device, dtype=dtype, grad=True)
        for s in [(9, 1200), operand_shape]
    ]
    grad = small_integers(9, 1200, device=device, dtype=dtype)
    y = tp.fused_postops(x, [getattr(steps, step)(operand), steps.relu()])
    eager = getattr(torch, step)(x.double(), operand.double()).relu()
    assert_equal(
        torch.autograd.grad(y, leaves, with_far_rows(grad, misalignment)),
        torch.autograd.grad(eager, leaves, grad.double()),
    )


def test_a_loss_of_whole_logits(device):
    row = small_integers(COLUMNS, device=device, dtype=torch.bfloat16)
    logits, target = row.repeat(ROWS, 1).requires_grad_(), torch.full((ROWS,), 5, device=device)
    target[-1] = 7
    losses = through_backend(lambda z: F.cross_entropy(z.float(), target, reduction="none"))(logits)
    (grad,) = torch.autograd.grad(losses.sum(), logits)
    torch.testing.assert_close(losses[-2:], -row.float().log_softmax(0)[[5, 7]])
    expected = row.float().softmax(0) - F.one_hot(target[-2:], COLUMNS)
    torch.testing.assert_close(grad[-2:], expected.bfloat16())
    assert_every_row(grad[:-1], grad[0])


def test_a_loss_in_chunks(device):
    """Only the last rows add to the weight's gradient, so no long sum rounds it."""
    x, weight = torch.zeros(ROWS, 1, device=device), torch.zeros(COLUMNS, 1, device=device)
    target = torch.full((ROWS,), 5, device=device)
    x[-2:], target[-1] = 1, 7
    loss = tp.linear_cross_entropy(x, weight.requires_grad_(), target, reduction="sum")
    loss.backward()
    assert loss.item() == pytest.approx(ROWS * math.log(COLUMNS), rel=1e-5)
    expected = 2 / COLUMNS - target[-2:].bincount(minlength=COLUMNS)
    torch.testing.assert_close(weight.grad[:, 0], expected)


def two_rows_repeated(columns, device):
    """Gives both rows, a tensor of them past 2^31 elements, and a check of such a tensor."""
    pair = small_integers(2, columns, device=device, dtype=torch.bfloat16)

    def assert_like(actual, expected):
        for rows in actual.view(-1, 2, columns).split(20_000):
            torch.testing.assert_close(
                rows, expected.to(rows).expand_as(rows), rtol=0.01, atol=0.01
            )

    return pair, pair.repeat(2**30 // columns + 500, 1), assert_like


@pytest.mark.parametrize("columns", [COLUMNS, 1016])
@pytest.mark.parametrize("kind", ["layer", "batch"])
def test_a_norm_on_a_gpu(cuda, kind, columns):
    def results(module, x, grad):
        x = x.requires_grad_()
        if kind == "layer":
            y = module.layer_norm(x, [columns], eps=1.0)
        else:
            y = module.batch_norm(x, None, None, training=True, eps=1.0)
        return y.detach(), *torch.autograd.grad(y, x, grad)

    pair, x, assert_like = two_rows_repeated(columns, cuda)
    expected = results(F, pair.double(), pair.double())
    for actual, exact in zip(results(tp, x, x.detach()), expected, strict=True):
        assert_like(actual, exact)


def test_a_loss_on_a_gpu(cuda):
    pair, logits, assert_like = two_rows_repeated(COLUMNS, cuda)

    def losses(logits):
        target = torch.arange(len(logits), device=cuda) % 2
        return F.cross_entropy(logits.float(), target, reduction="none")

    found, exact = through_backend(losses)(logits.requires_grad_()), losses(pair.requires_grad_())
    torch.testing.assert_close(found.view(-1, 2), exact.expand(len(found) // 2, 2))
    assert_like(*torch.autograd.grad(found.sum(), logits), *torch.autograd.grad(exact.sum(), pair))
