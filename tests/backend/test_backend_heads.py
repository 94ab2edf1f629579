"""The backend takes normalisations, dropout and masked_fill as real models spell them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, each_dtype, each_layout, randn
from support.backend_support import check, count_fresh_buffers, logged, through_backend
from torch import nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen2.modeling_qwen2 import Qwen2RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

pytestmark = pytest.mark.slow

NEAR = {"rtol": 1e-4, "atol": 1e-4}


@each_layout
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm2d(4),
        lambda: nn.BatchNorm2d(4, momentum=None),
        lambda: nn.BatchNorm2d(4, affine=False),
        lambda: nn.BatchNorm2d(4, track_running_stats=False).eval(),
        lambda: nn.GroupNorm(2, 4),
    ],
)
def test_modules(make, layout):
    norm = make()
    twin, x = copy.deepcopy(norm), layout(torch.randn(3, 4, 5, 5)).requires_grad_()
    compiled = through_backend(lambda x: F.silu(twin(x) + x), fullgraph=False)
    for _ in range(3):
        with logged() as log:
            found = compiled(x)
        expected = F.silu(norm(x) + x)
        torch.testing.assert_close(found, expected)
        grads = [torch.autograd.grad(y.square().sum(), x) for y in (found, expected)]
        torch.testing.assert_close(*grads, **NEAR)
        # Without a momentum, the module reads its counter, and Dynamo stops there.
        is_traced = getattr(norm, "momentum", 0.1) is not None
        assert log.operators[-1].endswith("_norm, add, silu" if is_traced else "add, silu")
    torch.testing.assert_close(twin.state_dict(), norm.state_dict())


@pytest.mark.filterwarnings("ignore:torch_postops. a function runs in eager")
def test_one_value_for_each_channel_is_refused(device):
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        through_backend(nn.BatchNorm1d(3).to(device), fullgraph=False)(randn(1, 3, device=device))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: F.layer_norm(x, x.shape[-1:], w, w),
        lambda x, w: torch.layer_norm(x, (x.size(1), x.size(2))),
        lambda x, w: F.rms_norm(x, [x.shape[-1]], w),
        lambda x, w: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * w,
        lambda x, w: x / (1e-5 + torch.mean(x * x, dim=2, keepdim=True)).sqrt(),
    ],
)
def test_functions(device, norm, dynamic):
    inputs = [randn(*shape, device=device, grad=True) for shape in [(2, 3, 9), (9,)]]
    log = check(lambda x, w: F.gelu(norm(x, w)), inputs, tolerance=NEAR, dynamic=dynamic)
    assert [name.split("_")[1] for name in log.operators] == ["norm, gelu"]


@each_dtype([torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [LlamaRMSNorm, Qwen2RMSNorm, GemmaRMSNorm, T5LayerNorm])
def test_rms_norms_of_language_models_round_where_their_authors_wrote(device, kind, dtype):
    norm = kind(64).to(device, dtype)
    nn.init.normal_(norm.weight)
    x = randn(50, 64, device=device, dtype=dtype, grad=True)
    with logged() as log:
        found = through_backend(norm)(x)
    widens_its_weight = kind is GemmaRMSNorm and dtype != torch.float32
    rounds_before_its_weight = kind is not GemmaRMSNorm and dtype != torch.float32
    chain = "rms_norm, mul" if rounds_before_its_weight else "rms_norm"
    assert log.operators == ["float, add"] * widens_its_weight + [chain]
    expected = norm(x)
    torch.testing.assert_close(found, expected)
    # One rounding more or less would change about a quarter of them.
    assert dtype == torch.float32 or (found != expected).float().mean() < 0.01
    for tensor in (x, norm.weight):
        ours, theirs = (
            torch.autograd.grad(y.square().sum(), tensor, retain_graph=True)[0]
            for y in (found, expected)
        )
        assert (ours - theirs).norm() <= 4 * torch.finfo(dtype).eps * theirs.norm()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (x.pow(2).mean(0, keepdim=True) + 1).rsqrt(),
        lambda x: x * (x.pow(2).mean(-1) + 1).rsqrt(),
        lambda x: x * (x.pow(4).mean(-1, keepdim=True) + 1).rsqrt(),
        lambda x: x.t() * (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt(),
        lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1).sqrt(),
        lambda x: x * (x.pow(2).mean(-1, keepdim=True) + x[0, 0].abs()).rsqrt(),
        lambda x: (x * ((mean := x.pow(2).mean(-1, keepdim=True)) + 1).rsqrt(), mean),
        lambda x: x.double() * (x.half().float().pow(2).mean(-1, keepdim=True) + 1).rsqrt(),
    ],
)
def test_near_misses_of_an_rms_norm(device, function):
    assert "rms_norm" not in check(function, [randn(4, 4, device=device, grad=True)]).operators


def test_what_eager_does_not_keep_may_be_overwritten(device):
    def function(x, bias):
        return F.silu(F.group_norm(x[..., None].repeat(1, 1, 16), 2, bias * 2, bias))

    def shared_cast(x, bias):
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1).rsqrt()).to(x.dtype)

    def overwrite(tensors):
        return [tensor.mul_(3) for tensor in tensors[-2:]]

    for program, dtype in [(function, torch.float16), (shared_cast, torch.float16)]:
        inputs = [randn(*s, device=device, dtype=dtype, grad=True) for s in [(4, 8), (8,)]]
        tolerance = {"rtol": 0.01, "atol": 0.03}
        assert check(program, inputs, afterwards=overwrite, tolerance=tolerance).operators


@pytest.mark.parametrize(
    "tail",
    [
        lambda y, mean, variance: y + mean.cumsum(0),
        lambda y, mean, variance: y * variance,
        lambda y, mean, variance: F.batch_norm(y, mean, variance),
    ],
)
def test_a_reader_of_the_running_statistics_ends_the_chain(tail):
    def function(x, mean, variance):
        return F.silu(tail(F.batch_norm(x, mean, variance, training=True), mean, variance))

    inputs = [randn(5, 3, device="cpu", grad=True), torch.zeros(3), torch.ones(3)]
    assert check(function, inputs).operators[0] == "batch_norm"


@each_layout
@each_dtype([torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_seed_gives_eagers_dropout(layout, dtype, inplace):
    x = layout(randn(2, 3, 9, 9, device="cpu", dtype=dtype)).requires_grad_()
    exactly = {"rtol": 0, "atol": 0}
    log = check(lambda x: F.dropout(x * 2, 0.3, inplace=inplace), [x], tolerance=exactly)
    assert log.operators == ["mul, dropout"]


@pytest.mark.parametrize(
    ("function", "chains"),
    [
        (lambda x: F.dropout(F.dropout(x).relu()) + x, ["dropout, relu, dropout, add"]),
        (lambda x: F.dropout(x) + torch.rand_like(x), ["dropout"]),
        (lambda x: F.dropout(x, 0.2) * F.dropout(x, 0.6), ["dropout", "dropout, mul"]),
        (lambda x: F.dropout(x, 1.0) + F.dropout(x, 0.5), ["dropout, add"]),
    ],
)
def test_draws_keep_their_order(function, chains):
    assert check(function, [randn(9, 9, device="cpu", grad=True)]).operators == chains


def test_fast_dropout():
    function = through_backend(lambda x: F.dropout(x, 0.25) * 3, options={"fast_dropout": True})
    x, results = torch.ones(20_000, requires_grad=True), []
    for call in (function, function, lambda x: F.dropout(x, 0.25) * 3):
        torch.manual_seed(0)
        results.append(call(x))
    first, again, eagers = results
    assert torch.equal(first, again)
    assert not torch.equal(first, eagers)
    assert first.unique().tolist() == pytest.approx([0, 4])
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert_equal(torch.autograd.grad(first.sum(), x)[0], first.detach())


def test_an_option_must_be_a_bool():
    with pytest.raises(Exception, match="the option 'recompute' must be a bool, got 'no'"):
        through_backend(lambda x: x + 1, options={"recompute": "no"})(torch.ones(1))


def test_masked_attention_scores(device):
    def function(q):
        future = torch.ones(6, 6, dtype=torch.bool, device=q.device).triu(1)
        return (q @ q.mT * 0.5).masked_fill(future, -torch.inf).softmax(-1)

    q = randn(32, 6, 4, device=device, grad=True)
    assert check(function, [q]).operators == ["mul, masked_fill"]
    assert count_fresh_buffers(function, [q], (q @ q.mT).nbytes) == 0
