"""Derivatives against finite differences, at kinks, and at third order."""

import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, assert_equal, cases, each_dtype, each_layout, randn
from support.formulas import ACTIVATIONS, BINARY, FLOATING, REVERSIBLE, Call
from torch.autograd import gradcheck, gradgradcheck

import torch_postops as tp
from torch_postops import steps


def double(*shape, device):
    """Away from zero, where poles and most kinks are."""
    values = randn(*shape, device=device, dtype=torch.float64)
    return (values + values.sign() / 4).requires_grad_()


def check_both_orders(function, inputs):
    assert gradcheck(
        function,
        inputs,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("call", ACTIVATIONS, ids=repr)
def test_activation(device, call):
    x = torch.tensor([-3.3, -1.2, -0.4, 0.3, 0.9, 2.6, 6.5], dtype=torch.float64, device=device)
    x = x.abs() if call.name in ("sqrt", "log") else x
    check_both_orders(lambda x: tp.fused_postops(x, [call.step()]), [x.requires_grad_()])


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in BINARY]
    + [(name, {"reverse": True}) for name in REVERSIBLE]
    + [("add", {"alpha": -0.3})],
    ids=str,
)
@pytest.mark.parametrize(
    ("shape", "dim"), [((2, 3), None), ((2,), 0), ((), None)], ids=["full", "channel", "single"]
)
def test_binary_step(device, name, options, shape, dim):
    x, operand = double(2, 3, device=device), double(*shape, device=device)
    chain = [Call(name, operand, dim=dim, **options)]
    check_both_orders(cases.as_function(x, chain, [x, operand]), [x, operand])


# Each leaves something different for backward: masks, the input, the output or a mid-chain value.
CHAINS = {
    "masks": lambda x, b, s: [steps.add(b), steps.leaky_relu(0.2), steps.add(s), steps.abs()],
    "input": lambda x, b, s: [steps.silu(), steps.mul(s), steps.add(b)],
    "output": lambda x, b, s: [steps.add(b), steps.sub(s), steps.tanh()],
    "mid_chain": lambda x, b, s: [steps.add(b), steps.leaky_relu(-0.5), steps.gelu(), steps.mul(s)],
    "repeated": lambda x, b, s: [steps.mul(b), steps.add(s), steps.sigmoid(), steps.mul(b)],
    "input_as_operand": lambda x, b, s: [steps.add(b), steps.mul(x), steps.elu(), steps.div(s)],
    "split": lambda x, b, s: [steps.mul(s), steps.tanh(), steps.add(b), steps.prelu(b)] * 4,
}


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("mode", ["functional", "in_place", "in_place_on_a_view"])
def test_chain(device, name, mode):
    def function(x, bias, skip):
        if mode == "functional":
            return tp.fused_postops(x, CHAINS[name](x, bias, skip))
        base = x.clone() if mode == "in_place" else torch.cat([x, x])
        target = base if mode == "in_place" else base[1:3]
        tp.fused_postops(target, CHAINS[name](target, bias, skip), inplace=True)
        return base

    inputs = [double(*shape, device=device) for shape in [(2, 3), (3,), (2, 3)]]
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_batched_grad=True)


@pytest.mark.parametrize("slope", [0.2, 0.0, -2.0])
@pytest.mark.parametrize("inplace", [False, True])
def test_leaky_relu_function(device, slope, inplace):
    check_both_orders(lambda x: tp.leaky_relu(x * 1, slope, inplace), [double(7, device=device)])


@pytest.mark.parametrize("inplace", [False, True])
def test_relu_function(device, inplace):
    check_both_orders(lambda x: tp.relu(x * 1, inplace), [double(7, device=device)])


@pytest.mark.parametrize("name", ["gelu", "mish", "sigmoid", "softplus"])
def test_third_derivative(device, name):
    x, bias = double(2, 3, device=device), double(3, device=device)

    def third(y):
        for _ in range(3):
            y = sum(g.square().sum() for g in torch.autograd.grad(y, [x, bias], create_graph=True))
        return y

    fused = tp.fused_postops(x, [steps.add(bias), Call(name).step(), steps.mul(bias)])
    expected = third((FLOATING[name](x + bias) * bias).sum())
    torch.testing.assert_close(third(fused.sum()), expected)


