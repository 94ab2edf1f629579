"""`tp.linear_cross_entropy`: its arguments, its memory, and the rest of PyTorch around it."""

import gc
import random
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, bare_signature, freshly_compiled, our_nodes, peak_bytes, randn
from support.losses import LinearCase
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_postops as tp
from torch_postops import arm, steps

CAP = [steps.div(3), steps.tanh(), steps.mul(3)]


def tensors(device="cpu", dtype=torch.float64, rows=(2, 3), classes=5, features=4):
    shapes = (*rows, features), (classes, features), (classes,), ()
    leaves = [randn(*shape, device=device, dtype=dtype, grad=True) for shape in shapes]
    target = torch.randint(classes, rows).to(device)
    target.view(-1)[1] = -100
    return leaves, target


def fused(x, weight, bias, scale, target, /, **options):
    chain = [*CAP, steps.mul(scale)]
    return tp.linear_cross_entropy(x, weight, target, linear_bias=bias, post_ops=chain, **options)


def plain(x, weight, bias, scale, target, /, **options):
    logits = (F.linear(x, weight, bias) / 3).tanh() * 3 * scale
    loss = F.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)
    return loss.view_as(target) if loss.dim() else loss


def with_gradients(function, leaves, target, **options):
    loss = function(*leaves, target, **options)
    return loss, torch.autograd.grad(loss.square().sum(), leaves)


each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def test_signature():
    assert bare_signature(tp.linear_cross_entropy) == (
        "(input, linear_weight, target, *, linear_bias=None, weight=None, reduction='mean', "
        "ignore_index=-100, label_smoothing=0.0, post_ops=())"
    )


def freed(*shape):
    tensor = torch.ones(shape)
    tensor.untyped_storage().resize_(0)
    return tensor


BAD = [
    ({"input": [1.0]}, TypeError, "input must be a tensor, got list"),
    ({"input": torch.ones(3, 4).long()}, TypeError, "input must be float64, float32"),
    ({"input": torch.ones(())}, ValueError, "input must have shape (..., features)"),
    ({"input": torch.ones(3, 4).to_sparse()}, TypeError, "input must be a dense tensor"),
    ({"linear_weight": torch.ones(5, 3)}, ValueError, "linear_weight must have shape (5, 4)"),
    ({"linear_weight": torch.ones(4)}, ValueError, "must have shape (classes, features)"),
    ({"linear_weight": torch.ones(0, 4)}, ValueError, "with one class or more"),
    ({"linear_weight": torch.ones(5, 4).double()}, TypeError, "must have the input's dtype"),
    ({"linear_weight": torch.ones(5, 4, device="meta")}, ValueError, "on the input's device"),
    ({"linear_bias": torch.ones(4)}, ValueError, "linear_bias must have shape (5,)"),
    ({"linear_bias": 1.0}, TypeError, "linear_bias must be a tensor or None"),
    ({"target": torch.ones(3, 5)}, TypeError, "target must be int64, with class indices"),
    ({"target": torch.ones(4).long()}, ValueError, "target must have shape (3,)"),
    ({"weight": torch.ones(4)}, ValueError, "weight must have shape (5,)"),
    ({"weight": torch.ones(5, requires_grad=True)}, ValueError, "weight has no gradient"),
    ({"reduction": "avg"}, ValueError, "reduction must be 'none', 'mean' or 'sum'"),
    ({"ignore_index": 1.5}, TypeError, "ignore_index must be an integer"),
    ({"ignore_index": 2**63}, ValueError, "ignore_index must fit 64 bits"),
    ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1"),
    ({"label_smoothing": "0"}, TypeError, "label_smoothing must be a real number"),
    ({"post_ops": [steps.relu(), steps.dropout(0.0)]}, ValueError, "step 1 (dropout): a step on"),
    ({"post_ops": [steps.fake_quantize(0.1, 0, -8, 7)]}, ValueError, "cannot be random or quant"),
    ({"post_ops": [steps.quantize(0.1, 0)]}, ValueError, "cannot be random or quantise"),
    ({"post_ops": [steps.add(torch.ones(3, 1))]}, ValueError, "one for each of the 5 classes"),
    ({"post_ops": [steps.add(torch.ones(3), dim=0)]}, ValueError, "one for each of the 5 classes"),
    ({"post_ops": [steps.add(torch.ones(4))]}, ValueError, "step 0 (add): the operand must"),
    ({"post_ops": [steps.add("1")]}, TypeError, "step 0 (add): other must be"),
    ({"post_ops": steps.relu()}, TypeError, "post_ops must be a sequence"),
]


