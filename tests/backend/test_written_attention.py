"""Attention that is written out by hand runs as one operator, and means what it did."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import kept_bytes, peak_bytes
from support.backend_support import check, logged, observe, through_backend
from torch.utils.checkpoint import checkpoint

N = 64
FUTURE = torch.ones(N, N, dtype=torch.bool).triu(1)
LOWEST = torch.finfo(torch.float32).min


def inputs(length=N, dtype=torch.float32, width=8):
    torch.manual_seed(0)
    shapes = [(4, 3, length, width)] * 3 + [(3, length, length)]
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def additive(hidden, value, like):
    return torch.zeros(hidden.shape, dtype=like.dtype).masked_fill(hidden, value)


def causal(q, k, v, bias):
    scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
    future = FUTURE[: q.size(2), : q.size(2)]
    return F.dropout(F.softmax(scores.masked_fill(future, -math.inf), dim=-1), 0.2) @ v


def capped(q, k, v, bias):
    scores = torch.tanh(torch.matmul(q, k.mT) * 0.3 / 2.0) * 2.0 + additive(FUTURE, -1e9, q)
    return torch.matmul(scores.softmax(-1).type(v.dtype), v)


def in_place(q, k, v, bias):
    scores = q @ k.mT
    scores /= 3
    scores += bias
    scores.masked_fill_(FUTURE, -1e4)
    return scores.softmax(3) @ v


def by_einsum(q, k, v, bias):
    scores = torch.einsum("b h i d, b h j d -> b h i j", q * 0.3, k)
    return torch.einsum("...ij,...jd->...id", (bias + scores).softmax(-1), v)


def by_baddbmm(q, k, v, bias):
    return torch.bmm(torch.baddbmm(bias[0], q[0], k[0].mT, alpha=0.3).softmax(-1), v[0])


def two_masks(q, k, v, bias):
    return (q @ k.mT + bias + additive(FUTURE, LOWEST, q)).softmax(-1) @ v


def by_where(q, k, v, bias):
    scores = torch.where(FUTURE, -1e9, q @ k.mT).where(torch.arange(N) != 5, -math.inf)
    return F.dropout(scores.softmax(-1), 0.5, training=False) @ v


def shared_keys(q, k, v, bias):
    return (q @ k[:, :1].mT).softmax(-1) @ v[:, :1]


def checkpointed(q, k, v, bias):
    def block(q, k, v):
        before = torch.rand(8)
        return causal(q, k, v, None) * before + torch.rand(8)

    return checkpoint(block, q, k, v, use_reentrant=False) + torch.rand(8)


FORMS = [causal, capped, in_place, by_einsum, by_baddbmm, two_masks, by_where, shared_keys]


def errors(function, leaves, exact):
    found = observe(function, leaves)[1]
    pairs = zip(*([x["values"][0], *x["gradients"]] for x in (found, exact)), strict=True)
    return torch.tensor([(a - b).norm() / b.norm() for a, b in pairs if b is not None])


def assert_as_accurate_as_eager(function, compiled, leaves):
    exact = observe(function, [x.double() for x in leaves])[1]
    with logged() as log:
        ours = errors(compiled, leaves, exact)
    assert "attention" in log.operators
    assert (ours <= 2 * errors(function, leaves, exact)).all()
    assert observe(compiled, leaves)[0] == observe(function, leaves)[0]


@pytest.mark.parametrize("function", FORMS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_each_form_is_as_accurate_as_eager(function, dynamic):
    assert_as_accurate_as_eager(function, through_backend(function, dynamic=dynamic), inputs())


def test_one_graph_serves_several_lengths():
    compiled = through_backend(causal, dynamic=True)
    for length in (48, 57):
        assert_as_accurate_as_eager(causal, compiled, inputs(length))


def test_dropout_in_a_checkpoint_draws_eagers_numbers():
    assert_as_accurate_as_eager(checkpointed, through_backend(checkpointed), inputs())


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_float32_softmax_between_bfloat16_products(autocasts):
    def function(q, k, v, bias):
        wide = torch.promote_types(q.dtype, torch.float32)
        with torch.autocast("cpu", enabled=autocasts):
            weights = F.softmax(q @ k.mT + bias[0], -1, dtype=wide).to(q.dtype)
            return F.dropout(weights, 0.1) @ v

    leaves = inputs(dtype=torch.float32 if autocasts else torch.bfloat16)
    compiled = through_backend(function)
    assert_as_accurate_as_eager(function, compiled, leaves)
    assert compiled(*leaves).dtype == torch.bfloat16


@pytest.mark.parametrize("value", [-math.inf, LOWEST, -1e9])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_wholly_masked_row(value, is_added):
    hidden = FUTURE.clone()
    hidden[7] = True

    def function(q, k, v, bias):
        scores = q @ k.mT * 0.3
        masked = (
            scores + additive(hidden, value, q) if is_added else scores.masked_fill(hidden, value)
        )
        return F.dropout(masked.softmax(-1), 0.1) @ v, torch.rand(3)

    log = check(function, inputs(), has_kernel=False, tolerance={"rtol": 1e-5, "atol": 3e-5})
    assert ("attention" in log.operators) == (is_added and value > -math.inf)


def test_a_row_of_the_lowest_float16_has_eagers_weights():
    def function(q, k, v, bias):
        lowest = torch.full((N,), torch.finfo(q.dtype).min, dtype=q.dtype)
        return (q @ k.mT * 0.3 + lowest).softmax(-1) @ v

    check(function, inputs(dtype=torch.float16), has_kernel=False)


def returns_weights(q, k, v, bias):
    return (weights := (q @ k.mT).softmax(-1)) @ v, weights


def draws_between(q, k, v, bias):
    return F.dropout((q @ k.mT).softmax(-1), 0.5) @ F.dropout(v, 0.5)


def writes_between(q, k, v, bias):
    scores = q @ k.mT + bias
    bias.mul_(2)
    return scores.softmax(-1) @ v


def adds_booleans(q, k, v, bias):
    return (q @ k.mT + FUTURE).softmax(-1) @ v


def fills_with_zero(q, k, v, bias):
    return (q @ k.mT).masked_fill(FUTURE, 0).softmax(-1) @ v


def scales_the_mask(q, k, v, bias):
    return ((q @ k.mT + bias) * 0.5).softmax(-1) @ v


def normalises_columns(q, k, v, bias):
    return (q @ k.mT).softmax(-2) @ v


def rounds_the_weights(q, k, v, bias):
    return (q @ k.mT).softmax(-1).half().float() @ v


def sums_over_queries(q, k, v, bias):
    return torch.einsum("bhji,bhjd->bhid", (q @ k.mT).softmax(-1), v)


@pytest.mark.parametrize(
    "function",
    [
        *(returns_weights, draws_between, writes_between, adds_booleans, fills_with_zero),
        *(scales_the_mask, normalises_columns, rounds_the_weights, sums_over_queries),
    ],
)
def test_what_means_something_else_is_left_alone(function):
    assert "attention" not in check(function, inputs(), has_kernel=False).operators


def test_the_option_for_products_turns_it_off():
    log = check(causal, inputs(), has_kernel=False, options={"products": False})
    assert "attention" not in log.operators


def test_the_mask_and_the_result_may_be_written_before_backward():
    def function(q, k, v, bias):
        return (q @ k.mT * 0.3 + bias[0]).softmax(-1) @ v

    def overwrite(tensors):
        tensors[0].zero_()
        tensors[-1].zero_()

    tolerance = {"rtol": 1e-5, "atol": 3e-5}
    log = check(function, inputs(), afterwards=overwrite, tolerance=tolerance)
    assert log.operators == ["attention"]


@pytest.mark.parametrize(
    "then",
    [
        lambda y: (y * 2).tanh(),
        lambda y: y.mul_(2).add_(1),
        lambda y: y.flatten().mul_(2).add_(1),
        lambda y: F.layer_norm(y.add_(1).mul_(2), [8]),
    ],
)
def test_a_later_chain_leaves_the_saved_result_alone(then):
    def block(q, k, v):
        return then(causal(q, k, v, None)).sin()

    def function(q, k, v, bias):
        return checkpoint(block, q, k, v, use_reentrant=False)

    assert_as_accurate_as_eager(function, through_backend(function), inputs())


@pytest.mark.parametrize(("length", "width", "share"), [(N, 8, 0.3), (16, 64, 1)])
def test_it_keeps_no_more_than_eager(length, width, share):
    leaves, compiled = inputs(length, width=width), through_backend(causal)
    compiled(*leaves)
    ours, eagers = (kept_bytes(lambda f=f: f(*leaves).sum()) for f in (compiled, causal))
    assert ours <= share * eagers

    def step(function):
        return torch.autograd.grad(function(*leaves).sum(), leaves[:3])

    assert peak_bytes(lambda: step(compiled)) <= peak_bytes(lambda: step(causal))


def test_it_does_not_hold_a_large_tensor_for_a_slice_of_it():
    def function(x):
        q, k, v = (x + 1)[:, :N].transpose(1, 2).chunk(3, -1)
        return ((q @ k.mT).softmax(-1) @ v).sum()

    x, compiled = torch.randn(2, 16 * N, 3, 24, requires_grad=True), through_backend(function)
    compiled(x)
    assert kept_bytes(lambda: compiled(x)) <= kept_bytes(lambda: function(x))
