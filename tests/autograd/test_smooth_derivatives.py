"""Higher derivatives of smooth activations run as chains, and keep no more than eager's."""

import pytest
import torch
import torch.nn.functional as F
from support import OpLog, kept_bytes, randn
from support.formulas import FLOATING, Call

import torch_postops as tp
from torch_postops import steps

SMOOTH = [*map(Call, ("tanh", "sigmoid", "silu", "gelu")), Call("gelu", approximate="tanh")]
each_activation = pytest.mark.parametrize("call", SMOOTH, ids=repr)


def derivatives(y, tensors, orders):
    found = []
    for _ in range(orders):
        grads = torch.autograd.grad(y.sin().sum(), tensors, create_graph=True)
        found, y = found + list(grads), sum(grad / 4 for grad in grads)
    return found


@pytest.mark.kernel
@each_activation
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_four_orders(device, call, dtype, gated):
    shapes = [(3, 70), (70,), (3, 70)][: 2 + gated]
    tensors = [randn(*shape, device=device, dtype=dtype, grad=True) for shape in shapes]
    x, bias, *gate = tensors
    y = tp.fused_postops(x, [steps.add(bias), call.step(), *map(steps.mul, gate)])
    exact = FLOATING[call.name](x.double() + bias, **call.options) * (gate[0] if gate else 1)
    pairs = zip(derivatives(y, tensors, 4), derivatives(exact, tensors, 4), strict=True)
    for ours, theirs in pairs:
        assert (ours - theirs).norm() <= 200 * torch.finfo(dtype).eps * theirs.norm()


@pytest.mark.kernel
@each_activation
def test_far_from_zero_they_vanish(device, call):
    x = torch.tensor([-1e30, -200, 200, 1e30], device=device, requires_grad=True)
    y = tp.fused_postops(x, [call.step()])
    for _ in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert y.abs().max() < 1e-30


def curvature(activation, x):
    y = activation(activation(x) * 2)
    for _ in range(2):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y


@each_activation
def test_they_run_on_the_engine_and_keep_less(call):
    def ours(x):
        return tp.fused_postops(x, [call.step()])

    def eagers(x):
        return getattr(F, call.name)(x, **call.options)

    x = torch.randn(100, 100, requires_grad=True)
    with OpLog() as log:
        curvature(ours, x).sum().backward()
    assert not {"exp", "erf", "erfc", "sigmoid", "tanh", "where"} & set(log.names("aten"))
    assert kept_bytes(lambda: curvature(ours, x)) <= kept_bytes(lambda: curvature(eagers, x))
