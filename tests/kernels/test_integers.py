"""Integer chains are exact in their dtype: they wrap, or clamp with `saturate=True`."""

import pytest
import torch
from support import INTEGERS, assert_equal, each_dtype, oracle
from support.formulas import BINARY, INTEGER, REVERSIBLE, SATURATING, Call, build

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.kernel


def edge_values(dtype):
    """Where sums, products and conversions through a float go wrong."""
    info = torch.iinfo(dtype)
    centres = [0, 6, 2**24, 2**53, 2 ** (info.bits // 2), int(info.max**0.5), info.max // 2]
    values = {sign * (c + d) for c in [*centres, info.max] for d in (-1, 0, 1) for sign in (1, -1)}
    return sorted(v for v in values if info.min <= v <= info.max)


def binary_variants(name, operand):
    options = [{}] + [{"reverse": True}] * (name in REVERSIBLE)
    if name in SATURATING:
        options += [option | {"saturate": True} for option in options]
    return [Call(name, operand, dim=None, **option) for option in options]


def check(x, *chain):
    assert_equal(tp.fused_postops(x, build(chain)), oracle.integers(x, chain), chain)


@each_dtype(INTEGERS)
@pytest.mark.parametrize("name", [name for name in BINARY if name in INTEGER])
def test_binary_step_on_every_pair_of_edge_values(device, name, dtype):
    values = torch.tensor(edge_values(dtype), dtype=dtype, device=device)
    x = values[:, None].repeat(1, len(values))
    for call in binary_variants(name, values):
        check(x, call)


@each_dtype(INTEGERS)
def test_numbers_keep_all_their_bits(device, dtype):
    x = torch.tensor(edge_values(dtype), dtype=dtype, device=device)
    for number in edge_values(dtype):
        check(x, Call("add", number))
        check(x, Call("mul", number, saturate=True))
        check(x, Call("clamp", min=number))
        check(x, Call("hardtanh", min_val=torch.iinfo(dtype).min, max_val=number))


@each_dtype(INTEGERS)
@pytest.mark.parametrize("saturate", [False, True])
def test_add_with_alpha_is_one_exact_step(device, saturate, dtype):
    values = torch.tensor(edge_values(dtype), dtype=dtype, device=device)
    x, info = values[:, None].repeat(1, len(values)), torch.iinfo(dtype)
    # The product alone may overflow where the sum does not.
    for alpha in {0, 2, max(-1, info.min), info.min, info.max}:
        check(x, Call("add", values, alpha=alpha, saturate=saturate))


@each_dtype(INTEGERS)
@pytest.mark.parametrize("name", ["relu", "relu6", "abs", "square"])
def test_unary_step(device, name, dtype):
    check(torch.tensor(edge_values(dtype) * 9, dtype=dtype, device=device), Call(name))


@each_dtype(INTEGERS)
def test_relu_function(device, dtype):
    x = torch.tensor(edge_values(dtype) * 9, dtype=dtype, device=device)
    expected = oracle.integers(x, [Call("relu")])
    assert_equal(tp.relu(x), expected)
    assert_equal(tp.relu(x, out=torch.empty_like(x)), expected)
    assert_equal(tp.relu(x, inplace=True), expected)


def test_each_step_wraps_before_the_next(device):
    x = torch.tensor([100, -100], dtype=torch.int8, device=device)
    assert tp.fused_postops(x, [steps.add(100), steps.relu()]).tolist() == [0, 0]
    assert tp.fused_postops(x, [steps.add(100, saturate=True), steps.sub(27)]).tolist() == [
        100,
        -27,
    ]


def test_whole_floats_are_accepted(device):
    x = torch.tensor([-5, 0, 5], dtype=torch.int32, device=device)
    assert tp.fused_postops(x, [steps.hardtanh(), steps.mul(3.0)]).tolist() == [-3, 0, 3]


def test_a_large_whole_float_is_a_whole_number(device):
    x = torch.tensor([1], device=device)
    assert tp.fused_postops(x, [steps.add(2.0**60)]).tolist() == [2**60 + 1]
