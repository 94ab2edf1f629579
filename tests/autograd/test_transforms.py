"""`torch.func` and forward AD, which take the plain-PyTorch form."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    FLOATS,
    INTEGERS,
    assert_equal,
    cases,
    eager_residual,
    forms,
    fused_residual,
    oracle,
    randn,
    residual_inputs,
)
from support.formulas import build
from torch.autograd import forward_ad

import torch_postops as tp
from torch_postops import steps


def test_plain_form_on_floating_chains(device, rng):
    x = cases.random_input(rng, device, FLOATS, limit=2_000)
    chain = cases.random_chain(rng, x)
    wrt, grad = cases.tensors_of(x, chain), cases.similar_tensor(rng, x, x.dtype)
    y, pull_back = torch.func.vjp(cases.as_function(x, chain, wrt), *wrt)
    expected = [oracle.value(x, chain), *oracle.gradients(x, chain, grad, wrt)]
    for actual, bounded, like in zip([y, *pull_back(grad)], expected, [x, *wrt], strict=True):
        assert actual.dtype == like.dtype
        bounded.check(actual, cases.report(x, chain))


def test_plain_form_on_integer_chains(device, rng):
    x = cases.random_input(rng, device, INTEGERS, limit=2_000)
    chain = cases.random_chain(rng, x)
    (y,) = torch.vmap(lambda x: tp.fused_postops(x, build(chain)))(x[None])
    assert_equal(y, oracle.integers(x, chain), cases.report(x, chain))


@pytest.mark.parametrize("batched", range(4), ids=["input", "bias", "skip", "weight"])
def test_vmap_over_any_one_argument(device, batched):
    inputs = residual_inputs(device)
    inputs[batched] = torch.stack([inputs[batched], inputs[batched] + 1], dim=-1)
    in_dims = tuple(-1 if index == batched else None for index in range(4))
    assert_equal(*(torch.vmap(f, in_dims)(*inputs) for f in (fused_residual, eager_residual)))


@pytest.mark.parametrize("name", ["relu", "leaky_relu"])
@pytest.mark.parametrize("inplace", [False, True])
def test_vmap_and_grad_of_the_lone_activations(device, name, inplace):
    x = randn(4, 5, device=device)

    def per_row_gradients(module):
        def loss(row):
            return getattr(module, name)(row * 1, inplace=inplace).sum()

        return torch.vmap(torch.func.grad(loss))(x)

    assert_equal(per_row_gradients(tp), per_row_gradients(F))


@pytest.mark.parametrize("transform", ["jacrev", "jacfwd", "hessian"])
def test_jacobians_and_hessians(device, transform):
    x, bias = (randn(*shape, device=device, dtype=torch.float64) for shape in [(2, 3), (3,)])
    functions = [
        lambda x, bias: tp.fused_postops(x, [steps.add(bias), steps.gelu(), steps.mul(bias)]),
        lambda x, bias: F.gelu(x + bias) * bias,
    ]
    apply = getattr(torch.func, transform)
    torch.testing.assert_close(*(apply(f, argnums=(0, 1))(x, bias) for f in functions))


def _loss(function):
    return lambda *arguments: function(*arguments).square().sum()


def _per_sample_gradients(f, state, x, skip):
    return torch.vmap(torch.func.grad(_loss(f)), (None, 0, 0))(state, x[:, None], skip[:, None])


def _ensemble(f, state, x, skip):
    states = {key: torch.stack([tensor, 1 - tensor]) for key, tensor in state.items()}
    return torch.vmap(f, (0, 0, None))(states, torch.stack([x, -x]), skip)


# Each takes a function of a module's state and its two inputs, and then those three.
TRANSFORMS = {
    "grad": lambda f, *args: torch.func.grad(_loss(f), (0, 1, 2))(*args),
    "jvp": lambda f, *args: torch.func.jvp(f, args, args),
    "jacrev": lambda f, *args: torch.func.jacrev(f, (0, 1, 2))(*args),
    "hessian": lambda f, *args: torch.func.hessian(_loss(f), 1)(*args),
    "per_sample_gradients": _per_sample_gradients,
    "ensemble": _ensemble,
}


@pytest.mark.parametrize("name", forms.FORMS)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_every_form_through_functional_call(device, transform, name):
    # Weights that neither module holds.
    state = forms.twins(name, device, torch.float64)[1].state_dict()
    x, skip = forms.inputs(device, torch.float64, grad=False, batch=2)
    # Off the kink, where F.prelu's forward derivative is 1 and its backward one the slope.
    inputs = (x + 0.125 if name == "PReLU" else x), skip

    def transformed(module):
        def function(state, *inputs):
            return torch.func.functional_call(module, state, inputs)

        return TRANSFORMS[transform](function, dict(state), *inputs)

    torch.testing.assert_close(*map(transformed, forms.twins(name, device, torch.float64)))


@pytest.mark.parametrize("dual", range(4), ids=["input", "bias", "skip", "weight"])
def test_forward_ad_with_a_tangent_on_any_one_argument(device, dual):
    inputs = residual_inputs(device)
    with forward_ad.dual_level():
        inputs[dual] = forward_ad.make_dual(inputs[dual], torch.ones_like(inputs[dual]))
        fused, eager = (f(*inputs) for f in (fused_residual, eager_residual))
        assert_equal(tuple(forward_ad.unpack_dual(fused)), tuple(forward_ad.unpack_dual(eager)))


def test_functionalize_sees_the_write(device):
    def function(x):
        x = x.clone()
        tp.leaky_relu(x[1:], 0.5, inplace=True)
        return x

    x = randn(6, device=device)
    assert_equal(
        torch.func.functionalize(function)(x), torch.cat([x[:1], F.leaky_relu(x[1:], 0.5)])
    )


def test_numbers_past_float32_round_to_infinity_in_the_plain_form(device):
    x = torch.tensor([[-1.0, 2.0]], device=device)
    chain = [steps.clamp(max=1e300), steps.minimum(1e39), steps.leaky_relu(1e39)]
    assert tp.fused_postops(x, chain).tolist() == [[-torch.inf, 2]]
    assert torch.vmap(lambda row: tp.fused_postops(row, chain))(x).tolist() == [[-torch.inf, 2]]
