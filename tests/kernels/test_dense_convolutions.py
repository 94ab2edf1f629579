"""Winograd's method changes a 3x3 convolution's last bits, and nothing else."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, channels_last, peak_bytes, sized_strides, thread_count
from support.backend_support import through_backend
from support.profiling import profiled

import torch_postops as tp
from torch_postops import _C, steps

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("own_products_everywhere")]

WHOLE_ERROR, WINDOW_ERROR = 4e-6, 1e-5  # as the manual promises


@pytest.fixture(params=["nchw", "channels_last"])
def lay_out(request):
    return channels_last if request.param == "channels_last" else torch.Tensor.contiguous


def weight_of(outputs=24, inputs=20):
    return torch.randn(outputs, inputs, 3, 3) / 10


def tiles_in(function):
    """Its result, and how many tiles it computed: in all, and by the definition."""
    before = _C.tile_counts()
    result = function()
    return result, *(new - old for new, old in zip(_C.tile_counts(), before, strict=True))


def ours(x, weight, bias=None, padding=1, post_ops=()):
    y, tiles, _ = tiles_in(lambda: tp.conv2d(x, weight, bias, padding=padding, post_ops=post_ops))
    assert tiles > 0
    return y


def exact(x, weight, bias=None, padding=1):
    return F.conv2d(
        x.double(), weight.double(), bias if bias is None else bias.double(), 1, padding
    )


def assert_close_as_a_whole(found, expected):
    assert (found - expected).norm() <= WHOLE_ERROR * expected.norm()


def assert_close_in_each_window(found, expected, x, weight, padding):
    """`padding` is as `F.pad` takes it. NaN and infinities must be where they are expected."""
    sizes = F.pad(x.detach().double().abs().amax(1, keepdim=True), padding)
    bound = WINDOW_ERROR * F.max_pool2d(sizes, 3, 1) * weight.abs().sum((1, 2, 3))[:, None, None]
    is_finite = expected.isfinite()
    assert ((found - expected).abs() <= bound)[is_finite].all()
    assert_equal(found[~is_finite], expected[~is_finite].float())


def random_layer(rng):
    inputs, outputs = (rng.choice([9, 16, 24, 33, 64, 72, 130, 200]) for _ in "io")
    height, width = rng.randint(1, 9), rng.choice([rng.randint(1, 9), 17, 66, 131])
    padding = [max(rng.choice([0, 1, 1, 1, 2, 4]), (4 - size) // 2) for size in (height, width)]
    x, weight = (
        torch.randn(rng.choice([1, 2, 7]), inputs, height, width),
        weight_of(outputs, inputs),
    )
    if rng.random() < 0.1:
        weight = weight.transpose(0, 1).contiguous().transpose(0, 1)
    x, weight = (channels_last(t) if rng.random() < 0.4 else t for t in (x, weight))
    return x, weight, padding


def with_uneven_pixels(rng, tensor):
    """Some pixels are zeros, and the others' sizes differ by up to a factor of 10,000."""
    if rng.random() < 0.5:
        return tensor
    scales = 10 ** (torch.rand_like(tensor[:, :1]) ** 8 * 4)
    return tensor.mul_(scales * (torch.rand_like(scales) < rng.choice([0.1, 0.9])))


@pytest.mark.share_of_cases(0.5)
def test_random_convolutions_keep_their_promises(backend, rng):
    if backend != "cpu":
        pytest.skip("these kernels are the CPU's")
    x, weight, (top, left) = random_layer(rng)
    x, weight = with_uneven_pixels(rng, x).requires_grad_(), weight.requires_grad_()
    wide = [t.detach().double().requires_grad_() for t in (x, weight)]
    expected, eagers = exact(*wide, padding=(top, left)), F.conv2d(x, weight, padding=(top, left))
    grad = with_uneven_pixels(rng, torch.randn_like(eagers))

    def run(threads):
        with thread_count(threads):
            y = ours(x, weight, padding=(top, left))
            return y, *torch.autograd.grad(y, [x, weight], grad)

    found = run(1)
    exacts = expected, *torch.autograd.grad(expected, wide, grad.double())
    for pair in zip(found, exacts, strict=True):
        assert_close_as_a_whole(*pair)
    assert_close_in_each_window(found[0], exacts[0], x, weight, [left, left, top, top])
    turned, padding = weight.transpose(0, 1), [2 - left, 2 - left, 2 - top, 2 - top]
    assert_close_in_each_window(found[1], exacts[1], grad, turned, padding)
    assert sized_strides(found[0]) == sized_strides(eagers)
    with profiled() as profile:
        again = run(rng.choice([2, 3, 8, 64]))
    by_pytorch = "aten::convolution_backward" in profile.operators
    assert_equal(again[:1] if by_pytorch else again, found[:1] if by_pytorch else found)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("shape", [(1, 64, 37, 70), (6, 150, 9, 11), (10, 24, 20, 20)], ids=str)
