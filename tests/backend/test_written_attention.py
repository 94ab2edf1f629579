"""Attention that is written out by hand runs as one operator, and means what it did."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import kept_bytes, peak_bytes
from support.backend_support import check, logged, observe, through_backend
from support.profiling import profiled
from torch.utils.checkpoint import checkpoint

from torch_postops._extension import _C

pytestmark = pytest.mark.usefixtures("own_products_everywhere")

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


def shifted_windows(q, k, v, bias):
    scores = (q * 0.3) @ k.mT + bias[None]
    shifts = q.new_zeros(2, N, N)
    shifts[1, :20, 20:] = -100
    scores = scores.view(-1, 2, *bias.shape) + shifts[:, None]
    return scores.flatten(0, 1).softmax(-1) @ v


def heads_not_first(q, k, v, bias):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = (torch.einsum("bihd,bjhd->bhij", q, k) * 0.3 + bias).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", F.dropout(weights, 0.2), v)


def heads_last(q, k, v, bias):
    scores = torch.einsum("bhjd,bhid->bijh", k, q)
    scores.masked_fill_(FUTURE[..., None], -1e9)
    return torch.einsum("bhjd,bijh->ibhd", v, scores.softmax(2))


def grouped_heads(q, k, v, bias):
    k, v = k[::2, 0], v[::2, 1]
    scores = torch.einsum("bghid,bjd->bghij", q.unflatten(0, (2, 2)), k) + bias
    return torch.einsum("bghij,bjd->bghid", scores.softmax(-1), v)


def tensors_as_numbers(q, k, v, bias):
    scores = q @ k.mT / torch.full([], 3.0)
    filler = torch.tensor(torch.finfo(scores.dtype).min, dtype=scores.dtype)
    return (torch.where(~FUTURE, scores, filler) + bias).softmax(-1) @ v


def unused_weights(q, k, v, bias):
    weights = (q @ k.mT).softmax(-1)
    weights.view(12, N, N).mean(0).squeeze(0)
    return weights @ v


def channels_first(q, k, v, bias):
    q, k, v = (x.flatten(0, 1).mT.contiguous() for x in (q, k, v))
    scores = torch.einsum("bct,bcs->bts", q * 0.5, k * 0.5)
    return torch.einsum("bts,bcs->bct", scores.softmax(-1).type(scores.dtype), v)


def values_on_the_left(q, k, v, bias):
    weights = (torch.bmm(q[0], k[0].mT) * 0.3).softmax(2)
    return torch.bmm(v[0].mT, weights.permute(0, 2, 1))


def into_an_empty_tensor(q, k, v, bias):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = torch.baddbmm(q.new_empty(12, N, N).detach(), q, k.mT, beta=0, alpha=0.3)
    weights = scores.view(4, 3, N, N).softmax(-1)
    return torch.bmm(F.dropout(weights, 0.2).view(12, N, N), v)


FORMS = [causal, capped, in_place, by_einsum, by_baddbmm, two_masks, by_where, shared_keys]
FORMS += [shifted_windows, heads_not_first, heads_last, grouped_heads, tensors_as_numbers]
FORMS += [unused_weights, channels_first, values_on_the_left, into_an_empty_tensor]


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


def hiding_a_row(*ways):
    """Each way is "add" or "fill", with a number. The second hides only the future."""
    whole_row = FUTURE | (torch.arange(N) == 7)[:, None]

    def function(q, k, v, bias):
        scores = q @ k.mT * 0.3
        for (way, value), hidden in zip(ways, (whole_row, FUTURE), strict=False):
            if way == "add":
                scores = scores + additive(hidden, value, q)
            else:
                scores = scores.masked_fill(hidden, value)
        return F.dropout(scores.softmax(-1), 0.1) @ v, torch.rand(3)

    return function


def check_that_one_form_runs(function, leaves):
    """Returns whether that was the kernel."""
    log = check(function, leaves, has_kernel=False, tolerance={"rtol": 1e-5, "atol": 3e-5})
    is_taken = "attention" in log.operators
    compiled = torch.compile(function, backend="postops", fullgraph=True)
    with profiled() as profile:
        observe(compiled, leaves)
    assert ("attention" in profile.our_operators) == is_taken
    return is_taken


@pytest.mark.parametrize(
    ("ways", "is_taken"),
    [
        ([("add", LOWEST)], True),
        ([("add", -1e9)], True),
        ([("fill", LOWEST)], True),
        ([("fill", -1e9), ("fill", -1e9)], True),
        ([("fill", -1e9), ("fill", -1e4)], False),
        ([("fill", -1e4), ("add", -1e4)], False),
        ([("add", LOWEST), ("fill", LOWEST)], False),
        ([("add", -math.inf)], False),
        ([("fill", -math.inf)], False),
    ],
    ids=str,
)
def test_a_wholly_masked_row_costs_no_second_run(ways, is_taken):
    assert check_that_one_form_runs(hiding_a_row(*ways), inputs()) == is_taken


@pytest.mark.parametrize("way", ["add", "fill"])
def test_without_gradients_the_kernel_gives_a_hidden_row_nan(way):
    leaves = [x.detach() for x in inputs()]
    assert check_that_one_form_runs(hiding_a_row((way, -math.inf)), leaves)


def test_a_wholly_filled_sequence_gives_its_bias_no_gradient():
    padding = torch.arange(N) >= torch.tensor([N, 0, 9, 30]).view(4, 1, 1, 1)

    def function(q, k, v, bias):
        return (q @ k.mT * 0.3 + bias[0]).masked_fill(padding, -1e9).softmax(-1) @ v

    assert check_that_one_form_runs(function, inputs())


def test_a_row_of_the_lowest_float16_has_eagers_weights():
    def function(q, k, v, bias):
        lowest = torch.full((N,), torch.finfo(q.dtype).min, dtype=q.dtype)
        return (q @ k.mT * 0.3 + lowest).softmax(-1) @ v

    assert not check_that_one_form_runs(function, inputs(dtype=torch.float16))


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


def writes_its_mask_between(q, k, v, bias):
    scores, mask = q @ k.mT, q.new_zeros(N)
    scores = scores + mask
    mask[:9] = -1e4
    return (scores + mask).softmax(-1) @ v


def drops_in_another_order(q, k, v, bias):
    return F.dropout((k @ q.mT).softmax(-2), 0.5).transpose(2, 3) @ v


def reshapes_its_matrices(q, k, v, bias):
    return (q @ k.mT).view(4, 3, 2 * N, -1).softmax(-1).view(4, 3, N, N) @ v


def regroups_without_common_factors(q, k, v, bias):
    return ((q @ k.mT + bias).view(3, 4, N, N) + bias[:, None]).softmax(-1) @ v.view(3, 4, N, 8)


def fills_with_a_tensor_of_zero(q, k, v, bias):
    return torch.where(FUTURE, torch.zeros(()), q @ k.mT).softmax(-1) @ v


def trains_its_temperature(q, k, v, bias):
    return (q @ k.mT * bias[0, 0, 0]).softmax(-1) @ v


@pytest.mark.parametrize(
    "function",
    [
        *(writes_its_mask_between, drops_in_another_order, reshapes_its_matrices),
        *(regroups_without_common_factors, fills_with_a_tensor_of_zero, trains_its_temperature),
        *(returns_weights, draws_between, writes_between, adds_booleans, fills_with_zero),
        *(scales_the_mask, normalises_columns, rounds_the_weights, sums_over_queries),
    ],
)
def test_what_means_something_else_is_left_alone(function):
    assert "attention" not in check(function, inputs(), has_kernel=False).operators


def test_the_option_for_products_turns_it_off():
    log = check(causal, inputs(), has_kernel=False, options={"products": False})
    assert "attention" not in log.operators


@pytest.mark.parametrize(
    ("batch", "length", "is_taken"), [(1, N, False), (6, N, True), (90, 16, False)]
)
def test_by_default_it_is_taken_only_where_it_is_faster(monkeypatch, batch, length, is_taken):
    monkeypatch.setattr(_C.switches, "products_must_pay", True)
    leaves = [x.detach().repeat(batch, 1, 1, 1) for x in inputs(length)[:3]]
    log = check(causal, [*leaves, FUTURE], has_kernel=False)
    assert ("attention" in log.operators) == is_taken


def test_a_declined_call_does_not_decide_for_the_next():
    compiled = through_backend(causal, dynamic=True)
    for length, is_taken in [(16, False), (16, False), (N, True), (16, False)]:
        with logged() as log:
            compiled(*inputs(length, width=16))
        assert ("attention" in log.operators) == is_taken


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


@pytest.mark.parametrize(("values_are_late", "dynamic"), [(True, False), (False, True)])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(33, 33, 128), (64, 64, 128), (64, 260, 128), (197, 197, 64)]
)
def test_temporary_inputs_do_not_raise_the_peak(
    monkeypatch, queries, keys, width, trains, values_are_late, dynamic
):
    def function(q, k, v):
        return ((q * 0.1) @ (k * 2).mT).softmax(-1) @ (v * 2 if values_are_late else v)

    monkeypatch.setattr(_C.switches, "products_must_pay", True)
    lengths, compiled = (queries, keys, keys), through_backend(function, dynamic=dynamic)
    leaves = [torch.randn(16, 4, n, width, requires_grad=trains) for n in lengths]

    def step(function):
        result = function(*leaves)
        return torch.autograd.grad(result, leaves, result.detach()) if trains else result

    with logged() as log:
        step(compiled)
    assert "attention" in log.operators or queries < 197
    assert peak_bytes(lambda: step(compiled)) <= peak_bytes(lambda: step(function))


@pytest.mark.parametrize("repeats", [1, 4])
@pytest.mark.parametrize("is_written_out", [False, True])
def test_a_trained_mask_keeps_no_more_than_eager(is_written_out, repeats):
    def function(q, k, v, bias):
        q, k, v, mask = q + 1, k + 1, v + 1, bias.repeat(repeats, 1, 1, 1).sin()
        if is_written_out:
            return ((q @ k.mT + mask).softmax(-1) @ v).sum()
        return F.scaled_dot_product_attention(q, k, v, mask).sum()

    leaves, compiled = inputs(), through_backend(function, options={"recompute": False})
    with logged() as log:
        compiled(*leaves)
    assert any(name.endswith("attention") for name in log.operators) == (repeats == 1)
    assert kept_bytes(lambda: compiled(*leaves)) <= kept_bytes(lambda: function(*leaves))


def test_it_does_not_hold_a_large_tensor_for_a_slice_of_it():
    def function(x):
        q, k, v = (x + 1)[:, :N].transpose(1, 2).chunk(3, -1)
        return ((q @ k.mT).softmax(-1) @ v).sum()

    x, compiled = torch.randn(2, 16 * N, 3, 24, requires_grad=True), through_backend(function)
    compiled(x)
    assert kept_bytes(lambda: compiled(x)) <= kept_bytes(lambda: function(x))
