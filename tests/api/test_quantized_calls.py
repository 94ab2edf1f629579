"""The conversion steps as objects, their refusals, and the functions and layers that take them."""

import copy
import itertools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, bare_signature, freshly_compiled, randn, small_integers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_postops as tp
from torch_postops import steps
from torch_postops._compat import pytorch

STEPS = [
    "round()",
    "to(torch.bfloat16)",
    "dequantize(scale=0.5, zero_point=3)",
    "quantize(scale=0.5, dtype=torch.uint8)",
    "fake_quantize(scale=0.5, zero_point=1, quant_min=0, quant_max=15, dim=1)",
]


def test_signatures():
    functions = (steps.fake_quantize, steps.dequantize, steps.quantize, steps.to, steps.round)
    assert list(map(bare_signature, functions)) == [
        "(scale, zero_point, quant_min, quant_max, *, dim=None)",
        "(scale, zero_point=0, *, dim=None)",
        "(scale, zero_point=0, dtype=torch.int8, *, dim=None)",
        "(dtype)",
        "()",
    ]


@pytest.mark.parametrize("code", STEPS)
def test_repr_and_pickle(code):
    step = eval(code, vars(steps))
    assert repr(step) == repr(pickle.loads(pickle.dumps(step))) == code


FLOAT, BYTES = torch.ones(2, 3), torch.ones(2, 3, dtype=torch.int8)


@pytest.mark.parametrize(
    ("x", "chain", "error", "message"),
    [
        *(
            (FLOAT, f"quantize({scale})", ValueError, "scale must be positive")
            for scale in ("0", "-1.0", "math.nan", "math.inf", "1e-45")
        ),
        (FLOAT, "quantize('1')", TypeError, "scale must be a tensor or a real number"),
        (FLOAT, "quantize(INPUT)", TypeError, "steps.INPUT"),
        (FLOAT, "quantize(torch.tensor(1))", TypeError, "scale must be floating"),
        (FLOAT, "quantize(1, 128)", ValueError, "zero_point must be whole, from -128 to 127"),
        (FLOAT, "quantize(1, 0.5)", ValueError, "zero_point must be whole"),
        (FLOAT, "quantize(1, torch.ones(()))", TypeError, "zero_point must hold integers"),
        (FLOAT, "quantize(1, 0, torch.int32)", TypeError, "int8, uint8 or int16"),
        (FLOAT, "quantize(torch.ones(2), dim=1)", ValueError, r"step 0 \(quantize\).*3 elements"),
        (FLOAT, "quantize(1), relu()", ValueError, r"step 0 \(quantize\).*the last step"),
        (FLOAT, "fake_quantize(1, 0, 5, 4)", ValueError, "quant_max must be whole, from 5"),
        (FLOAT, "fake_quantize(1, 16, 0, 15)", ValueError, "zero_point must be whole"),
        (
            FLOAT,
            "relu(), fake_quantize(torch.ones((), requires_grad=True), 0, 0, 15)",
            ValueError,
            r"step 1 \(fake_quantize\).*has no gradient",
        ),
        (FLOAT, "to(torch.int8)", TypeError, "dtype must be float64"),
        (FLOAT, "to(torch.half), relu()", ValueError, r"step 0 \(to\).*the last step"),
        (FLOAT, "add(torch.ones(2, 3).double()), to(torch.half)", TypeError, "must fit"),
        (FLOAT, "dequantize(1)", TypeError, "must be int8, uint8, int16 or int32"),
        (BYTES.long(), "dequantize(1)", TypeError, "must be int8, uint8, int16 or int32"),
        (BYTES, "relu(), dequantize(1)", ValueError, r"step 1 \(dequantize\).*the first step"),
        (BYTES, "dequantize(1, 128)", ValueError, "fit the input's torch.int8"),
        (BYTES, "to(torch.float32)", TypeError, "the input must be floating"),
        (BYTES, "quantize(1)", TypeError, "the input must be floating"),
    ],
)
def test_refusals(x, chain, error, message):
    with pytest.raises(error, match=message):
        tp.fused_postops(x, eval(f"[{chain}]", vars(steps) | {"math": math}))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_destination_has_the_results_dtype(compiled):
    def run(x, **how):
        return tp.fused_postops(x, [steps.mul(3), steps.to(torch.float16)], **how)

    torch.compiler.reset()
    run = torch.compile(run, backend="aot_eager") if compiled else run
    for how in ({"inplace": True}, {"out": torch.ones(3)}):
        with pytest.raises(TypeError, match="must have the result's dtype"):
            run(x := torch.ones(3), **how)
        assert x.tolist() == [1, 1, 1]
    assert run(torch.ones(3), out=torch.ones(3).half()).tolist() == [3, 3, 3]
    assert run(torch.ones(3).half(), inplace=True).tolist() == [3, 3, 3]


def int8(*shape, device):
    return torch.randint(-128, 128, shape, dtype=torch.int8).to(device)


