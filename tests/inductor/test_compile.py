"""`torch.compile(fullgraph=True)`, with the steps made inside the trace."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_equal,
    channels_last,
    eager_residual,
    freshly_compiled,
    fused_residual,
    oracle,
    randn,
    residual,
    residual_inputs,
    small_integers,
)
from support.formulas import ACTIVATIONS, Call, build
from torch._dynamo.testing import CompileCounterWithBackend

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.slow


def value_and_gradients(function, inputs):
    """Unlike `with_gradients`, hands backward a gradient whose strides are zero."""
    y = function(*inputs)
    return y, *torch.autograd.grad(y.sum(), inputs)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
def test_training(device, compiler):
    inputs = residual_inputs(device, grad=True)
    inputs[0] = channels_last(inputs[0].detach()).requires_grad_()
    found = value_and_gradients(freshly_compiled(fused_residual, compiler), inputs)
    assert_equal(found, value_and_gradients(eager_residual, inputs))
    assert found[0].stride() == inputs[0].stride()


def test_inductor_rounds_a_bfloat16_chain_once(device):
    x, bias = randn(37, 24, device=device, dtype=torch.bfloat16), randn(24, device=device)

    def function(x, bias):
        return tp.fused_postops(x, [steps.add(bias), steps.silu(), steps.mul(1.3)])

    y = freshly_compiled(function, "inductor")(x, bias)
    assert y.dtype == x.dtype
    oracle.value(x, [Call("add", bias), Call("silu"), Call("mul", 1.3)]).check(y)


def test_every_step_can_be_made_while_tracing(device):
    x, other = (randn(2, 3, device=device).abs() + 0.5 for _ in range(2))
    calls = [
        *ACTIVATIONS,
        Call("add", other, alpha=0.5),
        Call("sub", other, reverse=True),
        Call("mul", 3),
        Call("div", other[0], dim=1),
        Call("minimum", other),
        Call("maximum", 1.0),
        Call("prelu", -other[0], reverse=True),
    ]
    results = freshly_compiled(lambda x: [tp.fused_postops(x, build([call])) for call in calls])(x)
    for call, y in zip(calls, results, strict=True):
        oracle.value(x, [call]).check(y, call)


def test_steps_made_beforehand(device):
    x, *operands = residual_inputs(device)
    chain = residual(*operands)
    assert_equal(
        freshly_compiled(lambda x: tp.fused_postops(x, chain))(x), eager_residual(x, *operands)
    )


def test_lone_activations(device):
    def function(module):
        return lambda x: module.relu(x) + module.leaky_relu(x * 2, 0.5, inplace=True)

    inputs = [small_integers(5, 7, device=device, grad=True)]
    found = value_and_gradients(freshly_compiled(function(tp)), inputs)
    assert_equal(found, value_and_gradients(function(F), inputs))


def test_in_place_training(device):
    def function(x, *operands):
        x = x.clone()
        tp.fused_postops(x, residual(*operands), inplace=True)
        return x

    inputs = residual_inputs(device, grad=True)
    found = value_and_gradients(freshly_compiled(function), inputs)
    assert_equal(found, value_and_gradients(eager_residual, inputs))


def test_in_place_writes_the_callers_tensor(device):
    x, *operands = residual_inputs(device)
    expected = eager_residual(x, *operands)
    freshly_compiled(lambda x: tp.fused_postops(x, residual(*operands), inplace=True))(x)
    assert_equal(x, expected)


def test_out_may_be_the_transposed_input(device):
    x = randn(9, 9, device=device)
    expected = torch.relu(x)
    freshly_compiled(lambda x: tp.relu(x, out=x.t()))(x)
    assert_equal(x.t(), expected)


def test_int64_numbers_keep_all_their_bits(device):
    x = torch.tensor([-(2**62), 1, 2**62 + 5], device=device)
    chain = [Call("add", 2**62 + 1, saturate=True), Call("mul", 3)]
    assert_equal(
        freshly_compiled(lambda x: tp.fused_postops(x, build(chain)))(x), oracle.integers(x, chain)
    )


def test_dynamic_shapes_compile_once(device):
    counter = CompileCounterWithBackend("aot_eager")
    function = freshly_compiled(fused_residual, counter, dynamic=True)
    for shape in [(2, 3, 5, 7), (4, 6, 9, 8)]:
        inputs = residual_inputs(device, shape, grad=True)
        found = value_and_gradients(function, inputs)
        assert_equal(found, value_and_gradients(eager_residual, inputs))
    assert counter.frame_count == 1


def test_a_number_that_changes_between_calls(device):
    x = small_integers(20, device=device)
    function = freshly_compiled(lambda x, slope: tp.fused_postops(x, [steps.leaky_relu(slope)]))
    for slope in (0.5, 0.25, -2.0):
        assert_equal(function(x, slope), F.leaky_relu(x, slope))


def test_func_transform_inside_compile(device):
    inputs = residual_inputs(device)
    fused, eager = (
        torch.func.grad(lambda *inputs, f=f: f(*inputs).sum(), argnums=(0, 1, 2, 3))
        for f in (fused_residual, eager_residual)
    )
    assert_equal(freshly_compiled(fused)(*inputs), eager(*inputs))


@pytest.mark.parametrize("inplace", [False, True])
def test_compiled_autograd(device, inplace):
    inputs = residual_inputs(device, grad=True)
    loss = tp.fused_postops(inputs[0].clone(), residual(*inputs[1:]), inplace).sum()
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    assert_equal([t.grad for t in inputs], value_and_gradients(eager_residual, inputs)[1:])
