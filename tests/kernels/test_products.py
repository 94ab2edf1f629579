"""Our matrix products and depthwise convolutions, against PyTorch's in float64."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_equal,
    cases,
    channels_last,
    each_dtype,
    each_layout,
    peak_bytes,
    sized_strides,
    small_integers,
    thread_count,
    with_gradients,
)
from support.profiling import profiled
from support.switches import only_products_that_pay

import torch_postops as tp
from torch_postops import _C, steps

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("own_products_everywhere")]

LIMITS = _C.cpu_thresholds()
DTYPES = [torch.float32] * 3 + [torch.bfloat16, torch.float16]


def whole_numbers(rng, *shape, dtype=torch.float32, dense=0.8):
    """Products of these are exact in float32, whatever the order of their sums."""
    strides = None if rng.random() < dense else cases.random_strides(rng, shape)
    tensor = (
        torch.empty_strided(shape, strides, dtype=dtype)
        if strides
        else torch.empty(shape, dtype=dtype)
    )
    return tensor.copy_(torch.randint(-2, 3, shape))


def random_linear(rng):
    side = [1, 6, 8, 16, 64, LIMITS["block_depth"]]
    rows, inputs, outputs = (cases.near_edge(rng, side) for _ in range(3))
    if rng.random() < 0.2:
        rows, inputs = cases.near_edge(rng, [LIMITS["tallest_band"]]), min(inputs, 390)
    elif rng.random() < 0.1:
        rows, inputs = min(rows, 20), cases.near_edge(rng, [LIMITS["longest_plain_sum"]])
    if rows * inputs * outputs > 10**8:
        return random_linear(rng)
    lead = rng.choice([[rows], [rows], [2, (rows + 1) // 2]])
    dtype = rng.choice(DTYPES)
    weight = whole_numbers(rng, outputs, inputs, dtype=dtype)
    weight = weight.t().contiguous().t() if rng.random() < 0.3 else weight
    return whole_numbers(rng, *lead, inputs, dtype=dtype), weight, ()


def random_convolution(rng):
    rank, images = rng.choice([1, 2, 2, 2]), rng.choice([1, 1, 2, 5])
    plane = [rng.choice([1, 2, 7, 7, 12, 29]) for _ in range(rank)]
    if rng.random() < 0.15:
        plane[-1], images = cases.near_edge(rng, [LIMITS["most_stencil_pixels"]]), 1
    stride = [rng.choice([1, 1, 1, 2, 2, 3]) for _ in range(rank)]
    inputs = rng.choice([2, 7, 16, 24, 33, 48, 130])
    if rng.random() < 0.4:
        dtype, groups, padding, dilation = rng.choice(DTYPES), 1, [0] * rank, [1] * rank
        shape = [rng.choice([1, 5, 16, 24, 70]), inputs, *[1] * rank]
    else:
        dtype, groups = rng.choice(DTYPES), rng.choice([1, inputs])
        channels = [inputs, 1] if groups > 1 else [rng.choice([1, 16, 70, 140]), inputs]
        shape = [*channels, *(rng.choice([1, 2, 3, 3, 5, 7]) for _ in range(rank))]
        padding = [rng.choice([0, size // 2, size // 2, size + 1]) for size in shape[2:]]
        dilation = [rng.choice([1, 1, 1, 2]) for _ in range(rank)]
    sides = zip(plane, shape[2:], padding, dilation, stride, strict=True)
    outputs = [(size + 2 * p - (k - 1) * d - 1) // s + 1 for size, k, p, d, s in sides]
    # PyTorch takes a 3x3 weight of whole numbers, and a dense convolution's single window.
    is_winograds = shape[2:] == [3, 3] and stride == dilation == [1, 1]
    is_one_window = max(outputs) == 1 and max(*shape[2:], 1 + max(padding)) > 1
    if min(outputs) < 1 or (groups == 1 and (is_winograds or is_one_window)):
        return random_convolution(rng)
    # With other strides, a sequence of one element may look channels-last, and stays PyTorch's.
    x = whole_numbers(rng, images, inputs, *plane, dtype=dtype, dense=1 if plane == [1] else 0.8)
    weight = whole_numbers(rng, *shape, dtype=dtype, dense=1 if rank == 1 else 0.8)
    if rank == 2:
        x, weight = (channels_last(t) if rng.random() < 0.4 else t for t in (x, weight))
    return x, weight, (rank, stride, padding, dilation, groups)


def by_pytorch(x, weight, bias, options):
    function = [F.linear, F.conv1d, F.conv2d][options[0] if options else 0]
    return function(x, weight, bias, *options[1:])


@pytest.mark.parametrize("make", [random_linear, random_convolution])
def test_random_products_are_exact(backend, rng, make):
    if backend != "cpu":
        pytest.skip("these kernels are the CPU's")
    x, weight, options = make(rng)
    bias = whole_numbers(rng, len(weight), dtype=x.dtype) if rng.random() < 0.7 else None
    like = by_pytorch(x.float(), weight.float(), None, options)
    skip = small_integers(*like.shape, device="cpu", dtype=x.dtype)
    tensors = [t for t in (x, weight, bias, skip) if t is not None and rng.random() < 0.8]
    wanted = [t.requires_grad_() for t in tensors]
    chain, function = rng.choice(
        [
            ([], lambda v: v),
            ([steps.add(skip), steps.relu()], lambda v: (v + skip).relu()),
            ([steps.clamp(-3.5, 2.5), steps.mul(skip)], lambda v: v.clamp(-3.5, 2.5) * skip),
            ([steps.mul(skip), steps.abs()], lambda v: (v * skip).abs()),
        ]
    )
    wanted = [t for t in wanted if chain or t is not skip]
    with thread_count(rng.choice([1, 2, 3, 8, 64])):
        # A convolution's form is its rank. tp.conv2d alone would not reach the 1-D kernels.
        form, *numbers = options or (0, 1, 0, 1, 1)
        with profiled() as profile:
            y = _C.run_head(_C.PRODUCT, chain, form, x, weight, bias, *numbers)
        # PyTorch copies a weight with gaps first, which leaves open whether it is channels-last.
        has_gaps = weight.dim() == 4 and weight.clone().stride() != weight.stride()
        assert "product" in profile.our_operators or (has_gaps and weight.stride(1) == 1)
        found = with_gradients(y, wanted) if wanted else [y]
    wide = [None if t is None else t.double() for t in (x, weight, bias)]
    exact = function(by_pytorch(*wide, options).to(x.dtype).double()).to(x.dtype)
    context = f"{cases.report(x, [], weight=weight)} {options} {chain}"
    assert_equal(found, with_gradients(exact, wanted) if wanted else [exact], context)
    assert sized_strides(y) == sized_strides(like), context


def layer(kind, x):
    """A function of the input and a weight, and that weight."""
    channels = x.shape[-1 if kind == "linear" else 1]
    if kind == "linear":
        return tp.linear, F.linear, torch.randn(40, channels), {}
    if kind == "pointwise":
        return tp.conv2d, F.conv2d, torch.randn(40, channels, 1, 1), {}
    if kind == "strided":
        return tp.conv2d, F.conv2d, torch.randn(8, channels, 3, 4), {"padding": 1, "stride": 2}
    return tp.conv2d, F.conv2d, torch.randn(channels, 1, 3, 3), {"padding": 1, "groups": channels}


each_kind = pytest.mark.parametrize("kind", ["linear", "pointwise", "depthwise", "strided"])


@each_kind
@each_layout
def test_threads_do_not_change_the_bits(kind, layout):
    x = layout(torch.randn(3, 37, 41, 43)).requires_grad_()
    ours, _, weight, options = layer(kind, x)
    bias, results = torch.randn(len(weight)), []
    wanted = [x, weight.requires_grad_(), bias.requires_grad_()]
    for count in (1, 2, 5, 16):
        with thread_count(count):
            results.append(
                with_gradients(ours(*wanted, **options, post_ops=[steps.gelu()]), wanted)
            )
    assert_equal(results[1:], results[:1] * 3)


@each_kind
@each_layout
def test_long_sums_are_as_accurate_as_pytorchs(kind, layout):
    x = layout(torch.rand(2, 16, 300, 300)) if kind != "linear" else torch.rand(50, 100_000)
    ours, theirs, weight, options = layer(kind, x)
    weight = weight.abs().requires_grad_()

    def observe(function, dtype):
        y = function(x.to(dtype), weight.to(dtype), **options)
        return y, *torch.autograd.grad(y.square().sum(), weight)

    runs = [observe(*run) for run in [(ours, x.dtype), (theirs, x.dtype), (theirs, torch.float64)]]
    for found, pytorchs, exact in zip(*runs, strict=True):
        limit = max(1.5 * (pytorchs - exact).norm(), 2 * torch.finfo(x.dtype).eps * exact.norm())
        assert (found - exact).norm() <= limit


@each_kind
@each_layout
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_reaches_only_what_depends_on_it(kind, layout, bad):
    x = layout(torch.randn(2, 19, 5, 7))
    x[1, 18, 4, 6] = x[0, 0, 0, 0] = bad
    ours, theirs, weight, options = layer(kind, x)
    expected = theirs(x.double(), weight.double(), **options).isfinite()
    assert_equal(ours(x, weight, **options).isfinite(), expected)


@pytest.mark.parametrize("kind", ["depthwise", "strided"])
@each_layout
def test_an_infinity_meets_the_padding_as_in_pytorch(kind, layout):
    x = layout(torch.rand(2, 19, 5, 7) + 1)
    ours, theirs, weight, options = layer(kind, x)
    y, expected = (f(x, weight.requires_grad_(), **options) for f in (ours, theirs))
    grad = torch.ones_like(y)
    grad[0, 0, 0, 0] = torch.inf
    (found,), (expected,) = (torch.autograd.grad(z, weight, grad) for z in (y, expected))
    torch.testing.assert_close(found, expected, equal_nan=True)
    weight.data[0, 0, 0, 0] = torch.inf
    y, expected = (f(x, weight, **options) for f in (ours, theirs))
    torch.testing.assert_close(y, expected, equal_nan=True)


@each_kind
def test_the_weight_is_read_at_each_call(kind):
    x = small_integers(2, 16, 6, 6, device="cpu")
    ours, theirs, weight, options = layer(kind, x)
    ours(x, weight.round_(), **options)
    weight.data[0, 0] = 5
    assert_equal(ours(x, weight, **options), theirs(x, weight, **options))


def test_the_residual_may_be_the_input():
    x = torch.tensor([[1.0, 2.0]])
    assert tp.linear(x, torch.ones(2, 2), post_ops=[steps.add(x)]).tolist() == [[4, 5]]


@each_dtype([torch.float32, torch.bfloat16])
def test_a_plane_smaller_than_the_kernel(dtype):
    x = torch.tensor([[1], [2]], dtype=dtype).expand(1, 2, 2, 1)
    weight = torch.arange(1, 10, dtype=dtype).view(3, 3).expand(2, 1, 3, 3)
    assert tp.conv2d(x, weight, padding=1, groups=2).flatten().tolist() == [21, 12] * 2


def test_a_strided_weights_gradient_alone():
    x = channels_last(small_integers(2, 64, 13, 17, device="cpu")).requires_grad_()
    weight, bias = (small_integers(*s, device="cpu", grad=True) for s in [(72, 64, 3, 3), (72,)])
    with only_products_that_pay(), profiled() as profile:
        y = tp.conv2d(x, weight, bias, 2, 1, post_ops=[steps.relu()])
        found = with_gradients(y, [x, weight, bias])
    assert "product" not in profile.our_operators
    expected = F.conv2d(x.double(), weight.double(), bias.double(), 2, 1).relu().float()
    assert_equal(found, with_gradients(expected, [x, weight, bias]))


@each_layout
@each_dtype([torch.float32, torch.bfloat16])
def test_a_strided_convolution_needs_no_more_than_pytorchs(layout, dtype):
    x = layout(torch.randn(4, 32, 64, 64, dtype=dtype))
    ours, theirs, weight, options = layer("strided", x)
    wanted = [x.requires_grad_(), weight.to(dtype).requires_grad_()]

    def peak_of(function):
        return peak_bytes(lambda: torch.autograd.grad(function(*wanted, **options).sum(), wanted))

    # This is the convolution that PyTorch runs where our kernels take 16 bits.
    with torch.backends.mkldnn.flags(enabled=dtype == torch.float32):
        limit = peak_of(theirs)
    assert peak_of(ours) <= limit


@pytest.mark.parametrize("kind", ["linear", "pointwise", "depthwise"])
@each_layout
def test_a_step_needs_little_besides_its_results(kind, layout):
    x = layout(torch.randn(4, 32, 64, 64)) if kind != "linear" else torch.randn(8192, 64)
    ours, _, weight, options = layer(kind, x)
    wanted = [x.requires_grad_(), weight.requires_grad_()]
    grad = torch.ones_like(ours(*wanted, **options))
    peak = peak_bytes(lambda: torch.autograd.grad(ours(*wanted, **options), wanted, grad))
    assert peak <= 1.15 * (x.nbytes + grad.nbytes)
