"""The words that users see. After a deliberate change, rerun with EXPECTTEST_ACCEPT=1."""

import pytest
import torch
from support import bad_calls

import torch_postops as tp
from torch_postops import steps

assert_expected_inline = pytest.importorskip("expecttest").assert_expected_inline


def message(function, *args, **kwargs):
    with pytest.raises((TypeError, ValueError, RuntimeError)) as caught:
        function(*args, **kwargs)
    return f"{caught.type.__name__}: {caught.value}"


def step_messages(table):
    inputs = [(bad, bad.input("cpu")) for bad in table.values()]
    return "\n".join(message(tp.fused_postops, x, bad.chain(x)) for bad, x in inputs)


def test_shapes():
    assert_expected_inline(
        step_messages(bad_calls.BAD_SHAPES),
        """\
ValueError: fused_postops: step 1 (add): the operand must broadcast to the input's shape (2, 3, 4) without enlarging it, got (3,)
ValueError: fused_postops: step 1 (add): the operand must broadcast to the input's shape (2, 3, 4) without enlarging it, got (1, 2, 3, 4)
ValueError: fused_postops: step 1 (mul): the operand must broadcast to the input's shape (2, 3, 4) without enlarging it, got (0,)
ValueError: fused_postops: step 1 (add): the operand must have 3 elements to lie along dim 1 of shape (2, 3, 4), got 4
ValueError: fused_postops: step 1 (sub): dim must be a dimension of the input of shape (2, 3, 4), got 3
ValueError: fused_postops: step 1 (sub): dim must be a dimension of the input of shape (2, 3, 4), got -4
ValueError: fused_postops: step 1 (add): dim=1 needs a 1-D operand, got shape (3, 4); pass dim=None to broadcast it
ValueError: fused_postops: step 1 (prelu): dim=1 needs a 1-D operand, got shape (3, 4); pass dim=None to broadcast it""",
    )


def test_dtypes():
    assert_expected_inline(
        step_messages(bad_calls.BAD_DTYPES),
        """\
TypeError: fused_postops: step 1 (add): an operand of rank 2 or more must fit the input's torch.bfloat16, got torch.float32; cast it, make it the input, or end the chain with steps.to
TypeError: fused_postops: step 1 (add): an operand of rank 2 or more must fit the input's torch.bfloat16, got torch.float16; cast it, make it the input, or end the chain with steps.to
TypeError: fused_postops: step 1 (mul): an operand of rank 2 or more must fit the input's torch.float32, got torch.float64; cast it, make it the input, or end the chain with steps.to
TypeError: fused_postops: step 1 (add): the operand of a floating input must be float64, float32, float16 or bfloat16, got torch.int32
TypeError: fused_postops: step 1 (mul): the operand of a floating input must be float64, float32, float16 or bfloat16, got torch.bool
TypeError: fused_postops: step 1 (add): the operand of a floating input must be float64, float32, float16 or bfloat16, got torch.complex64
TypeError: fused_postops: step 1 (add): the operand must have the input's dtype, torch.int32, got torch.float32
TypeError: fused_postops: step 1 (add): the operand must have the input's dtype, torch.int32, got torch.int16
TypeError: fused_postops: step 1 (gelu): the input must be floating, got torch.int32
TypeError: fused_postops: step 1 (div): the input must be floating, got torch.int64""",
    )


def test_numbers():
    assert_expected_inline(
        step_messages(bad_calls.BAD_NUMBERS),
        """\
ValueError: fused_postops: step 1 (mul): numbers must be whole and fit the input's torch.int32, got 0.5
ValueError: fused_postops: step 1 (add): numbers must be whole and fit the input's torch.int32, got 1.5
ValueError: fused_postops: step 1 (clamp): numbers must be whole and fit the input's torch.int16, got 2.5
ValueError: fused_postops: step 1 (add): numbers must be whole and fit the input's torch.int32, got nan
ValueError: fused_postops: step 1 (add): numbers must be whole and fit the input's torch.int8, got 128
ValueError: fused_postops: step 1 (sub): numbers must be whole and fit the input's torch.uint8, got -1
ValueError: fused_postops: step 1 (add): numbers must be whole and fit the input's torch.int64, got 9223372036854775808
ValueError: fused_postops: step 1 (add): numbers must be whole and fit the input's torch.int64, got -9223372036854777856
ValueError: fused_postops: step 1 (hardtanh): min_val must not exceed max_val, got 1 and -1""",
    )


