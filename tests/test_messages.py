"""The words that users see. After a deliberate change, rerun with EXPECTTEST_ACCEPT=1."""

import bad_calls
import pytest
import torch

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
    assert_expected_inline(step_messages(bad_calls.BAD_SHAPES), """""")


def test_dtypes():
    assert_expected_inline(step_messages(bad_calls.BAD_DTYPES), """""")


def test_numbers():
    assert_expected_inline(step_messages(bad_calls.BAD_NUMBERS), """""")


def test_python_types():
    assert_expected_inline(step_messages(bad_calls.BAD_TYPES), """""")


def test_writes():
    # Autograd words its own refusals of in-place writes, differently from release to release.
    ours = [
        make
        for name, (error, make) in bad_calls.BAD_WRITES.items()
        if error is not RuntimeError or "out" in name.split("_")
    ]
    messages = [message(tp.relu, **make(torch.ones(4, 6))) for make in ours]
    assert_expected_inline("\n".join(messages), """""")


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
    assert_expected_inline("\n".join(messages), """""")