@each_dtype([torch.bfloat16, torch.float16])
@pytest.mark.parametrize("narrow", ["input", "operand"])
def test_second_derivative_is_rounded_once(device, narrow, dtype):
    """Each step's derivative reads the saved tensor again, and their terms nearly cancel."""
    x = randn(2000, device=device, dtype=dtype if narrow == "input" else torch.float32, grad=True)
    scale = randn(2000, device=device, dtype=dtype, grad=narrow == "operand")
    wrt = x if narrow == "input" else scale
    names = ["sigmoid", "exp", "tanh", "square", "silu", "softplus"]

    def second(y):
        (first,) = torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)
        return torch.autograd.grad(first, wrt, torch.ones_like(first))[0]

    v = x.double() * scale.double()
    for name in names:
        v = FLOATING[name](v)
    y = tp.fused_postops(x, [steps.mul(scale), *(Call(name).step() for name in names)])
    torch.testing.assert_close(second(y), second(v), rtol=torch.finfo(dtype).eps, atol=1e-6)


KINKS = [
    (Call("relu"), 0, 0),
    (Call("abs"), 0, 0),
    (Call("leaky_relu", negative_slope=0.25), 0, 0.25),
    (Call("prelu", 0.25), 0, 0.25),
    (Call("elu", alpha=0.5), 0, 0.5),
    (Call("minimum", 2), 2, 0.5),
    (Call("maximum", 2), 2, 0.5),
    (Call("relu6"), 0, 0),
    (Call("relu6"), 6, 0),
    (Call("hardtanh"), -1, 0),
    (Call("hardtanh"), 1, 0),
    (Call("clamp", min=2), 2, 0),
    (Call("clamp", max=2), 2, 0),
    (Call("clamp", min=-1, max=2), -1, 0),
    (Call("clamp", min=-1, max=2), 2, 0),
    (Call("hardsigmoid"), -3, 0),
    (Call("hardsigmoid"), 3, 0),
    (Call("hardswish"), -3, 0),
    (Call("hardswish"), 3, 1),
]


@pytest.mark.kernel
@each_dtype(FLOATS)
@pytest.mark.parametrize("path", ["alone", "recomputed", "differentiable", "plain"])
def test_gradient_at_a_kink(device, path, dtype):
    for call, point, slope in KINKS:
        x = torch.full([131], point, dtype=dtype, device=device, requires_grad=True)
        grad = torch.ones_like(x)
        # A scale that needs a gradient makes backward work from values.
        prefix = [Call("mul", grad.clone().requires_grad_())] * (path == "recomputed")
        function = cases.as_function(x, [*prefix, call], [x])
        if path == "plain":
            (found,) = torch.func.vjp(function, x)[1](grad)
        else:
            grad.requires_grad_(path == "differentiable")
            (found,) = torch.autograd.grad(function(x), x, grad, create_graph=grad.requires_grad)
        assert_equal(found, torch.full_like(x, slope), f"{call} at {point}")


@pytest.mark.kernel
@pytest.mark.parametrize("step", [steps.minimum, steps.maximum])
def test_tie_gives_each_side_half(device, step):
    x, other = (torch.ones(131, device=device, requires_grad=True) for _ in range(2))
    found = torch.autograd.grad(tp.fused_postops(x, [step(other)]).sum(), [x, other])
    assert_equal(found, [torch.full_like(x, 0.5)] * 2)


@pytest.mark.kernel
@each_dtype([torch.bfloat16, torch.float16])
def test_mask_comes_from_the_unrounded_value(device, dtype):
    x = torch.ones(131, dtype=dtype, device=device, requires_grad=True)
    # Just inside the bound, and on it once rounded.
    y = tp.fused_postops(x, [steps.sub(2.0**-16), steps.clamp(max=1)])
    assert_equal(torch.autograd.grad(y.sum(), x)[0], torch.ones_like(x))


def test_empty_chain_passes_the_gradient_on(device):
    x, grad = randn(5, device=device, grad=True), randn(5, device=device)
    assert_equal(torch.autograd.grad(tp.fused_postops(x, []), x, grad)[0], grad)


