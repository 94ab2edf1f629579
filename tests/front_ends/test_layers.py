"""`torch_postops.nn`. Checkpoints, pickles and copies are in test_saved_layers.py."""

import pytest
import torch
from support import (
    OpLog,
    assert_equal,
    eager_residual,
    residual,
    residual_inputs,
    small_integers,
    with_gradients,
)
from support.arm_formulas import act
from torch.nn import Parameter

import torch_postops as tp
from torch_postops import arm, steps
from torch_postops.nn import FusedPostOps


@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("ReLU", {}, (5, 7)),
        ("LeakyReLU", {}, (5, 7)),
        ("LeakyReLU", {"negative_slope": 2.0}, ()),
        ("PReLU", {}, ()),
        ("PReLU", {}, (5,)),
        ("PReLU", {"num_parameters": 3, "init": 0.5}, (2, 3, 4, 3)),
    ],
    ids=str,
)
def test_layer_matches_its_namesake(device, name, arguments, shape):
    ours, theirs = (getattr(nn, name)(**arguments).to(device) for nn in (tp.nn, torch.nn))
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    for parameter in theirs.parameters():
        parameter.data *= torch.arange(1, len(parameter) + 1, device=device)
    ours.load_state_dict(theirs.state_dict())
    x = small_integers(*shape, device=device, grad=True)
    assert_equal(*(with_gradients(f(x), [x, *f.parameters()]) for f in (ours, theirs)))
    with OpLog() as log:
        ours(x)
    assert log.names("torch_postops")


@pytest.mark.parametrize(
    ("layer", "expected", "gradient"),
    [
        (tp.nn.ReLU(inplace=True), [0, 1], [0, 1]),
        (tp.nn.LeakyReLU(-2.0, inplace=True), [2, 1], [-2, 1]),
        (FusedPostOps([steps.mul(3), steps.abs()], inplace=True), [3, 3], [-3, 3]),
    ],
    ids=["ReLU", "LeakyReLU", "FusedPostOps"],
)
def test_in_place(device, layer, expected, gradient):
    leaf = torch.tensor([-1.0, 1.0], device=device, requires_grad=True)
    x = leaf.clone()
    assert layer(x) is x
    x.sum().backward()
    assert (x.tolist(), leaf.grad.tolist()) == (expected, gradient)


@pytest.fixture
def tail(device):
    """A layer with a parameter, an INPUT and a buffer, and `eager_residual`'s arguments."""
    x, bias, skip, weight = residual_inputs(device)
    bias = Parameter(bias)
    return FusedPostOps(residual(bias, steps.INPUT, weight)), x, bias, skip, weight


def test_layer_owns_its_tensors(tail):
    layer, x, bias, skip, weight = tail
    assert [(name, id(t)) for name, t in layer.named_parameters()] == [("operand_0", id(bias))]
    assert [(name, id(t)) for name, t in layer.named_buffers()] == [("operand_3", id(weight))]
    leaves = [x.requires_grad_(), bias, skip.requires_grad_()]
    expected = with_gradients(eager_residual(x, bias, skip, weight), leaves)
    assert_equal(with_gradients(layer(x, skip), leaves), expected)


def test_tensors_are_looked_up_at_each_call(tail):
    layer, x, bias, skip, weight = tail
    swapped = torch.func.functional_call(layer, {"operand_0": bias + 1}, (x, skip))
    assert_equal(swapped, eager_residual(x, bias + 1, skip, weight))
    layer.operand_3 = -weight
    assert_equal(layer(x, skip), eager_residual(x, bias, skip, -weight))


def test_layer_follows_to(device):
    chain = [steps.add(torch.ones(2, 3)), steps.mul(Parameter(torch.full((2, 3), 2.0)))]
    layer = FusedPostOps(chain).to(device, torch.bfloat16)
    x = small_integers(2, 3, device=device, dtype=torch.bfloat16)
    assert_equal(layer(x), (x + 1) * 2)


