"""Autocast, inference mode, checkpoints, compiled autograd and saving hooks."""

import contextlib
import functools

import pytest
import torch
from support import assert_equal, each_dtype, forms, randn, upstream_for, with_gradients
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import torch_postops as tp
from torch_postops import steps

each_form = pytest.mark.parametrize("name", forms.FORMS)


def gradients_by_backward(y, module, inputs):
    """As `forms.trained`, for features that refuse `torch.autograd.grad`."""
    y.backward(upstream_for(y))
    return y, *(tensor.grad for tensor in (*inputs, *module.parameters()))


@each_form
def test_autocast(device, name):
    ours, theirs = forms.twins(name, device)
    inputs = forms.inputs(device, torch.bfloat16)
    # The float32 result, rounded once. PyTorch's own steps would each round or promote.
    expected = theirs(*(tensor.float() for tensor in inputs))
    with torch.autocast(device.type, torch.bfloat16):
        y = ours(*inputs)
    if not name.endswith("_out"):
        assert y.dtype == torch.bfloat16
    assert_close(y.bfloat16(), expected.bfloat16())


@pytest.mark.parametrize("name", ["masks", "masks_inplace", "PReLU", "FusedPostOps"])
def test_autocast_trains_float32_parameters_behind_a_product(device, name):
    inputs = forms.inputs(device)
    mixing = torch.eye(forms.CHANNELS, device=device).flip(0).requires_grad_()

    def train(module):
        with torch.autocast(device.type, torch.bfloat16):
            y = module(*(tensor @ mixing for tensor in inputs))
        return with_gradients(y.bfloat16(), [*inputs, mixing, *module.parameters()])

    assert_equal(*map(train, forms.twins(name, device)))


@each_dtype([torch.float32, torch.bfloat16])
@pytest.mark.parametrize("plain", [False, True], ids=["kernel", "plain"])
def test_autocast_changes_nothing(device, plain, dtype):
    x, bias = randn(4, 8, device=device, dtype=dtype), randn(8, device=device)

    def function(x):
        return tp.fused_postops(x, [steps.add(bias), steps.prelu(bias, dim=-1), steps.softplus()])

    function = torch.vmap(function) if plain else function
    with torch.autocast(device.type, torch.bfloat16):
        y = function(x)
    assert_equal(y, function(x))


@each_form
@pytest.mark.parametrize("made_inside", [False, True])
def test_inference_mode(device, name, made_inside):
    with torch.inference_mode(made_inside):
        ours, theirs = forms.twins(name, device)
        inputs = forms.inputs(device, grad=not made_inside)
    with torch.inference_mode():
        y = ours(*inputs)
        assert_close(y, theirs(*inputs))
    assert y.is_inference()
    assert not y.requires_grad


def selective(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return {"use_reentrant": False, "context_fn": contexts}


def keep_ours(context, op, *args, **kwargs):
    ours = op.namespace == "torch_postops" and not op._schema.is_mutable
    return CheckpointPolicy.MUST_SAVE if ours else CheckpointPolicy.PREFER_RECOMPUTE


aten = torch.ops.aten
CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "non_reentrant": {"use_reentrant": False},
    "keep_nothing": selective([]),
    "keep_products": selective([aten.mm.default, aten.addmm.default, aten.convolution.default]),
    "keep_ours": selective(keep_ours),
}


@each_form
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoint(device, name, kind):
    ours, theirs = forms.twins(name, device, torch.float64)
    inputs = forms.inputs(device, torch.float64)
    y = checkpoint(ours, *inputs, **CHECKPOINTS[kind])
    assert_close(gradients_by_backward(y, ours, inputs), forms.trained(theirs, inputs))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("mode_in", ["neither", "forward", "backward"])
def test_checkpoint_recomputes_on_the_same_path(device, reentrant, mode_in):
    def block(x, bias, skip):
        chain = [steps.add(bias, dim=1), steps.leaky_relu(0.2), steps.silu(), steps.mul(skip)]
        return tp.fused_postops(x * 2, chain)

    def mode(phase):
        return FlopCounterMode(display=False) if phase == mode_in else contextlib.nullcontext()

    inputs = [randn(*s, device=device, grad=True) for s in [(2, 3, 7, 7), (3,), (2, 3, 7, 7)]]
    expected = torch.autograd.grad(block(*inputs).sum(), inputs)
    with mode("forward"):
        loss = checkpoint(block, *inputs, use_reentrant=reentrant).sum()
    with mode("backward"):
        loss.backward()
    assert_equal([tensor.grad for tensor in inputs], expected)


@each_form
def test_gradient_penalty_through_a_checkpoint(device, name):
    inputs = forms.inputs(device, torch.float64)

    def penalty_gradients(module):
        y = checkpoint(module, *inputs, use_reentrant=False)
        (slope,) = torch.autograd.grad(y.square().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [*inputs, *module.parameters()])

    assert_close(*map(penalty_gradients, forms.twins(name, device, torch.float64)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smooth", "smooth_inplace", "linear", "FusedPostOps"])
def test_compiled_autograd(device, name):
    ours, theirs = forms.twins(name, device, torch.float64)
    torch.compiler.reset()
    graphs = []

    def compile_graph(graph):
        graphs.append(graph)
        return torch.compile(graph, backend="aot_eager")

    # The second batch runs the first one's graph, which must not hold on to its masks.
    for _ in range(2):
        inputs = forms.inputs(device, torch.float64)
        y = ours(*inputs)
        ours.zero_grad()
        with torch._dynamo.compiled_autograd._enable(compile_graph):
            found = gradients_by_backward(y, ours, inputs)
        assert_close(found, forms.trained(theirs, inputs))
    assert len(graphs) == 1


@each_form
def test_save_on_cpu(device, name):
    ours, theirs = forms.twins(name, device, torch.float64)
    inputs = forms.inputs(device, torch.float64)
    with save_on_cpu(pin_memory=device.type == "cuda"):
        found = forms.trained(ours, inputs)
    assert_close(found, forms.trained(theirs, inputs))


def to_list(tensor):
    return tensor.tolist(), tensor.dtype, tensor.device


def from_list(packed):
    values, dtype, device = packed
    return torch.tensor(values, dtype=dtype, device=device)


def with_gaps(packed):
    """The same values at an odd address, with other strides."""
    tensor = from_list(packed)
    return torch.stack([torch.ones_like(tensor), tensor], dim=-1)[..., 1]


@each_form
@pytest.mark.parametrize("unpack", [from_list, with_gaps])
def test_hooks_may_change_the_layout(device, name, unpack):
    ours, theirs = forms.twins(name, device, torch.float64)
    inputs = [
        tensor.contiguous(memory_format=torch.channels_last)
        for tensor in forms.inputs(device, torch.float64)
    ]
    with saved_tensors_hooks(to_list, unpack):
        found = forms.trained(ours, inputs)
    assert_close(found, forms.trained(theirs, inputs))


@each_form
def test_hooks_are_given_the_only_reference(device, name):
    ours, _ = forms.twins(name, device)
    inputs = forms.inputs(device)
    saved = []

    def pack(tensor):
        saved.append(StorageWeakRef(tensor.untyped_storage()))
        return to_list(tensor)

    with saved_tensors_hooks(pack, from_list):
        loss = ours(*inputs).sum()
    given = {StorageWeakRef(t.untyped_storage()) for t in (*inputs, *ours.state_dict().values())}
    assert saved
    assert loss.grad_fn is not None
    assert all(storage.expired() for storage in saved if storage not in given)
