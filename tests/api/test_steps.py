"""Steps as objects: signatures, reprs, copies, and how they find their operands."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, assert_same_bits, bare_signature, operator_call, randn
from support.formulas import ACTIVATIONS, Call

import torch_postops as tp
from torch_postops import steps

ON_NUMBERS = [
    *ACTIVATIONS,
    Call("add", 2, alpha=0.5),
    Call("add", 2**60 + 1, saturate=True),
    Call("sub", 1.5),
    Call("sub", 1.5, reverse=True),
    Call("mul", -3, saturate=True),
    Call("div", 3),
    Call("div", 3, reverse=True),
    Call("minimum", 0.5),
    Call("maximum", 0.5, dim=-1),
    Call("prelu", 0.25, dim=None),
    Call("prelu", -0.25, reverse=True),
]

SIGNATURES = {
    tp.relu: "(input, inplace=False, *, out=None)",
    tp.leaky_relu: "(input, negative_slope=0.01, inplace=False, *, out=None)",
    tp.fused_postops: "(input, post_ops, inplace=False, *, out=None)",
    tp.linear: "(input, weight, bias=None, *, post_ops=())",
    tp.conv2d: (
        "(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, *, post_ops=())"
    ),
    steps.leaky_relu: "(negative_slope=0.01)",
    steps.elu: "(alpha=1.0)",
    steps.hardtanh: "(min_val=-1.0, max_val=1.0)",
    steps.gelu: "(approximate='none')",
    steps.softplus: "(beta=1.0, threshold=20.0)",
    steps.clamp: "(min=None, max=None)",
    steps.swish: "(beta=1.0)",
    steps.add: "(other, *, alpha=1, dim=None, saturate=False)",
    steps.sub: "(other, *, dim=None, reverse=False, saturate=False)",
    steps.mul: "(other, *, dim=None, saturate=False)",
    steps.div: "(other, *, dim=None, reverse=False)",
    steps.minimum: "(other, *, dim=None)",
    steps.maximum: "(other, *, dim=None)",
    steps.prelu: "(weight, *, dim=1, reverse=False)",
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_signature_is_as_promised(function):
    assert bare_signature(function) == SIGNATURES[function]


def test_repr_reads_like_the_call():
    bias = torch.ones(3, dtype=torch.bfloat16)
    assert repr(steps.relu()) == "relu()"
    assert repr(steps.leaky_relu(0.2)) == "leaky_relu(0.2)"
    assert repr(steps.clamp(max=6)) == "clamp(max=6)"
    assert repr(steps.gelu("tanh")) == "gelu(approximate='tanh')"
    assert repr(steps.sub(1, reverse=True)) == "sub(1, reverse=True)"
    assert repr(steps.add(bias, dim=1)) == "add(<bfloat16 tensor [3]>, dim=1)"


def encoding(step):
    return operator_call(tp.fused_postops, torch.ones(2, 3), [step])[1][1:]


@pytest.mark.parametrize("call", ON_NUMBERS, ids=repr)
def test_repr_pickle_and_copy_give_the_same_step(call):
    step = call.step()
    assert isinstance(step, steps.Step)
    for twin in (eval(repr(step), vars(steps)), pickle.loads(pickle.dumps(step)), copy.copy(step)):
        assert encoding(twin) == encoding(step)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda chain: pickle.loads(pickle.dumps(chain))])
def test_deep_copy_owns_its_tensors(clone):
    x, bias = randn(2, 3, 4, device="cpu"), randn(3, device="cpu")
    chain = [steps.add(bias, alpha=2, dim=1), steps.prelu(bias, reverse=True)]
    expected, twin = tp.fused_postops(x, chain), clone(chain)
    bias.zero_()
    assert_same_bits(tp.fused_postops(x, twin), expected)


def test_step_is_immutable():
    step = steps.leaky_relu(0.2)
    with pytest.raises(AttributeError):
        step.negative_slope = 0.5


def test_step_reads_its_tensor_when_run(device):
    x, bias = torch.zeros(3, device=device), torch.ones(3, device=device)
    chain = (steps.add(bias),)
    assert_equal(tp.fused_postops(x, chain), x + 1)
    bias.data = torch.full_like(bias, 2)
    assert_equal(tp.fused_postops(x, chain), x + 2)


@pytest.mark.parametrize("dim", range(-3, 3))
def test_dim_lays_a_vector_along_that_dimension(device, dim):
    x, vector = randn(3, 3, 3, device=device), randn(3, device=device)
    expected = (x.movedim(dim, -1) + vector).movedim(-1, dim)
    assert_equal(tp.fused_postops(x, [steps.add(vector, dim=dim)]), expected)


@pytest.mark.parametrize(
    ("shape", "weight_shape"),
    [((), ()), ((), (1,)), ((5,), (1,)), ((2, 5), (1,)), ((2, 5), (1, 1))],
    ids=str,
)
def test_dim_has_no_effect_on_a_single_element(device, shape, weight_shape):
    x = torch.full(shape, -2.0, device=device)
    weight = torch.full(weight_shape, 0.25, device=device, requires_grad=True)
    y = tp.fused_postops(x, [steps.prelu(weight)])
    assert_equal(y, x / 4)
    y.sum().backward()
    assert_equal(weight.grad, torch.full_like(weight, -2.0 * x.numel()))


@pytest.mark.kernel
def test_prelu_channel_is_dimension_one(device):
    x, weight = randn(2, 3, 4, 3, device=device), torch.tensor([0.5, -1.0, 2.0], device=device)
    assert_equal(tp.fused_postops(x, [steps.prelu(weight)]), F.prelu(x, weight))
