"""`tp.linear` and `tp.conv2d`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_equal,
    channels_last,
    each_dtype,
    freshly_compiled,
    randn,
    small_integers,
    with_gradients,
)
from support.arm_formulas import act
from torch.fx import symbolic_trace
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_postops as tp
from torch_postops import steps

# The function, the shapes of input, weight and bias, and further arguments.
CALLS = {
    "linear": ("linear", [(5, 6), (4, 6), (4,)], {}),
    "linear_batched": ("linear", [(2, 4, 6), (4, 6), (4,)], {}),
    "linear_unbatched": ("linear", [(6,), (4, 6), (4,)], {}),
    "linear_no_bias": ("linear", [(5, 6), (4, 6)], {}),
    "linear_no_rows": ("linear", [(0, 6), (4, 6), (4,)], {}),
    "conv2d": ("conv2d", [(2, 3, 6, 6), (4, 3, 3, 3), (4,)], {}),
    "conv2d_unbatched": ("conv2d", [(3, 6, 6), (4, 3, 3, 3), (4,)], {}),
    "conv2d_same": ("conv2d", [(2, 3, 5, 4), (4, 3, 3, 3), (4,)], {"padding": "same"}),
    "conv2d_strided": (
        "conv2d",
        [(2, 4, 9, 8), (6, 2, 3, 2)],
        {"stride": (2, 1), "padding": 1, "dilation": 2, "groups": 2},
    ),
}


class Call:
    def __init__(self, name, device, dtype=torch.float64):
        self.op, shapes, self.options = CALLS[name]
        self.tensors = [small_integers(*s, device=device, dtype=dtype, grad=True) for s in shapes]

    def ours(self, *post_ops):
        return getattr(tp, self.op)(*self.tensors, **self.options, post_ops=post_ops)

    def theirs(self):
        return getattr(F, self.op)(*self.tensors, **self.options)


each_call = pytest.mark.parametrize("name", CALLS)


@each_call
def test_values_and_gradients(device, name):
    call = Call(name, device)
    skip = randn(*call.theirs().shape, device=device, dtype=torch.float64, grad=True)
    leaves = [*call.tensors, skip]
    # The first chain saves masks, and the second a value that the write replaces.
    for step, function in [(steps.relu(), F.relu), (steps.gelu(), F.gelu)]:
        torch.testing.assert_close(
            with_gradients(call.ours(step, steps.add(skip)), leaves),
            with_gradients(function(call.theirs()) + skip, leaves),
        )
    torch.testing.assert_close(call.ours(), call.theirs())


@pytest.mark.parametrize("name", ["linear_unbatched", "conv2d_unbatched"])
def test_second_order(device, name):
    call = Call(name, device)

    def penalty(y):
        (gradient,) = torch.autograd.grad(y.sum(), call.tensors[0], create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), call.tensors)

    torch.testing.assert_close(penalty(call.ours(steps.silu())), penalty(F.silu(call.theirs())))


@pytest.mark.parametrize("name", ["linear", "conv2d"])
def test_autocast(device, name):
    call = Call(name, device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        ours, theirs = call.ours(steps.leaky_relu(0.5)), F.leaky_relu(call.theirs(), 0.5)
    assert ours.dtype == torch.bfloat16
    assert_equal(with_gradients(ours, call.tensors), with_gradients(theirs, call.tensors))


def test_channels_last_stays(device):
    call = Call("conv2d", device, torch.float32)
    call.tensors[:2] = map(channels_last, call.tensors[:2])
    assert call.ours(steps.relu()).is_contiguous(memory_format=torch.channels_last)


class Storages(TorchDispatchMode):
    """Collects the floating storages that operators return."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for tensor in torch.utils._pytree.tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                self.seen[StorageWeakRef(tensor.untyped_storage())] = tensor
        return result


@each_call
@pytest.mark.parametrize("training", [False, True])
def test_one_output_is_allocated(device, name, training):
    call = Call(name, device)
    with torch.set_grad_enabled(training), Storages() as storages:
        y = call.ours(steps.leaky_relu(0.2) if training else steps.gelu())
    given = {StorageWeakRef(tensor.untyped_storage()) for tensor in call.tensors}
    fresh = [key for key, t in storages.seen.items() if key not in given and t.numel() > 0]
    assert fresh == [StorageWeakRef(y.untyped_storage())] * (y.numel() > 0)


