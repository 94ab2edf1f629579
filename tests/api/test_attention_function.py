"""`tp.scaled_dot_product_attention` on any device, and what it refuses."""

import pytest
import torch
import torch.nn.functional as F
from support import randn, with_gradients
from torch.utils.flop_counter import FlopCounterMode

import torch_postops as tp
from torch_postops import steps


def qkv(device, dtype=torch.float32):
    return [randn(2, heads, 24, 16, device=device, dtype=dtype, grad=True) for heads in (4, 2, 2)]


def capped(q, k, v, cap):
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    scores = (q @ k.mT / 4 / cap).tanh() * cap
    hidden = torch.ones(24, 24, dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v


def capped_by_us(q, k, v, cap):
    chain = [steps.div(cap), steps.tanh(), steps.mul(cap)]
    return tp.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, post_ops=chain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_cap_for_each_head(device, dtype, is_trained):
    cap = torch.arange(1.0, 5, device=device, dtype=dtype).view(4, 1, 1).requires_grad_(is_trained)
    tensors = [*qkv(device, dtype), cap]
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    found, expected = (with_gradients(f(*tensors), wanted) for f in (capped_by_us, capped))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_without_a_chain_it_is_pytorchs_under_autocast(device):
    tensors = qkv(device)
    with torch.autocast(device.type, torch.bfloat16):
        found, expected = (
            m.scaled_dot_product_attention(*tensors, enable_gqa=True) for m in (tp, F)
        )
        assert capped_by_us(*tensors, 3).dtype == torch.bfloat16
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=1e-2)


@pytest.mark.slow
def test_it_compiles_and_transforms():
    q, k, v = qkv("cpu")
    compiled = torch.compile(capped_by_us, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(q, k, v, 3), capped(q, k, v, 3))
    found, expected = (
        torch.func.grad(lambda q, f=f: f(q, k, v, 3).sum())(q) for f in (capped_by_us, capped)
    )
    torch.testing.assert_close(found, expected)


def test_flops_are_counted():
    with FlopCounterMode(display=False) as counter:
        capped_by_us(*qkv("cpu"), 3)
    assert counter.get_total_flops() == 2 * 2 * (2 * 4 * 24 * 24 * 16)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (steps.add(torch.ones(24, 24)), r"\(add\): the operand must have one value.*\(4, 1, 1\)"),
        (steps.mul(torch.ones(2, 1, 1)), r"\(mul\): the operand must have one value"),
        (steps.dropout(0.1), r"\(dropout\): .* may not be random"),
        (steps.fake_quantize(0.1, 0, -128, 127), r"\(fake_quantize\): .* quantise"),
        (steps.hardtanh(1, -1), r"\(hardtanh\): min_val must not exceed"),
    ],
)
def test_unsuitable_steps(step, words):
    with pytest.raises(ValueError, match=rf"^scaled_dot_product_attention: step 1 {words}"):
        tp.scaled_dot_product_attention(*qkv("cpu"), enable_gqa=True, post_ops=[steps.tanh(), step])


@pytest.mark.parametrize("post_ops", [[], [steps.tanh()]])
@pytest.mark.parametrize(
    "change",
    [
        {"enable_gqa": False},
        {"key": torch.ones(2, 2, 24, 8)},
        {"value": torch.ones(2, 2, 24, 16).double()},
        {"attn_mask": torch.ones(24, 23)},
        {"attn_mask": torch.ones(24, 24).long()},
    ],
    ids=["heads", "width", "dtype", "mask's shape", "mask's dtype"],
)
def test_bad_tensors(change, post_ops):
    arguments = dict(zip(["query", "key", "value"], qkv("cpu"), strict=True), enable_gqa=True)
    with pytest.raises(RuntimeError):
        tp.scaled_dot_product_attention(**arguments | change, post_ops=post_ops)


@pytest.mark.parametrize("masking", ["none", "causal", "boolean", "floating"])
def test_a_call_that_is_pytorchs_has_second_derivatives(device, masking):
    x = randn(1, 2, 5, 8, device=device, dtype=torch.float64, grad=True)
    shared = randn(1, 1, 5, 8, device=device, dtype=torch.float64, grad=True)
    numbers = randn(5, 5, device=device, dtype=torch.float64)
    mask = {"boolean": numbers > 0, "floating": numbers}.get(masking)

    def attend(x, shared):
        options = {"is_causal": masking == "causal", "scale": 0.3, "enable_gqa": True}
        return tp.scaled_dot_product_attention(x, shared, shared, mask, **options)

    y = attend(x, shared).square().sum()
    first = torch.autograd.grad(y, [x, shared], retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(y, [x, shared], create_graph=True), first)
    assert torch.autograd.gradgradcheck(attend, [x, shared], fast_mode=True)


def test_a_gradient_penalty_on_few_tokens_under_autocast(device):
    x = randn(2, 2, 8, 16, device=device, grad=True)

    def penalty_gradient(function, x):
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            y = function(x, x, x)
        (gradient,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)[0]

    exact = penalty_gradient(lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, x.double())
    found = penalty_gradient(tp.scaled_dot_product_attention, x)
    assert (found - exact).norm() <= 4 * torch.finfo(torch.bfloat16).eps * exact.norm()
