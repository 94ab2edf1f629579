"""`tp.linear_log_probs`: its arguments, its memory, and the rest of PyTorch around it."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from support import bare_signature, freshly_compiled, our_nodes, peak_bytes, randn
from support.losses import plain_log_probs
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import torch_postops as tp
from torch_postops import steps


def tensors(device="cpu", dtype=torch.float64, rows=(2, 3), classes=5):
    shapes = (*rows, 4), (classes, 4), (classes,), ()
    target = torch.randint(classes, rows).to(device)
    target.view(-1)[1] = -100
    return [randn(*shape, device=device, dtype=dtype, grad=True) for shape in shapes], target


def fused(x, weight, bias, scale, target):
    chain = [steps.tanh(), steps.mul(scale)]
    return tp.linear_log_probs(x, weight, target, linear_bias=bias, post_ops=chain)


def plain(x, weight, bias, scale, target):
    return plain_log_probs(F.linear(x, weight, bias).tanh() * scale, target)


def with_gradients(function, leaves, target):
    fields = tuple(function(*leaves, target))
    return fields, torch.autograd.grad(sum(x.square().sum() for x in fields[:3]), leaves)


def test_signature_and_fields():
    assert bare_signature(tp.linear_log_probs) == (
        "(input, linear_weight, target, *, linear_bias=None, ignore_index=-100, post_ops=())"
    )
    leaves, target = tensors(dtype=torch.bfloat16)
    result = fused(*leaves, target)
    assert result._fields == ("log_probs", "logsumexp", "entropy", "argmax")
    assert [field.dtype for field in result] == [torch.float32] * 3 + [torch.int64]
    assert [field.requires_grad for field in result] == [True] * 3 + [False]
    assert [field[0, 1].item() for field in result] == [0, 0, 0, -1]


BAD = [
    ({"input": [1.0]}, TypeError, "input must be a tensor, got list"),
    ({"linear_weight": torch.ones(5, 3)}, ValueError, "linear_weight must have shape (5, 4)"),
    ({"linear_weight": torch.ones(5, 4).double()}, TypeError, "must have the input's dtype"),
    ({"target": torch.ones(4).long()}, ValueError, "target must have shape (3,)"),
    ({"ignore_index": 1.5}, TypeError, "ignore_index must be an integer"),
    ({"post_ops": [steps.dropout(0.0)]}, ValueError, "cannot be random or quantise"),
    ({"post_ops": [steps.add(torch.ones(3, 1))]}, ValueError, "one for each of the 5 classes"),
]


@pytest.mark.parametrize(("bad", "error", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_arguments(bad, error, message):
    good = {"input": torch.ones(3, 4), "linear_weight": torch.ones(5, 4)}
    with pytest.raises(error, match=f"^linear_log_probs: .*{re.escape(message)}"):
        tp.linear_log_probs(**good | {"target": torch.ones(3).long()} | bad)


def test_any_order_of_derivative(device):
    leaves, target = tensors(device)

    def fields(*leaves):
        return fused(*leaves, target)[:3]

    assert gradcheck(fields, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(fields, leaves, fast_mode=True)


def test_a_masked_class_has_finite_second_derivatives():
    (x, weight, bias, _), target = tensors()
    bias = bias.detach().index_fill(0, torch.tensor(4), -math.inf)
    result = tp.linear_log_probs(x, weight, target.clamp_max(3), linear_bias=bias)
    (grad,) = torch.autograd.grad(sum(result[:3]).sum(), x, create_graph=True)
    assert torch.autograd.grad(grad.square().sum(), weight)[0].isfinite().all()


def test_a_field_may_be_written_in_place():
    leaves, target = tensors()
    losses = [f(*leaves, target)[0].masked_fill_(target == 0, 1).sum() for f in (fused, plain)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, leaves) for loss in losses))


def test_autocast(device):
    (x, weight, *_), target = tensors(device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        found = with_gradients(tp.linear_log_probs, [x, weight], target)
        logits = F.linear(x, weight).float()
    expected = with_gradients(lambda *_: plain_log_probs(logits, target), [x, weight], target)
    torch.testing.assert_close(found[0], expected[0])
    for ours, eager in zip(found[1], expected[1], strict=True):
        assert (ours - eager).norm() <= torch.finfo(torch.bfloat16).eps * eager.norm()


def test_a_checkpoint_and_torch_func(device):
    leaves, target = tensors(device)
    found = with_gradients(lambda *x: checkpoint(fused, *x, use_reentrant=False), leaves, target)
    torch.testing.assert_close(found, with_gradients(plain, leaves, target))
    mapped = torch.vmap(fused, (0, None, None, None, 0))(*leaves, target)
    torch.testing.assert_close(tuple(mapped), plain(*leaves, target))


@pytest.mark.parametrize("compiler", [None, pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_it_never_holds_the_logits(compiler):
    leaves, target = tensors(dtype=torch.float32, rows=(2000,), classes=8000)
    function = freshly_compiled(fused, compiler) if compiler else fused
    with_gradients(function, leaves, target)
    assert peak_bytes(lambda: with_gradients(function, leaves, target)) < 2000 * 8000 * 4 / 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "compiler", [pytest.param("inductor", marks=pytest.mark.spawns), "aot_eager", "postops"]
)
def test_compilers(device, compiler):
    compiled = freshly_compiled(fused, compiler, dynamic=True)
    for rows in [(2, 3), (6, 7)]:
        arguments = tensors(device, rows=rows)
        torch.testing.assert_close(*(with_gradients(f, *arguments) for f in (compiled, plain)))


class Head(torch.nn.Module):
    def forward(self, x, weight, bias, scale, target):
        return tuple(fused(x, weight, bias, scale, target))


@pytest.mark.slow
def test_export_and_symbolic_tracing():
    leaves, target = tensors()
    program = torch.export.export(Head(), (*leaves, target))
    assert [node.target.__name__ for node in our_nodes(program)] == ["linear_log_probs.default"]
    decomposed = program.run_decompositions()
    assert not our_nodes(decomposed)
    expected = with_gradients(plain, leaves, target)
    for module in (program.module(), decomposed.module(), torch.fx.symbolic_trace(Head())):
        torch.testing.assert_close(with_gradients(module, leaves, target), expected)
