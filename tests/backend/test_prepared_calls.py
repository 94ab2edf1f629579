"""One prepared call serves every run of its graph, costs no Python, and names the user's line."""

import collections
import contextlib
import gc
import sys
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import OpLog, channels_last, kept_bytes
from support.backend_support import logged, through_backend
from torch import nn

import torch_postops as tp

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("recomputation_everywhere")]

PACKAGE = str(Path(tp.__file__).parent)


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [(nn.Conv2d(8, 8, k, padding=k // 2), nn.BatchNorm2d(8)) for k in (1, 3, 1)]
        self.body = nn.Sequential(*layers[0], nn.ReLU(), *layers[1], nn.SiLU(), *layers[2])

    def forward(self, x):
        return F.relu(self.body(x) + x)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


each_block = pytest.mark.parametrize("block", [Bottleneck, Mlp])


def network(block, dtype=torch.float32):
    return nn.Sequential(*(block() for _ in range(4))).to(dtype)


def gradients(model, function, x):
    return torch.autograd.grad(function(x).square().mean(), list(model.parameters()))


@contextlib.contextmanager
def python_calls():
    """How many there are in each file."""
    files = collections.Counter()
    sys.setprofile(
        lambda frame, event, _: event == "call" and files.update([frame.f_code.co_filename])
    )
    try:
        yield files
    finally:
        sys.setprofile(None)


@each_block
def test_no_more_python_than_eager_and_none_of_ours_in_backward(block):
    model, x = network(block), torch.randn(4, 8, 8, 8)
    compiled = through_backend(model)
    compiled(x)
    with python_calls() as eagers:
        model(x)
    with python_calls() as ours:
        loss = compiled(x).sum()
    assert ours.total() <= eagers.total()
    with python_calls() as backward:
        loss.backward()
    assert [file for file in backward if file.startswith(PACKAGE)] == []


@each_block
def test_no_more_operators_than_eager_and_no_clone(block):
    def operators(function):
        function(x)
        with torch.autograd.profiler.profile() as profile:
            gradients(model, function, x)
        names = (event.name() for event in profile.kineto_results.events())
        return [name for name in names if name.startswith(("aten::", "torch_postops::"))]

    model, x = network(block), torch.randn(4, 8, 8, 8)
    ours, eagers = operators(through_backend(model)), operators(model)
    assert len(ours) <= len(eagers)
    assert ours.count("aten::clone") <= eagers.count("aten::clone")


def graph_of(function, *inputs):
    """What the backend made of it. Dynamo's guards do not stand between that and other inputs."""
    made = []

    def backend(module, examples):
        made.append(torch._dynamo.lookup_backend("postops")(module, examples))
        return made[0]

    torch.compiler.reset()
    torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*inputs)
    return lambda *given: made[0](*given)[0]


def two_layers(x, first, bias, scale, second):
    hidden = F.silu(F.linear(x, first, bias) * scale)
    return F.linear(F.layer_norm(hidden, [64], scale, bias).relu(), second)


def layer_inputs(rows, dtype=torch.float32, trained=(True,) * 5):
    shapes = [(rows, 32), (64, 32), (64,), (64,), (16, 64)]
    pairs = zip(shapes, trained, strict=True)
    return [(torch.randn(shape) / 2).to(dtype).requires_grad_(flag) for shape, flag in pairs]


def assert_same_step(graph, inputs):
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = []
    for function in (graph, two_layers):
        y = function(*inputs)
        found.append([y, *(torch.autograd.grad(y.sin().mean(), wanted) if y.requires_grad else ())])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("own_products_everywhere")
def test_one_call_serves_changing_sizes_strides_dtypes_and_grad_modes():
    graph = graph_of(two_layers, *layer_inputs(40))
    for turn in range(60):
        trained = [bool(turn * 7 >> bit & 1) for bit in range(5)]
        dtype = torch.float64 if turn % 5 == 4 else torch.float32
        inputs = layer_inputs([40, 1, 3, 200, 7, 0, 64][turn % 7], dtype, trained)
        if turn % 4 == 3:
            inputs[0] = inputs[0].detach().t().contiguous().t()
        with torch.set_grad_enabled(turn % 6 != 5):
            assert_same_step(graph, inputs)


def test_threads_share_one_call():
    graph = graph_of(two_layers, *layer_inputs(40))
    cases = [layer_inputs(rows) for rows in range(2, 66)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda inputs: assert_same_step(graph, inputs), cases * 3))


def test_backward_on_another_thread():
    model, x = network(Bottleneck, torch.float64), channels_last(torch.randn(4, 8, 8, 8)).double()
    loss = through_backend(model)(x).square().mean()
    with ThreadPoolExecutor(1) as pool:
        ours = pool.submit(torch.autograd.grad, loss, list(model.parameters())).result()
    torch.testing.assert_close(ours, gradients(model, model, x))


@each_block
@pytest.mark.parametrize("ending", ["dropped", "backward", "double backward", "watched"])
def test_memory_is_freed_without_the_garbage_collector(block, ending):
    def step():
        with OpLog() if ending == "watched" else contextlib.nullcontext():
            loss = graph(*model_inputs).square().mean()
        if ending != "dropped":
            torch.autograd.grad(loss, parameters, create_graph=ending == "double backward")

    model, x, captured = network(block), torch.randn(4, 8, 8, 8), []

    def backend(module, examples):
        run = torch._dynamo.lookup_backend("postops")(module, examples)
        return lambda *given: captured.append((run, given)) or run(*given)

    torch.compiler.reset()
    torch.compile(model, backend=backend, fullgraph=True)(x)
    ((run, model_inputs),), parameters = captured, list(model.parameters())

    def graph(*given):
        return run(*given)[0]

    gc.collect()
    gc.disable()
    try:
        assert kept_bytes(step) == 0
    finally:
        gc.enable()


def test_a_graph_does_not_keep_its_tensors_alive():
    graph = graph_of(two_layers, *layer_inputs(40))
    inputs = layer_inputs(40)
    alive = [weakref.ref(tensor) for tensor in inputs]
    graph(*inputs).sum().backward()
    del inputs
    assert [reference() for reference in alive] == [None] * 5


def test_a_frozen_weight_that_gets_other_data_before_backward():
    def gradient(function, new_data):
        frozen = nn.Parameter(start.clone(), requires_grad=False)
        y = function(x * 1, frozen)
        frozen.data = new_data
        return torch.autograd.grad(y.sum(), weight)

    def gated(x, frozen):
        return F.silu(x * frozen) @ weight

    x, weight = (torch.randn(16, 16, requires_grad=True) for _ in range(2))
    start, compiled = torch.randn(16, 16), through_backend(gated)
    laid_out_anew = start.t().contiguous().t()
    torch.testing.assert_close(gradient(compiled, laid_out_anew), gradient(gated, laid_out_anew))
    with pytest.raises(ValueError, match="broadcast"):
        gradient(compiled, torch.ones(3))


def test_an_error_names_the_users_line():
    def function(x, bias):
        return F.gelu(x + bias)

    x, bias = torch.randn(4, 8), torch.randn(8)
    compiled = through_backend(function)
    compiled(x, bias)
    bias.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="bytes of storage") as raised:
        compiled(x, bias)
    assert traceback.extract_tb(raised.tb)[-1].line == "return F.gelu(x + bias)"


def test_anomaly_mode_names_the_users_line():
    def function(x):
        return (x * 2).sqrt()

    x = torch.tensor([-1.0, 1.0], requires_grad=True)
    with pytest.warns(UserWarning) as warned, torch.autograd.detect_anomaly(), logged() as log:
        y = through_backend(function)(x)
        with pytest.raises(RuntimeError, match="returned nan"):
            y.sum().backward()
    assert log.operators == ["mul, sqrt"]
    assert any("return (x * 2).sqrt()" in str(warning.message) for warning in warned)