def test_linear_on_int8_with_any_stride_on_a_dimension_of_size_1(device):
    for rows, features, outputs in itertools.product([1, 3], [1, 70], [1, 33]):
        x, weight = (int8(features, n, device=device).t() for n in (rows, outputs))
        expected = (x.cpu().long() @ weight.cpu().long().t()).float()
        assert_equal(tp.linear(x, weight, post_ops=[steps.dequantize(1.0)]).cpu(), expected)


@pytest.mark.parametrize("has_instructions", [False, True])
@pytest.mark.parametrize("shape", [(5,), (3, 1), (2, 17, 40), (3, 2500), (0, 4), (3, 0)], ids=str)
def test_linear_on_int8(device, shape, has_instructions, monkeypatch):
    monkeypatch.setattr(pytorch, "CPU_MULTIPLIES_INT8", has_instructions)
    x, weight = int8(*shape, device=device), int8(8, shape[-1], device=device)
    bias = torch.randint(-9999, 9999, [8], dtype=torch.int32).to(device)
    scale = torch.linspace(0.001, 0.002, 8).to(device)
    sums = x.cpu().long() @ weight.cpu().long().t() + bias.cpu()
    expected = (sums.float().to(device) * scale).relu()
    chain = [steps.dequantize(scale, dim=-1), steps.relu()]
    with torch.autocast(device.type, torch.bfloat16):
        assert_equal(tp.linear(x, weight, bias, post_ops=chain), expected)
    y = tp.linear(x, weight, bias, post_ops=[*chain, steps.quantize(0.5, -9)])
    assert_equal(y, ((expected * 2).round() - 9).clamp(max=127).to(torch.int8))


@pytest.mark.parametrize("compiled", [False, True])
def test_linear_on_int8_at_an_odd_address(device, compiled, monkeypatch):
    def function(x, weight):
        return tp.linear(x, weight, post_ops=[steps.dequantize(1.0)])

    class AsStrictAsCublas(TorchDispatchMode):
        products = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten._int_mm.default:
                assert [matrix.data_ptr() % 4 for matrix in args] == [0, 0]
                self.products += 1
            return op(*args, **(kwargs or {}))

    def strictly(run):
        def checked(*args):
            with mode:
                return run(*args)

        return checked

    monkeypatch.setattr(pytorch, "CPU_MULTIPLIES_INT8", True)
    mode = AsStrictAsCublas()
    x, weight = (int8(1 + n * 16, device=device)[1:].view(n, 16) for n in (32, 8))
    if compiled:
        found = freshly_compiled(function, lambda graph, _: strictly(graph))(x, weight)
    else:
        found = strictly(function)(x, weight)
    assert mode.products == 1
    assert_equal(found.cpu(), (x.cpu().long() @ weight.cpu().long().t()).float())


def test_linear_sums_past_float32s_whole_numbers(device):
    x = torch.full((1, 4001), 127, dtype=torch.int8, device=device)
    bias = torch.tensor([1 - 4001 * 127**2], dtype=torch.int32, device=device)
    assert tp.linear(x, x, bias, post_ops=[steps.dequantize(1)]).item() == 1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((FLOAT, FLOAT), TypeError, "input must be torch.int8"),
        ((BYTES, BYTES.byte()), TypeError, "weight must be torch.int8"),
        ((BYTES, BYTES, torch.ones(2)), TypeError, "bias must be torch.int32"),
        ((BYTES, BYTES.t()), ValueError, "a column for each"),
        ((BYTES, BYTES, torch.ones(3).int()), ValueError, r"bias must have shape \[2\]"),
    ],
)
def test_linear_refusals(arguments, error, message):
    with pytest.raises(error, match=message):
        tp.linear(*arguments, post_ops=[steps.dequantize(1)])


@pytest.mark.usefixtures("own_products_everywhere")
@pytest.mark.parametrize(
    "last",
    [steps.to(torch.bfloat16), steps.quantize(0.5), steps.fake_quantize(2, 0, -3, 3)],
    ids=repr,
)
@pytest.mark.parametrize("head", ["linear", "conv2d", "layer_norm", "batch_norm", "evaluation"])
def test_after_a_head(device, head, last):
    x = small_integers(4, 8, 8, 8, device=device, grad=True)
    weight = small_integers(8, 8, device=device)
    statistics = torch.zeros(8, device=device), torch.ones(8, device=device)
    function, *arguments = {
        "linear": (tp.linear, weight, weight[0]),
        "conv2d": (tp.conv2d, weight[..., None, None], weight[0]),
        "layer_norm": (tp.layer_norm, [8]),
        "batch_norm": (tp.batch_norm, None, None, None, None, True),
        "evaluation": (tp.batch_norm, *statistics),
    }[head]
    y = function(x, *arguments, post_ops=[steps.tanh(), steps.mul(9), last])
    expected = tp.fused_postops(function(x, *arguments), [steps.tanh(), steps.mul(9), last])
    assert_equal(y, expected)
    if y.is_floating_point():
        grad = randn(*y.shape, device=device, dtype=y.dtype)
        assert_close(torch.autograd.grad(y, x, grad), torch.autograd.grad(expected, x, grad))


