"""Our attention kernel, against its definition in float64."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, kept_bytes, peak_bytes, sized_strides, thread_count
from support.profiling import profiled
from torch.utils.checkpoint import checkpoint

import torch_postops as tp
from torch_postops import steps

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("own_products_everywhere")]

CAP = [steps.div(5), steps.tanh(), steps.mul(5)], lambda s: (s / 5).tanh() * 5


def exact(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, chain=None, **_):
    k, v = (x.double().repeat_interleave(q.size(-3) // x.size(-3), -3) for x in (k, v))
    scores = q.double() @ k.mT * (q.size(-1) ** -0.5 if scale is None else scale)
    scores = chain(scores) if chain else scores
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = scores + attn_mask
    is_hidden = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_hidden, 0).softmax(-1) * ~is_hidden
    return F.dropout(weights, dropout_p) @ v


def ours(*args, chain=None, **kwargs):
    with profiled() as profile:
        y = tp.scaled_dot_product_attention(*args, **kwargs)
    assert "attention" in profile.our_operators
    return y


def observed(function, tensors, **options):
    """The result, the gradients, and the next random number."""
    torch.manual_seed(3)
    torch.rand(5)
    y, after = function(*tensors, **options), torch.rand(1)
    wanted = [t for t in tensors if t is not None and t.requires_grad]
    grad = torch.randn(y.shape).bfloat16().to(y.dtype)
    return [y, *(torch.autograd.grad(y, wanted, grad) if wanted else ()), after]


def check(tensors, error=None, **options):
    found, expected = (observed(function, tensors, **options) for function in (ours, exact))
    assert_equal(found[-1], expected[-1])
    error = error or (2e-6 if found[0].dtype == torch.float32 else torch.finfo(found[0].dtype).eps)
    for tensor, wide in zip(found, expected, strict=True):
        # Where the terms of a gradient cancel, its error follows the size of those terms.
        assert (tensor - wide).norm() <= error * max(wide.norm(), wide.numel() ** 0.5 / 8)
    return found


def qkv(queries=70, keys=100, heads=2, key_heads=2, width=32, value_width=32, batch=2):
    shapes = (heads, queries, width), (key_heads, keys, width), (key_heads, keys, value_width)
    return [torch.randn(batch, *shape, requires_grad=True) for shape in shapes]


def random_mask(rng, q, keys):
    shape = [size if rng.random() < 0.6 else 1 for size in q.shape[:-1]]
    shape = [*shape[rng.choice([0, 0, -1]) :], keys]
    allowed = torch.rand(shape) < rng.choice([0.3, 0.9, 1])
    allowed[..., : rng.choice([0, 0, keys // 2])] = False
    if rng.random() < 0.4:
        return allowed
    mask = torch.randn(shape).masked_fill(~allowed, -torch.inf).to(q.dtype)
    return mask.requires_grad_(rng.random() < 0.5)


def random_call(rng):
    key_heads, width = rng.choice([1, 2, 3]), rng.choice([3, 16, 40, 64, 80])
    # With one visible key, a gradient is exactly 0, and ours is rounding noise as PyTorch's is.
    lengths = [rng.choice([17, 64, 97, 130, 200]) for _ in "qk"]
    tensors = qkv(
        *lengths,
        key_heads * rng.choice([1, 1, 3]),
        key_heads,
        width,
        rng.choice([width, width, 24]),
        rng.choice([1, 2]),
    )
    dtype, has_batch = (
        rng.choice([torch.float32] * 3 + [torch.bfloat16, torch.float16]),
        rng.random() < 0.85,
    )
    for i, tensor in enumerate(tensors):
        dims = rng.choice([(0, 0), (1, 2), (1, 2), (2, 3)])
        tensor = tensor.detach().to(dtype).transpose(*dims).contiguous().transpose(*dims)
        tensors[i] = (tensor if has_batch else tensor[0]).requires_grad_(rng.random() < 0.85)
    masking = rng.choice(["none", "causal", "mask", "mask"])
    mask = random_mask(rng, tensors[0], lengths[1]) if masking == "mask" else None
    by_head = torch.rand(tensors[0].size(-3), 1, 1) + 0.5
    scaled = [steps.mul(by_head), steps.leaky_relu(0.5)], lambda s: F.leaky_relu(s * by_head, 0.5)
    post_ops, chain = rng.choice([([], None), ([], None), CAP, scaled])
    return [*tensors, mask], {
        "dropout_p": rng.choice([0.0, 0.0, 0.1, 0.6]),
        "is_causal": masking == "causal",
        "scale": rng.choice([None, None, -0.2]),
        "enable_gqa": True,
        "post_ops": post_ops,
        "chain": chain,
    }


def test_random_calls(backend, rng):
    if backend != "cpu":
        pytest.skip("these kernels are the CPU's")
    tensors, options = random_call(rng)
    with thread_count(1):
        found = check(tensors, **options)
    with thread_count(rng.choice([2, 3, 16])):
        assert_equal(observed(ours, tensors, **options), found)
    if not options.pop("post_ops") and not options.pop("chain"):
        eagers = F.scaled_dot_product_attention(*tensors, **options)
        assert sized_strides(found[0]) == sized_strides(eagers)


def test_a_seed_gives_pytorchs_masks():
    options = {"dropout_p": 0.3, "is_causal": True}
    tensors = qkv()
    found, expected = (
        observed(f, tensors, **options) for f in (ours, F.scaled_dot_product_attention)
    )
    torch.testing.assert_close(found, expected)


def test_a_row_that_is_wholly_masked_gives_zeros():
    mask = torch.ones(70, 100, dtype=torch.bool)
    mask[5] = False
    y, of_query, *_ = check([*qkv(), mask])
    assert not y[:, :, 5].any() and not of_query[:, :, 5].any()


def test_a_row_of_the_lowest_number_has_uniform_weights():
    mask = torch.full((200, 200), torch.finfo(torch.float32).min).triu(1)
    mask[5] = mask[0, 1]
    tensors = qkv(200, 200)
    y = check([*tensors, mask])[0]
    torch.testing.assert_close(y[:, :, 5], tensors[2].mean(2))


def test_scores_near_ten_thousand_are_as_accurate_as_pytorchs():
    tensors = [*qkv(), torch.full((70, 100), 1e4)]
    functions = ours, F.scaled_dot_product_attention, exact
    for found, eagers, expected in zip(*(observed(f, tensors) for f in functions), strict=True):
        assert (found - expected).norm() <= 1.5 * (eagers - expected).norm()


@pytest.mark.parametrize("place", range(3))
def test_a_nan_reaches_what_it_does_in_pytorch(place):
    tensors = [tensor.detach() for tensor in qkv()]
    tensors[place][1, 0, 69, 3] = torch.nan
    assert_equal(ours(*tensors).isnan(), exact(*tensors).isnan())


@pytest.mark.parametrize(("keys", "width"), [(4500, 128), (70000, 2)])
def test_keys_whose_gradients_a_thread_cannot_hold(keys, width):
    check(qkv(queries=20, keys=keys, heads=1, key_heads=1, width=width, value_width=width, batch=1))


@pytest.mark.parametrize("sharers", [(1, 1), (1, 4), (3, 1), (3, 4)])
def test_a_bias_has_one_gradient_however_threads_share_the_work(sharers):
    tensors = [*qkv(130, 200, heads=4, batch=3), torch.randn(*sharers, 130, 200).requires_grad_()]
    with thread_count(1):
        found = check(tensors, enable_gqa=True)
    for threads in 2, 3, 16:
        with thread_count(threads):
            assert_equal(observed(ours, tensors, enable_gqa=True), found)


def test_one_tensor_as_all_three_with_a_trained_bias_to_the_third_order():
    x, bias = qkv(20, 20)[0], torch.randn(1, 2, 20, 20, requires_grad=True)

    def third_derivatives(function):
        torch.manual_seed(0)
        total = function(x, x, x, bias, 0.2, post_ops=CAP[0], chain=CAP[1]).square().sum()
        for _ in range(2):
            grads = torch.autograd.grad(total, [x, bias], create_graph=True)
            total = sum(grad.square().sum() for grad in grads)
        return torch.autograd.grad(total, [x, bias])

    for found, expected in zip(third_derivatives(ours), third_derivatives(exact), strict=True):
        assert (found - expected).norm() <= 1e-4 * expected.norm()


def test_dropout_in_a_checkpoint():
    def block(*tensors):
        return torch.rand(1) * tp.scaled_dot_product_attention(
            *tensors, dropout_p=0.5
        ) + torch.rand(1)

    tensors = qkv()
    found = observed(lambda *tensors: checkpoint(block, *tensors, use_reentrant=False), tensors)
    assert_equal(found, observed(block, tensors))


def test_the_mask_and_the_result_may_be_written_where_pytorch_allows_it():
    def writing(function):
        def call(*tensors):
            mask = torch.rand(70, 100) < 0.5
            y = function(*tensors, mask, 0.2)
            mask.logical_not_()
            return y.mul_(2)

        return call

    tensors = qkv()
    found, expected = (
        observed(writing(f), tensors) for f in (ours, F.scaled_dot_product_attention)
    )
    torch.testing.assert_close(found, expected)


def test_a_hook_may_not_change_a_dtype():
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda t: t):
        y = ours(*qkv())
    with pytest.raises(ValueError, match="unpack hook"):
        y.sum().backward()


def test_memory_grows_linearly_without_dropout_and_by_bits_with_it():
    def step(tensors):
        return torch.autograd.grad(
            tp.scaled_dot_product_attention(*tensors, is_causal=True).sum(), tensors
        )

    short, long = (qkv(n, n, batch=1) for n in (256, 2048))
    assert peak_bytes(lambda: step(long)) <= 8.1 * peak_bytes(lambda: step(short))
    kept = kept_bytes(lambda: tp.scaled_dot_product_attention(*long, dropout_p=0.1))
    assert kept <= 2 * 2048**2 / 8 + 2.1 * long[0].nbytes
