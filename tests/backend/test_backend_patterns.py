"""The backend finds each pattern, however it is spelled, and keeps its values and gradients."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F
from support import on_gpu, randn
from support.backend_support import check

from torch_postops._compiler.chains.patterns import PATTERNS
from torch_postops._compiler.graph.calls import read_call

pytestmark = pytest.mark.slow

KINKS = [-6, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 20]
ROOT = math.sqrt(2 / math.pi)

# What follows `v = x + 1`, and its name in the report. `o` is a second tensor.
SPELLINGS = {
    "F.relu(v)": "relu",
    "F.relu(v, True)": "relu",
    "torch.relu_(v)": "relu",
    "v.relu()": "relu",
    "torch.Tensor.relu_(v)": "relu",
    "F.relu6(v, inplace=True)": "relu6",
    "F.leaky_relu(v)": "leaky_relu",
    "F.leaky_relu_(v, 0.3)": "leaky_relu",
    "F.leaky_relu(input=v, negative_slope=-2)": "leaky_relu",
    "F.prelu(v, o[0])": "prelu",
    "F.elu(v, 0.5)": "elu",
    "F.hardtanh(v)": "hardtanh",
    "F.hardtanh_(v, -3, 0.5)": "hardtanh",
    "F.hardswish(v)": "hardswish",
    "F.hardsigmoid(v)": "hardsigmoid",
    "F.gelu(v)": "gelu",
    "F.gelu(v, approximate='tanh')": "gelu",
    "F.silu(v, inplace=True)": "silu",
    "F.mish(v)": "mish",
    "F.softplus(v, 2, 6)": "softplus",
    "F.sigmoid(v)": "sigmoid",
    "torch.special.expit(v)": "sigmoid",
    "v.tanh_()": "tanh",
    "abs(v)": "abs",
    "v.absolute()": "abs",
    "v.square()": "square",
    "v ** 2": "square",
    "v * v": "square",
    "v.sqrt()": "sqrt",
    "torch.exp(v)": "exp",
    "-v": "neg",
    "v + o": "add",
    "o + v": "add",
    "2 + v": "add",
    "v.__radd__(o)": "add",
    "operator.iadd(v, o)": "add",
    "operator.iadd(0, v)": "add",
    "torch.add(v, other=o, alpha=-2)": "add",
    "v - o": "sub",
    "v.sub_(o, alpha=3)": "sub",
    "o - v": "sub",
    "v.__rsub__(other=o)": "sub",
    "v.__rtruediv__(other=o)": "div",
    "v.__sub__(other=o)": "sub",
    "1 - v": "sub",
    "torch.rsub(v, o)": "rsub",
    "o[0] * v": "mul",
    "v.multiply(0.3)": "mul",
    "operator.imul(v, o)": "mul",
    "v / 3": "div",
    "v.div_(o, rounding_mode=None)": "div",
    "o / v": "div",
    "torch.minimum(v, o)": "minimum",
    "o.min(v)": "min",
    "torch.max(v, o)": "max",
    "o.maximum(v)": "maximum",
    "F.batch_norm(v, o[0].detach(), o[1].detach() ** 2, o[2], o[3])": "batch_norm",
    "F.batch_norm(v, o[0].detach(), o[1].detach() ** 2, eps=0.1)": "batch_norm",
    "torch.batch_norm(v, o[0], None, *o[2:4].detach() ** 2, False, 0.1, 0.1, False)": "batch_norm",
    "F.dropout(v, 0.5, False).relu()": "relu",
    "F.dropout(v, 0.0, True).relu()": "relu",
    "v.to(o.device, o.dtype).type_as(o).relu()": "relu",
    "(v.mul_(2), v.relu_(), v)[2]": "mul, relu",
    "v * torch.sigmoid(v)": "silu",
    "v.sigmoid().mul(v)": "silu",
    "v * torch.sigmoid(1.702 * v)": "swish",
    "v * 0.5 * (1.0 + torch.erf(v / math.sqrt(2.0)))": "gelu",
    "0.5 * v * (1.0 + torch.tanh(ROOT * (v + 0.044715 * torch.pow(v, 3.0))))": "gelu_tanh",
    "v * (1 + (v * ROOT * (1 + 0.044715 * v * v)).tanh()) / 2": "gelu_tanh",
}
CLAMPS = {
    "v.clamp(-1, 3)": "clamp",
    "v.clamp(3, -1)": "clamp",
    "torch.clip(v, min=0)": "clamp",
    "v.clamp_min_(0.5)": "clamp_min",
    "torch.clamp(v, None, 1)": "clamp",
    "v.clamp_max(6)": "clamp_max",
}
IN_FLOAT32 = {"v.float().relu()": "relu", "v.log()": "log"}


def function_of(spelling):
    names = {"torch": torch, "F": F, "math": math, "operator": operator, "ROOT": ROOT}
    exec(f"def function(x, o):\n    v = x + 1\n    return {spelling}", names)
    return names["function"]


def on_every_kink(device, grad):
    """`v` meets every kink, and `o` ties with it along the diagonal."""
    kinks = torch.tensor(KINKS, dtype=torch.float64, device=device)
    v, o = torch.meshgrid(kinks, kinks, indexing="ij")
    return [(v - 1).requires_grad_(grad), (o + (o == 0)).requires_grad_(grad)]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling(device, spelling):
    log = check(function_of(spelling), on_every_kink(device, grad=True))
    assert log.operators == [f"add, {SPELLINGS[spelling]}"]


@pytest.mark.parametrize("spelling", CLAMPS)
def test_clamp_is_fused_only_where_its_kink_agrees(device, spelling):
    chains = [f"add, {CLAMPS[spelling]}"]
    assert check(function_of(spelling), on_every_kink(device, grad=False)).operators == chains
    bound = torch.zeros((), requires_grad=True)
    (slope,) = torch.autograd.grad(bound.clamp(0, 1), bound)
    log = check(function_of(spelling), on_every_kink(device, grad=True))
    assert log.operators == ([] if slope else chains)


@pytest.mark.parametrize("spelling", IN_FLOAT32)
def test_spelling_in_float32(device, spelling):
    log = check(function_of(spelling), [randn(5, device=device, grad=True)] * 2)
    assert log.operators == [f"add, {IN_FLOAT32[spelling]}"]


@pytest.mark.parametrize("function", [F.elu, F.silu, F.softplus, torch.sigmoid, torch.tanh])
def test_a_lone_float64_function_that_is_no_faster_stays(function):
    x = torch.randn(9)
    assert check(lambda x: function(x), [x]).operators == [function.__name__]
    assert check(lambda x: function(x), [x.double()]).reasons == ["alone, it would gain nothing"]


def test_every_pattern_has_a_spelling():
    names = set()

    def note_names(module, inputs):
        names.update(call.name for call in map(read_call, module.graph.nodes) if call)
        return module

    for spelling in [*SPELLINGS, *CLAMPS, *IN_FLOAT32]:
        torch.compiler.reset()
        torch.compile(function_of(spelling), backend=note_names)(*on_every_kink("cpu", grad=False))
    in_test_backend_heads = {"masked_fill"}
    # test_backend_conversions.py has these.
    conversions = {"half", "bfloat16", *(p.name for p in PATTERNS if "quantize" in p.name)}
    assert {pattern.name for pattern in PATTERNS} - names == in_test_backend_heads | conversions


@pytest.mark.parametrize(
    "spelling",
    [
        "0.5 * v * (1.0 + torch.tanh(ROOT * (v + 0.0447 * v**3)))",
        "0.5 * v * (1.0 + torch.tanh(0.79788456 * (v + 0.044715 * v**3)))",
        "v * 0.5 * (1.0 + torch.erf(v / 1.41421))",
        "v * torch.sigmoid(v + 1)",
        "(3 * v + v * -2) * torch.sigmoid(v)",
    ],
)
def test_a_near_miss_is_not_taken_for_an_activation(device, spelling):
    log = check(function_of(spelling), on_every_kink(device, grad=True))
    assert not any(name in chain for chain in log.operators for name in ("gelu", "silu", "swish"))


def test_constants_that_float32_cannot_tell_apart_match(device):
    function = function_of("v * 0.5 * (1 + torch.tanh(0.79788456 * v * (1 + 0.044715 * v * v)))")
    assert check(function, [randn(5, 9, device=device)] * 2).operators == ["add, gelu_tanh"]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("shape", [(6,), (5, 6), (2, 5, 6)])
def test_the_bias_of_a_linear_layer(device, shape, grad):
    def function(x, weight, bias):
        return F.linear(x, weight, bias=bias).relu() * 2

    inputs = [randn(*s, device=device, grad=grad) for s in (shape, (4, 6), (4,))]
    expected = "relu, mul" if on_gpu(device) else "bias, relu, mul"
    assert check(function, inputs).operators == [expected]


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d", "conv_transpose2d"])
def test_the_bias_of_a_convolution(device, name, batch):
    rank = int(name[-2])
    shapes = [(*batch, 3, *[4] * rank), (3, 3, *[2] * rank), (3,)]
    inputs = [randn(*s, device=device, dtype=torch.float64, grad=True) for s in shapes]
    convolve = getattr(F, name)
    log = check(lambda x, weight, bias: F.leaky_relu(convolve(x, weight, bias)), inputs)
    assert log.operators == ["bias, leaky_relu"]


def test_a_lookup_does_not_cut_a_chain(device):
    def function(x, table):
        return (x + 1).add(F.embedding(torch.arange(4, device=device), table))

    assert check(function, [randn(4, 4, device=device)] * 2).operators == ["add, add"]


def test_a_long_chain_is_cut_into_passes(device):
    def function(x, *operands):
        for operand in operands:
            x = (x + operand).relu() * 0.5
        return x

    log = check(function, [randn(4, 5, device=device, grad=i < 2) for i in range(7)])
    assert [chain.count("add") for chain in log.operators] == [4, 2]
    # One backward pass would write the gradients of all four at once.
    log = check(function, [randn(4, 5, device=device, grad=True) for _ in range(7)])
    assert [chain.count("add") for chain in log.operators] == [3, 2, 1]


def test_a_lone_step_is_fused_only_if_that_pays(device):
    log = check(lambda x: (x.relu(), x + 1, F.leaky_relu(x)), [randn(9, device=device, grad=True)])
    assert log.operators == ["leaky_relu"]
    assert sum("would gain nothing" in reason for reason in log.reasons) == 2


@pytest.mark.parametrize(
    "tail",
    ["h * torch.tanh(F.softplus(h))", "h * F.relu6(h + 3).div(6)", "h + h.sigmoid().mul(2)"],
)
@pytest.mark.parametrize("product", ["F.linear(x, w)", "F.conv1d(x, w[..., None], w[0])"])
@pytest.mark.usefixtures("own_products_everywhere")
def test_a_chain_that_reads_a_products_result_again(device, product, tail):
    function = eval(f"lambda x, w: (h := {product}, {tail})[1]")
    leaves = [randn(*shape, device=device, grad=True) for shape in [(2, 32, 32), (32, 32)]]
    assert check(function, leaves, tolerance={"rtol": 1e-4, "atol": 1e-4}).operators
