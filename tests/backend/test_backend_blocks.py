"""`with` blocks mean through the backend what they do in eager, after an exception too."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_postops as tp

pytestmark = pytest.mark.slow

GOOD, BAD = torch.tensor([1]), torch.tensor([9])


@pytest.fixture(autouse=True)
def _no_earlier_compilations():
    torch.compiler.reset()
    with torch.enable_grad():
        yield


def compiled(function):
    return torch.compile(function, backend="postops", fullgraph=True)


def thread_state():
    torch.autocast_increment_nesting()
    hooks_are_allowed = False
    with contextlib.suppress(RuntimeError), torch.autograd.graph.save_on_cpu():
        hooks_are_allowed = True
    with forward_ad.dual_level() as level:
        return {
            "grad": torch.is_grad_enabled(),
            "inference": torch.is_inference_mode_enabled(),
            "autocast": (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
            "autocast_depth": torch.autocast_decrement_nesting(),
            "flash_attention": torch.backends.cuda.flash_sdp_enabled(),
            "hooks": hooks_are_allowed,
            "dual_level": level,
        }


BLOCKS = {
    "no_grad": lambda: torch.no_grad(),
    "enable_grad": lambda: torch.enable_grad(),
    "inference_mode": lambda: torch.inference_mode(),
    "autocast": lambda: torch.autocast("cpu", torch.float16),
    "sdpa_kernel": lambda: sdpa_kernel(SDPBackend.MATH),
    "no_hooks": lambda: torch.autograd.graph.disable_saved_tensors_hooks("no hooks here"),
    "dual_level": lambda: forward_ad.dual_level(),
}


def assert_raises_and_restores(function):
    x, before = torch.ones(3, requires_grad=True), thread_state()
    assert_close(compiled(function)(x, GOOD), function(x, GOOD))
    assert thread_state() == before
    # The traceback stays alive, and with it whatever the graph holds.
    with pytest.raises(IndexError) as _caught:
        compiled(function)(x, BAD)
    assert thread_state() == before


@pytest.mark.parametrize("grad_enabled", [True, False])
@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_an_exception_inside_a_block(block, grad_enabled):
    def function(x, index):
        with block():
            return (x + 1).relu()[index]

    with torch.set_grad_enabled(grad_enabled):
        assert_raises_and_restores(function)


def test_an_exception_inside_some_blocks_and_after_others():
    def function(x, index):
        with torch.autocast("cpu"), torch.inference_mode(), torch.enable_grad():
            ones = torch.ones(1)
        with torch.no_grad(), torch.autocast("cpu"), torch.autocast("cpu", enabled=False):
            with torch.enable_grad():
                x = x * 2
            return x[index] + ones

    assert_raises_and_restores(function)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_an_exception_inside_a_checkpoints_block(use_reentrant):
    def body(x, index):
        with torch.autocast("cpu"), torch.no_grad():
            picked = x[index]
        return x * picked

    assert_raises_and_restores(lambda *args: checkpoint(body, *args, use_reentrant=use_reentrant))


def test_a_plain_call_outlasts_an_exception():
    def function(x, index):
        torch.set_grad_enabled(False)
        return x[index]

    with pytest.raises(IndexError):
        compiled(function)(torch.ones(3), BAD)
    assert not torch.is_grad_enabled()


def test_a_recomputation_stops_early_inside_a_block():
    def body(x):
        with torch.autocast("cpu", enabled=False):
            y = x.cumsum(0).sin()
            runs.add_(1)
            return y + 1

    def function(x):
        return checkpoint(body, x, use_reentrant=False)

    def runs_of(function):
        runs.zero_()
        function(torch.ones(3, requires_grad=True)).sum().backward()
        return runs.item()

    runs, before = torch.zeros(()), thread_state()
    assert runs_of(compiled(function)) == runs_of(function) == 1
    assert thread_state() == before


class DoublesSines(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result * 2 if function is torch.sin else result


class Sine(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.sin(x))
    backward = staticmethod(lambda ctx, grad: grad)


def test_a_function_mode_around_the_call_is_applied_once():
    def function(x):
        return (torch.sin(x) + 1).relu()

    fast, x = torch.compile(function, backend="postops"), torch.ones(3, requires_grad=True)
    with DoublesSines():
        found, expected = fast(x), function(x)
    assert_close(found, expected)
    assert "FusedPostops" in fast(x).grad_fn.name()


def test_a_function_mode_reaches_into_a_custom_function():
    def function(x):
        with DoublesSines():
            return Sine.apply(x) + 1

    x = torch.ones(3, requires_grad=True)
    assert_close(torch.compile(function, backend="postops")(x), function(x))


class Layer(nn.Module):
    def forward(self, x):
        return F.gelu(x + 1)


class OnAStream(nn.Module):
    def __init__(self, stream):
        super().__init__()
        self.stream, self.layer = stream, Layer()

    def forward(self, x):
        with self.stream:
            return self.layer(x)


def test_a_function_that_switches_streams_runs_in_eager_and_its_layers_are_fused():
    model, x = OnAStream(torch.Stream("cpu")), torch.ones(3)
    report = tp.explain(model, x)
    assert [entry.operators for entry in report.fused] == [("add", "gelu")]
    assert ["switches streams" in entry.reason for entry in report.left] == [True]
    assert_close(torch.compile(model, backend="postops")(x), model(x))


def test_work_runs_on_the_stream_that_the_program_chose(cuda):
    def function(x):
        with torch.cuda.stream(side):
            return (x + 1).relu()

    side, x = torch.cuda.Stream(), torch.zeros(8, device=cuda)
    fast = torch.compile(function, backend="postops")
    fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        x.fill_(1)
    y = fast(x)
    torch.cuda.synchronize()
    assert_close(y, torch.full_like(x, 2))
