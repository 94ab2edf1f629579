"""What is saved for backward, and what a call allocates."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, channels_last, each_dtype, each_layout, randn

import torch_postops as tp
from torch_postops import steps

SHAPE = (4, 24, 32, 64)
# For masks padded to whole tiles, and per-channel operands. One more mask bit would be 24 KiB.
SLACK = 2048


def run_and_list_saved(function):
    """The result, and the bytes of each storage that autograd keeps, by address."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        return function(), saved


def saved_bytes(function):
    return sum(run_and_list_saved(function)[1].values())


MASKED = {
    "linear": (0, lambda b, s: [steps.add(b, dim=1), steps.mul(2), steps.sub(s)]),
    "leaky_relu": (1, lambda b, s: [steps.leaky_relu(0.2)]),
    "abs": (2, lambda b, s: [steps.abs()]),
    "maximum": (2, lambda b, s: [steps.maximum(s.detach())]),
    "residual": (1, lambda b, s: [steps.add(b, dim=1), steps.leaky_relu(0.2), steps.add(s)]),
    "frozen_prelu": (1, lambda b, s: [steps.add(s), steps.prelu(b.detach())]),
    "stylegan": (
        2,
        lambda b, s: [steps.add(b, dim=1), steps.leaky_relu(), steps.mul(1.4), steps.clamp(-9, 9)],
    ),
}


@each_dtype([torch.float32, torch.bfloat16])
@each_layout
@pytest.mark.parametrize("name", MASKED)
def test_piecewise_linear_chain_saves_only_its_masks(device, name, layout, dtype):
    x, skip = (layout(randn(*SHAPE, device=device, dtype=dtype, grad=True)) for _ in range(2))
    bits, make_chain = MASKED[name]
    chain = make_chain(randn(SHAPE[1], device=device, grad=True), skip)
    masks = bits * x.numel() // 8
    assert masks <= saved_bytes(lambda: tp.fused_postops(x, chain)) <= masks + SLACK


@pytest.mark.parametrize("inplace", [False, True])
def test_leaky_relu_saves_one_bit_an_element(device, inplace):
    x = randn(*SHAPE, device=device, grad=True).clone()
    assert saved_bytes(lambda: tp.leaky_relu(x, -0.5, inplace)) <= x.nbytes // 32 + SLACK


@pytest.mark.parametrize("step", [steps.sigmoid, steps.tanh])
def test_only_the_output_is_saved_where_it_is_enough(device, step):
    x, bias = randn(*SHAPE, device=device, grad=True), randn(SHAPE[-1], device=device, grad=True)
    y, saved = run_and_list_saved(lambda: tp.fused_postops(x, [steps.add(bias), step()]))
    assert saved.pop(y.untyped_storage().data_ptr()) == y.nbytes
    assert sum(saved.values()) <= SLACK


# The fused chain and the eager formula, on an input, a last-dimension bias and two full operands.
AGAINST_EAGER = {
    "bias_gelu": (
        lambda b, s, t: [steps.add(b), steps.gelu()],
        lambda x, b, s, t: F.gelu(x + b),
    ),
    "swiglu": (
        lambda b, s, t: [steps.silu(), steps.mul(s)],
        lambda x, b, s, t: F.silu(x) * s,
    ),
    "adds_before": (
        lambda b, s, t: [steps.add(s), steps.add(t), steps.silu()],
        lambda x, b, s, t: F.silu(x + s + t),
    ),
    "adds_after": (
        lambda b, s, t: [steps.silu(), steps.add(s), steps.add(t)],
        lambda x, b, s, t: F.silu(x) + s + t,
    ),
    "adds_between": (
        lambda b, s, t: [steps.silu(), steps.add(s), steps.add(t), steps.gelu()],
        lambda x, b, s, t: F.gelu(F.silu(x) + s + t),
    ),
}