def test_a_chain_whose_residual_is_the_input(lay_out, shape, threads):
    x = lay_out(torch.randn(shape)).requires_grad_()
    weight, bias = (t.requires_grad_() for t in (weight_of(*[shape[1]] * 2), torch.randn(shape[1])))
    with thread_count(threads):
        y = ours(x, weight, bias, post_ops=[steps.add(x), steps.elu()])
        with torch.no_grad():
            unrecorded = ours(x, weight, bias, post_ops=[steps.add(x), steps.elu()])
    expected, grad = F.elu(exact(x, weight, bias) + x), torch.randn_like(y)
    found, exacts = (torch.autograd.grad(z, [x, weight, bias], grad) for z in (y, expected))
    for pair in zip([y, unrecorded, *found], [expected, expected, *exacts], strict=True):
        assert_close_as_a_whole(*pair)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_rounded_once(lay_out, dtype):
    tensors = lay_out(torch.randn(2, 20, 9, 11)), lay_out(weight_of()), torch.randn(24)
    tensors = [tensor.to(dtype).requires_grad_() for tensor in tensors]
    y, expected = ours(*tensors, post_ops=[steps.mul(2)]), exact(*tensors) * 2
    grad = torch.randn_like(y)
    found, exacts = (torch.autograd.grad(z, tensors, grad) for z in (y, expected))
    for tensor, wide in zip([y, *found], [expected.to(dtype), *exacts], strict=True):
        torch.testing.assert_close(tensor, wide, rtol=torch.finfo(dtype).eps, atol=1e-4)


def test_ordinary_images_need_no_direct_tile(lay_out):
    x, weight = lay_out(torch.randn(2, 20, 13, 17).relu()), weight_of().requires_grad_()
    with profiled() as profile:
        y, tiles, direct = tiles_in(lambda: tp.conv2d(x, weight, padding=1))
        y.backward(torch.randn_like(y))
    assert (tiles, direct) == (2 * 4 * 5, 0)
    assert not any("conv" in name for name in profile.operators)


def test_an_image_whose_every_tile_is_uneven(lay_out):
    x, weight = torch.randn(2, 75, 22, 69), weight_of(70, 75)
    x[:, :, ::4, ::4] *= 1e4
    y, tiles, direct = tiles_in(lambda: ours(lay_out(x), weight, padding=0))
    assert direct == tiles
    assert_close_in_each_window(y, exact(x, weight, padding=0), x, weight, [0] * 4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e8])
def test_one_pixel_reaches_nine_outputs(lay_out, value):
    x, weight = torch.randn(2, 20, 13, 17), weight_of().requires_grad_()
    x[1, 3, 4, 7] = value
    y, expected = ours(lay_out(x), weight), exact(x, weight)
    assert_close_in_each_window(y, expected, x, weight, [1] * 4)
    assert (~(y.abs() < 1e3)).sum() == 9 * len(weight)
    # The weight's gradient is right even if that pixel's own outputs get none.
    grad = torch.randn_like(y)
    grad[1, :, 3:6, 6:9] = 0
    (found,), (expected,) = (torch.autograd.grad(z, weight, grad) for z in (y, expected))
    assert_equal(found.isnan(), expected.isnan())
    assert_close_as_a_whole(found.nan_to_num(), expected.nan_to_num())


def test_a_window_of_zeros_gives_exactly_the_bias(lay_out):
    x, bias = torch.randn(1, 20, 12, 18), torch.randn(24)
    x[..., 7:] = 0
    y, _, direct = tiles_in(lambda: ours(lay_out(x), weight_of(), bias))
    assert direct == 0
    assert_equal(y[..., 8:], bias[:, None, None].expand_as(y[..., 8:]))


@pytest.mark.parametrize(("pixels", "weights"), [(1e37, 1e-28), (1e-35, 1e4), (1e23, 1e4)])
def test_extreme_sizes(lay_out, pixels, weights):
    x, weight = lay_out(torch.randn(1, 20, 9, 9) * pixels), weight_of() * weights
    assert_close_as_a_whole(ours(x, weight), exact(x, weight))


def test_a_gradient_at_one_pixel_reaches_nine(lay_out):
    x = lay_out(torch.randn(1, 20, 12, 12)).requires_grad_()
    ours(x, weight_of())[..., 4, 7].sum().backward()
    assert x.grad.ne(0).any(1).sum() == 9


def with_a_row_of_zeros():
    return weight_of() * torch.tensor([[1], [1], [0]])


