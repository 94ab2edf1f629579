"""Our products give eager's values and strides in unusual programs too."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_equal,
    channels_last,
    each_dtype,
    each_layout,
    small_integers,
    upstream_for,
    with_gradients,
)
from support.backend_support import through_backend

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.usefixtures("own_products_everywhere")


def integers(*shape, dtype=torch.float32):
    return small_integers(*shape, device="cpu", dtype=dtype)


def transposed(tensor):
    return tensor.mT.contiguous().mT


def depthwise(module):
    return lambda x, w, b: module.conv2d(x, w, b, padding=1, groups=16)


# The function, the input's layout, and the shapes of the input, the weight and the bias.
MATRICES, BATCHES = [(9, 16), (8, 16), (8,)], [(2, 9, 16), (8, 16), (8,)]
POINTWISE, DEPTHWISE = ([(2, 16, 4, 4), (16, *w), (16,)] for w in [(16, 1, 1), (1, 3, 3)])
PRODUCTS = {
    "linear": (F.linear, torch.clone, MATRICES),
    "linear_transposed": (F.linear, transposed, MATRICES),
    "linear_3d": (F.linear, torch.clone, BATCHES),
    "linear_3d_transposed": (F.linear, transposed, BATCHES),
    "addmm": (lambda x, w, b: torch.addmm(b, x, w), torch.clone, [(9, 16), (16, 8), (8,)]),
    "conv1d": (F.conv1d, torch.clone, [(2, 16, 9), (8, 16, 1), (8,)]),
    "pointwise": (F.conv2d, torch.clone, POINTWISE),
    "pointwise_channels_last": (F.conv2d, channels_last, POINTWISE),
    "depthwise": (depthwise(F), torch.clone, DEPTHWISE),
    "depthwise_channels_last": (depthwise(F), channels_last, DEPTHWISE),
}


def with_data_swapped(function, tensors, place):
    """The result and the gradients, where one tensor has other `.data` during forward."""
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    original = leaves[place].data
    leaves[place].data = original.sign()
    y = function(*leaves)
    leaves[place].data = original
    return with_gradients(y, leaves)


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_backward_sees_the_data_that_eagers_sees(name):
    function, layout, shapes = PRODUCTS[name]
    x, *parameters = (integers(*shape) for shape in shapes)
    tensors, compiled = [layout(x), *parameters], through_backend(function)
    for place in range(3):
        expected = with_data_swapped(function, tensors, place)
        assert_equal(with_data_swapped(compiled, tensors, place), expected)


def test_a_binarised_linear_layer():
    x, weight = torch.ones(64, 64, requires_grad=True), torch.full((64, 64), 0.25)
    original, weight.data = weight.data, weight.sign()
    y = tp.linear(x, weight)
    weight.data = original
    y.sum().backward()
    assert_equal(x.grad, torch.full_like(x, 64))


@each_dtype([torch.float32, torch.float64])  # Only the first is for our kernels.
@pytest.mark.parametrize("tail", [[], [steps.dropout(0.0)]], ids=["short", "dropout"])
@pytest.mark.parametrize(
    ("op", "shapes"),
    [("linear", BATCHES), ("linear", [*BATCHES[:2], (1, 8)]), ("conv2d", POINTWISE)],
    ids=["linear", "broadcast", "conv2d"],
)
def test_the_bias_may_change_before_backward(op, shapes, tail, dtype):
    tensors = [integers(*shape, dtype=dtype) for shape in shapes]

    def observe(function):
        leaves = [tensor.clone().requires_grad_() for tensor in tensors]
        y = function(*leaves)
        leaves[2].detach().add_(1)
        return with_gradients(y, leaves)

    found = observe(lambda *leaves: getattr(tp, op)(*leaves, post_ops=[steps.square(), *tail]))
    assert_equal(found, observe(lambda *leaves: getattr(F, op)(*leaves).square()))


MATRIX_LAYOUTS = {
    "rows": torch.clone,
    "columns": transposed,
    "spaced_rows": lambda t: t.repeat(1, 2)[:, : t.shape[1]],
    "spaced_columns": lambda t: transposed(t.repeat(2, 1))[: len(t)],
    "one_row": lambda t: t[0].expand_as(t),
    "one_column": lambda t: t[:, :1].contiguous().expand_as(t),
    "overlapping": lambda t: t.as_strided(t.shape, (1, 1)),
}


@pytest.mark.parametrize("layout", MATRIX_LAYOUTS)
@pytest.mark.parametrize("place", range(3), ids=["input", "weight", "gradient"])
def test_linear_on_any_strides(layout, place):
    # Each side is cut into two blocks of unequal depth.
    tensors = [integers(389, 387), integers(385, 387), integers(389, 385)]
    tensors[place] = MATRIX_LAYOUTS[layout](tensors[place])
    leaves = [tensor.requires_grad_() for tensor in (*tensors[:2], integers(385))]
    found, expected = (
        [y, *torch.autograd.grad(y, leaves, tensors[2])]
        for y in (tp.linear(*leaves), F.linear(*leaves))
    )
    assert_equal(found, expected)
    assert [t.stride() for t in found] == [t.stride() for t in expected]


@each_layout
@each_dtype([torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["weight", "weight_after_forward", "gradient"])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_bad_value_that_meets_the_padding(layout, dtype, bad, where, stride):
    x = layout(integers(2, 16, 6, 6, dtype=dtype)).requires_grad_()
    clean = integers(16, 1, 3, 3, dtype=dtype)

    def observe(module):
        weight = clean.clone().requires_grad_()
        if where == "weight":
            weight.data[3, 0, 0, 0] = bad
        y = module.conv2d(x, weight, None, stride, 1, 1, 16)
        grad = upstream_for(y).sign()
        if where == "gradient":
            grad[1, 3, 0, 0] = bad
        else:
            weight.data[3, 0, 0, 0] = bad
        return y, *torch.autograd.grad(y, [x, weight], grad)

    found, expected = observe(tp), observe(F)
    if where == "gradient":
        # With bfloat16 instructions, eager also spoils the other channel of the pair.
        bad = 0.0
        expected[1][:, 2] = observe(F)[1][:, 2]
    assert_equal(found, expected)


def with_any_stride_where_the_size_is_1(tensor):
    choices = [
        [stride] if size > 1 else [1, tensor.shape[1], tensor.numel()]
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return [tensor.as_strided(tensor.shape, strides) for strides in itertools.product(*choices)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("input", "weight", "options"),
    [
        ((2, 16, 20), (33, 16, 1), {}),
        ((2, 16, 20), (16, 1, 3), {"groups": 16}),
        ((2, 16, 1), (16, 1, 3), {"groups": 16, "padding": 2}),
        ((1, 1, 20), (8, 1, 3), {"stride": 2}),
    ],
    ids=["pointwise", "depthwise", "one_pixel", "strided"],
)
def test_the_strides_of_a_1d_convolution(input, weight, options):
    def function(x, w):
        return F.conv1d(x, w, **options)

    inputs, weights = (with_any_stride_where_the_size_is_1(integers(*s)) for s in (input, weight))
    for x, w in itertools.product(inputs, weights):
        found, expected = through_backend(function)(x, w), function(x, w)
        assert_equal(found, expected)
        assert found.stride() == expected.stride(), (x.stride(), w.stride())


def test_the_strides_of_a_convolution_whose_weight_has_gaps():
    x, weight = integers(2, 16, 5, 5), integers(32).as_strided((16, 1, 1, 1), (2, 1, 2, 1))
    for images in (x, channels_last(x)):
        found, expected = (module.conv2d(images, weight, groups=16) for module in (tp, F))
        assert_equal(found, expected)
        assert found.stride() == expected.stride()
