"""`inplace=True` and `out=` under autograd: training, views and version counters."""

import pytest
import torch
from support import assert_equal, eager_residual, fused_residual, randn, residual, residual_inputs
from torch.utils import checkpoint

import torch_postops as tp
from torch_postops import steps

FUNCTIONS = {
    "relu": tp.relu,
    "leaky_relu": tp.leaky_relu,
    "fused_postops": lambda x, **how: tp.fused_postops(x, [steps.mul(2), steps.gelu()], **how),
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)

VIEWS = {
    "whole": lambda t: t,
    "rows": lambda t: t[1:],
    "strided": lambda t: t[..., ::2],
    "transposed": lambda t: t.mT,
    "reshaped": lambda t: t.view(4, 3, 2, 32),
}


@pytest.mark.kernel
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("frozen_input", [False, True], ids=["trained", "frozen"])
def test_in_place_training_through_a_view(device, view, frozen_input):
    leaf, _, grad, _ = residual_inputs(device, (4, 3, 8, 8), grad=not frozen_input)
    _, *operands = residual_inputs(device, view(leaf).shape, grad=True)
    wrt = operands if frozen_input else [leaf, *operands]

    fused, eager = leaf.clone(), leaf.clone()
    target = view(fused)
    assert tp.fused_postops(target, residual(*operands), inplace=True) is target
    view(eager).copy_(eager_residual(view(leaf), *operands))
    assert_equal(fused, eager)
    assert_equal(torch.autograd.grad(fused, wrt, grad), torch.autograd.grad(eager, wrt, grad))


@pytest.mark.kernel
@pytest.mark.parametrize(
    "alias", [lambda t: t, torch.t, lambda t: t[0]], ids=["itself", "transposed", "first_row"]
)
def test_in_place_training_with_an_operand_that_aliases_the_input(device, alias):
    leaf = randn(9, 9, device=device, grad=True)
    x = leaf.clone()
    tp.fused_postops(x, [steps.mul(alias(x)), steps.relu()], inplace=True)
    expected = torch.relu(leaf * alias(leaf))
    assert_equal(x, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaf) for y in (x, expected)))


def test_in_place_calls_can_follow_each_other(device):
    leaf = randn(50, device=device, grad=True)
    x = tp.leaky_relu(tp.leaky_relu(leaf.clone(), -2.0, inplace=True), 0.5, inplace=True)
    x.mul_(3).sum().backward()
    assert_equal(leaf.grad, torch.where(leaf > 0, 3.0, -6.0))


@each_function
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_in_place_bumps_the_version(device, function, training):
    x = randn(8, device=device, grad=training).clone()
    before = x._version
    assert function(x, inplace=True) is x
    assert x._version > before


@each_function
def test_out_bumps_its_own_version_only(device, function):
    x, out = randn(8, device=device), randn(8, device=device)
    before = x._version, out._version
    assert function(x, out=out) is out
    assert x._version == before[0]
    assert out._version > before[1]


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_reading_bumps_no_version(device, training):
    inputs = residual_inputs(device, grad=training)
    before = [t._version for t in inputs]
    fused_residual(*inputs)
    tp.fused_postops(inputs[0].clone(), residual(*inputs[1:]), inplace=True)
    assert [t._version for t in inputs] == before


@each_function
def test_overwriting_what_another_op_saved_raises_in_backward(device, function):
    y = randn(8, device=device, grad=True).exp()
    function(y.detach(), inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each_function
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_leaf_may_be_written_while_gradients_are_off(device, function, mode):
    x, out = (randn(8, device=device, grad=True) for _ in range(2))
    expected = function(x.detach())
    with mode():
        function(x, out=out)
        function(x, inplace=True)
    assert_equal([x, out], [expected, expected])
    assert x.is_leaf and out.is_leaf


@each_function
def test_inference_tensors_may_be_written_in_inference_mode(device, function):
    with torch.inference_mode():
        x = randn(8, device=device)
        expected = function(x)
        assert_equal(function(x, inplace=True), expected)


@pytest.mark.parametrize("grad", [False, True])
def test_in_place_on_a_lazily_negated_view(grad, device):
    base = torch.tensor([-2.0, 4.0], device=device, requires_grad=grad).clone()
    tp.leaky_relu(base._neg_view(), 0.5, inplace=True)
    assert base.tolist() == [-2, 2]


@pytest.mark.parametrize("padding", [0, 13], ids=["view", "split"])
def test_in_place_beside_an_operand_on_the_same_memory_but_not_storage(padding, device):
    memory = torch.tensor([1.0, 2.0, 3.0], device=device)
    x, twin = torch.from_dlpack(memory)[:], torch.from_dlpack(memory)
    weight = torch.full((3,), 2.0, device=device, requires_grad=True)
    chain = [steps.mul(weight), steps.mul(twin), *[steps.add(0)] * padding]
    tp.fused_postops(x, chain, inplace=True).sum().backward()
    assert weight.grad.tolist() == [1, 4, 9]


def test_in_place_under_vmap_trains_from_outside(device):
    x = torch.tensor([[-2.0, 3.0], [4.0, -1.0]], device=device, requires_grad=True)
    torch.vmap(lambda row: tp.leaky_relu(row * 1, 0.5, inplace=True))(x).sum().backward()
    assert x.grad.tolist() == [[0.5, 1], [1, 0.5]]


@pytest.mark.parametrize("recorded", [True, False])
def test_selective_checkpoint_notices_that_it_cached_a_write(recorded, device):
    def block(x):
        y = x * 2
        with torch.set_grad_enabled(recorded):
            tp.leaky_relu(y, 0.5, inplace=True)
        return y.square()

    def policy(_, op, *args, **kwargs):
        choices = checkpoint.CheckpointPolicy
        return choices.MUST_SAVE if op.namespace == "torch_postops" else choices.PREFER_RECOMPUTE

    y = checkpoint.checkpoint(
        block,
        randn(5, device=device, grad=True),
        use_reentrant=False,
        context_fn=lambda: checkpoint.create_selective_checkpoint_contexts(policy),
    )
    with pytest.raises(RuntimeError, match="mutated"):
        y.sum().backward()


@pytest.mark.kernel
@pytest.mark.parametrize("slope", [-2.0, 0.0])
def test_in_place_leaky_relu_trains_with_any_slope(device, slope):
    x = torch.tensor([-1.0, 1.0], device=device, requires_grad=True)
    tp.leaky_relu(x.clone(), slope, inplace=True).sum().backward()
    assert x.grad.tolist() == [slope, 1.0]
