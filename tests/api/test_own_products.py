"""`tp.linear` and `tp.conv2d` keep their promises where our kernels do the product."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, channels_last, kept_bytes, small_integers, with_gradients
from support.arm_formulas import act
from support.backend_support import check, through_backend
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.usefixtures("own_products_everywhere")

LAYERS = {
    "linear": ("linear", [(2, 9, 16), (8, 16), (8,)], {}),
    "pointwise": ("conv2d", [(2, 16, 5, 5), (8, 16, 1, 1), (8,)], {"stride": 2}),
    "strided": ("conv2d", [(2, 16, 9, 9), (8, 16, 3, 3), (8,)], {"padding": 1, "stride": 2}),
    "depthwise": ("conv2d", [(2, 16, 5, 5), (16, 1, 3, 3), (16,)], {"padding": 1, "groups": 16}),
}


class Layer:
    def __init__(self, name):
        self.op, shapes, self.options = LAYERS[name]
        self.tensors = [small_integers(*shape, device="cpu", grad=True) for shape in shapes]

    def ours(self, *post_ops):
        return getattr(tp, self.op)(*self.tensors, **self.options, post_ops=post_ops)

    def theirs(self):
        return getattr(F, self.op)(*self.tensors, **self.options)

    def assert_same(self, y, expected):
        assert_equal(with_gradients(y, self.tensors), with_gradients(expected, self.tensors))


@pytest.fixture(params=LAYERS)
def layer(request):
    return Layer(request.param)


def own_products_in(function):
    with torch.autograd.profiler.profile() as profile:
        function()
    return sum(event.name == "torch_postops::product" for event in profile.function_events)


@pytest.mark.parametrize(
    "chain",
    [[], [steps.relu()], [steps.relu()] * 20, [act("RELU")], [steps.relu(), steps.dropout(0.0)]],
    ids=["empty", "short", "long", "arm", "dropout"],
)
def test_any_chain_follows_our_product(layer, chain):
    assert own_products_in(lambda: layer.ours(*chain)) == 1
    layer.assert_same(layer.ours(*chain), layer.theirs().relu() if chain else layer.theirs())


def test_errors_name_the_function(layer):
    with pytest.raises(ValueError, match=rf"^{layer.op}: step 1 \(add\): .*got \(7,\)"):
        layer.ours(steps.relu(), steps.add(torch.ones(7)))


@pytest.mark.parametrize(
    "options",
    [{"stride": 0}, {"padding": -1}, {"dilation": 9}, {"groups": 4}, {"stride": (1, 1, 1)}],
    ids=str,
)
def test_bad_options_get_pytorchs_refusal(options):
    layer = Layer("depthwise")
    layer.options = layer.options | options
    with pytest.raises(RuntimeError):
        layer.ours(steps.relu())


def test_double_backward(layer):
    def penalty(y):
        grads = torch.autograd.grad(y.sum(), layer.tensors, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), layer.tensors)

    found = penalty(layer.ours(steps.mul(0.125), steps.square()))
    torch.testing.assert_close(found, penalty((layer.theirs() / 8) ** 2))


def test_autocast(layer):
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = layer.ours(steps.relu()), layer.theirs().relu()
        assert own_products_in(layer.ours) == 1
    layer.assert_same(ours, theirs)


def test_flops_are_counted(layer):
    def flops(function):
        with FlopCounterMode(display=False) as counter:
            function().sum().backward()
        return counter.get_total_flops()

    assert flops(lambda: layer.ours(steps.relu())) == flops(layer.theirs) > 0


def test_a_lowered_precision_gets_pytorchs_product():
    torch.set_float32_matmul_precision("medium")
    try:
        assert own_products_in(Layer("linear").ours) == 0
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("way", ["plain", "selective", "counted"])
def test_checkpoints(layer, way):
    kept = [torch.ops.aten.mm.default, torch.ops.aten.convolution.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)
    options = {"context_fn": contexts} if way == "selective" else {}
    with FlopCounterMode(display=False) if way == "counted" else contextlib.nullcontext():
        y = checkpoint(
            lambda: layer.ours(steps.relu(), steps.square()), use_reentrant=False, **options
        )
    layer.assert_same(y, layer.theirs().relu() ** 2)


def test_hooks_may_change_strides_but_not_shapes(layer):
    def reversed_strides(tensor):
        dims = list(range(tensor.dim()))[::-1]
        return tensor.permute(dims).contiguous().permute(dims)

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, reversed_strides):
        y = layer.ours()
    layer.assert_same(y, layer.theirs())
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t[..., :1, :1]):
        y = layer.ours()
    with pytest.raises(RuntimeError):
        y.sum().backward()


def test_a_write_to_a_saved_tensor_is_noticed(layer):
    y = layer.ours()
    layer.tensors[1].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_frozen_linear_layer_keeps_no_input():
    x, weight = torch.randn(512, 64, requires_grad=True), torch.randn(64, 64)
    assert kept_bytes(lambda: tp.linear(x * 2, weight, post_ops=[steps.relu()])) < 1.1 * x.nbytes


def test_transforms(layer):
    def loss(function, x):
        return function(x, *layer.tensors[1:], **layer.options).square().sum()

    x = layer.tensors[0]
    pair = [torch.func.grad(functools.partial(loss, getattr(m, layer.op)))(x) for m in (tp, F)]
    assert_equal(*pair)
    batch = torch.randn(3, *layer.theirs().shape).round()
    found = [
        torch.autograd.grad(y, layer.tensors, batch, is_grads_batched=True)
        for y in (layer.ours(), layer.theirs())
    ]
    assert_equal(*found)


HEADS = {
    "linear": (F.linear, [(9, 16), (8, 16), (8,)]),
    "addmm": (lambda x, w, b: torch.addmm(b, x, w), [(9, 16), (16, 8), (8,)]),
    "conv1d": (
        lambda x, w, b: F.conv1d(x, w, b, padding=2, groups=16),
        [(2, 16, 9), (16, 1, 5), (16,)],
    ),
    "conv2d": (F.conv2d, [(2, 16, 4, 4), (8, 16, 1, 1), (8,)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("training", [False, True])
def test_the_backend_takes_them(name, training):
    head, shapes = HEADS[name]

    def function(*tensors):
        return F.leaky_relu(head(*tensors) * 2, 0.5), head(*tensors)

    inputs = [small_integers(*shape, device="cpu", grad=training) for shape in shapes]
    assert len(check(function, inputs).operators) == 1
    for products in (True, False):
        compiled = through_backend(function, options={"products": products})
        compiled(*inputs)
        assert own_products_in(functools.partial(compiled, *inputs)) == 2 * products


@pytest.mark.slow
@torch.no_grad()
def test_a_convolution_its_batch_norm_and_its_chain_are_one_call():
    nn = torch.nn
    block = nn.Sequential(
        nn.Conv2d(16, 16, 3, groups=16), nn.BatchNorm2d(16), nn.ReLU6(True)
    ).eval()
    block[1].running_mean.normal_()
    x, compiled = channels_last(torch.randn(2, 16, 9, 9)), through_backend(block)
    torch.testing.assert_close(compiled(x), block(x))
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        compiled(x)
    sizes = [event.input_shapes[0] for event in profile.function_events if event.input_shapes]
    assert [2, 16, 7, 7] not in sizes
