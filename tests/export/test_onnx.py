"""`torch.onnx.export` gives standard operators, which ONNX Runtime runs to PyTorch's values."""

import pytest
import torch
from support import assert_equal, channels_last, forms, oracle, randn
from support.formulas import BINARY, INTEGER, SATURATING, Call
from torch.testing import assert_close

import torch_postops as tp
from torch_postops import steps

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

pytestmark = pytest.mark.slow


def in_onnx_runtime(module, example, inputs=None, **options):
    """The outputs for `inputs` of `module` exported on `example`."""
    model = torch.onnx.export(module.eval(), example, dynamo=True, verbose=False, **options)
    model = model.model_proto
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    pairs = zip(session.get_inputs(), inputs or example, strict=True)
    feed = {argument.name: tensor.contiguous().numpy() for argument, tensor in pairs}
    return [torch.from_numpy(array) for array in session.run(None, feed)]


def by_name(names, values):
    """So that a mismatch names its case."""
    return dict(zip(map(str, names), values, strict=True))


def each_alone(make_calls, x, operand):
    """The result of each of `make_calls(operand)` on `x`, all from one model."""

    def function(copies, operand):
        calls = make_calls(operand)
        return [tp.fused_postops(copies[k], [call.step()]) for k, call in enumerate(calls)]

    # ONNX Script's optimizer breaks a model that repeats a clamp of one tensor, PyTorch's own too.
    copies = torch.stack([x for _ in make_calls(operand)])
    return in_onnx_runtime(forms.Function(function), (copies, operand))


def test_every_form_with_a_dynamic_batch():
    ours, theirs = forms.all_twins()
    batch = {0: torch.export.Dim("batch")}
    example, inputs = forms.inputs(grad=False), forms.inputs(grad=False, batch=5)
    found = in_onnx_runtime(ours, example, inputs, dynamic_shapes=(batch, batch))
    assert_close(by_name(forms.FORMS, found), theirs(*inputs))


def test_every_floating_step():
    x, operand = 3 * randn(40, 4, 4, device="cpu"), torch.tensor([0.5, -1.0, 2.0, -3.0])
    edges = [-30, -6, -3, -1, -0.5, -1e-3, 0, 1e-3, 0.5, 1, 1.5, 2, 3, 6, 21, 30]
    x[0] = torch.tensor(edges).view(4, 4)
    calls = forms.every_step(operand)
    found = each_alone(forms.every_step, x, operand)
    expected = [forms.eager_step(call, x.double()).float() for call in calls]
    assert_close(by_name(calls, found), by_name(calls, expected), equal_nan=True)


def integer_steps(operand):
    calls = [Call(name) for name in ("relu", "relu6", "hardtanh", "abs", "square")]
    calls += [Call("clamp", min=-2, max=5), Call("add", operand, alpha=2)]
    for other in (operand, 7):
        calls += [Call(name, other) for name in BINARY if name in INTEGER]
        calls += [Call(name, other, saturate=True) for name in SATURATING]
    assert {call.name for call in calls} == set(INTEGER)
    return calls


@pytest.mark.xfail(
    onnxruntime.__version__.startswith("1.23."), reason="its int64 Clip lets 2**31 + 6 through"
)
def test_every_integer_step():
    x = torch.tensor([[-(2**31), -9, -1, 0], [1, 7, 50_000, 2**31 - 1]], dtype=torch.int32)
    operand = torch.tensor([3, -2, 60_000, 5], dtype=torch.int32)
    calls = integer_steps(operand)
    found = each_alone(integer_steps, x, operand)
    expected = [oracle.integers(x, [call]) for call in calls]
    assert_close(by_name(calls, found), by_name(calls, expected), rtol=0, atol=0)


def test_integer_number_with_alpha():
    x = torch.tensor([-9, 0, 7], dtype=torch.int32)
    (y,) = each_alone(lambda _: [Call("add", 7, alpha=2)], x, x.clone())
    assert_equal(y, x + 14)


def test_float16_channels_last_chain_with_a_wider_operand():
    def function(x, skip, bias):
        return tp.fused_postops(x, [steps.add(bias, dim=1), steps.relu(), steps.add(skip)])

    x, skip = (randn(2, 4, 3, 3, device="cpu", dtype=torch.float16) for _ in range(2))
    module = forms.Function(function, 4)
    (bias,) = module.weights
    torch.nn.init.normal_(bias)
    (y,) = in_onnx_runtime(module, (channels_last(x), skip))
    assert_equal(y, ((x + bias[:, None, None]).relu() + skip).half())