def test_inputs_are_filled_in_order(device):
    add = arm.PostOpEltwiseAdd(steps.INPUT, 0, arm.ConvertPolicy.WRAP)
    layer = FusedPostOps([steps.mul(steps.INPUT, dim=0), add, steps.sub(steps.INPUT)])
    x, rows, columns = (small_integers(*shape, device=device) for shape in [(3, 3), (3,), (3,)])
    assert_equal(layer(x, rows, columns, 5), x * rows[:, None] + columns - 5)
    assert not layer.state_dict()


def test_operands_are_named_by_entry_and_may_be_tied():
    tanh = act("TANH", 1, 1)
    shared = Parameter(torch.ones(3))
    add = arm.PostOpEltwiseAdd(shared, 0, arm.ConvertPolicy.WRAP)
    layer = FusedPostOps([tanh, add, steps.mul(shared)]).double()
    assert list(layer.state_dict()) == ["operand_1", "operand_2"]
    assert layer.operand_1 is layer.operand_2
    assert add.arguments()[0] is shared


def test_layer_prints_its_chain():
    relu = act("RELU")
    layer = FusedPostOps([steps.add(torch.ones(3), dim=1), steps.mul(steps.INPUT), relu], True)
    assert repr(layer.half()) == (
        "FusedPostOps([add(<float16 tensor [3]>, dim=1), mul(INPUT), "
        "PostOpAct(ActivationLayerInfo(RELU))], inplace=True)"
    )


@pytest.mark.parametrize("count", [0, 2])
def test_missing_or_extra_input_writes_nothing(count):
    x = torch.ones(3)
    layer = FusedPostOps([steps.abs(), steps.add(steps.INPUT)], True)
    with pytest.raises(TypeError, match=rf"steps\.INPUT.* has 1 .*got {count}$"):
        layer(x, *[x] * count)
    assert x._version == 0


@pytest.mark.parametrize(
    ("post_ops", "error", "message"),
    [
        (steps.relu(), TypeError, "post_ops must be a sequence"),
        ([steps.relu(), torch.nn.ReLU()], TypeError, "step 1 must be"),
        ([steps.relu(), steps.add("1")], TypeError, r"step 1 \(add\): other"),
        ([steps.leaky_relu(steps.INPUT)], TypeError, "step 0 .*only as an operand"),
        ([steps.clamp(min=torch.ones(1))], TypeError, "step 0 .*must be a real number"),
        ([steps.relu()] * 33, ValueError, "a chain has at most 32 entries, got 33"),
    ],
)
def test_bad_chain_is_refused_at_construction(post_ops, error, message):
    with pytest.raises(error, match=f"^FusedPostOps: {message}"):
        FusedPostOps(post_ops)


def test_input_outside_a_layer_is_refused():
    with pytest.raises(TypeError, match=r"step 0 \(add\).*only nn\.FusedPostOps fills"):
        tp.fused_postops(torch.ones(3), [steps.add(steps.INPUT)])


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
def test_relu_takes_nested_tensors_as_its_namesake_does(layout, inplace):
    rows = [torch.randn(2, 3), torch.randn(4, 3)]
    y = tp.nn.ReLU(inplace)(torch.nested.nested_tensor(rows, layout=layout))
    assert_equal(list(y.unbind()), [row.relu() for row in rows])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_casting_a_layer_keeps_its_scales(device, dtype):
    scale, bias = torch.full([3], 1.01e-8), torch.ones(3)
    chain = [steps.dequantize(scale, dim=1), steps.add(bias, dim=1)]
    layer = torch.nn.Sequential(FusedPostOps(chain)).to(device, dtype)
    assert [buffer.dtype for buffer in layer.buffers()] == [torch.float32, dtype]
    x = torch.full([2, 3], 10**8, dtype=torch.int32, device=device)
    torch.testing.assert_close(layer(x), torch.full_like(x, 2.01, dtype=torch.float32))