@pytest.mark.parametrize(("bad", "error", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_arguments(bad, error, message):
    good = {"input": torch.ones(3, 4), "linear_weight": torch.ones(5, 4)}
    with pytest.raises(error, match=f"^linear_cross_entropy: .*{re.escape(message)}"):
        tp.linear_cross_entropy(**good | {"target": torch.ones(3).long()} | bad)


def test_freed_storage_is_refused():
    with pytest.raises(ValueError, match="bytes of storage, got 0"):
        tp.linear_cross_entropy(torch.ones(3, 4), freed(5, 4), torch.ones(3).long())


def test_uint8_targets_and_arm_post_ops(device):
    (x, weight, *_), target = tensors(device)
    target = target.clamp_min(0)
    chain = [arm.PostOpAct(arm.ActivationLayerInfo(arm.ActivationFunction.LOGISTIC))]
    loss = tp.linear_cross_entropy(x, weight, target.to(torch.uint8), post_ops=chain)
    torch.testing.assert_close(loss, F.cross_entropy(F.linear(x, weight).sigmoid().mT, target))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast(device, dtype, backward_inside):
    leaves, target = tensors(device, torch.float32)
    x, weight, bias, scale = leaves
    with torch.autocast(device.type, dtype):
        loss, logits = fused(*leaves, target), F.linear(x, weight, bias).float()
    with torch.autocast(device.type, dtype, enabled=backward_inside):
        grads = torch.autograd.grad(loss, leaves)
    expected = F.cross_entropy(((logits / 3).tanh() * 3 * scale).mT, target)
    torch.testing.assert_close(loss, expected)
    tolerance = 2 * torch.finfo(dtype).eps
    expected_grads = torch.autograd.grad(expected, leaves)
    torch.testing.assert_close(grads, expected_grads, rtol=tolerance, atol=tolerance / 4)


@each_reduction
def test_any_order_of_derivative(device, reduction):
    leaves, target = tensors(device)
    options = {"reduction": reduction, "label_smoothing": 0.1, "weight": leaves[2].detach().exp()}

    def loss(*leaves):
        return fused(*leaves, target, **options)

    def gradient(*leaves):
        return torch.autograd.grad(loss(*leaves).sum(), leaves, create_graph=True)

    assert gradcheck(loss, leaves, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(loss, leaves, fast_mode=True)
    assert gradgradcheck(gradient, leaves, fast_mode=True)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_tied_weight(device, create_graph):
    (_, weight, bias, scale), target = tensors(device)
    losses = [f(weight[target.clamp_min(0)], weight, bias, scale, target) for f in (fused, plain)]
    grads = (torch.autograd.grad(loss, weight, create_graph=create_graph) for loss in losses)
    torch.testing.assert_close(*grads)


@each_reduction
def test_a_retained_graph_gives_its_gradients_again(device, reduction):
    leaves, target = tensors(device)
    loss = fused(*leaves, target, reduction=reduction).sum()
    expected = torch.autograd.grad(plain(*leaves, target, reduction=reduction).sum(), leaves)
    for factor, retains in [(1, True), (3, True), (2, False)]:
        grads = torch.autograd.grad(loss * factor, leaves, retain_graph=retains)
        torch.testing.assert_close([grad.div_(factor) for grad in grads], list(expected))
        grads[0].zero_()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@each_reduction
def test_writes_that_eager_allows_change_nothing(device, reduction):
    (x, weight, bias, scale), target = tensors(device)
    expected = with_gradients(plain, [x, weight, bias, scale], target, reduction=reduction)[1]
    loss = fused(x, weight, bias, scale, target, reduction=reduction)
    with torch.no_grad():
        bias.add_(torch.arange(5, device=device))
    scale.data.mul_(2)
    weight.data = weight.data + 1
    grads = torch.autograd.grad(loss.square().sum(), [x, weight, bias, scale])
    torch.testing.assert_close(grads, expected)


def test_peak_is_a_quarter_of_the_logits_and_does_not_grow():
    classes, features, rows = 12_000, 16, 1536
    weight = torch.randn(classes, features, requires_grad=True)

    def beyond_gradients(rows, trains=True, frozen=False):
        x, target = torch.randn(rows, features, requires_grad=True), torch.randint(9, (rows,))

        def step():
            with torch.set_grad_enabled(trains):
                loss = tp.linear_cross_entropy(x, weight.detach() if frozen else weight, target)
            if trains:
                torch.autograd.grad(loss, [x] if frozen else [x, weight])

        return peak_bytes(step) - trains * (x.nbytes + (not frozen) * weight.nbytes)

    quarter = rows * classes
    assert max(beyond_gradients(rows), beyond_gradients(4 * rows)) <= quarter
    assert beyond_gradients(rows, frozen=True) < beyond_gradients(rows) + weight.nbytes / 4
    assert beyond_gradients(rows, trains=False) <= quarter / 4


def test_nothing_outlives_the_loss():
    (x, *rest), target = tensors()
    gc.disable()
    try:
        hidden = x * 2
        storage = weakref.ref(hidden.untyped_storage())
        loss = fused(hidden, *rest, target)
        del hidden, loss
        assert storage() is None
    finally:
        gc.enable()


@each_reduction
@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective", "offloaded"])
def test_checkpoints_and_hooks(device, kind, reduction):
    leaves, target = tensors(device)

    def loss_of(*leaves):
        return fused(*leaves, target, reduction=reduction)

    if kind == "offloaded":
        with torch.autograd.graph.save_on_cpu():
            loss = loss_of(*leaves)
    elif kind == "selective":
        keep = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        context = lambda: create_selective_checkpoint_contexts(keep)  # noqa: E731
        loss = checkpoint(loss_of, *leaves, use_reentrant=False, context_fn=context)
    else:
        loss = checkpoint(loss_of, *leaves, use_reentrant=kind == "reentrant")
    loss.square().sum().backward()
    expected = with_gradients(plain, leaves, target, reduction=reduction)
    torch.testing.assert_close((loss, tuple(leaf.grad for leaf in leaves)), expected)


def test_inference_mode_and_its_tensors(device):
    (x, *rest), target = tensors(device)
    with torch.inference_mode():
        frozen, labels = x.clone(), target.clone()
        torch.testing.assert_close(fused(x, *rest, target), plain(x, *rest, target))
    found = with_gradients(lambda *rest: fused(frozen, *rest), rest, labels)
    torch.testing.assert_close(found, with_gradients(lambda *rest: plain(x, *rest), rest, target))


def test_torch_func_and_forward_ad(device):
    (x, *rest), target = tensors(device)

    def transformed(function):
        per_sample = torch.vmap(torch.func.grad(function, 1), (0, None, None, None, 0))
        with forward_ad.dual_level():
            dual = function(forward_ad.make_dual(x.detach(), torch.ones_like(x)), *rest, target)
            return per_sample(x, *rest, target), forward_ad.unpack_dual(dual).tangent

    torch.testing.assert_close(transformed(fused), transformed(plain))


def test_meta_tensors():
    leaves, target = tensors("meta")
    loss, grads = with_gradients(fused, leaves, target, reduction="none")
    assert [t.shape for t in (loss, *grads)] == [t.shape for t in (target, *leaves)]


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "compiler", [pytest.param("inductor", marks=pytest.mark.spawns), "aot_eager", "postops"]
)
def test_compilers(device, compiler, reduction):
    compiled = freshly_compiled(fused, compiler, dynamic=True)
    for rows in [(2, 3), (6, 7)]:
        arguments = tensors(device, rows=rows)
        results = (with_gradients(f, *arguments, reduction=reduction) for f in (compiled, plain))
        torch.testing.assert_close(*results)


@pytest.mark.slow
def test_a_compiled_graph_never_holds_the_logits():
    leaves, target = tensors(dtype=torch.float32, rows=(2000,), classes=8000)
    compiled = freshly_compiled(fused)
    with_gradients(compiled, leaves, target)
    assert peak_bytes(lambda: with_gradients(compiled, leaves, target)) < 2000 * 8000 * 4 / 3


@pytest.mark.slow
def test_compiled_autograd(device):
    leaves, target = tensors(device)
    loss = fused(*leaves, target)
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.square().backward()
    expected = with_gradients(plain, leaves, target)[1]
    torch.testing.assert_close(tuple(leaf.grad for leaf in leaves), expected)


class Head(torch.nn.Module):
    def forward(self, x, weight, bias, scale, target):
        return fused(x, weight, bias, scale, target)


@pytest.mark.slow
def test_export_and_symbolic_tracing():
    leaves, target = tensors()
    program = torch.export.export(Head(), (*leaves, target))
    assert [node.target.__name__ for node in our_nodes(program)] == ["linear_cross_entropy.default"]
    decomposed = program.run_decompositions()
    assert not our_nodes(decomposed)
    expected = with_gradients(plain, leaves, target)
    for module in (program.module(), decomposed.module(), torch.fx.symbolic_trace(Head())):
        torch.testing.assert_close(with_gradients(module, leaves, target), expected)


def test_arguments_are_left_as_they_were(device):
    case = LinearCase(random.Random(1), device, torch.float32, (9,), 20, 4)
    arguments = [t for t in (*case.tensors, case.target, case.upstream) if t is not None]
    before = [t.clone() for t in arguments]
    case.results(case.fused)
    assert_equal(arguments, before)


def test_it_never_synchronises(cuda):
    leaves, target = tensors(cuda, torch.bfloat16, rows=(3000,), classes=20_000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss, _ = with_gradients(fused, leaves, target, label_smoothing=0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