def test_vmap_over_the_bias_alone(device):
    x, weight, _ = Call("linear", device).tensors
    biases = small_integers(3, 4, device=device, dtype=x.dtype)
    found = torch.vmap(lambda bias: tp.linear(x, weight, bias, post_ops=[steps.relu()]))(biases)
    assert_equal(found, F.relu(F.linear(x, weight) + biases[:, None]))


def test_selective_checkpointing_may_keep_the_product(device):
    call = Call("linear", device)
    keep = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    y = checkpoint(
        lambda *_: call.ours(steps.square()), *call.tensors, use_reentrant=False, context_fn=keep
    )
    assert_equal(with_gradients(y, call.tensors), with_gradients(call.theirs() ** 2, call.tensors))


def test_operand_keeps_its_subclass():
    class Tagged(torch.Tensor):
        pass

    call = Call("linear", "cpu")
    y = call.ours(steps.add(torch.ones(4).as_subclass(Tagged)))
    assert type(y) is Tagged
    assert_equal(y.as_subclass(torch.Tensor), call.theirs() + 1)


def test_bias_is_not_one_of_the_32_entries(device):
    call = Call("linear", device)
    tanh = act("TANH", 2.0, 0.5)
    expected = call.theirs()
    for _ in range(32):
        expected = 2 * torch.tanh(expected / 2)
    torch.testing.assert_close(call.ours(*[tanh] * 32), expected)
    with pytest.raises(ValueError, match=r"^linear: a chain has at most 32 entries, got 33"):
        call.ours(*[tanh] * 33)


@pytest.mark.parametrize("name", ["linear", "conv2d"])
@each_dtype([torch.float64, torch.bfloat16])
def test_errors_name_the_function_and_the_users_position(name, dtype):
    call = Call(name, "cpu", dtype)
    with pytest.raises(ValueError, match=rf"^{name}: step 1 \(add\): .*got \(7,\)"):
        call.ours(steps.relu(), steps.add(torch.ones(7)))
    for error, bias in [
        (ValueError, torch.ones(7)),
        (TypeError, torch.ones(4).int()),
        (TypeError, 1),
    ]:
        call.tensors[2] = bias
        with pytest.raises(error, match=f"^{name}: bias"):
            call.ours(steps.relu())


def test_conv2d_does_not_broadcast_its_bias():
    x, weight, _ = Call("conv2d", "cpu").tensors
    with pytest.raises(ValueError, match=r"bias must have shape \[4\].*got \[1\]"):
        tp.conv2d(x, weight, torch.ones(1))


def test_autocast_takes_a_bias_of_rank_two(device):
    x, weight = torch.ones(2, 3, device=device), torch.ones(4, 3, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y = tp.linear(x, weight, torch.ones(1, 4, device=device), post_ops=[steps.square()])
    assert y.dtype == torch.bfloat16
    assert y.tolist() == [[16] * 4] * 2


@each_dtype([torch.bfloat16, torch.float16])
@pytest.mark.parametrize("how", ["16_bits", "autocast", "float32_bias", "compiled", "traced"])
@pytest.mark.parametrize("op", ["linear", "conv2d"])
def test_a_16_bit_product_is_rounded_after_its_bias(device, op, how, dtype):
    if device.type == "cuda" and op == "conv2d":
        pytest.skip("PyTorch adds the bias after cuDNN has rounded")

    def layer(x, weight, bias):
        return getattr(tp, op)(x, weight, bias, post_ops=[steps.relu()])

    large = 2 / torch.finfo(dtype).eps  # the first number that 1 cannot be added to
    shape = (1, 2, 1, 1) if op == "conv2d" else (1, 2)
    stored = torch.float32 if how == "autocast" else dtype
    x, weight = torch.tensor([large, 1]).view(shape).to(device, stored), torch.ones(shape)
    bias = torch.tensor([0.25 - large] if how == "float32_bias" else [-large], device=device)
    bias = (bias if how == "float32_bias" else bias.to(stored)).requires_grad_()
    layer = {"compiled": freshly_compiled, "traced": symbolic_trace}.get(how, lambda f: f)(layer)
    with torch.autocast(device.type, dtype, enabled=how == "autocast"):
        y = layer(x, weight.to(x), bias)
    assert (y.dtype, y.item()) == (dtype, 1.25 if how == "float32_bias" else 1)
    assert torch.autograd.grad(y.sum(), bias)[0].item() == 1


@each_call
@each_dtype([torch.float32, torch.bfloat16])
def test_a_result_that_is_saved_is_freed_without_a_backward(device, name, dtype):
    storage = StorageWeakRef(Call(name, device, dtype).ours(steps.sigmoid()).untyped_storage())
    assert storage.expired()
