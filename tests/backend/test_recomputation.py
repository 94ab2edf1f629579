"""A layer that would keep a chain's result keeps the means to compute it again."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import channels_last, kept_bytes
from support.backend_support import through_backend
from support.profiling import profiled
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.slow

CHANNELS, SHAPE = 16, (4, 16, 16, 16)


def conv():
    return nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False)


def normalised(*activation):
    norm = nn.BatchNorm2d(CHANNELS)
    nn.init.normal_(norm.bias)
    return nn.Sequential(conv(), norm, *activation)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = normalised()

    def forward(self, x):
        return F.relu(self.body(x) + x)


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gate = normalised(nn.SiLU()), nn.Conv2d(CHANNELS, CHANNELS, 1)

    def forward(self, x):
        x = self.body(x)
        return self.gate(F.adaptive_avg_pool2d(x, 1)).sigmoid() * x


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.gate, self.up, self.down = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        h = self.norm(x.contiguous())
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


# Each with the share of eager's memory that is enough for it.
NETWORKS = {
    "plain": (lambda: [normalised(nn.SiLU()) for _ in range(4)], 0.45),
    "pooled": (lambda: [normalised(nn.SiLU(), nn.AvgPool2d(3, 1, 1)) for _ in range(3)], 0.6),
    "residual": (lambda: [Residual() for _ in range(6)], 0.75),
    "excited": (lambda: [Excited() for _ in range(3)], 0.4),
    "gated": (lambda: [Gated() for _ in range(3)], 0.6),
    "dropped": (lambda: [conv(), nn.GELU(), nn.Dropout(0.1)] * 3, 0.55),
}
each_network = pytest.mark.parametrize("name", NETWORKS)


def twins(name, device, dtype=torch.float64, **options):
    eager = nn.Sequential(*NETWORKS[name][0](), conv()).to(device, dtype)
    x = channels_last(torch.randn(SHAPE)) if name != "gated" else torch.randn(SHAPE)
    ours = through_backend(copy.deepcopy(eager), options=options)
    return ours, eager, x.to(device, dtype).requires_grad_()


def loss_of(model, x):
    torch.manual_seed(0)
    return model(x).square().mean()


def gradients(loss, model, x, **options):
    return torch.autograd.grad(loss, [x, *model.parameters()], **options)


def activation():
    """No leaf, since a recipe never reads a trainable one."""
    return torch.randn(512, 64, requires_grad=True).clone()


def count_recomputations(profile):
    """In a backward that has none of our products."""
    return sum("backward" not in name for name in profile.our_operators)


@each_network
def test_less_is_kept(name):
    ours, eager, x = twins(name, "cpu", torch.float32)
    ours(x)
    with_recipes, eagers = kept_bytes(lambda: ours(x)), kept_bytes(lambda: eager(x))
    assert with_recipes < NETWORKS[name][1] * eagers
    without = twins(name, "cpu", torch.float32, recompute=False)[0]
    without(x)
    assert with_recipes < kept_bytes(lambda: without(x)) <= eagers * 1.02


@each_network
def test_repeated_and_double_backward(device, name):
    def observe(model):
        loss = loss_of(model, x)
        found = [gradients(loss, model, x, retain_graph=True) for _ in range(2)]
        penalty = gradients(loss, model, x, create_graph=True)[0].square().sum()
        return found, gradients(penalty + loss, model, x), list(model.buffers())

    ours, eager, x = twins(name, device)
    torch.testing.assert_close(observe(ours), observe(eager))


@each_network
def test_twins_train_alike(name):
    *models, x = twins(name, "cpu")
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
        for step in range(20):
            optimizer.zero_grad()
            loss_of(model, x.detach() + step % 3).backward()
            optimizer.step()
    torch.testing.assert_close(*(list(model.state_dict().values()) for model in models))


@pytest.mark.parametrize("name", ["plain", "gated"])
def test_autocast(name):
    ours, eager, x = twins(name, "cpu", torch.float32)
    x = x.detach().repeat(2, 1, 1, 1).requires_grad_()
    exact = gradients(loss_of(eager, x), eager, x)[1]
    with torch.autocast("cpu", torch.bfloat16):
        losses = [loss_of(model, x) for model in (ours, eager)]
        assert kept_bytes(lambda: ours(x)) < 0.6 * kept_bytes(lambda: eager(x))
    found = [
        gradients(loss, model, x)[1] for loss, model in zip(losses, (ours, eager), strict=True)
    ]
    assert (found[0] - exact).norm() < 1.5 * (found[1] - exact).norm()


@pytest.mark.parametrize("way", ["checkpoint", "offloading", "no hooks"])
def test_the_users_hooks_come_first(way):
    def loss(model):
        if way == "checkpoint":
            return checkpoint(loss_of, model, x, use_reentrant=False)
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: t.detach().numpy().copy(), torch.tensor
        )
        with (
            hooks if way == "offloading" else torch.autograd.graph.disable_saved_tensors_hooks("no")
        ):
            return loss_of(model, x)

    ours, eager, x = twins("plain", "cpu")
    torch.testing.assert_close(*(gradients(loss(model), model, x) for model in (ours, eager)))
    assert way == "no hooks" or kept_bytes(lambda: loss(ours)) < x.nbytes / 4


@pytest.mark.parametrize("unseen", [False, True], ids=["counted", "through data"])
def test_a_later_write_raises_or_has_no_effect(device, unseen):
    ours, eager, x = twins("plain", device)
    last = list(ours.parameters())[-1]
    (expected,) = torch.autograd.grad(loss_of(eager, x), list(eager.parameters())[-1])
    for tensor in [*ours.parameters(), *ours.buffers(), x]:
        loss, before = loss_of(ours, x), tensor.detach().clone()
        (tensor.data if unseen else tensor.detach()).add_(1)
        must_raise = tensor is last and not unseen
        with (
            pytest.raises(RuntimeError, match="inplace") if must_raise else contextlib.nullcontext()
        ):
            torch.testing.assert_close(torch.autograd.grad(loss, last)[0], expected)
        tensor.detach().copy_(before)


def test_a_write_to_the_input_of_a_recipe_raises():
    weight, x = torch.randn(64, 64, requires_grad=True), activation()
    y = through_backend(lambda x: F.gelu(x) @ weight)(x)
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), weight)


def test_several_readers_share_one_recomputation():
    weights = [torch.randn(64, 64, requires_grad=True) for _ in range(3)]

    def function(x):
        h = F.gelu(x)
        return [h @ weight for weight in weights]

    loss = sum(through_backend(function)(activation())).sum()
    for _ in range(2):
        with profiled() as profile:
            loss.backward(retain_graph=True)
        assert count_recomputations(profile) == 1


def test_a_result_that_leaves_the_graph_is_not_computed_again():
    weight = torch.randn(64, 64, requires_grad=True)
    function = through_backend(lambda x: ((h := F.gelu(x)) @ weight, h[0]))
    y, _ = function(activation())
    with profiled() as profile:
        y.sum().backward()
    assert count_recomputations(profile) == 0


@each_network
def test_nothing_outlives_the_graph(name):
    ours, _, x = twins(name, "cpu", torch.float32)
    ours(x)
    gc.collect()
    gc.disable()
    try:
        assert kept_bytes(lambda: ours(x).shape) == 0
        assert kept_bytes(lambda: (y := loss_of(ours, x), gradients(y, ours, x))[0]) < 1000
        alive = weakref.ref(y := ours(x))
        del y
        assert alive() is None
    finally:
        gc.enable()
