"""Which tensors a gradient penalty reaches through piecewise-linear steps, against PyTorch."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from support import OpLog, assert_equal, small_integers
from torch.autograd import forward_ad, grad

import torch_postops as tp
from torch_postops import steps

KINKED = {
    "relu": (steps.relu(), F.relu),
    "leaky_relu": (steps.leaky_relu(0.5), lambda v: F.leaky_relu(v, 0.5)),
    "hardtanh": (steps.hardtanh(-2, 2), lambda v: F.hardtanh(v, -2, 2)),
    "relu6": (steps.relu6(), F.relu6),
    "abs": (steps.abs(), torch.abs),
    "prelu": (steps.prelu(0.5), lambda v: F.prelu(v, v.new_full([1], 0.5))),
    # PyTorch has no graph through these.
    "clamp": (steps.clamp(-1.5, 1.5), lambda v: v.clamp(-1.5, 1.5)),
    "maximum": (steps.maximum(0.5), lambda v: v.maximum(v.new_full([], 0.5))),
}


def leaves(device):
    return [small_integers(*shape, device=device, grad=True) for shape in [(4, 3), (3,), (4, 3)]]


def fused(x, bias, skip):
    return tp.fused_postops(x, [steps.add(bias), steps.relu(), steps.add(skip)])


def eager(x, bias, skip):
    return F.relu(x + bias) + skip


def penalty_gradients(slopes, inputs):
    """For each slope, None if it has no graph, or else what its penalty gives each input."""
    return [
        grad(slope.square().sum(), inputs, allow_unused=True, retain_graph=True)
        if slope.requires_grad
        else None
        for slope in slopes
    ]


def second_order(y, inputs):
    return penalty_gradients(grad(y.sum(), inputs, create_graph=True), inputs)


@pytest.mark.parametrize("name", KINKED)
@pytest.mark.parametrize("mode", ["functional", "in_place", "in_place_on_a_view"])
def test_only_what_lies_upstream_gets_zeros(device, name, mode):
    step, function = KINKED[name]
    x, bias, skip = inputs = leaves(device)
    chain = [steps.add(bias), step, steps.add(skip)]
    if mode == "functional":
        y = tp.fused_postops(x, chain)
    else:
        y = tp.fused_postops(x * 1 if mode == "in_place" else torch.cat([x, x])[:4], chain, True)
    assert_equal(second_order(y, inputs), second_order(function(x + bias) + skip, inputs))


@pytest.mark.parametrize("repeats", [1, 5])
def test_bias_between_a_curved_step_and_a_kink(device, repeats):
    x, bias, _ = leaves(device)
    chain = [steps.square(), *[steps.add(bias), steps.relu()] * repeats]
    expected = x * x
    for _ in range(repeats):
        expected = F.relu(expected + bias)
    found = second_order(tp.fused_postops(x, chain), [x, bias])
    assert_equal(found, second_order(expected, [x, bias]))


def test_backward_gives_zeros_to_what_the_first_gradient_left_out(device):
    x, bias, skip = leaves(device)
    (slope,) = grad(fused(x, bias, skip).sum(), x, create_graph=True)
    slope.mul_(2).square().sum().backward()
    assert_equal([x.grad, bias.grad, skip.grad], [x * 0, bias * 0, None])


def test_compiled_autograd_runs_the_penalty(device):
    x, bias, skip = leaves(device)
    penalty = grad(fused(x, bias, skip).sum(), x, create_graph=True)[0].square().sum()
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: penalty.backward(), backend="eager")()
    assert_equal([x.grad, bias.grad, skip.grad], [x * 0, bias * 0, None])


@pytest.mark.parametrize("kind", ["batched", "vmap", "dual"])
def test_transformed_incoming_gradient(device, kind):
    inputs, incoming = leaves(device), small_integers(2, 4, 3, device=device)

    def slopes(y):
        def first(g, **options):
            return grad(y, inputs, g, create_graph=True, **options)

        if kind == "batched":
            return first(incoming, is_grads_batched=True)
        if kind == "vmap":
            return torch.vmap(first)(incoming)
        with forward_ad.dual_level():
            return first(forward_ad.make_dual(*incoming.clone()))

    found, expected = (slopes(function(*inputs)) for function in (fused, eager))
    assert_equal(found, expected)
    assert_equal(penalty_gradients(found, inputs), penalty_gradients(expected, inputs))


def test_zeros_are_made_only_when_asked_for(device):
    x, bias, skip = leaves(device)
    incoming = torch.ones_like(x, requires_grad=True)
    (slope,) = grad(fused(x, bias, skip), x, incoming, create_graph=True)
    direction = torch.ones_like(x)
    for targets, count in [([incoming], 0), ([bias], 1), ([x, bias], 2)]:
        with OpLog() as log:
            grad(slope, targets, direction, retain_graph=True)
        assert log.names("aten").count("zeros") == count


def test_the_gradient_keeps_no_forward_tensor_alive(device):
    x, bias, skip = leaves(device)
    hidden = x + 1
    y = fused(hidden, bias, skip)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (hidden, y)]
    (slope,) = grad(y.sum(), x, create_graph=True)
    del hidden, y
    assert slope.requires_grad
    assert [storage() for storage in storages] == [None, None]