def test_result_needs_a_gradient_only_when_an_argument_does(device):
    x, bias = randn(2, 3, device=device), randn(3, device=device, grad=True)
    assert tp.fused_postops(x, [steps.add(bias)]).requires_grad
    assert not tp.fused_postops(x, [steps.add(bias.detach())]).requires_grad
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not tp.fused_postops(x, [steps.add(bias)]).requires_grad


def test_accumulated_gradients_do_not_share_memory(device):
    x, skip = (randn(4, 8, device=device, grad=True) for _ in range(2))
    grad = torch.ones_like(x)
    for _ in range(2):
        tp.fused_postops(x, [steps.add(skip)]).backward(grad)
    assert_equal([x.grad, skip.grad, grad], [torch.full_like(x, n) for n in (2, 2, 1)])


def test_sparse_incoming_gradient(device):
    table = torch.tensor([[-1.0, 2.0], [3.0, -4.0]], device=device, requires_grad=True)
    rows = torch.tensor([1, 1], device=device)
    torch.nn.functional.embedding(rows, tp.leaky_relu(table, 0.5), sparse=True).sum().backward()
    assert table.grad.is_sparse
    assert table.grad.to_dense().tolist() == [[0, 0], [2, 1]]


def test_inference_tensors_are_not_saved_to_recompute_from(device):
    with torch.inference_mode():
        x, frozen = torch.ones(20, 3, device=device), torch.ones(3, device=device)
    bias = torch.ones(3, device=device, requires_grad=True)
    tp.fused_postops(x, [steps.add(frozen), steps.add(bias), steps.square()]).sum().backward()
    assert bias.grad.tolist() == [120] * 3


def test_a_chain_that_saves_nothing_allows_a_second_backward(device):
    x, bias = torch.ones(2, 3, device=device), torch.ones(3, device=device, requires_grad=True)
    loss = tp.fused_postops(x, [steps.add(bias), steps.sub(1)]).sum()
    loss.backward()
    loss.backward()
    assert bias.grad.tolist() == [4, 4, 4]


@each_layout
@pytest.mark.parametrize("strides", [(6, 1, 1, 1), (6, 1, 6, 6)], ids=str)
def test_a_broadcast_operands_gradient_has_its_strides(device, layout, strides):
    """DDP warns otherwise."""
    x = layout(randn(2, 6, 3, 3, device=device))
    bias = torch.zeros(6, device=device).as_strided((1, 6, 1, 1), strides).requires_grad_()
    tp.fused_postops(x, [steps.mul(x), steps.add(bias), steps.relu()]).sum().backward()
    assert bias.grad.stride() == strides
    assert bias.grad.flatten().tolist() == [18] * 6


@pytest.mark.parametrize(
    ("step", "function"),
    [
        (steps.elu(0.5), lambda x: F.elu(x, 0.5)),
        (steps.softplus(2, 6), lambda x: F.softplus(x, 2, 6)),
        (steps.hardswish(), F.hardswish),
    ],
    ids=["elu", "softplus", "hardswish"],
)
def test_second_derivative_where_two_pieces_meet(device, step, function):
    x = torch.tensor([-3.0, -0.0, 0.0, 3.0], device=device, requires_grad=True)

    def curvature(y):
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    torch.testing.assert_close(curvature(tp.fused_postops(x, [step])), curvature(function(x)))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("value", "chain", "formula"),
    [
        (
            300,
            lambda r: [steps.mul(r), steps.add(r), steps.sqrt(), steps.mul(0.001)],
            lambda x, r: (x * r + r).sqrt() * 0.001,
        ),
        (0.25, lambda r: [steps.mul(1e-16), steps.sqrt()], lambda x, r: (x * 1e-16).sqrt()),
    ],
    ids=["overflow", "underflow"],
)
def test_a_value_on_the_way_may_leave_the_range_of_float16(device, inplace, value, chain, formula):
    x, r = (torch.full([70], value).to(device, torch.float16).requires_grad_() for _ in range(2))
    y = tp.fused_postops(x * 1, chain(r), inplace)
    upstream = torch.full_like(y, 1000)
    ours = torch.autograd.grad(y, [x, r], upstream, allow_unused=True)
    exact = formula(x.double(), r.double())
    expected = torch.autograd.grad(exact, [x, r], upstream.double(), allow_unused=True)
    torch.testing.assert_close(ours, expected)
