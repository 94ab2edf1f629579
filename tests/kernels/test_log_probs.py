"""Values and gradients of what the loss's pass measures of each row besides its cross-entropy."""

import math

import pytest
import torch
from support import FLOATS, each_dtype, randn, switches
from support.losses import LogProbsCase, assert_as_accurate, plain_log_probs

import torch_postops as tp
from torch_postops import _C

pytestmark = pytest.mark.kernel

LIMITS = _C.cpu_thresholds()
LINE, COLUMNS = LIMITS["shortest_line_of_classes"], LIMITS["softmax_columns"]
CHUNK = LIMITS["loss_chunk_rows"]
BLOCK = LIMITS["logits_in_a_block"] // CHUNK
each_length_of_row = pytest.mark.parametrize("classes", [5, 70, 3 * BLOCK])


def check(case):
    exact = case.results(case.plain, torch.float64)
    assert_as_accurate(case.results(case.fused), case.results(case.plain), exact)


@pytest.mark.share_of_cases(0.5)
@pytest.mark.usefixtures("own_products_everywhere")
def test_random_calls(device, rng):
    rows = rng.choice([(), (1,), (7,), (3, 5), (COLUMNS + 3,), (0,), (2, 0)])
    classes = rng.choice([1, 2, 5, LINE - 1, LINE, LINE + 1, 100, 1100])
    check(LogProbsCase(rng, device, rng.choice(FLOATS), rows, classes, rng.choice([0, 1, 8, 19])))


@pytest.mark.share_of_cases(0.05)
def test_several_chunks_and_blocks(backend, device, rng):
    rows, classes = (2 * CHUNK + 5, 2 * BLOCK + 9) if backend == "cpu" else (1100, 43)
    with switches.gpu_chunks_of(400):
        check(LogProbsCase(rng, device, rng.choice(FLOATS), (rows,), classes, 9))


def of_one_row(logits, label=0):
    x, weight = logits.new_zeros(1), logits.new_zeros(len(logits), 1)
    target = torch.tensor(label, device=logits.device)
    return tp.linear_log_probs(x, weight, target, linear_bias=logits)


def test_two_classes_with_equal_logits(device):
    result = of_one_row(torch.full((2,), 3.0, device=device))
    assert result.entropy.item() == pytest.approx(math.log(2))
    assert result.argmax == 0


@each_length_of_row
@pytest.mark.parametrize("top", [1.0, math.inf, math.nan, -math.inf])
def test_argmax_is_the_first_of_the_largest(device, classes, top):
    logits = torch.full((classes,), -math.inf, device=device)
    logits[[classes // 2, classes // 2 + 1, -1]] = top
    logits[1] = math.inf if math.isnan(top) else -math.inf
    result = of_one_row(logits)
    assert result.argmax == logits.argmax()
    torch.testing.assert_close(result.logsumexp, logits.logsumexp(0), equal_nan=True)


def test_argmax_beyond_the_whole_numbers_of_float32():
    logits = torch.zeros(2**24 + 2)
    logits[-1] = 1
    assert of_one_row(logits).argmax == 2**24 + 1


@each_dtype(FLOATS)
@each_length_of_row
@pytest.mark.parametrize("mask", ["-inf", "lowest"])
def test_a_masked_class_adds_nothing(device, classes, dtype, mask):
    """With many classes, whole blocks are masked."""
    live = torch.tensor([0.5, -1, 2], device=device, dtype=dtype, requires_grad=True)
    masked = live.new_full((classes - 3,), -math.inf if mask == "-inf" else torch.finfo(dtype).min)
    logits = torch.cat([masked, live])
    found = of_one_row(logits, classes - 2)[:3]
    expected = plain_log_probs(live.double(), torch.tensor(1, device=device))[:3]
    torch.testing.assert_close(found, expected, check_dtype=False, rtol=1e-6, atol=1e-6)
    (grad,) = torch.autograd.grad(8 * sum(found), logits)
    assert not grad[:-3].any()
    torch.testing.assert_close(grad[-3:], torch.autograd.grad(8 * sum(expected), live)[0])


@each_length_of_row
@pytest.mark.parametrize("field", range(3), ids=["log_probs", "logsumexp", "entropy"])
def test_only_one_field_gets_a_gradient(device, classes, field):
    """The logits lie near 10,000, where float32 has three digits after the point."""
    logits = (10_000 + randn(classes, device=device)).requires_grad_()
    found = of_one_row(logits, 2)[field]
    expected = plain_log_probs(logits.double(), torch.tensor(2, device=device))[field]
    torch.testing.assert_close(found, expected.float())
    torch.testing.assert_close(*(torch.autograd.grad(y, logits) for y in (found, expected)))


def test_chunks_add_up_in_float32(device):
    x = torch.ones(4096, 1, device=device, dtype=torch.bfloat16)
    weight = x.new_zeros(2, 1).requires_grad_()
    with switches.gpu_chunks_of(72):
        result = tp.linear_log_probs(x, weight, torch.zeros(4096, dtype=torch.int64, device=device))
        result.log_probs.sum().backward()
    assert weight.grad.flatten().tolist() == [2048, -2048]


def test_rows_that_are_not_aligned(device):
    x = torch.tensor([[1.0], [-1], [0.5]], device=device, requires_grad=True)
    weight = torch.linspace(-9, 9, 50_257, device=device)[:, None].requires_grad_()
    target = torch.tensor([50_256, 1, 25_001], device=device)
    found = tp.linear_log_probs(x, weight, target)
    expected = plain_log_probs(x.double() @ weight.double().t(), target)
    assert found.argmax.tolist() == [50_256, 0, 50_256]
    torch.testing.assert_close(found[:3], tuple(field.float() for field in expected[:3]))
    grads = (torch.autograd.grad(sum(fields[:3]).sum(), weight) for fields in (found, expected))
    torch.testing.assert_close(*grads)
