"""The oracle and the random cases themselves: complete, tight, and able to fail."""

import inspect
import random

import pytest
import torch
import torch.nn.functional as F
from support import cases, oracle, randn
from support.formulas import ACTIVATIONS, BINARY, FLOATING, Call

from torch_postops import steps


def test_every_public_step_has_a_formula():
    public = {
        name
        for name, member in vars(steps).items()
        if inspect.isfunction(member) and member.__module__ == steps.__name__ and name[0] != "_"
    }
    assert public == set(steps.__all__) - {"INPUT", "Step"}
    public -= {"dropout", "masked_fill"}  # test_masks.py has these.
    public -= {"round", "to", "quantize", "dequantize", "fake_quantize"}  # test_conversions.py
    assert public == set(FLOATING)
    assert public == {call.name for call in ACTIVATIONS} | set(BINARY)


@pytest.mark.parametrize(
    "call", [c for c in ACTIVATIONS if hasattr(F, c.name) or hasattr(torch, c.name)], ids=repr
)
def test_formula_agrees_with_pytorch(call):
    x = torch.linspace(-30, 30, 1201, dtype=torch.float64)
    function = getattr(F, call.name, None) or getattr(torch, call.name)
    expected = function(x, **call.options)
    torch.testing.assert_close(
        oracle.exact(x, [call]), expected, rtol=1e-13, atol=1e-14, equal_nan=True
    )


def random_cases(count):
    rng = random.Random(0)
    for _ in range(count):
        x = cases.random_tensor(rng, [2, 3, 4, 4], torch.float32, "cpu")
        yield rng, x, cases.random_chain(rng, x)


def test_bounds_are_tight_on_nearly_every_element():
    values, gradients = [], []
    for rng, x, chain in random_cases(60):
        grad = cases.similar_tensor(rng, x, x.dtype)
        values.append(oracle.value(x, chain))
        gradients += oracle.gradients(x, chain, grad, [x])
    for results, tolerance in [(values, 1e-5), (gradients, 1e-4)]:
        relative = torch.stack([r.error / (1 + r.value.abs()) for r in results])
        assert (relative < tolerance).double().mean() > 0.9
        assert relative.isfinite().double().mean() > 0.995


def test_random_chains_reach_every_step_and_the_engines_limits():
    chains = [(x, chain) for _, x, chain in random_cases(150)]
    assert {call.name for _, chain in chains for call in chain} == set(FLOATING)
    assert any(len(chain) > 24 for _, chain in chains)
    assert any(len(cases.tensors_of(x, chain)) > 9 for x, chain in chains)
    assert any(call.operand is x for x, chain in chains for call in chain)


def test_oracle_rejects_a_second_rounding():
    x, bias = (randn(1000, device="cpu", dtype=torch.bfloat16) for _ in range(2))
    expected = oracle.value(x, [Call("add", bias), Call("mul", 1.3)])
    expected.check(((x.float() + bias) * 1.3).bfloat16())
    with pytest.raises(AssertionError, match="are wrong"):
        expected.check((x + bias) * 1.3)


def test_oracle_rejects_the_other_gelu_at_every_order():
    x, ones = randn(1000, device="cpu", grad=True), torch.ones(1000)
    chain = [Call("gelu")]
    y = F.gelu(x, approximate="tanh")
    (first,) = torch.autograd.grad(y, x, ones, create_graph=True)
    (second,) = torch.autograd.grad(first, x, ones)
    for actual, expected in [
        (y, oracle.value(x, chain)),
        (first, oracle.gradients(x, chain, ones, [x])[0]),
        (second, oracle.second_gradients(x, chain, ones, [x], [ones])[0]),
    ]:
        with pytest.raises(AssertionError, match="are wrong"):
            expected.check(actual)


def test_oracle_rejects_nan():
    with pytest.raises(AssertionError, match="are wrong"):
        oracle.value(torch.ones(1), [Call("relu")]).check(torch.tensor([torch.nan]))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_oracle_rounds_once_beside_a_tie(dtype, sign):
    unit, tiny = torch.finfo(dtype).eps, 2.0**-40
    exact = sign * torch.tensor([1 + unit / 2 + tiny, 1 + 3 * unit / 2 - tiny], dtype=torch.float64)
    bounded = oracle.Bounded(exact, torch.zeros_like(exact))
    bounded.check(torch.full([2], sign * (1 + unit), dtype=dtype))
    with pytest.raises(AssertionError, match="2 of 2 elements are wrong"):
        bounded.check(exact.float().to(dtype))
