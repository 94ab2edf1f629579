"""A program that is right in eager PyTorch is right when compiled, or runs in eager PyTorch."""

import contextlib
import copy
import functools
import logging
import os
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import stacks
from support.backend_support import logged
from support.stacks import WIDTH, Block, each_way, tokens
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._higher_order_ops.associative_scan import associative_scan
from torch.fx.experimental.symbolic_shapes import has_static_value
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_postops as tp

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_float64_and_from_the_start():
    torch.compiler.reset()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return F.gelu(self.scaled(self.up(x)) + 1)

    def scaled(self, x):
        return x * self.scale

    @property
    def scale(self):
        return 2


class Layer(nn.Module):
    """`extra` is the code under test."""

    def __init__(self, index, extra):
        super().__init__()
        self.index, self.extra, self.calls = index, extra, 0
        self.inner, self.down = Inner(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.extra(self, self.inner(x)))


class Stack(nn.Module):
    def __init__(self, extra=lambda _, h: h, depth=2, checkpoints=False, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList(layer(index, extra) for index in range(depth))
        self.checkpoints = checkpoints

    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
        return x


def steps(model, count=3, before_backward=lambda: None):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    seen = []
    for _ in range(count):
        model.zero_grad()
        y = model(torch.randn(4, WIDTH))
        before_backward()
        y.square().sum().backward()
        seen += [y, *(parameter.grad for parameter in model.parameters())]
    return [*seen, random.random(), np.random.rand(), torch.rand(1)]


def check(compile, eager, reason=None, run=steps):
    """Also that the layers around the code under test are still fused, and the report says why."""
    ours = compile(copy.deepcopy(eager))
    with logged() as log:
        found = run(ours)
    assert_close(found, run(eager))
    assert any("gelu" in chain for chain in log.operators), log.report
    assert reason is None or any(reason in given for given in log.reasons), log.report


@pytest.mark.parametrize(
    "code",
    ["h * (-1) ** i", "F.pad(h, (2**i, 0))[:, :WIDTH]", "h * len(f'{i:02d}'.lstrip('0'))"],
)
def test_a_blocks_index_keeps_its_value(code):
    extra = eval(f"lambda self, h: (i := self.index, {code})[1]")
    check(tp.compile, Stack(extra, depth=3))


@each_way
def test_a_power_of_a_size_that_changes(compile):
    def run(model):
        return [model(torch.ones(rows, WIDTH)) for rows in (2, 3, 4, 5)]

    check(
        compile,
        Stack(lambda _, h: h * (-1) ** h.size(0) * (-2) ** torch.arange(2.0).sum()),
        run=run,
    )


def test_blocks_of_other_widths_and_numbers_make_nothing_a_symbol():
    class Stages(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Numbered(width=width) for width in (8, 8, 4, 4))

        def forward(self, x):
            for number, block in enumerate(self.blocks):
                x = block(x[:, : block.up.in_features], number // 2 + 2)
            return x

    class Numbered(Block):
        def forward(self, x, number):
            is_constant = has_static_value(number) and has_static_value(x.size(1))
            return super().forward(x) * is_constant

    check(tp.compile, Stages(), run=lambda model: model(torch.ones(3, 8)))


def test_a_forward_that_is_replaced_after_the_first_call():
    class Flat(stacks.Flat):
        def forward(self, tokens, scale=1.0):
            x = self.parts.embed(tokens)
            for block in self.parts.h:
                x = block(x)
            return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())

    eager, other, batch = Flat(2), Flat(2), tokens()
    ours = tp.compile(copy.deepcopy(eager))
    ours(batch)
    Flat.forward.__code__ = stacks.Flat.forward.__code__
    assert_close(ours(batch), eager(batch))
    ours.forward = other.forward
    assert_close(ours(batch), other(batch))


def shuffles(_, h):
    random.shuffle(parts := list(h.chunk(8, 1)))
    return torch.cat(parts, 1)


GENERATOR = random.Random()


def draws_from_its_own_generator(self, h):
    if self.index == 0 and self.calls == 0:
        GENERATOR.seed(0)
    self.calls = 1
    return h * GENERATOR.random()


@each_way
@pytest.mark.parametrize(
    "extra",
    [
        shuffles,
        draws_from_its_own_generator,
        lambda _, h: h * random.sample(range(9), 2)[0] * random.random(),
        lambda _, h: h * float(np.random.rand()),
    ],
)
def test_pythons_and_numpys_random_numbers(compile, extra):
    check(compile, Stack(extra))


@each_way
def test_a_cache_that_returns_a_tensor(compile):
    def run(model):
        noise.cache_clear()
        return steps(model)

    noise = functools.lru_cache(lambda width: torch.randn(width))
    check(compile, Stack(lambda _, h: h + noise(WIDTH)), "cache", run)


def test_a_cache_of_constants_stays_in_the_graph_unless_it_is_stale():
    def function(x):
        return (x * scale()).relu()

    settings, x = {"scale": 2}, torch.ones(3)
    scale = functools.cache(lambda: settings["scale"])
    assert [entry.operators for entry in tp.explain(function, x).fused] == [("mul", "relu")]
    function(x)
    settings["scale"] = 3
    assert_close(torch.compile(function, backend="postops")(x), function(x))


@each_way
def test_a_tensors_hook_reads_python_state_in_backward(compile):
    def hooked(_, h):
        h.register_hook(lambda grad: grad * state["scale"])
        return h

    def run(model):
        state["scale"] = 1
        return steps(model, 2, lambda: state.update(scale=state["scale"] + 1))

    state = {}
    check(compile, Stack(hooked), "hook", run)


class Derived(Inner):
    def forward(self, x):
        return super().forward(x) * 3


@each_way
def test_what_is_patched_or_hooked_after_the_first_call(compile, monkeypatch):
    eager, x = Stack(), torch.randn(4, WIDTH)
    for layer in eager.layers:
        layer.inner = Derived()
    ours = compile(copy.deepcopy(eager))
    patches = [
        (Inner, "scale", property(lambda self: 5)),
        (Derived, "scaled", lambda self, x: x - 1),
        (Inner, "forward", lambda self, x: F.gelu(self.up(x))),
        (nn.Linear, "forward", lambda self, x: F.linear(x, self.weight)),
        (F, "linear", lambda x, weight: x @ weight),
    ]
    for owner, name, value in patches:
        ours(x)
        monkeypatch.setattr(owner, name, value)
        assert_close(ours(x), eager(x))
    for model in (ours, eager):
        model.layers[0].down.register_forward_hook(lambda _, __, y: y * 2)
    assert_close(ours(x), eager(x))


@each_way
def test_other_state_that_changes_after_the_first_call(compile, monkeypatch):
    class Base:
        first = staticmethod(lambda h, scale=1: h * scale)
        second = classmethod(lambda cls, h: h)

    class Helper(Base):
        pass

    helper, x = Helper(), torch.randn(4, WIDTH)
    eager = Stack(lambda _, h: Helper.second(helper.first(h)) * int(os.getenv("SCALE", "1")))
    ours = compile(copy.deepcopy(eager))
    changes = [
        lambda: monkeypatch.setattr(Base.first, "__defaults__", (2,)),
        lambda: monkeypatch.setattr(Helper, "first", staticmethod(lambda h: h * 3)),
        lambda: monkeypatch.setattr(Helper, "second", classmethod(lambda cls, h: h * 5)),
        lambda: monkeypatch.setenv("SCALE", "7"),
        lambda: monkeypatch.setenv("SCALE", "9"),
    ]
    for change in changes:
        ours(x)
        change()
        assert_close(ours(x), eager(x))


@each_way
@pytest.mark.parametrize("is_late", [False, True])
def test_a_wrapper_around_one_of_pytorchs_functions_runs_once(compile, is_late, monkeypatch):
    eager, batch, original = stacks.Sequence(2), tokens(), F.cross_entropy
    ours = compile(copy.deepcopy(eager))
    if is_late:
        ours(batch)
    monkeypatch.setattr(F, "cross_entropy", lambda *args, **kwargs: 2 * original(*args, **kwargs))
    assert_close(ours(batch), eager(batch))


def factor(h):
    return h * torch.linalg.cholesky(-h.detach().square()[:1, :1] - 1)


def catches(_, h):
    try:
        return factor(h)
    except (KeyError, torch.linalg.LinAlgError):
        return -h


def catches_everything(_, h):
    try:
        return factor(h)
    except KeyError:
        return h
    except:  # noqa: E722
        return -h


def suppresses(_, h):
    with contextlib.suppress(RuntimeError):
        h = factor(h)
    return h


@contextlib.contextmanager
def forgiving():
    try:  # noqa: SIM105
        yield
    except RuntimeError:
        pass


def forgives(_, h):
    with forgiving():
        h = factor(h)
    return h


@each_way
@pytest.mark.parametrize("extra", [catches, catches_everything, suppresses, forgives])
def test_an_operators_error_is_caught(compile, extra):
    check(compile, Stack(extra), "catch")


def test_a_try_that_no_operator_can_fail_stays_in_the_graph():
    def function(x):
        try:
            return (x + 1).relu()
        except (TypeError, KeyError):
            return x

    assert [entry.operators for entry in tp.explain(function, torch.ones(3)).fused] == [
        ("add", "relu")
    ]


# Pytest would rewrite an `assert` in this file.
exec("def asserts(_, h):\n assert h.isnan().any(), 'no NaN'\n return h")


@each_way
def test_a_failed_assert(compile):
    with pytest.raises(AssertionError, match="no NaN"):
        compile(Stack(globals()["asserts"]))(torch.ones(4, WIDTH))


@each_way
@pytest.mark.filterwarnings("ignore:torch_postops. a function runs in eager")
def test_the_programs_own_error_keeps_its_type_and_later_calls_are_fused(compile):
    ours = compile(Stack())
    with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
        ours(torch.ones(4, 5))
    assert caught.type is RuntimeError
    assert tp.explain(ours, torch.ones(4, WIDTH)).fused


@each_way
def test_a_failure_to_compile_warns_once_and_runs_in_eager(compile):
    def untraceable(_, h):
        return h * forbidden()

    forbidden = torch._dynamo.forbid_in_graph(lambda: 2)
    forbidden.__qualname__ = compile.__name__  # The same error would not warn again.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(compile, Stack(untraceable), "could not be compiled")
    ours = [str(x.message) for x in caught if "torch_postops" in str(x.message)]
    assert len(ours) == 1
    assert "AssertionError: Attempt to trace forbidden" in ours[0]
    torch.compiler.reset()
    with pytest.raises(AssertionError, match="forbidden"):
        torch.compile(Stack(untraceable), backend="postops", fullgraph=True)(torch.ones(4, WIDTH))


@each_way
@pytest.mark.parametrize(
    "form", ["function", "method", "attribute", "forward", "module", "module in place"]
)
def test_what_the_user_compiled_keeps_its_backend(compile, form):
    class Activation(nn.Module):
        def forward(self, h):
            return h.sin()

    counter, runs = CompileCounter(), []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or counter(graph, inputs)(*args)

    activation = Activation()
    if form == "function":
        activation = torch.compile(lambda h: h.sin(), backend=backend)
    elif form == "method":
        Activation.forward = torch.compile(Activation.forward, backend=backend)
    elif form == "attribute":
        activation.sine = torch.compile(lambda h: h.sin(), backend=backend)
        Activation.forward = lambda self, h: self.sine(h)
    elif form == "forward":
        activation.forward = torch.compile(activation.forward, backend=backend)
    elif form == "module":
        activation = torch.compile(activation, backend=backend)
    else:
        activation.compile(backend=backend)
    check(compile, Stack(lambda _, h: activation(h)), "another backend", lambda m: steps(m, 1))
    assert len(runs) == 4  # for two layers of two models


@each_way
def test_a_path_that_is_meant_for_inductor(compile):
    def scans(_, h):
        if torch.compiler.is_compiling():
            return -associative_scan(torch.add, h, 0, combine_mode="generic")
        return h.cumsum(0)

    check(compile, Stack(scans), "Inductor")


def is_traced():
    return torch.compiler.is_compiling()


def causal_mask(h):
    """As in Transformers, two functions each have a say."""

    def unless_needless():
        return torch.ones(1, 1, len(h), len(h)).tril().bool() if is_traced() or is_packed else None

    is_packed = is_traced() or h.isnan().any()
    return unless_needless()


@each_way
def test_a_mask_that_is_made_only_while_compiling(compile):
    def attends(_, h):
        mask, heads = causal_mask(h), h[None, None]
        y = F.scaled_dot_product_attention(heads, heads, heads, mask, is_causal=mask is None)
        return y[0, 0] * (2 if mask is None else 1)

    check(compile, Stack(attends), "attention mask")


class WarnsOnce(Layer):
    def forward(self, x):
        h = self.inner(x)
        if self.calls == 0:
            logging.getLogger(__name__).debug("only once")
            self.calls = 1
        return self.down(F.silu(h + 1) * h)


class WarnsOnceInALoop(Layer):
    def forward(self, x):
        for _ in range(2):
            x = F.silu(self.inner(x) + 1)
            if self.calls == 0:
                logging.getLogger(__name__).debug("only once")
                self.calls = 1
        return self.down(x)


def each_block(model):
    for layer in model.layers:
        layer.compile(backend="postops")
    return model


@pytest.mark.parametrize("compile", [tp.compile, each_block])
@pytest.mark.parametrize("layer", [WarnsOnce, WarnsOnceInALoop])
def test_a_checkpoint_around_a_block_that_warns_once(compile, layer):
    def run(model):
        first = steps(model, 2)
        model.layers[1].calls = 0  # Now only a later block warns.
        return first, steps(model, 2)

    check(compile, Stack(layer=layer, checkpoints=True), "in a checkpoint", run)


def test_a_checkpoint_around_a_lazy_layer():
    ours = Stack(checkpoints=True)
    for layer in ours.layers:
        layer.down = nn.LazyLinear(WIDTH)
    x = torch.randn(4, WIDTH)
    tp.compile(ours)(x).sum().backward()
    eager = copy.deepcopy(ours)
    expected = torch.autograd.grad(eager(x).sum(), list(eager.parameters()))
    assert_close([parameter.grad for parameter in ours.parameters()], list(expected))
    assert tp.explain(ours, x).fused


def test_a_checkpoint_around_a_hook_that_uses_up_the_recompilations():
    class Gated(Layer):
        def forward(self, x):
            return self.down(F.silu(F.leaky_relu(self.inner(x)) * 2) * x)

    eager, seen = Stack(checkpoints=True, layer=Gated), []
    ours = each_block(copy.deepcopy(eager))
    ours.layers[0].inner.register_forward_hook(lambda _, __, y: seen.append(y))
    with torch._dynamo.config.patch(recompile_limit=4):
        assert_close(steps(ours, 4), steps(eager, 4))


def test_a_backend_that_calls_ours_gets_the_same_rules():
    def backend(graph, inputs):
        return torch._dynamo.lookup_backend("postops")(graph, inputs)

    check(lambda model: torch.compile(model, backend=backend), Stack(suppresses, depth=1))
