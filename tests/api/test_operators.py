"""The dispatcher operators: their registration, their encoding, and the path that tensors take."""

import pytest
import torch
from support import (
    FLOATS,
    INTEGERS,
    OpLog,
    assert_equal,
    channels_last,
    each_dtype,
    operator_call,
    randn,
    residual,
    residual_inputs,
)
from support.formulas import BINARY, Call
from torch._subclasses import FakeTensorMode

import torch_postops as tp
from torch_postops import steps
from torch_postops._extension.step_table import CODES

ops = torch.ops.torch_postops

FUNCTIONS = {
    "relu": lambda x, operands, **how: tp.relu(x, **how),
    "leaky_relu": lambda x, operands, **how: tp.leaky_relu(x, 0.2, **how),
    "fused_postops": lambda x, operands, **how: tp.fused_postops(x, residual(*operands), **how),
}
each_function = pytest.mark.parametrize("name", FUNCTIONS)


def keywords_for(form, x):
    return {"inplace": {"inplace": True}, "out": {"out": torch.empty_like(x)}}.get(form, {})


@pytest.mark.slow
@each_function
@pytest.mark.parametrize("form", ["functional", "training", "inplace", "out"])
def test_opcheck(device, name, form):
    x, *operands = residual_inputs(device, grad=form == "training")
    x = channels_last(x.detach()).requires_grad_(x.requires_grad)
    how = keywords_for(form, x)
    op, args, kwargs = operator_call(FUNCTIONS[name], x, operands, **how)
    overload = {"inplace": f"{name}_.default", "out": f"{name}.out"}.get(form, f"{name}.default")
    assert str(op) == f"torch_postops.{overload}"
    assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("name", "args"), [("relu", ()), ("leaky_relu", (0.25,))])
def test_operators_can_be_called_directly(device, name, args):
    x = randn(5, 7, device=device)
    expected = getattr(torch.nn.functional, name)(x, *args)
    assert_equal(getattr(ops, name)(x, *args), expected)
    assert_equal(getattr(ops, name).out(x, *args, out=torch.empty_like(x)), expected)
    getattr(ops, f"{name}_")(x, *args)
    assert_equal(x, expected)


def test_step_codes_never_change():
    """Exported programs hold them. New steps go at the end."""
    names = (
        "relu relu6 leaky_relu elu hardtanh hardswish hardsigmoid gelu gelu_tanh silu mish "
        "softplus sigmoid tanh abs square sqrt exp log clamp clamp_min clamp_max swish add sub "
        "sub_reverse mul div div_reverse minimum maximum prelu prelu_reverse masked_fill dropout "
        "parabola silu_slope silu_bend gelu_slope gelu_bend gelu_tanh_slope gelu_tanh_bend "
        "round to_levels shift_levels bound_levels from_levels dequantize to_int8 to_uint8 "
        "to_int16 to_float32 to_float64 to_float16 to_bfloat16 "
        "elu_slope hardswish_slope softplus_slope"
    )
    assert names.split() == list(CODES)
    variants = {
        "masked_fill": Call("masked_fill", torch.tensor(True), value=0),
        "gelu_tanh": Call("gelu", approximate="tanh"),
        "clamp": Call("clamp", min=0, max=1),
        "clamp_min": Call("clamp", min=0),
        "clamp_max": Call("clamp", max=1),
    } | {f"{name}_reverse": Call(name, 1, reverse=True) for name in ("sub", "div", "prelu")}
    for code, name in enumerate(names.split(), start=1):
        if name == "parabola" or name.endswith(("_slope", "_bend")):
            continue  # Only backward makes these.
        if name == "dequantize" or name.startswith("to_") or name.endswith("_levels"):
            continue  # These have no function of their own.
        call = variants.get(name) or Call(name, 1 if name in BINARY else None)
        _, (_, codes, *_), _ = operator_call(tp.fused_postops, torch.ones(1), [call.step()])
        assert codes[0] == code, name


def assert_only_kernel(log, *allowed):
    (kernel,) = log.names("torch_postops")
    assert kernel in allowed
    assert [op for op in log.ops if op.namespace == "aten" and torch.Tag.pointwise in op.tags] == []


@each_function
@each_dtype(FLOATS)
@pytest.mark.parametrize("form", ["functional", "inplace", "out"])
def test_inference_is_one_kernel(device, name, form, dtype):
    x, *operands = residual_inputs(device, dtype=dtype)
    how = keywords_for(form, x)
    with OpLog() as log:
        FUNCTIONS[name](x, operands, **how)
    assert_only_kernel(log, "_chain_out" if how else "_chain")


@each_function
@each_dtype(FLOATS)
@pytest.mark.parametrize("inplace", [False, True])
def test_training_is_one_kernel_each_way(device, name, inplace, dtype):
    leaf, *operands = residual_inputs(device, dtype=dtype, grad=True)
    operands = [torch.nn.Parameter(operand) for operand in operands]
    x, grad = leaf.clone(), torch.ones_like(leaf)
    with OpLog() as forward:
        y = FUNCTIONS[name](x, operands, inplace=inplace)
    with OpLog() as backward:
        torch.autograd.grad(y, [leaf, *operands], grad, allow_unused=True)
    assert_only_kernel(forward, "_record", "_record_")
    assert_only_kernel(backward, "_backward")


@each_dtype(INTEGERS)
def test_integers_are_one_kernel(device, dtype):
    x = torch.ones(4, 5, dtype=dtype, device=device)
    with OpLog() as log:
        tp.fused_postops(x, [steps.add(x, saturate=True), steps.relu6()])
    assert_only_kernel(log, "_chain")


LAYOUTS = {
    "contiguous": lambda t: t,
    "channels_last": channels_last,
    "sliced": lambda t: t[1:, :, ::2, :5],
    "sliced_channels_last": lambda t: channels_last(t)[:, :, 1:6, ::2],
    "permuted": lambda t: t.permute(3, 1, 0, 2),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_fake_and_meta_results_have_the_kernels_strides(device, layout):
    x = layout(randn(4, 3, 7, 8, device=device, dtype=torch.bfloat16))
    # A contiguous operand in front must not decide the layout, as it would in `skip - x`.
    tensors = [x, x.contiguous(), randn(3, device=device)]

    def run(x, skip, bias):
        y = tp.fused_postops(x, [steps.sub(skip, reverse=True), steps.prelu(bias)])
        return y.shape, y.stride(), y.dtype

    real = run(*tensors)
    assert real == (x.shape, torch.empty_like(x).stride(), x.dtype)
    meta = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta") for t in tensors]
    assert run(*meta) == real
    with FakeTensorMode() as mode:
        assert run(*map(mode.from_tensor, tensors)) == real


def test_tensor_subclass_is_kept(device):
    class Tagged(torch.Tensor):
        pass

    x = randn(5, device=device)
    for y in (
        tp.relu(x.as_subclass(Tagged)),
        tp.fused_postops(x, [steps.maximum(torch.zeros_like(x).as_subclass(Tagged))]),
    ):
        assert type(y) is Tagged
        assert_equal(y.as_subclass(torch.Tensor), torch.relu(x))