def with_a_sparse_filter():
    weight = weight_of()
    weight[5, 1:] = 0
    return weight


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(24, 20, 3, 3),
        with_a_row_of_zeros,
        with_a_sparse_filter,
        lambda: weight_of().index_fill_(0, torch.tensor(23), torch.inf),
        lambda: weight_of().index_fill_(1, torch.tensor(19), torch.nan),
        lambda: weight_of() * 1e-36,
        lambda: weight_of() * 1e30,
    ],
    ids=["whole", "causal", "sparse", "infinite", "nan", "tiny", "huge"],
)
def test_weights_that_get_pytorchs_bits(lay_out, make):
    x, weight = lay_out(torch.randint(2, (2, 20, 9, 9)).float()), lay_out(make())
    assert_equal(tp.conv2d(x, weight, padding=1), F.conv2d(x, weight, padding=1))


def test_other_images_change_no_bit(lay_out):
    x, weight = lay_out(torch.randn(3, 20, 9, 9)), weight_of()
    first = ours(x, weight)[1]
    x[0, 0, 0, 0], x[2, :, :5] = torch.nan, 0
    assert_equal(ours(x, weight)[1], first)


def test_a_write_through_data_is_seen():
    x, weight = torch.randn(1, 20, 9, 9), weight_of()
    ours(x, weight)
    weight.data[3] *= -2
    assert_close_as_a_whole(ours(x, weight), exact(x, weight))


def test_scratch_does_not_grow_with_the_batch():
    def beyond_the_tensors(images):
        x, weight = torch.randn(images, 32, 24, 24, requires_grad=True), weight_of(32, 32)
        grad, tensors = torch.randn_like(x), [x, weight.requires_grad_()]
        return peak_bytes(lambda: torch.autograd.grad(ours(*tensors), tensors, grad)) - 2 * x.nbytes

    assert beyond_the_tensors(40) <= beyond_the_tensors(4)


@pytest.mark.parametrize("frozen", ["input", "weight", "neither"])
def test_double_backward(frozen):
    x, weight = torch.randn(2, 20, 6, 6), weight_of()
    named = {"input": x, "weight": weight}
    wanted = [tensor.requires_grad_() for name, tensor in named.items() if name != frozen]

    def penalty_gradients(y):
        grads = torch.autograd.grad(y.square().sum(), wanted, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), wanted)

    found, expected = map(penalty_gradients, (ours(x, weight), exact(x, weight)))
    for pair in zip(found, expected, strict=True):
        assert_close_as_a_whole(*pair)


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_the_backend_takes_a_residual_block(lay_out, training):
    nn = torch.nn
    layers = [nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU()]
    model = nn.Sequential(*layers, nn.Conv2d(32, 32, 3, padding=1, bias=False)).train(training)
    x = lay_out(torch.randn(4, 32, 18, 18)).requires_grad_(training)

    def block(x):
        return F.silu(model(x) + x)

    def results(function):
        with torch.set_grad_enabled(training):
            y = function(x)
        wanted = [x, model[0].weight, model[3].weight]
        return [y, *(torch.autograd.grad(y.square().sum(), wanted) if training else ())]

    for products in (True, False):
        compiled = through_backend(block, options={"products": products})
        found, tiles, _ = tiles_in(lambda compiled=compiled: results(compiled))
        assert tiles == products * (4 if training else 2) * 4 * 5 * 5
        for pair in zip(found, results(block), strict=True):
            assert_close_as_a_whole(*pair)


@pytest.mark.download
def test_photographs_through_a_pretrained_network():
    from sklearn.datasets import load_sample_images
    from transformers import AutoModelForImageClassification

    photos = torch.stack([torch.tensor(photo) for photo in load_sample_images().images])
    images = (F.interpolate(photos.permute(0, 3, 1, 2) / 255, 224, mode="area") - 0.45) / 0.225
    model, seen = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train(), []

    def note(layer, inputs, y):
        y.register_hook(lambda grad: seen.append((inputs[0].detach(), layer.weight, grad)))

    for layer in model.modules():
        if getattr(layer, "kernel_size", None) == (3, 3) and layer.stride == (1, 1):
            layer.register_forward_hook(note)
    model(images, labels=torch.tensor([698, 985])).loss.backward()
    before = _C.tile_counts()
    for x, weight, grad in seen:
        wanted = [x.requires_grad_(), weight]
        found, exacts = (
            [y, *torch.autograd.grad(y, wanted, grad)] for y in (ours(*wanted), exact(*wanted))
        )
        for pair in zip(found, exacts, strict=True):
            assert_close_as_a_whole(*pair)
        assert_close_in_each_window(found[0], exacts[0], x, weight, [1] * 4)
        assert_close_in_each_window(found[1], exacts[1], grad, weight.transpose(0, 1), [1] * 4)
    tiles, direct = (new - old for new, old in zip(_C.tile_counts(), before, strict=True))
    assert len(seen) == 13 and direct < tiles / 10
