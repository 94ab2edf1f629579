"""The backend needs no more memory than eager, and keeps nothing that the program may overwrite."""

import pytest
import torch
import torch.nn.functional as F
from support import kept_bytes, peak_bytes, randn, thread_count
from support.backend_support import check, count_fresh_buffers, logged, through_backend

pytestmark = pytest.mark.slow


def a_running_total(x, ws, bias):
    total = x @ ws[0]
    for w in ws[1:]:
        total += x @ w
    return total.relu_()


def a_new_total_each_time(x, ws, bias):
    total = x
    for w in ws:
        total = (total + x @ w) * 0.5
    return total


def a_total_of_slices(x, ws, bias):
    total = x[:8] * 2
    for w in ws:
        total = (total + (x @ w)[:8]).relu()
    return total


def a_total_that_starts_from_a_buffer_we_cannot_overwrite(x, ws, bias):
    total = x.cumsum(0).detach() * 2
    total += x @ ws[0]
    return total.relu_()


def in_place_on_a_view(x, ws, bias):
    return F.linear(x.view(4, -1, 64), ws[0], bias).view(-1, 64).mul_(2).tanh_()


def in_place_on_a_transposed_view(x, ws, bias):
    return F.silu((x @ ws[0]).t().mul_(2), inplace=True), (bias + 1).relu()


def a_batch_norm_of_what_is_kept_anyway(x, ws, bias):
    return F.batch_norm(x, bias.detach(), bias.detach().exp(), bias, bias).relu()


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(
    "function",
    [
        a_running_total,
        a_new_total_each_time,
        a_total_of_slices,
        a_total_that_starts_from_a_buffer_we_cannot_overwrite,
        in_place_on_a_view,
        in_place_on_a_transposed_view,
        a_batch_norm_of_what_is_kept_anyway,
    ],
)
def test_the_peak_does_not_rise(function, training):
    x, bias = torch.randn(1024, 64), torch.randn(64, requires_grad=training)
    inputs = x, [torch.randn(64, 64, requires_grad=training) for _ in range(7)], bias
    compiled = through_backend(function)
    with logged() as log:
        torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=1e-4, atol=1e-3)
    assert log.operators
    # A mask is a thirty-second of its tensor, and each of the seven rounds may keep one.
    masks = training * 7 * x.nbytes // 32
    ours, eagers = (peak_bytes(lambda f=f: f(*inputs)) for f in (compiled, function))
    assert ours <= eagers + masks + 4 * bias.nbytes


def test_a_chain_waits_for_another_product_where_that_costs_nothing(device):
    def gated(x, gate, up):
        return F.silu(x @ gate) * (x @ up)

    inputs = [randn(8, 8, device=device) for _ in range(3)]
    assert check(gated, inputs).operators == ["silu, mul"]
    assert count_fresh_buffers(gated, inputs, inputs[0].nbytes) == 0


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("rows", [0, 1, 3])
def test_an_operand_that_is_overwritten_later(device, rows, dynamic):
    def function(x, w):
        h = x @ w
        h += F.gelu(x @ w + h)
        return h

    inputs = [randn(*shape, device=device, grad=True) for shape in [(rows, 4), (4, 4)]]
    assert "gelu" in check(function, inputs, dynamic=dynamic).operators[0]


def test_what_is_kept_follows_the_sizes_of_each_call(device):
    function = through_backend(lambda x, bias: F.gelu(x + bias), dynamic=True)
    # Backward recomputes through a bias that is small beside the input, and through no other.
    for rows in (2, 40, 3):
        x, bias = (randn(*shape, device=device, grad=True) for shape in [(rows, 5), (5,)])
        expected = torch.autograd.grad(F.gelu(x + bias).sum(), [x, bias])
        y = function(x, bias)
        x.detach().zero_(), bias.detach().zero_()
        torch.testing.assert_close(torch.autograd.grad(y.sum(), [x, bias]), expected)


@pytest.mark.parametrize("activation", [torch.nn.LeakyReLU, torch.nn.GELU])
@pytest.mark.parametrize("kind", ["batch", "group", "layer", "rms"])
def test_a_gradient_penalty_through_norms_does_not_raise_the_peak(kind, activation):
    def stage():
        norm = {
            "batch": torch.nn.BatchNorm2d(16),
            "group": torch.nn.GroupNorm(4, 16),
            "layer": torch.nn.LayerNorm(64),
            "rms": torch.nn.RMSNorm(64),
        }[kind]
        return [norm, activation(), torch.nn.Conv2d(16, 16, 3, padding=1)]

    def step(function):
        (slope,) = torch.autograd.grad(function(x * 1).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)

    model, x = (
        torch.nn.Sequential(*stage(), *stage()),
        randn(4, 16, 16, 64, device="cpu", grad=True),
    )
    compiled = through_backend(model)
    step(compiled)
    statistics_and_copies = 2048  # Our statistics are float64, and we copy each weight and bias.
    ours, eagers = (peak_bytes(lambda f=f: step(f)) for f in (compiled, model))
    assert ours <= eagers + statistics_and_copies


def test_autocast_casts_a_depthwise_weight_once():
    layer, x = torch.nn.Conv2d(256, 256, 7, groups=256, padding=3), torch.randn(1, 256, 4, 4)

    def eight_times(x):
        for _ in range(8):
            x = layer(x)
        return x

    ours, eager = (torch.autocast("cpu")(f) for f in (through_backend(eight_times), eight_times))
    ours(x)
    assert kept_bytes(lambda: ours(x)) <= kept_bytes(lambda: eager(x))


@pytest.mark.parametrize(
    "activation",
    [
        torch.nn.Mish,
        torch.nn.SiLU,
        torch.nn.Tanh,
        torch.nn.Softplus,
        torch.nn.ELU,
        torch.nn.Hardswish,
    ],
)
def test_a_gradient_penalty_through_linear_layers_does_not_raise_the_peak(activation):
    def step(function):
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)

    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(128, 128), activation())]
    model, x = torch.nn.Sequential(*layers), randn(2048, 128, device="cpu", grad=True)
    compiled = through_backend(model)
    torch.testing.assert_close(step(compiled), step(model), rtol=1e-4, atol=1e-4)
    assert peak_bytes(lambda: step(compiled)) <= peak_bytes(lambda: step(model))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", ["none", "batch", "group", "layer", "rms"])
def test_a_gradient_penalty_in_slices(kind, dtype):
    """In 16 bits, whole temporaries of float32 would raise the peak."""

    def stage():
        norm = {
            "none": torch.nn.Identity(),
            "batch": torch.nn.BatchNorm1d(24),
            "group": torch.nn.GroupNorm(4, 24),
            "layer": torch.nn.LayerNorm(130),
            "rms": torch.nn.RMSNorm(130),
        }[kind]
        return [torch.nn.Linear(130, 130), norm, torch.nn.Mish()]

    def step(function):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    model = torch.nn.Sequential(*stage(), *stage()).to(dtype)
    x = torch.randn(171, 24, 130, dtype=dtype, requires_grad=True)
    compiled = through_backend(model)
    with thread_count(1):
        found = step(compiled)
        if dtype == torch.float64:
            torch.testing.assert_close(found, step(model))
        assert peak_bytes(lambda: step(compiled)) <= peak_bytes(lambda: step(model))