def test_python_types():
    assert_expected_inline(
        step_messages(bad_calls.BAD_TYPES),
        """\
TypeError: fused_postops: step 1 (add): other must be a tensor or a real number, got str '1'
TypeError: fused_postops: step 1 (add): other must be a tensor or a real number, got list [1.0]
TypeError: fused_postops: step 1 (mul): other must be a tensor or a real number, got complex 1j
TypeError: fused_postops: step 1 (clamp): parameters must be numbers, got a tensor
TypeError: fused_postops: step 1 (leaky_relu): negative_slope must be a real number, got None
TypeError: fused_postops: step 1 (add): dim must be an integer or None, got float 2.0
TypeError: fused_postops: step 1 must be an Arm post-op or a Step, made by calling a function of torch_postops.steps, got str 'relu'""",
    )


def test_writes():
    # Autograd words its own refusals of in-place writes, differently from release to release.
    ours = [
        make
        for name, (error, make) in bad_calls.BAD_WRITES.items()
        if error is not RuntimeError or "out" in name.split("_")
    ]
    messages = [message(tp.relu, **make(torch.ones(4, 6))) for make in ours]
    assert_expected_inline(
        "\n".join(messages),
        """\
ValueError: relu: inplace=True and out exclude each other, got both
ValueError: relu: out must have the input's shape, (4, 6), got (6, 4)
ValueError: relu: out must have the input's shape, (1, 6), got (4, 6)
ValueError: relu: out must have the input's shape, (4, 6), got (0,)
TypeError: relu: out must have the input's dtype, torch.float32, got torch.float64
ValueError: relu: out is written, so no two of its elements may share an address, got shape (4, 6) with strides (0, 1)
ValueError: relu: out is written, so no two of its elements may share an address, got shape (4, 6) with strides (1, 1)
ValueError: relu: input is written, so no two of its elements may share an address, got shape (4, 6) with strides (0, 1)
ValueError: relu: input is written, so no two of its elements may share an address, got shape (10, 6) with strides (2, 1)
RuntimeError: relu: out= does not support autograd, got a tensor that needs a gradient
RuntimeError: relu: out= does not support autograd, got a tensor that needs a gradient""",
    )


def test_calls():
    x = torch.ones(3)
    messages = [
        message(tp.relu, [1.0]),
        message(tp.relu, x.bool()),
        message(tp.relu, x, out=x.to("meta")),
        message(tp.leaky_relu, x, "0.1"),
        message(tp.leaky_relu, x.int()),
        message(tp.fused_postops, x, None),
        message(tp.fused_postops, x, [steps.relu()] * 33),
        message(tp.fused_postops, x, [steps.add(x.to("meta"))]),
        message(steps.clamp),
        message(steps.gelu, "erf"),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
TypeError: relu: input must be a tensor, got list [1.0]
TypeError: relu: the input must be float64, float32, float16, bfloat16, int8, int16, int32, int64 or uint8, got torch.bool
ValueError: relu: out must be on the input's device, cpu, got meta
TypeError: leaky_relu: negative_slope must be a real number, got str '0.1'
TypeError: leaky_relu: step 0 (leaky_relu): the input must be floating, got torch.int32
TypeError: fused_postops: post_ops must be a sequence of steps or a PostOpList, got None
ValueError: fused_postops: a chain has at most 32 entries, got 33
ValueError: fused_postops: step 0 (add): the operand must be on the input's device, cpu, got meta
ValueError: clamp: at least one of min and max must be given, got neither
ValueError: gelu: approximate must be 'none' or 'tanh', got 'erf'""",
    )
