"""The backend runs a custom autograd function's own class, and fuses the code around it."""

import enum
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from support import randn
from torch import nn
from torch.autograd import Function, forward_ad
from torch.autograd.function import once_differentiable
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_postops as tp

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_earlier_compilations():
    torch.compiler.reset()


def compiled(function, **options):
    return torch.compile(function, backend="postops", **options)


def between_chains(middle):
    return lambda x: (middle((x * 2).tanh()) + 1).sigmoid()


def fused_operators(function, *args):
    return [entry.operators for entry in tp.explain(function, *args).fused]


def derivatives(function, x):
    """The result, its gradient, and the gradient of a penalty on that."""
    y = function(x)
    (plain,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y, plain, first, *torch.autograd.grad(first.square().sum(), x)


class State:
    scale = 1
    calls = 0


class KernelGradient(Function):
    """Stands for a kernel, which autograd cannot see into."""

    @staticmethod
    def forward(ctx, grad, x):
        ctx.save_for_backward(grad, x)
        return grad.detach() * x.detach().cos()

    @staticmethod
    def backward(ctx, outer):
        grad, x = ctx.saved_tensors
        return outer * x.cos(), -outer * grad * x.sin()


class Sine(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return KernelGradient.apply(grad, *ctx.saved_tensors)


class NoGradBlock(Sine):
    @staticmethod
    def backward(ctx, grad):
        with torch.no_grad():
            slope = ctx.saved_tensors[0].cos()
        return grad * slope


class AsksForTheGradMode(Sine):
    @staticmethod
    def backward(ctx, grad):
        return grad * (3 if torch.is_grad_enabled() else 2)


class Once(Sine):
    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class AbsentGradient(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 2, "a label", x * 3

    @staticmethod
    def backward(ctx, first, _, second):
        return first * (5 if second is None else 7)


class Mode(enum.Enum):
    DOUBLE = 2


class Constants(Function):
    @staticmethod
    def forward(ctx, x, shape, mode, dtype, label, nothing, extras):
        ctx.scale = mode.value * shape.numel() * len(label) + extras[1]
        flags = x.isfinite()
        weights = extras[0].abs()
        ctx.mark_non_differentiable(weights)
        return x.to(dtype) * 2, flags, weights

    @staticmethod
    def backward(ctx, grad, *_):
        return grad * ctx.scale, *[None] * 6


def with_constants(x):
    y, flags, weights = Constants.apply(x, x.shape, Mode.DOUBLE, x.dtype, "ab", None, (x, 0.5))
    return y * flags * (weights if not weights.requires_grad else 0)


class WithSetup(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale):
        return x.sin() * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * (3 if torch.is_grad_enabled() else 2), None


class WithTangent(WithSetup):
    @staticmethod
    def jvp(ctx, tangent, _):
        return tangent * 7


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        x.mul_(2)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * (3 if torch.is_grad_enabled() else 5)


def in_place(x):
    written = x.clone()
    return InPlace.apply(written) * written


class Reversal(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Product(Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return Sine.apply(x) * y

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * y * x.cos(), grad * x.sin()


def closing_over(scale):
    class Scaled(Function):
        @staticmethod
        def forward(ctx, x):
            return x * scale

        @staticmethod
        def backward(ctx, grad):
            return Scaled.apply(grad)

    return Scaled


triple, halve = closing_over(3), closing_over(torch.tensor(0.5, requires_grad=True))
sine = Sine.apply

IN_THE_GRAPH = {
    "calls_another": lambda x: Sine.apply(x),
    "alias": lambda x: sine(x),
    "no_grad_block": lambda x: NoGradBlock.apply(x),
    "grad_mode": lambda x: AsksForTheGradMode.apply(x),
    "absent_gradient": lambda x: AbsentGradient.apply(x)[0],
    "constants": with_constants,
    "setup_context": lambda x: WithSetup.apply(x, 2.5),
    "mark_dirty": in_place,
    "returns_its_input": lambda x: Reversal.apply(x) * x,
    "nested": lambda x: Product.apply(x, x.exp()),
    "closures": lambda x: halve.apply(triple.apply(x)),
    "loop": lambda x: functools.reduce(lambda v, _: Sine.apply(v), range(3), x),
    "checkpoint": lambda x: checkpoint(lambda v: Sine.apply(v), x, use_reentrant=False),
}


@pytest.mark.parametrize("middle", IN_THE_GRAPH.values(), ids=IN_THE_GRAPH)
def test_two_derivatives_and_the_chains_around_it(device, middle):
    function, x = between_chains(middle), randn(9, device=device, grad=True)
    assert_close(derivatives(compiled(function, fullgraph=True), x), derivatives(function, x))
    first, *_, last = fused_operators(function, x)
    assert (first, last[-2:]) == (("mul", "tanh"), ("add", "sigmoid"))


def test_sizes_and_numbers_that_change(device):
    def function(x, scale):
        return with_constants(WithSetup.apply(x, scale)) + WithSetup.apply(x, x.shape[0])

    fast = compiled(function, fullgraph=True)
    for size, scale in [(4, 0.5), (5, 1.5), (6, 2.5)]:
        x = randn(size, device=device, grad=True)
        assert_close(*(derivatives(functools.partial(f, scale=scale), x) for f in (fast, function)))


def test_once_differentiable_refuses_a_second_derivative(device):
    x = randn(9, device=device, grad=True)
    y = compiled(between_chains(Once.apply), fullgraph=True)(x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        first.sum().backward()


def test_the_node_is_the_classes_own(device):
    y = compiled(lambda x: Constants.apply(x, x.shape, Mode.DOUBLE, x.dtype, "a", None, (x, 1))[0])(
        randn(3, device=device, grad=True)
    )
    assert (y.grad_fn.name(), y.grad_fn.scale) == ("ConstantsBackward", 7)


def test_forward_records_nothing_when_no_argument_needs_a_gradient(device):
    x = randn(9, device=device)
    assert not compiled(between_chains(halve.apply), fullgraph=True)(x).requires_grad


def test_backward_reads_and_writes_python_state_when_it_runs(device):
    state = State()

    class Stateful(Sine):
        @staticmethod
        def backward(ctx, grad):
            state.calls += 1
            return grad * state.scale

    x = randn(9, device=device, grad=True)
    y = compiled(lambda x: Stateful.apply(x))(x)
    state.scale = 5
    y.sum().backward()
    assert_close(x.grad, torch.full_like(x, 5))
    assert state.calls == 1


def test_a_cache_in_forward_gets_real_tensors(device):
    @functools.cache
    def table(size):
        return torch.arange(size, device=device)

    class Cached(Reversal):
        @staticmethod
        def forward(ctx, x):
            return x + table(9)

    function, x = between_chains(Cached.apply), randn(9, device=device, grad=True)
    assert_close(compiled(function)(x), function(x))


def test_a_change_that_forward_cannot_see_keeps_it_in_the_graph(device):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return Sine.apply(x) * self.calls

    x = randn(9, device=device, grad=True)
    assert_close(derivatives(compiled(Counting(), fullgraph=True), x), derivatives(Counting(), x))


def changes_an_object():
    seen = []

    class Logging(AsksForTheGradMode):
        @staticmethod
        def forward(ctx, x):
            seen.append(x.sum())
            return x * len(seen)

    return lambda x: Logging.apply(x) * len(seen) + seen[-1]


def reading(read):
    class Reading(AsksForTheGradMode):
        @staticmethod
        def forward(ctx, x):
            return x * read()

    return Reading


def reads_a_changed_attribute():
    state = State()
    function = reading(lambda: state.scale)

    def middle(x):
        state.scale += 1
        return function.apply(x)

    return middle


def reads_a_changed_list():
    scales = [1]
    function = reading(lambda: scales[-1])
    return lambda x: scales.append(x.detach() + 2) or function.apply(x)


def reads_a_changed_variable():
    scale = 1
    function = reading(lambda: scale)

    def middle(x):
        nonlocal scale
        scale += 1
        return function.apply(x)

    return middle


def reads_a_changed_weight():
    layer = nn.Linear(1, 1)
    function = reading(lambda: layer.bias.item() if layer.bias is not None else 3)

    def middle(x):
        layer.bias = None
        return function.apply(x)

    return middle


def draws_in_python():
    random.seed(0)
    function = reading(lambda: random.random())
    return lambda x: function.apply(x) * random.random()


def takes_a_list():
    class Measuring(Function):
        @staticmethod
        def forward(ctx, x, log):
            ctx.log = log
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * len(ctx.log), None

    log = []
    return lambda x: (Measuring.apply(x, log), log.append(None))[0]


def overrides_apply():
    class Overriding(AsksForTheGradMode):
        @classmethod
        def apply(cls, x):
            return super().apply(x + 1)

    return lambda x: Overriding.apply(x)


OUTSIDE_THE_GRAPH = {
    changes_an_object: "changes a Python object",
    reads_a_changed_attribute: "the code before it changes",
    reads_a_changed_list: "the code before it changes",
    reads_a_changed_variable: "the code before it changes",
    reads_a_changed_weight: "the code before it changes",
    draws_in_python: "random generator",
    takes_a_list: "other than tensors and constants",
    overrides_apply: "overrides `apply`",
}


@pytest.mark.parametrize(("make", "reason"), OUTSIDE_THE_GRAPH.items())
def test_a_call_that_cannot_be_in_the_graph(device, make, reason):
    def twice(function):
        return [derivatives(function, x) for _ in range(2)]

    x = randn(9, device=device, grad=True)
    assert_close(twice(compiled(between_chains(make()))), twice(between_chains(make())))
    report = tp.explain(between_chains(make()), x)
    assert {("mul", "tanh"), ("add", "sigmoid")} <= {entry.operators for entry in report.fused}
    (entry,) = (entry for entry in report.left if entry.operators[0].endswith(".apply"))
    assert entry.source.startswith(__file__)
    if make is draws_in_python and torch.__version__ < "2.14":
        pytest.xfail("Dynamo refuses the draw before the backend can name it")
    assert any(reason in other.reason for other in report.left)


def test_fullgraph_says_why_a_call_cannot_be_in_it():
    with pytest.raises(Exception, match=r"Overriding\.apply runs outside the graph, because"):
        compiled(overrides_apply(), fullgraph=True)(torch.ones(2, requires_grad=True))


@pytest.mark.parametrize(
    ("transform", "inner"),
    [
        (lambda f: torch.func.grad(lambda x: f(x).sum()), WithSetup),
        (lambda f: torch.func.vmap(torch.func.grad(f)), WithSetup),
        (lambda f: lambda x: torch.func.jvp(f, (x,), (x,))[1], WithTangent),
    ],
    ids=["grad", "vmap_of_grad", "jvp"],
)
def test_inside_a_transform(device, transform, inner):
    function = between_chains(transform(lambda x: inner.apply(x, 2)))
    x = randn(9, device=device)
    assert_close(compiled(function)(x), function(x))


def test_forward_ad_uses_its_rule(device):
    def tangent(function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent

    function, x = between_chains(lambda x: WithTangent.apply(x, 2)), randn(9, device=device)
    assert_close(tangent(compiled(function)), tangent(function))


def test_a_rounding_inside_it_is_seen(device):
    class Rounding(Reversal):
        @staticmethod
        def forward(ctx, x):
            return x.round()

    report = tp.explain(between_chains(Rounding.apply), randn(9, device=device, grad=True))
    assert [entry.operators for entry in report.fused] == [("add", "sigmoid")]
    assert "a later `round`" in report.left[0].reason


class Layer(nn.Module):
    def forward(self, x):
        return F.gelu(x + 1)


@pytest.mark.parametrize("argument", [1, [1]], ids=["in_the_graph", "outside"])
def test_other_backends_trace_as_they_did(argument):
    def function(x):
        for layer in layers:
            x = middle(layer(x))
        return x

    def graphs_of_another_backend():
        graphs = []
        torch.compile(function, backend=lambda graph, _: graphs.append(graph.code) or graph)(x)
        return graphs

    class Plain(Function):
        forward = staticmethod(lambda ctx, x, *_: x * 2)
        backward = staticmethod(lambda ctx, grad: (grad, None))

    layers, x = [Layer(), Layer()], torch.ones(3, requires_grad=True)

    def middle(x):
        return Plain.apply(x, argument)

    before = graphs_of_another_backend()
    torch.compiler.reset()
    assert_close(compiled(function)(x), function(x))
    assert graphs_of_another_backend() == before
    assert len(before) == 1
    assert fused_operators(function, x) == [("add", "gelu")] * 2
