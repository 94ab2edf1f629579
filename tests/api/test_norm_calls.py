"""The normalisations as functions: refusals, memory, and the rest of PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, channels_last, freshly_compiled, kept_bytes, randn
from support.formulas import Call
from support.norms import KINDS, Case
from torch.utils.checkpoint import checkpoint

import torch_postops as tp
from torch_postops import steps

each_kind = pytest.mark.parametrize("kind", KINDS)


def make_case(kind, device, chain=("silu",), shape=(4, 8, 8, 8)):
    x = randn(*shape, device=device, grad=True)
    weight, bias = (randn(8, device=device, grad=True) for _ in range(2))
    size = {"batch": None, "group": 2}.get(kind, [8])
    return Case(kind, x, size, weight, None if kind == "rms" else bias, [*map(Call, chain)])


def results(y, case):
    return y, *torch.autograd.grad(y.square().sum(), case.tensors())


def assert_like_unfused(y, case):
    expected = results(case.unfused(), case)
    torch.testing.assert_close(results(y, case), expected, rtol=1e-4, atol=1e-3)


X, ONES = torch.ones(2, 4, 5, 5), torch.ones(4)
BAD_CALLS = [
    ("batch_norm", (torch.ones(1, 4), None, None), {"training": True}),
    ("batch_norm", (X, None, None), {}),
    ("batch_norm", (X, ONES, None), {"training": True}),
    ("batch_norm", (X, ONES, ONES[:1]), {}),
    ("batch_norm", (X, ONES, ONES, ONES[:3]), {"training": True}),
    ("batch_norm", (X, ONES, ONES, ONES.double()), {}),
    ("batch_norm", (X.bfloat16(), ONES, ONES, ONES.bfloat16()), {"training": True}),
    ("batch_norm", (X, ONES, ONES), {"training": True, "eps": -1.0}),
    ("batch_norm", (X, ONES, ONES), {"training": True, "momentum": None}),
    ("batch_norm", (X, ONES.clone().requires_grad_(), ONES), {"training": True}),
    ("batch_norm", (X.long(), ONES, ONES), {"training": True}),
    ("batch_norm", (ONES, ONES, ONES), {}),
    ("group_norm", (X, 3), {}),
    ("group_norm", (X, 0), {}),
    ("group_norm", (X, 2.0), {}),
    ("group_norm", (X, 2, ONES[:2]), {}),
    ("layer_norm", (X, [4]), {}),
    ("layer_norm", (X, []), {}),
    ("layer_norm", (X, 5), {}),
    ("layer_norm", (X, [5], ONES), {}),
    ("layer_norm", (X, [5]), {"eps": "small"}),
    ("rms_norm", (X, [2, 2, 4, 5, 5]), {}),
    ("rms_norm", (X, [5], torch.ones(1, 5)), {}),
    ("rms_norm", ([1.0], [1]), {}),
]


@pytest.mark.parametrize(("name", "args", "kwargs"), BAD_CALLS)
def test_refusals_are_pytorchs(name, args, kwargs):
    with pytest.raises(Exception) as expected:
        getattr(F, name)(*args, **kwargs)
    with pytest.raises(expected.type) as found:
        getattr(tp, name)(*args, **kwargs, post_ops=[steps.relu()])
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("sliced", [False, True])
@pytest.mark.parametrize(
    ("operand", "error"), [(torch.ones(3), ValueError), ("x", TypeError)], ids=["shape", "type"]
)
def test_a_bad_chain_moves_no_statistics(device, training, trained, sliced, operand, error):
    x = randn(2, 4, 5, 10, device=device, grad=trained)[..., :: 1 + sliced]
    mean, variance = torch.zeros(4, device=device), torch.ones(4, device=device)
    chain = [steps.relu(), steps.add(operand.to(device) if error is ValueError else operand)]
    with pytest.raises(error, match=r"^batch_norm: step 1 \(add\): "):
        tp.batch_norm(x, mean, variance, training=training, post_ops=chain)
    assert (mean.tolist(), variance.tolist()) == ([0] * 4, [1] * 4)


@each_kind
@pytest.mark.parametrize("chain", [(), ("relu",), ("silu", "leaky_relu")])
def test_backward_keeps_nothing_between_the_input_and_the_result(kind, chain):
    case = make_case(kind, "cpu", chain, shape=(16, 8, 64, 8))
    if kind in ("layer", "rms"):
        case.size, case.weight, case.bias = [8, 64, 8], None, None
    assert kept_bytes(case.fused) < 1.1 * case.x.nbytes


def test_nor_after_pytorchs_own_normalisation():
    x = torch.randn(16, 8, 64, 16, requires_grad=True)
    case = Case("batch", x[..., ::2], chain=[Call("silu")])
    assert kept_bytes(case.fused) < 1.1 * case.x.nbytes
    assert_like_unfused(case.fused(), case)


def test_a_frozen_normalisation_keeps_no_input():
    skip = torch.randn(64, 512, requires_grad=True)
    chain = [steps.add(skip), steps.relu()]
    kept = kept_bytes(lambda: tp.layer_norm(torch.randn(64, 512), [512], post_ops=chain))
    assert kept < 1.1 * skip.nbytes


@each_kind
def test_a_write_to_the_input_is_noticed(device, kind):
    case = make_case(kind, device)
    y = case.fused()
    case.x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each_kind
def test_checkpoints_and_offloading(device, kind):
    case = make_case(kind, device, ("leaky_relu", "silu"))
    case.x = channels_last(case.x) if kind in ("batch", "group") else case.x
    assert_like_unfused(checkpoint(case.fused, use_reentrant=False), case)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        y = case.fused()
    assert_like_unfused(y, case)


@each_kind
def test_autocast(device, kind):
    case = make_case(kind, device)
    case.x = case.x.bfloat16()
    case.weight = case.weight.bfloat16() if kind == "rms" else case.weight
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(case.fused(), case.unfused(), rtol=0.03, atol=0.03)


@each_kind
@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "postops"])
def test_compiled(device, kind, compiler):
    case = make_case(kind, device)
    assert_like_unfused(freshly_compiled(case.fused, compiler)(), case)


@each_kind
@pytest.mark.slow
def test_export_trace_and_transforms(device, kind):
    case = make_case(kind, device)
    expected = case.unfused()

    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return Case(kind, x, case.size, weight, bias, case.chain).fused()

    bias, inputs = None if kind == "rms" else case.bias.detach(), (case.x, case.weight)
    torch.testing.assert_close(torch.export.export(Layer(), inputs).module()(*inputs), expected)
    torch.testing.assert_close(torch.fx.symbolic_trace(Layer())(*inputs), expected)
    found = torch.func.grad(lambda x: Layer()(x, case.weight).square().sum())(case.x)
    torch.testing.assert_close(found, results(expected, case)[1], rtol=1e-4, atol=1e-3)


@each_kind
def test_meta_empty_and_inference_tensors(kind):
    assert make_case(kind, "meta").fused().shape == (4, 8, 8, 8)
    assert make_case(kind, "cpu", shape=(0, 8, 8, 8)).fused().shape == (0, 8, 8, 8)
    case = make_case(kind, "cpu")
    expected = case.fused()
    with torch.inference_mode():
        case.x = case.x.clone()
        assert_equal(case.fused(), expected)
