"""Values and gradients of the loss: in chunks by hand, and on whole logits through the backend."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, assert_equal, each_dtype, randn, small_integers, switches, thread_count
from support.backend_support import logged, through_backend
from support.losses import LinearCase, assert_as_accurate, random_options, random_target

import torch_postops as tp
from torch_postops import _C, steps

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("own_losses_everywhere")]

LIMITS = _C.cpu_thresholds()
LINE, COLUMNS = LIMITS["shortest_line_of_classes"], LIMITS["softmax_columns"]
CHUNK = LIMITS["loss_chunk_rows"]
BLOCK = LIMITS["logits_in_a_block"] // CHUNK


def check(case):
    exact = case.results(case.plain, torch.float64)
    assert_as_accurate(case.results(case.fused), case.results(case.plain), exact)


@pytest.mark.usefixtures("own_products_everywhere")
def test_random_linear_losses(device, rng):
    rows = rng.choice([(), (1,), (7,), (3, 5), (2, 3, 4), (COLUMNS + 3,), (0,), (2, 0)])
    classes = rng.choice([1, 2, 5, LINE - 1, LINE, LINE + 1, 100, 1100])
    check(LinearCase(rng, device, rng.choice(FLOATS), rows, classes, rng.choice([0, 1, 8, 19])))


@pytest.mark.share_of_cases(0.1)
def test_several_chunks_and_blocks(backend, device, rng):
    rows, classes = (2 * CHUNK + 5, 2 * BLOCK + 9) if backend == "cpu" else (1100, 43)
    with (
        switches.own_products_everywhere() if rng.random() < 0.5 else thread_count(3),
        switches.gpu_chunks_of(400),
    ):
        check(LinearCase(rng, device, rng.choice(FLOATS), (rows,), classes, 9))


@pytest.mark.parametrize("case_seed", range(4))
def test_threads_change_no_bit(case_seed):
    case = LinearCase(random.Random(case_seed), "cpu", torch.float32, (CHUNK + 5,), BLOCK + 9, 9)
    with switches.own_products_everywhere():
        with thread_count(1):
            alone = case.results(case.fused)
        with thread_count(3):
            assert_equal(case.results(case.fused), alone)


def through_logits(logits, target, **options):
    def loss(logits, target):
        return F.cross_entropy(logits, target, **options)

    with logged() as log:
        result = through_backend(loss)(logits, target)
    assert log.operators == ["cross_entropy"]
    return result


@pytest.mark.slow
@pytest.mark.share_of_cases(0.4)
def test_random_logits(device, rng):
    dtype, classes = rng.choice(FLOATS), rng.choice([2, 5, LINE - 1, LINE, LINE + 5, 70, 1100])
    rows = rng.choice([(1,), (9,), (COLUMNS + 3,), (2, 3), (2, 17), (2, 3, 5), (2, 12, 11)])
    options = random_options(rng, classes, device, dtype)
    target = random_target(rng, rows, classes, device, options["ignore_index"])
    logits = 3 * randn(*rows, classes + 1, device=device, dtype=dtype)
    logits = rng.choice([logits[..., 1:], logits[..., 1:].contiguous()]).movedim(-1, 1)
    logits = rng.choice([logits, logits.contiguous()])
    upstream = randn(*rows if options["reduction"] == "none" else (), device=device, dtype=dtype)

    def results(function, dtype):
        leaf, weight = logits.detach().to(dtype).requires_grad_(), options["weight"]
        given = options | {"weight": weight if weight is None else weight.to(dtype)}
        loss = function(leaf, target, **given)
        return loss.detach(), *torch.autograd.grad(loss, leaf, upstream.to(dtype))

    exact = results(F.cross_entropy, torch.float64)
    assert_as_accurate(results(through_logits, dtype), results(F.cross_entropy, dtype), exact)


def zero_weight(device, dtype=torch.float32):
    return torch.zeros(2, 1, device=device, dtype=dtype, requires_grad=True)


def test_each_row_has_its_own_gradient(device):
    x, weight = torch.tensor([[1.0], [2.0]], device=device), zero_weight(device)
    losses = tp.linear_cross_entropy(x, weight, torch.arange(2, device=device), reduction="none")
    losses.backward(torch.tensor([0.0, 1.0], device=device))
    assert weight.grad.flatten().tolist() == [1, -1]


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_every_target_is_ignored(device, reduction):
    x, weight = torch.ones(5, 1, device=device, requires_grad=True), zero_weight(device)
    target = torch.full((5,), -100, device=device)
    loss = tp.linear_cross_entropy(x, weight, target, reduction=reduction)
    assert loss.isnan() if reduction == "mean" else loss == 0
    (loss / 0).backward()  # as by the number of targets
    assert not weight.grad.any()
    assert not x.grad.any()


@pytest.mark.parametrize("rows", [4096, 40_960])
def test_chunks_add_up_in_float32(device, rows):
    x = torch.ones(rows, 1, device=device, dtype=torch.bfloat16)
    weight, target = zero_weight(device, x.dtype), torch.zeros(rows, dtype=torch.int64)
    with switches.gpu_chunks_of(72):
        tp.linear_cross_entropy(x, weight, target.to(device), reduction="sum").backward()
    assert weight.grad.flatten().tolist() == [-rows / 2, rows / 2]


def test_a_scaled_float16_loss_is_as_accurate_as_eagers(backend, device):
    rows, classes = (2000, 2000) if backend != "simulated" else (1100, 100)
    x, weight = randn(rows, 4, device=device), randn(classes, 4, device=device)
    target = torch.randint(classes // 2, (rows,)).to(device)

    def gradient(function, dtype):
        leaf = weight.half().to(dtype).requires_grad_()
        (function(x.half().to(dtype), leaf) * 65536).backward()
        return leaf.grad[classes // 2 :]  # No label adds to these, so they are the smallest.

    def plain(x, weight):
        return F.cross_entropy(F.linear(x, weight).to(weight.dtype).double(), target)

    exact = gradient(plain, torch.float64)
    ours = gradient(lambda x, weight: tp.linear_cross_entropy(x, weight, target), torch.float16)
    assert (ours - exact).norm() <= 1.5 * (gradient(plain, torch.float16) - exact).norm()


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("classes", [3, 2 * BLOCK])
def test_logits_of_ten_thousand(device, classes, smoothing):
    bias = (10_000 + torch.randn(classes)).to(device).requires_grad_()
    x, weight = torch.zeros(4, 1, device=device), torch.zeros(classes, 1, device=device)
    target = torch.tensor([0, 1, 2, 0], device=device)
    loss = tp.linear_cross_entropy(x, weight, target, linear_bias=bias, label_smoothing=smoothing)
    exact = F.cross_entropy(bias.double().expand(4, -1), target, label_smoothing=smoothing)
    torch.testing.assert_close(loss, exact.float())
    torch.testing.assert_close(*(torch.autograd.grad(y, bias) for y in (loss, exact)))


@each_dtype(FLOATS)
@pytest.mark.parametrize("classes", [4, 3 * BLOCK])
def test_masked_classes(device, classes, dtype):
    """With many classes, whole blocks are masked."""
    x = torch.ones(3, 1, device=device, dtype=dtype)
    weight = torch.zeros(classes, 1, device=device, dtype=dtype, requires_grad=True)
    chain = [steps.masked_fill(torch.arange(classes, device=device) < classes - 2, -math.inf)]
    target = torch.full((3,), classes - 1, device=device)
    loss = tp.linear_cross_entropy(x, weight, target, post_ops=chain, reduction="sum")
    loss.backward()
    assert loss.item() == pytest.approx(3 * math.log(2))
    assert weight.grad.flatten().tolist() == [0] * (classes - 2) + [1.5, -1.5]


@pytest.mark.parametrize("classes", [3, 40])
@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_a_special_logit_spoils_only_its_row(device, classes, special):
    logits = randn(4, classes, device=device)
    logits[1, 2] = logits[3, 0] = special
    target = torch.tensor([0, 1, 2, -100], device=device)
    expected = F.cross_entropy(logits, target, reduction="none")
    found = through_logits(logits, target, reduction="none")
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("label", [-1, 5, 2**40])
def test_a_target_outside_the_classes(backend, device, label):
    if backend == "cuda":
        pytest.skip("a kernel's assertion would end the process")
    x, target = torch.ones(2, 5), torch.tensor([0, label])
    for function in (
        lambda: tp.linear_cross_entropy(x, torch.ones(5, 5), target),
        lambda: through_logits(x, target),
    ):
        # The simulated grid raises where a GPU's kernel would assert.
        error = IndexError if backend == "cpu" else RuntimeError
        message = f"Target {label} is out of" if backend == "cpu" else "target_is_within_"
        with pytest.raises(error, match=f"{message} ?bounds"):
            function()


@pytest.mark.usefixtures("own_products_everywhere")
@pytest.mark.parametrize("classes", [1000, 50257])
@pytest.mark.parametrize("returns_logits", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_rows_that_are_long_or_not_aligned(device, classes, returns_logits, dtype):
    """The logits rise along a row, so every thread keeps meeting larger ones."""
    x, weight = randn(2, 3, 8, device=device, dtype=dtype), randn(classes, 8, device=device)
    bias = torch.linspace(-20, 20, classes, device=device)
    target = torch.tensor([[0, classes - 1, -100], [classes - 2, 1, classes // 2]], device=device)

    def function(x, weight, bias):
        logits = F.linear(x, weight, bias)
        wide = logits.flatten(0, 1).to(torch.promote_types(x.dtype, torch.float32))
        return F.cross_entropy(wide, target.flatten()), logits if returns_logits else None

    def results(function, wide):
        leaves = [t.detach().to(dtype).to(wide).requires_grad_() for t in (x, weight, bias)]
        loss = function(*leaves)[0]
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    with logged() as log:
        found = results(through_backend(function), dtype)
    assert log.operators[-1].endswith("cross_entropy")
    assert_as_accurate(found, results(function, dtype), results(function, torch.float64))


@pytest.mark.usefixtures("own_products_everywhere")
@pytest.mark.parametrize("classes", range(17, 25))
@pytest.mark.parametrize("way", ["plain", "frozen", "no bias", "second derivative"])
def test_a_head_of_any_size_gives_exact_logits(gpu, classes, way):
    x, weight, bias = (
        small_integers(*shape, device=gpu, dtype=torch.bfloat16, grad=True)
        for shape in [(3, 7, 8), (classes, 8), (classes,)]
    )
    weight.requires_grad_(way != "frozen")
    bias = None if way == "no bias" else bias
    leaves = [t for t in (x, weight, bias) if t is not None and t.requires_grad]
    target = torch.arange(21, device=gpu) % classes
    direction = torch.randint(-1, 2, (3, 7, classes)).to(x)

    def model(x):
        logits = F.linear(x, weight, bias)
        return F.cross_entropy(logits.float().flatten(0, 1), target), logits

    def results(function):
        logits = function(x)[1]
        grads = torch.autograd.grad(
            logits, leaves, direction, create_graph=way.startswith("second")
        )
        if way.startswith("second"):
            grads = torch.autograd.grad(grads[0].sum(), weight)
        return logits.stride(), logits.detach(), grads

    assert_equal(results(through_backend(model)), results(model))