def test_a_layer_owns_its_scale_and_zero_point():
    scale, zero_point = torch.tensor([0.5, 0.25]), torch.tensor([3, 9], dtype=torch.int32)
    layer = tp.nn.FusedPostOps([steps.relu(), steps.fake_quantize(scale, zero_point, 1, 15, dim=1)])
    assert list(layer.state_dict()) == ["operand_1", "zero_point_1"]
    x = torch.randn(9, 2) * 3
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        expected = torch.fake_quantize_per_channel_affine(x.relu(), scale, zero_point, 1, 1, 15)
        assert_equal(twin(x), expected)
    assert layer.to("meta")(x.to("meta")).is_meta


def test_a_layer_takes_its_scale_as_an_argument():
    layer = tp.nn.FusedPostOps([steps.quantize(steps.INPUT, 1)])
    assert layer(FLOAT, 0.5).unique().tolist() == layer(FLOAT, FLOAT / 2).unique().tolist() == [3]
    with pytest.raises(ValueError, match="scale must be positive"):
        layer(FLOAT, 0)


class QuantizedLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", int8(8, 24, device="cpu"))
        self.register_buffer("bias", torch.arange(8, dtype=torch.int32) * 99)
        self.register_buffer("scale", torch.linspace(1e-3, 2e-3, 8))
        self.register_buffer("zero_point", torch.arange(8, dtype=torch.int32))

    def forward(self, x, stream):
        levels = tp.fused_postops(x, [steps.quantize(0.03, -2)])
        chain = [steps.dequantize(self.scale, dim=1), steps.relu()]
        chain.append(steps.quantize(0.1, self.zero_point, torch.uint8, dim=1))
        y = tp.linear(levels, self.weight, self.bias, post_ops=chain)
        half = tp.fused_postops(y, [steps.dequantize(0.5, 4), steps.round(), steps.to(torch.half)])
        chain = [steps.add(stream), steps.fake_quantize(0.25, 3, 0, 255), steps.to(torch.float32)]
        return y, tp.fused_postops(half, chain)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tool",
    [
        "aot_eager",
        pytest.param("inductor", marks=pytest.mark.spawns),
        "postops",
        "export",
        "fx",
        "onnx",
    ],
)
def test_traced(tool):
    layer, inputs = QuantizedLayer().eval(), (torch.randn(20, 24), torch.randn(20, 8))
    expected = layer(*inputs)
    if tool == "onnx":
        onnxruntime = pytest.importorskip("onnxruntime")
        model = torch.onnx.export(layer, inputs, dynamo=True, verbose=False).model_proto
        assert {node.domain for node in model.graph.node} == {""}
        session = onnxruntime.InferenceSession(model.SerializeToString())
        found = session.run(None, {"x": inputs[0].numpy(), "stream": inputs[1].numpy()})
        return assert_equal(tuple(map(torch.from_numpy, found)), expected)
    if tool == "export":
        traced = torch.export.export(layer, inputs).module()
    else:
        traced = torch.fx.symbolic_trace(layer) if tool == "fx" else freshly_compiled(layer, tool)
    stream = inputs[1].requires_grad_()
    y, z = traced(*inputs)
    assert_equal((y, z), expected)
    wanted = torch.autograd.grad(F.mse_loss(layer(*inputs)[1], stream), stream)
    assert_close(torch.autograd.grad(F.mse_loss(z, stream), stream), wanted)


@pytest.mark.slow
def test_a_decomposed_export_trains():
    x = torch.tensor([0.13, -0.3, 5.0, 1e-30], requires_grad=True)
    layer = tp.nn.FusedPostOps([steps.fake_quantize(0.1, 0, -8, 7)])
    y = torch.export.export(layer, (x,)).run_decompositions().module()(x)
    assert_equal(y, layer(x))
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1, 1, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_scale_that_changes_compiles_a_few_times_at_most(dynamic):
    def run(x, scale, zero_point):
        chain = [steps.fake_quantize(scale, zero_point, 0, 99), steps.quantize(scale, zero_point)]
        return tp.fused_postops(tp.fused_postops(x, chain), [steps.dequantize(scale, zero_point)])

    compiled, x = freshly_compiled(run, dynamic=dynamic), torch.randn(5, 8)
    for k in range(2, 14):  # Past Dynamo's limit of recompilations.
        assert_equal(compiled(x, 0.01 * k, k), run(x, 0.01 * k, k))


def test_conv2d_refuses_to_sum_in_int8():
    x = torch.full((1, 1, 1, 1), 100, dtype=torch.int8)
    with pytest.raises(TypeError, match="only linear takes int8"):
        tp.conv2d(x, x, post_ops=[steps.dequantize(1)])
    assert tp.conv2d(x.int(), x.int(), post_ops=[steps.dequantize(1)]).item() == 10_000
