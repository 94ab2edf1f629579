"""On a GPU, attention that is written out becomes PyTorch's function where that means the same."""

import math

import pytest
import torch
import torch.nn.functional as F
from support.backend_support import logged, through_backend
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_postops._extension import _C

N = 128
pytestmark = pytest.mark.usefixtures("own_products_everywhere")


def inputs(device, dtype=torch.bfloat16):
    """The mask hides the future, and all of rows 3 and 5."""
    q, k, v = torch.randn(3, 2, 4, N, 16).to(device, dtype)
    mask = torch.full((N, N), torch.finfo(dtype).min, dtype=dtype).triu(1)
    mask[3], mask[5] = torch.finfo(dtype).min, -math.inf
    return q, k, v, mask.to(device)


def plain(q, k, v, mask):
    return (q @ k.mT * 0.25).softmax(-1) @ v


def masked(q, k, v, mask):
    wide = torch.promote_types(q.dtype, torch.float32)
    return (q @ k.mT / 4 + mask).softmax(-1, dtype=wide).to(q.dtype) @ v


def channels_first(q, k, v, mask):
    q, k, v = (x[0].mT.contiguous() for x in (q, k, v))
    return torch.einsum("bts,bcs->bct", torch.einsum("bct,bcs->bts", q / 4, k).softmax(-1), v)


def run(function, tensors):
    with logged() as log:
        result = through_backend(function)(*tensors)
    reasons = [entry.reason for entry in log.report.left if entry.operators == ("attention",)]
    assert ("attention" in log.operators) == (not reasons)
    return result, " ".join(reasons)


@pytest.mark.parametrize("function", [plain, masked, channels_first])
def test_inference_is_as_accurate_as_eager(gpu, function):
    tensors = inputs(gpu)
    exact, eager = function(*(x.double() for x in tensors)), function(*tensors)
    ours, reason = run(function, tensors)
    assert not reason
    assert (ours.dtype, ours.stride()) == (eager.dtype, eager.stride())
    assert torch.equal(ours.isnan(), eager.isnan())
    assert (ours - exact).nan_to_num().norm() <= (eager - exact).nan_to_num().norm()


@pytest.mark.parametrize("function", [plain, masked])
def test_a_row_of_scores_at_minus_infinity_is_nan(gpu, function):
    q, k, v, mask = inputs(gpu)
    q, k = q.abs(), k.abs()
    q[0, 1, 7, 2] = k[1, 2, :, 3] = -math.inf
    ours, reason = run(function, [q, k, v, mask])
    assert not reason and ours[0, 1, 7].isnan().all()
    assert torch.equal(ours.isnan(), function(q, k, v, mask).isnan())


def drops(q, k, v, mask):
    return F.dropout((q @ k.mT).softmax(-1), 0.1) @ v


def caps(q, k, v, mask):
    return (q @ k.mT).tanh().softmax(-1) @ v


def fills(q, k, v, mask):
    return (q @ k.mT).masked_fill(mask < 0, -math.inf).softmax(-1) @ v


def has_a_mask_for_each_head(q, k, v, mask):
    return masked(q, k, v, mask.repeat(2, 4, 1, 1))


@pytest.mark.parametrize(
    ("function", "dtype", "words"),
    [
        (drops, torch.bfloat16, "dropout"),
        (caps, torch.bfloat16, "no steps"),
        (fills, torch.bfloat16, "a fill"),
        (has_a_mask_for_each_head, torch.bfloat16, "more memory"),
        (masked, torch.float16, "bfloat16 mask"),
        (plain, torch.float32, "float32"),
    ],
)
def test_what_could_differ_is_left_alone(gpu, function, dtype, words):
    assert words in run(function, inputs(gpu, dtype))[1]


def test_training_is_left_alone_and_has_second_derivatives(gpu):
    q, *rest = inputs(gpu)
    result, reason = run(plain, [q.requires_grad_(), *rest])
    assert "second derivative" in reason
    (gradient,) = torch.autograd.grad(result.square().sum(), q, create_graph=True)
    assert torch.autograd.grad(gradient.square().sum(), q)[0].any()


def test_it_does_not_fall_into_pytorchs_plain_form(gpu):
    with sdpa_kernel(SDPBackend.MATH):
        assert "no fused kernel" in run(plain, inputs(gpu))[1]


def test_by_default_a_small_call_is_left_alone(gpu, monkeypatch):
    monkeypatch.setattr(_C.switches, "products_must_pay", True)
    assert "too few scores" in run(plain, inputs(gpu))[1]
