"""Checkpoints and custom autograd functions mean through the backend what they do in eager."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import OpLog, assert_equal, randn
from support.backend_support import check, logged, through_backend
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

pytestmark = pytest.mark.slow

keep_products = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": keep_products},
}
each_checkpoint = pytest.mark.parametrize("options", CHECKPOINTS.values(), ids=CHECKPOINTS)


def block(x, weight):
    return F.leaky_relu(x @ weight + 1) * 2


@each_checkpoint
@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside"])
def test_checkpoints(device, options, inside):
    def checkpointed(function):
        return lambda x, weight: checkpoint(function, x, weight, **options)

    def gradients(function):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        function(*leaves).sum().backward()
        return [leaf.grad for leaf in leaves]

    inputs = [randn(4, 4, device=device) for _ in range(2)]
    with logged() as log:
        if inside:
            found = gradients(through_backend(checkpointed(block)))
        else:
            found = gradients(checkpointed(through_backend(block, fullgraph=False)))
    torch.testing.assert_close(found, gradients(block))
    # Dynamo itself stands aside under a dispatch mode.
    assert log.operators or ("context_fn" in options and not inside)


def dropout(v):
    return F.dropout(v, 0.5)


def nested_dropout(v):
    return checkpoint(dropout, dropout(v), use_reentrant=False)


def noise(v):
    return (v * torch.rand_like(v)).relu()


class Tagged(torch.Tensor):
    pass


@each_checkpoint
@pytest.mark.parametrize("body", [dropout, nested_dropout, noise])
def test_a_checkpoint_draws_the_same_numbers_again(device, options, body):
    ones = torch.ones(200, device=device, requires_grad=True)
    y = through_backend(lambda x: checkpoint(body, x, **options))(ones)
    y.sum().backward()
    assert_equal(ones.grad, y)


@pytest.mark.filterwarnings("ignore:.*whole graph")
def test_so_it_does_in_a_graph_that_is_left_alone(device):
    ones = torch.ones(200, device=device, requires_grad=True)
    function = through_backend(lambda x, t: (checkpoint(dropout, x, use_reentrant=False), t + 1))
    with logged() as log:
        y, _ = function(ones, torch.ones(1).as_subclass(Tagged))
    y.sum().backward()
    assert_equal(ones.grad, y)
    assert "subclass" in log.reasons[0]


def test_a_checkpoint_that_is_told_not_to_preserve_the_generator(device):
    def function(x):
        return checkpoint(dropout, x, use_reentrant=False, preserve_rng_state=False)

    check(function, [randn(200, device=device, grad=True)])


def test_checkpoints_of_indexed_tensors(device):
    def function(x):
        inner = checkpoint(lambda v: (v + 1).relu(), x[1:], use_reentrant=False)
        return checkpoint(lambda v: (v * 2).tanh(), inner, use_reentrant=False)[1:]

    assert len(check(function, [randn(5, device=device, grad=True)]).operators) == 2
    check(lambda x: custom(function(x)), [randn(5, device=device, grad=True)])


@each_checkpoint
def test_a_checkpoint_saves_its_inputs_and_not_the_layers_state(device, options):
    def observe(function):
        packed, hooks = [], torch.autograd.graph.saved_tensors_hooks
        layers.zero_grad()
        with hooks(lambda t: packed.append(t.shape) or t.detach(), lambda t: t):
            y = function(x)
        (y * x).sum().backward()
        return [shape for shape in packed if shape.numel()], layers[0].weight.grad

    def function(x):
        return checkpoint(layers, x, **options)

    layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU()).to(device)
    x = randn(5, 4, device=device, grad=True)
    torch.testing.assert_close(observe(through_backend(function)), observe(function))


@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside"])
@pytest.mark.parametrize("activation", [F.silu, F.leaky_relu], ids=["values", "masks"])
def test_a_hook_that_hands_a_checkpoints_input_back_contiguous(device, activation, inside):
    def body(v):
        return activation(v * 2)

    def checkpointed(body):
        return lambda x: checkpoint(body, x, use_reentrant=False)

    function = (
        through_backend(checkpointed(body))
        if inside
        else checkpointed(through_backend(body, fullgraph=False))
    )
    x = randn(4, 5, device=device).t().requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
        y = function(x)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, body(x))))


def test_a_dispatch_mode_in_backward_alone(device):
    def function(x):
        return checkpoint(lambda v: F.leaky_relu_(v @ v), x, use_reentrant=False)

    x = randn(4, 4, device=device, grad=True)
    y = through_backend(function)(x)
    with OpLog():
        found = torch.autograd.grad(y.sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(function(x).sum(), x))


def test_recomputation_stops_as_early_as_eagers(device):
    def function(x, weight):
        return checkpoint(lambda v: block(v, weight) @ weight, x, use_reentrant=False)

    def products_in_backward(function):
        y = function(*inputs).sum()
        with OpLog() as log:
            y.backward()
        return log.names("aten").count("mm")

    inputs = [randn(4, 4, device=device, grad=True) for _ in range(2)]
    assert products_in_backward(through_backend(function)) == products_in_backward(function)


def test_recomputation_leaves_no_context_open(device):
    def body(v):
        with torch.autocast(device.type, torch.bfloat16):
            return (v @ v).relu() * 2

    def autocast_depth():
        torch.autocast_increment_nesting()
        return torch.autocast_decrement_nesting()

    x = randn(4, 4, device=device, grad=True)
    through_backend(lambda x: checkpoint(body, x, use_reentrant=False))(x).sum().backward()
    assert autocast_depth() == 0


class ScaledExp(torch.autograd.Function):
    """Saves its input and its result, and keeps a tensor and a number of its own."""

    @staticmethod
    def forward(ctx, x, scale):
        y = x * x.exp()
        ctx.save_for_backward(x, y)
        ctx.positive, ctx.scale = x > 0, scale
        flags = x < 0
        ctx.mark_non_differentiable(flags)
        return y, flags

    @staticmethod
    def backward(ctx, grad, _):
        x, y = ctx.saved_tensors
        with torch.enable_grad():
            growth = x.exp()
        return grad * (y + growth) * ctx.positive * ctx.scale, None


def custom(x):
    return ScaledExp.apply(x, 3)[0]


def test_a_custom_function_has_its_second_derivative(device):
    def derivatives(function):
        (first,) = torch.autograd.grad((function(x) + x**3).sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.sum(), x)

    x = randn(9, device=device, grad=True)
    torch.testing.assert_close(derivatives(through_backend(custom)), derivatives(custom))
    (first,) = torch.autograd.grad(through_backend(custom)(x).sum(), x)
    assert not first.requires_grad


def test_a_write_to_what_a_custom_function_saved_raises(device):
    x = randn(9, device=device, grad=True).clone()
    y = through_backend(custom)(x)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_hooks_see_what_a_custom_function_saved(device):
    x, function, packed = randn(9, device=device, grad=True), through_backend(custom), []
    function(x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t.data_ptr()), id):
        y = function(x)
    assert packed == [x.data_ptr(), y.data_ptr()]


def test_a_custom_function_frees_its_result_without_the_garbage_collector(device):
    x, function = randn(9, device=device, grad=True), through_backend(custom)
    function(x)
    gc.disable()
    try:
        storage = weakref.ref(function(x).untyped_storage())
        assert storage() is None
    finally:
        gc.enable()


def test_a_custom_function_inside_a_checkpoint(device):
    def function(x):
        return checkpoint(lambda v: (custom(dropout(v)) + 1).relu(), x, use_reentrant=False)

    assert check(function, [randn(50, device=device, grad=True)]).operators == ["add, relu"]
