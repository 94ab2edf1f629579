"""The backend on whole modules: live weights, modes, dynamic shapes and higher derivatives."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import channels_last, each_dtype, on_gpu, randn
from support.backend_support import check, logged, through_backend
from support.profiling import profiled
from torch import nn

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.slow


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(3, 6, 3, padding=1, bias=False),
            nn.BatchNorm2d(6),
            nn.ReLU6(inplace=True),
            nn.Conv2d(6, 6, 1, bias=False),
            nn.BatchNorm2d(6),
        )
        self.skip = nn.Sequential(nn.Conv2d(3, 6, 1, bias=False), nn.BatchNorm2d(6))
        self.head = nn.Sequential(nn.Linear(6, 8, bias=False), nn.GELU(), nn.Linear(8, 2))
        for name, tensor in self.state_dict().items():
            if tensor.dim() == 1:
                tensor.uniform_(0.5 if "var" in name else -1, 1.5)

    def forward(self, x):
        y = self.main(x)
        y += self.skip(x)
        return self.head(y.relu_().mean((2, 3)))


@pytest.fixture
def twins(device):
    eager = Network().to(device, torch.float64)
    return eager, through_backend(copy.deepcopy(eager))


def images(device, batch=2, side=5, dtype=torch.float64):
    return randn(batch, 3, side, side, device=device, dtype=dtype)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_inference(device, twins, layout):
    x = layout(images(device, batch=64))
    with torch.inference_mode():
        with logged() as log:
            torch.testing.assert_close(*(model.eval()(x) for model in twins))
        with profiled(memory=True) as profile:
            twins[1](x)
    lone = [] if on_gpu(device) else ["batch_norm", "gelu"]
    assert set(log.operators) == {"batch_norm, add, relu", "batch_norm, hardtanh", *lone}
    # All work in place. The GELU's tensor is the smallest of them.
    assert profile.count_our_buffers(least_bytes=64 * 8 * x.itemsize) == 0


def test_the_kernels_run(device, twins):
    model = twins[1].eval().requires_grad_(False)
    model(images(device))
    with profiled() as profile:
        model(images(device))
    assert len(profile.our_operators) >= 4
    lone = [] if on_gpu(device) else ["aten::batch_norm", "aten::gelu"]
    assert not {"aten::relu_", *lone} & set(profile.operators)


def test_weights_are_read_live_through_training_evaluation_and_loading(device, twins):
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in twins]
    for step, training in enumerate([True, False, True, False, False]):
        x, results = images(device), []
        state = Network().to(device, torch.float64).state_dict()
        for model, optimizer in zip(twins, optimizers, strict=True):
            if step == 4:
                getattr(model, "_orig_mod", model).load_state_dict(state)
            optimizer.zero_grad()
            results.append(model.train(training)(x))
            results[-1].square().sum().backward()
            optimizer.step()
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(list(model.state_dict().values()) for model in twins))


def test_dynamic_shapes_compile_once(device):
    eager = Network().to(device, torch.float64).eval()
    model = through_backend(eager, dynamic=True)
    model(images(device))
    for batch, side in [(2, 5), (7, 9), (4, 11)]:
        x = images(device, batch, side)
        with logged() as log, torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(model(x), eager(x))
        assert len(log.operators) == 4 - on_gpu(device)  # which leaves the GELU


def test_sizes_and_changing_numbers_as_operands(device):
    def function(x, slope):
        v = x + 1
        return F.leaky_relu(v, slope) / v.size(0)

    compiled = through_backend(function, dynamic=True)
    with logged() as log:
        for length, slope in [(3, 0.5), (8, 0.25), (5, -2.0)]:
            x = randn(length, device=device)
            torch.testing.assert_close(compiled(x, slope), function(x, slope))
    assert set(log.operators) == {"add, leaky_relu, div"}


def test_graph_breaks(device):
    def function(x):
        v = (x + 1).relu()
        torch._dynamo.graph_break()
        return (v * 2).tanh(), v

    log = check(function, [randn(9, device=device, grad=True)], fullgraph=False)
    assert log.operators == ["add, relu", "mul, tanh"]


@pytest.mark.parametrize("training", [False, True])
def test_autocast(device, training):
    model, x = Network().to(device).train(training), images(device, 8, dtype=torch.float32)
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())
    with torch.autocast(device.type, torch.bfloat16), logged() as log:
        eager, fused = model(x), through_backend(model)(x)
    assert log.operators
    assert fused.dtype == eager.dtype == torch.bfloat16
    assert (fused - exact).norm() < 2 * (eager - exact).norm()
    fused.sum().backward()
    assert all(p.grad.dtype == torch.float32 for p in model.parameters())


def test_bfloat16_statistics_are_folded_in_float32(device):
    norm = nn.BatchNorm1d(1, device=device, dtype=torch.bfloat16).eval()
    norm.running_mean.fill_(200), norm.running_var.fill_(3)
    x = torch.tensor([[199.0], [202.0]], device=device, dtype=torch.bfloat16)
    expected = ((x.double() - 200) / 3**0.5).bfloat16()
    torch.testing.assert_close(through_backend(norm)(x), expected)


@pytest.mark.parametrize("affine", [False, True])
def test_a_large_running_mean_does_not_cancel(device, affine):
    norm = nn.BatchNorm1d(3, affine=affine, device=device).eval()
    norm.running_mean.fill_(1000), norm.running_var.fill_(1.7)
    x = randn(500, 3, device=device, grad=True) + 1000
    upstream = (
        torch.rand_like(x) * (x.detach() - 1000).sign()
    )  # so that the true sum does not cancel

    def results(norm, x):
        y = norm(x)
        return [y, *(torch.autograd.grad(y, norm.weight, upstream.to(y)) if affine else ())]

    expected = [t.float() for t in results(copy.deepcopy(norm).double(), x.double())]
    with logged() as log:
        torch.testing.assert_close(results(through_backend(norm), x), expected, rtol=1e-6, atol=0)
    assert log.operators == ["batch_norm"]


@each_dtype([torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("product", [F.linear, F.conv1d], ids=["linear", "conv1d"])
def test_a_16_bit_product_is_rounded_after_its_bias(device, product, autocast, dtype):
    def function(x, weight, bias):
        with torch.autocast(device.type, dtype, autocast):
            return product(x, weight, bias).relu() * 2

    large = 2 / torch.finfo(dtype).eps  # the first number that 1 cannot be added to
    shape = (1, 2, 1) if product is F.conv1d else (1, 2)
    inputs = [torch.tensor([large, 1]).view(shape), torch.ones(shape), torch.tensor([-large])]
    inputs = [t.to(device, torch.float32 if autocast else dtype).requires_grad_() for t in inputs]
    assert check(function, inputs).operators == ["relu, mul"]


@pytest.mark.parametrize("activation", [nn.LeakyReLU(0.2), nn.ReLU(), nn.SiLU()], ids=str)
def test_a_gradient_penalty_alone(device, activation):
    model = nn.Sequential(nn.Linear(4, 6), activation, nn.Linear(6, 1, bias=False))
    model = model.to(device, torch.float64)
    x = randn(5, 4, device=device, dtype=torch.float64, grad=True)

    def penalty_gradients(model):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    torch.testing.assert_close(penalty_gradients(through_backend(model)), penalty_gradients(model))


def block(x, weight):
    return F.leaky_relu(x @ weight + 1) * 2


def test_func_transforms_inside(device):
    def function(x, weights):
        slope = torch.func.grad(lambda x: block(x, weights[0]).sum())(x)
        return slope, torch.vmap(lambda weight: (x @ x + weight).relu())(weights)

    log = check(function, [randn(4, 4, device=device), randn(3, 4, 4, device=device)])
    assert log.operators == []


def test_a_model_that_calls_the_library_itself(device):
    def function(x, bias):
        return tp.fused_postops(x * 2 + 1, [steps.add(bias), steps.relu()], inplace=True)

    inputs = [randn(3, 4, device=device, grad=True), randn(4, device=device, grad=True)]
    assert check(function, inputs).operators == ["mul, add"]


@pytest.mark.spawns
def test_the_entry_point_needs_no_import_compiler_or_aot_autograd():
    script = """
import sys, torch
from torch._dynamo.utils import counters
x = torch.randn(9, requires_grad=True)
y = torch.compile(lambda x: (x + 1).relu(), backend="postops")(x)
assert "FusedPostops" in y.grad_fn.name() and torch.equal(y, (x + 1).relu())
assert not counters["aot_autograd"] and not counters["inductor"]
"""
    environment = os.environ | {"PATH": "", "CXX": "none", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
