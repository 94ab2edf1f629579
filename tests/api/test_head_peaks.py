"""Normalisations and products need about as much memory as eager's at most, whatever the shape."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import channels_last, each_dtype, each_layout, peak_bytes

import torch_postops as tp
from torch_postops import steps

each_width = each_dtype([torch.float32, torch.bfloat16])


def assert_peak_like_eagers(ours, eager, leaves):
    """In inference and in training. Working memory may add a quarter to the results."""
    with torch.no_grad():
        grad = torch.ones_like(eager())
        assert peak_bytes(ours) <= 1.25 * peak_bytes(eager)
    found, expected = (
        peak_bytes(lambda function=function: torch.autograd.grad(function(), leaves, grad))
        for function in (ours, eager)
    )
    assert found <= 1.25 * expected


def norm_call(kind, x, rank=1):
    """The function's name, its arguments, and those of them that have gradients."""
    shape = x.shape[-rank:] if kind in ("layer", "rms") else x.shape[1:2]
    weight, bias = (torch.ones(shape, dtype=x.dtype, requires_grad=True) for _ in range(2))
    arguments = {
        "batch": (None, None, weight, bias, True),
        "group": (2, weight, bias),
        "layer": (shape, weight, bias),
        "rms": (shape, weight),
    }[kind]
    return f"{kind}_norm", (x.requires_grad_(), *arguments), [x, weight]


def names_of_operators(function):
    with torch.autograd.profiler.profile() as profile:
        function()
    return {event.name for event in profile.function_events}


@each_width
@pytest.mark.parametrize("has_chain", [False, True])
@pytest.mark.parametrize(
    ("kind", "shape", "rank"),
    [
        *((kind, (1, 64, 56, 56), 3) for kind in ("layer", "rms")),
        *((kind, (16, 32768), 1) for kind in ("layer", "rms")),
        *((kind, (100_000, 2), 1) for kind in ("layer", "rms")),
        ("layer", (64, 8192), 1),
        ("batch", (2, 500_000), 1),
        ("batch", (16, 32768), 1),
        ("batch", (2, 2048, 3, 3), 1),
        ("batch", (64, 512, 4, 4), 1),
        ("batch", (8, 2048, 7, 7), 1),
        ("group", (16, 1024, 4, 4), 1),
        ("group", (4000, 4, 4, 4), 1),
        ("group", (4, 1280, 8, 8), 1),
    ],
    ids=str,
)
def test_normalisations(kind, shape, rank, has_chain, dtype):
    x = torch.randn(shape, dtype=dtype)
    chain, after = ([steps.relu()], torch.relu_) if has_chain else ([], lambda y: y)

    def check(name, arguments, leaves):
        ours, eager = (functools.partial(getattr(module, name), *arguments) for module in (tp, F))
        assert_peak_like_eagers(lambda: ours(post_ops=chain), lambda: after(eager()), leaves)

    if x.dim() == 4 and rank == 1:
        check(*norm_call(kind, channels_last(x)))
    check(*norm_call(kind, x, rank))


@pytest.mark.usefixtures("own_products_everywhere")
@pytest.mark.parametrize(
    "make_input",
    [
        lambda: torch.randn(64, 8192).t(),
        lambda: torch.randn(8192, 128)[:, :64],
        lambda: torch.randn(4, 2048, 128)[..., :64],
        lambda: torch.randn(1, 64, 8192).mT,
        lambda: torch.randn(4, 64, 2048).mT,
    ],
    ids=["transposed", "sliced", "sliced_3d", "one_transposed_3d", "transposed_3d"],
)
def test_linear_layers(make_input):
    x, weight = make_input().requires_grad_(), torch.randn(8, 64, requires_grad=True)
    assert_peak_like_eagers(lambda: tp.linear(x, weight), lambda: F.linear(x, weight), [x, weight])


@pytest.mark.usefixtures("own_products_everywhere")
def test_a_linear_layer_with_many_inputs():
    x, weight = torch.randn(256, 14336), torch.randn(512, 14336)
    assert peak_bytes(lambda: tp.linear(x, weight)) <= peak_bytes(lambda: F.linear(x, weight))


@each_layout
def test_a_strided_convolution_to_few_channels(layout):
    x, weight = layout(torch.randn(2, 64, 64, 64)), torch.randn(8, 64, 1, 1, requires_grad=True)
    ours, eager = (functools.partial(module.conv2d, x, weight, stride=2) for module in (tp, F))
    assert_peak_like_eagers(ours, eager, [x.requires_grad_(), weight])


def test_a_frozen_linear_layer_on_transposed_sequences():
    x, weight = torch.randn(4, 64, 2048).mT.requires_grad_(), torch.randn(8, 64)
    assert_peak_like_eagers(lambda: tp.linear(x, weight), lambda: F.linear(x, weight), [x])


@pytest.mark.usefixtures("own_products_everywhere")
def test_a_transposed_gradient_is_not_copied():
    x, weight = torch.randn(8192, 8, requires_grad=True), torch.randn(64, 8, requires_grad=True)
    grad = torch.randn(64, 8192).t()
    found, expected = (
        peak_bytes(lambda y=y: torch.autograd.grad(y, [x, weight], grad))
        for y in (tp.linear(x, weight), F.linear(x, weight))
    )
    assert found <= 1.25 * expected


@each_width
@each_layout
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("batch", (8, 2048, 7, 7)),  # ResNet-50
        ("batch", (8, 64, 112, 112)),
        ("batch", (8, 960, 7, 7)),  # MobileNetV2
        ("group", (2, 640, 16, 16)),  # Stable Diffusion
        ("layer", (2, 56, 56, 96)),  # ConvNeXt
        ("layer", (1, 7, 7, 768)),
        ("layer", (1, 1, 197, 768)),  # ViT
        ("layer", (1, 1, 128, 1024)),  # BERT
        ("rms", (1, 1, 128, 4096)),  # Llama
    ],
    ids=str,
)
def test_usual_normalisations_stay_on_the_kernels(kind, shape, layout, dtype):
    x = torch.randn(shape, dtype=dtype)
    name, arguments, _ = norm_call(kind, x if kind in ("layer", "rms") else layout(x))
    assert "torch_postops::_norm" in names_of_operators(lambda: getattr(tp, name)(*arguments))


@each_width
@torch.no_grad()
def test_so_does_the_rms_norm_of_one_token(dtype):
    name, arguments, _ = norm_call("rms", torch.randn(1, 8192, dtype=dtype))
    assert "torch_postops::_norm" in names_of_operators(lambda: getattr(tp, name)(*arguments))


@each_layout
@pytest.mark.parametrize(
    ("plane", "kernel", "options", "is_ours"),
    [
        ((56, 56), (3, 3), {"stride": 2, "padding": 1}, True),  # MobileNetV2
        ((7, 7), (7, 7), {"padding": 3}, True),  # ConvNeXt
        ((65, 65), (3, 3), {"padding": 12, "dilation": 12}, True),  # DeepLab
        ((28, 28), (29, 29), {"padding": 14}, True),  # RepLKNet
        ((1, 8192), (1, 512), {"stride": (1, 256)}, False),
        ((64, 64), (32, 32), {"stride": 32}, False),
        ((32, 32), (32, 32), {}, False),
    ],
    ids=str,
)
def test_which_depthwise_convolutions_train_on_the_kernels(plane, kernel, options, is_ours, layout):
    x, weight = layout(torch.randn(1, 16, *plane)), torch.randn(16, 1, *kernel, requires_grad=True)
    names = names_of_operators(lambda: tp.conv2d(x, weight, groups=16, **options))
    assert ("torch_postops::product" in names) == is_ours