@each_dtype([torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", AGAINST_EAGER)
def test_no_more_is_saved_than_in_eager(device, name, dtype):
    shapes = [SHAPE, SHAPE[-1:], SHAPE, SHAPE]
    x, *operands = (randn(*shape, device=device, dtype=dtype, grad=True) for shape in shapes)
    make_chain, eager = AGAINST_EAGER[name]
    ours = saved_bytes(lambda: tp.fused_postops(x, make_chain(*operands)))
    assert ours <= saved_bytes(lambda: eager(x, *operands)) + SLACK


def test_a_frozen_scale_does_not_keep_the_input(device):
    x, scale = randn(*SHAPE, device=device, grad=True), randn(SHAPE[-1], device=device)
    assert saved_bytes(lambda: tp.fused_postops(x, [steps.mul(scale)])) == scale.nbytes


@pytest.mark.parametrize("changed", ["input", "operand", "output"])
def test_changing_a_saved_tensor_raises(device, changed):
    x, scale = randn(4, 8, device=device, grad=True).clone(), randn(8, device=device)
    chain = {"input": steps.gelu(), "operand": steps.mul(scale), "output": steps.sigmoid()}
    y = tp.fused_postops(x, [chain[changed]])
    {"input": x, "operand": scale, "output": y}[changed].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("step", [steps.leaky_relu, steps.gelu, steps.tanh])
def test_backward_frees_what_was_saved_unless_the_graph_is_retained(device, step):
    x = randn(4, 8, device=device, grad=True)
    loss = tp.fused_postops(x, [steps.add(1), step()]).sum()
    assert_equal(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.parametrize("step", [steps.leaky_relu, steps.gelu, steps.tanh])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("view", [lambda t: t, torch.t, lambda t: t[1:]], ids=["own", "t", "part"])
def test_dropping_the_result_frees_it_without_the_garbage_collector(device, step, inplace, view):
    x = randn(4, 8, device=device, grad=True)
    gc.disable()
    try:
        y = tp.fused_postops(view(x.clone()), [steps.add(1), step()], inplace)
        storage = weakref.ref(y.untyped_storage())
        del y
        assert storage() is None
    finally:
        gc.enable()


def test_saved_tensors_survive_being_moved_by_hooks(device):
    x, bias = randn(5, 24, 7, 7, device=device, grad=True), randn(24, device=device, grad=True)
    x = channels_last(x)
    chain = [steps.add(bias, dim=1), steps.leaky_relu(), steps.gelu(), steps.mul(bias, dim=1)]
    # Offloading hands back equal values, at another address and perhaps in another layout.
    hooks = (lambda t: t.detach().cpu().contiguous().clone()), (lambda t: t.to(device))
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        moved = tp.fused_postops(x, chain)
    kept = tp.fused_postops(x, chain)
    assert_equal(*(torch.autograd.grad(y.sum(), x) for y in (moved, kept)))


def test_an_unpack_hook_that_changes_the_masks_dtype_is_named(device):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
        y = tp.relu(randn(9, device=device, grad=True))
    with pytest.raises(ValueError, match="an unpack hook must restore the dtype"):
        y.sum().backward()


def allocated_bytes(function, device):
    if device.type == "cuda":
        before = torch.cuda.memory_stats(device)["allocated_bytes.all.allocated"]
        function()
        return torch.cuda.memory_stats(device)["allocated_bytes.all.allocated"] - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    return sum(max(event.nbytes(), 0) for event in profile.kineto_results.events())


def test_only_a_tensor_that_overlaps_out_is_copied(device):
    x, skip, out = randn(3, 256, 256, device=device)

    def copies(x, operand, out):
        chain = [steps.add(operand), steps.relu()]
        return allocated_bytes(lambda: tp.fused_postops(x, chain, out=out), device) // x.nbytes

    assert copies(x, skip, out) == 0
    assert copies(x.t(), skip[:, :1], out) == 0
    assert copies(x, skip, x) == 0
    assert copies(x, out, out) == 0
    assert copies(x, skip, x.t()) == 1
    assert copies(x, out.t(), out) == 1


def test_a_thread_with_a_small_stack():
    x, results = torch.ones(3, 5, requires_grad=True), []

    def work():
        results.extend(torch.autograd.grad(tp.leaky_relu(-x, 0.5).sum(), x))

    usual = threading.stack_size(128 * 1024)
    try:
        thread = threading.Thread(target=work)
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
    assert results[0].eq(-0.5).all()
