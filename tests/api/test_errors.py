"""Bad input raises the promised exception, before anything is written."""

import functools

import pytest
import torch
from support import assert_equal, each_dtype, operator_call
from support.bad_calls import BAD_STEPS, BAD_WRITES
from support.formulas import BINARY, FLOATING, INTEGER, Call

import torch_postops as tp
from torch_postops import steps

FUNCTIONS = {
    "relu": tp.relu,
    "leaky_relu": tp.leaky_relu,
    "fused_postops": functools.partial(tp.fused_postops, post_ops=[steps.abs()]),
}
each_function = pytest.mark.parametrize("name", FUNCTIONS)
each_bad_step = pytest.mark.parametrize("bad", BAD_STEPS.values(), ids=BAD_STEPS)


@each_bad_step
def test_bad_step_is_named_and_nothing_is_written(device, bad):
    x = bad.input(device)
    out = torch.zeros_like(x)
    for how in ({}, {"inplace": True}, {"out": out}):
        with pytest.raises(bad.error, match=r"^fused_postops: step 1\b.*, got "):
            tp.fused_postops(x, bad.chain(x), **how)
    assert_equal([x, out], [bad.input(device), torch.zeros_like(x)])
    assert x._version == out._version == 0


@each_bad_step
def test_bad_step_is_refused_on_meta_tensors(bad):
    x = bad.input("meta")
    with pytest.raises(bad.error, match="step 1"):
        tp.fused_postops(x, bad.chain(x))


def test_bad_last_step_of_a_chain_that_splits_writes_nothing(device):
    x = torch.ones(4, device=device)
    chain = [steps.add(x + n) for n in range(31)] + [steps.add(x.new_ones(5))]
    with pytest.raises(ValueError, match="step 31"):
        tp.fused_postops(x, chain, inplace=True)
    assert (x == 1).all()


@each_function
@pytest.mark.parametrize("case", BAD_WRITES)
def test_bad_write_changes_nothing(device, name, case):
    error, make_arguments = BAD_WRITES[case]
    arguments = make_arguments(torch.full((4, 6), -2.0, device=device))
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    before = [tensor.detach().clone() for tensor in tensors]
    with pytest.raises(error):
        FUNCTIONS[name](**arguments)
    assert_equal([tensor.detach() for tensor in tensors], before)
    assert not any(tensor._version for tensor in tensors if not tensor.is_inference())


def test_out_refuses_an_operand_that_needs_a_gradient(device):
    x, out = torch.ones(3, device=device), torch.zeros(3, device=device)
    with pytest.raises(RuntimeError):
        tp.fused_postops(x, [steps.add(x.clone().requires_grad_())], out=out)
    assert (out == 0).all()


@each_function
@each_dtype([torch.bool, torch.complex64, torch.uint16, torch.float8_e4m3fn])
def test_unsupported_input_dtype(device, name, dtype):
    with pytest.raises(TypeError, match=f"^{name}: "):
        FUNCTIONS[name](torch.empty(3, dtype=dtype, device=device))


@pytest.mark.parametrize("name", sorted(FLOATING.keys() - INTEGER.keys()))
def test_floating_step_refuses_integers(device, name):
    step = Call(name, 2 if name in BINARY else None).step()
    with pytest.raises(TypeError, match=name):
        tp.fused_postops(torch.ones(3, dtype=torch.int32, device=device), [step])


def test_leaky_relu_refuses_integers(device):
    with pytest.raises(TypeError, match=r"^leaky_relu: "):
        tp.leaky_relu(torch.ones(3, dtype=torch.int32, device=device), 2)


def test_wide_residual_says_what_to_do(device):
    x = torch.ones(2, 3, dtype=torch.bfloat16, device=device)
    with pytest.raises(TypeError, match=r"(?i)cast.*input"):
        tp.fused_postops(x, [steps.add(x.float())])


@each_function
@pytest.mark.parametrize("value", [None, 1.0, [1.0], "x"], ids=repr)
def test_input_and_out_must_be_tensors(name, value):
    with pytest.raises(TypeError, match="input"):
        FUNCTIONS[name](value)
    with pytest.raises(TypeError, match="out"):
        FUNCTIONS[name](torch.ones(1), out=[value])


@pytest.mark.parametrize("slope", [None, "0.1", 1j, torch.ones(2)], ids=repr)
def test_slope_must_be_a_real_number(slope):
    with pytest.raises(TypeError, match="negative_slope"):
        tp.leaky_relu(torch.ones(2), slope)


@pytest.mark.parametrize("post_ops", [None, "relu", 3, steps.relu(), [steps.relu], [None]])
def test_post_ops_must_be_a_sequence_of_steps(post_ops):
    with pytest.raises(TypeError):
        tp.fused_postops(torch.ones(2), post_ops)


def test_chain_has_at_most_32_entries(device):
    x = torch.zeros(3, device=device)
    assert tp.fused_postops(x, [steps.add(1)] * 32).tolist() == [32] * 3
    with pytest.raises(ValueError, match=r"32.*33"):
        tp.fused_postops(x, [steps.add(1)] * 33)


@pytest.mark.parametrize("make", [steps.clamp, lambda: steps.gelu("erf")], ids=["clamp", "gelu"])
def test_step_that_means_nothing(make):
    with pytest.raises(ValueError):
        tp.fused_postops(torch.ones(2), [make()])


def test_operand_and_out_must_be_on_the_inputs_device(device):
    x, elsewhere = torch.ones(3, device=device), torch.ones(3, device="meta")
    with pytest.raises(ValueError, match="meta"):
        tp.fused_postops(x, [steps.add(elsewhere)])
    with pytest.raises(ValueError, match="meta"):
        tp.relu(x, out=elsewhere)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda codes, numbers, operands: ([0, *codes[1:]], numbers, operands),
        lambda codes, numbers, operands: ([-1, *codes[1:]], numbers, operands),
        lambda codes, numbers, operands: ([codes[0] + 256, *codes[1:]], numbers, operands),
        lambda codes, numbers, operands: (codes[:-1], numbers, operands),
        lambda codes, numbers, operands: (codes, numbers[:-1], operands),
        lambda codes, numbers, operands: (codes, numbers, []),
        lambda codes, numbers, operands: (codes, numbers, operands * 2),
        lambda codes, numbers, operands: (codes * 81, numbers * 81, operands * 81),
    ],
    ids=["zero", "negative", "wraps", "codes", "numbers", "no_operand", "spare_operand", "length"],
)
def test_damaged_encoding_raises(corrupt):
    """An exported program can come from a damaged file, or from a later release."""
    x = torch.ones(3)
    op, (_, *encoding), _ = operator_call(tp.fused_postops, x, [steps.add(x), steps.relu()])
    with pytest.raises(ValueError):
        op(x, *corrupt(*encoding))


def test_an_operand_may_not_enlarge_a_dimension_of_size_one(device):
    x, operand = torch.ones(2, 1, 18, device=device), torch.ones(2, 2, 18, device=device)
    with pytest.raises(ValueError, match="without enlarging"):
        tp.fused_postops(x, [steps.add(operand)])
