"""A reentrant checkpoint stays one through the backend, and every kind restores its generators."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, on_gpu, randn
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_postops as tp

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_earlier_compilations():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="postops", **{"fullgraph": True} | options)


def reentrant(function, *args):
    return checkpoint(function, *args, use_reentrant=True)


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.linear, self.body = nn.Linear(4, 4), body
        self.register_buffer("statistic", torch.zeros(4))

    def block(self, x):
        return self.body(self, F.gelu(self.linear(x)))

    def forward(self, x):
        for _ in range(2):
            x = reentrant(self.block, x)
        return x


def counts_once(model, h):
    if not torch.is_grad_enabled():
        model.statistic.add_(h.mean(0))
    return h


def counts_twice(model, h):
    with torch.no_grad():
        model.statistic.add_(h.mean(0))
    return h * model.linear.bias


BODIES = {
    "counts_once": counts_once,
    "counts_twice": counts_twice,
    "asks_for_requires_grad": lambda _, h: h * (2 if h.requires_grad else 3),
    "dropout": lambda _, h: F.dropout(h, 0.5),
    "nested": lambda model, h: reentrant(lambda v: counts_once(model, model.linear(v)), h),
    "holds_the_other_kind": lambda model, h: checkpoint(model.linear, h, use_reentrant=False),
}


def trained(body, device, wrap, sizes=(5, 6, 7)):
    torch.manual_seed(0)
    model = Model(body).to(device)
    call, results = wrap(model), []
    for rows in sizes:
        x = randn(rows, 4, device=device, grad=True)
        y = call(x)
        y.square().sum().backward()
        results += [y, x.grad]
    return results, model.statistic, [parameter.grad for parameter in model.parameters()]


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_it_runs_without_gradients_and_then_with_them(device, body):
    assert_close(trained(body, device, compiled), trained(body, device, lambda model: model))


def test_both_of_its_runs_are_fused(device):
    if on_gpu(device):
        pytest.skip("a GPU leaves a lone GELU to PyTorch")

    def gelus_of_pytorch(run):
        with torch.profiler.profile() as profile:
            run()
        return sum(event.name.startswith("aten::gelu") for event in profile.events())

    model, x = Model(counts_once).to(device), randn(5, 4, device=device, grad=True)
    assert [entry.operators[-1] for entry in tp.explain(model, x).fused] == ["gelu"] * 2
    fast = compiled(model)
    fast(x)
    assert gelus_of_pytorch(lambda: fast(x).sum().backward()) == 0
    assert gelus_of_pytorch(lambda: model(x).sum().backward()) > 0


def test_its_parameters_get_no_gradient_if_no_argument_needs_one(device):
    model = Model(counts_once).to(device)
    with pytest.warns(UserWarning, match="None of the inputs have requires_grad"):
        assert not compiled(model)(randn(5, 4, device=device)).requires_grad


def test_its_arguments_and_results_may_be_of_any_kind(device):
    def block(x, unused, scale, nothing, others):
        return x.relu() * scale + others[0], nothing, x.sum(0) * weight, x > 0

    def function(x):
        first, nothing, second, mask = reentrant(block, x, x + 1, 2.5, None, [x.detach()])
        assert nothing is None
        return first * mask + second

    def gradients(function):
        x.grad = weight.grad = None
        function(x).sum().backward()
        return x.grad, weight.grad

    x, weight = randn(5, 4, device=device, grad=True), randn(4, device=device, grad=True)
    assert_close(gradients(compiled(function)), gradients(function))


def test_a_hook_can_take_its_argument_away(device):
    def function(x):
        h = x.t() * 2
        return reentrant(lambda v: F.silu(v + 1).t().view(-1), h)

    def pack(tensor):
        originals.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach().contiguous()

    x, originals = randn(4, 5, device=device, grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = compiled(function)(x)
    gc.collect()
    assert [original() for original in originals] == [None]
    y.sum().backward()
    assert_close(x.grad, torch.autograd.grad(F.silu(x * 2 + 1).sum(), x)[0])


def test_one_that_returns_a_list_is_left_to_eager(device):
    def function(x):
        return (reentrant(lambda v: [v * 2], x)[0] + x).relu()

    x = randn(5, device=device, grad=True)
    y = compiled(function, fullgraph=False)(x)
    assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, function(x))))
    (entry,) = (e for e in tp.explain(function, x).left if e.operators == ("checkpoint",))
    assert "returns something other than" in entry.reason


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_parameter_as_the_only_argument_restores_its_devices_generator(device, use_reentrant):
    class Latents(nn.Module):
        def __init__(self):
            super().__init__()
            self.latents = nn.Parameter(torch.ones(200, device=device))

        def forward(self):
            return checkpoint(
                lambda v: F.dropout(v, 0.5), self.latents, use_reentrant=use_reentrant
            )

    model = Latents()
    y = compiled(model)()
    y.sum().backward()
    assert_equal(model.latents.grad, y)


class Settings:
    """A number that is first read inside a graph's body, and then again after it."""

    def __init__(self):
        self.factor = 0.5


SETTINGS = Settings()


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * SETTINGS.factor

    @staticmethod
    def backward(ctx, grad):
        return grad * SETTINGS.factor


class Scaled(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.norm = call, nn.BatchNorm1d(4)

    def block(self, x):
        return F.gelu(self.norm(x) * SETTINGS.factor)

    def forward(self, x):
        return (self.call(self, self.call(self, x)) * SETTINGS.factor).tanh()


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: reentrant(model.block, x),
        lambda model, x: checkpoint(model.block, x, use_reentrant=False),
        lambda _, x: Scale.apply(x),
    ],
    ids=["reentrant", "non_reentrant", "custom_function"],
)
def test_a_number_that_changes_may_be_read_in_several_bodies(device, call, dynamic):
    def steps(model, run):
        seen = []
        for rows, SETTINGS.factor in [(5, 0.5), (6, 0.25), (7, 1.5)]:
            y = run(x := inputs[:rows].clone().requires_grad_())
            y.square().sum().backward()
            seen += [y, x.grad, model.norm.running_mean.clone()]
        return seen

    inputs = randn(7, 4, device=device).double()
    ours, eager = (Scaled(call).to(inputs) for _ in range(2))
    assert_close(steps(ours, compiled(ours, dynamic=dynamic)), steps(eager, eager))
