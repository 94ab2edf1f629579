"""The operators behind the public ones. `torch.ops` lets anyone call them with anything."""

import contextlib
import random

import pytest
import torch
from support import assert_equal, channels_last, fused_residual, residual, residual_inputs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import torch_postops as tp

NAMES = ["_chain", "_chain_out", "_record", "_record_", "_backward"]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.by_name = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torch_postops":
            copies = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)
            self.by_name[op.overloadpacket.__name__] = (op, list(copies))
        return op(*args, **(kwargs or {}))


def real_call(name, device):
    """The operator, and arguments that the library itself gave it."""
    x, *operands = residual_inputs(device, grad=True)
    with Calls() as calls:
        with torch.no_grad():
            tp.fused_postops(x, residual(*operands), out=fused_residual(x, *operands))
        tp.fused_postops(x.clone(), residual(*operands), inplace=True)
        fused_residual(x, *operands).sum().backward()
    return calls.by_name[name]


@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name, device):
    op, args = real_call(name, device)
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    # PyTorch cannot functionalize a writer that returns its tensor. Traced code never calls one.
    if name not in ("_chain_out", "_record_"):
        checks.append("test_aot_dispatch_dynamic")
    results = torch.library.opcheck(op, tuple(args), test_utils=checks)
    assert results == dict.fromkeys(checks, "SUCCESS")


def test_opcheck_with_gradients(device):
    op, args = real_call("_chain", device)
    args = tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, args)
    assert set(torch.library.opcheck(op, tuple(args)).values()) == {"SUCCESS"}


def test_record_numbers_masks_in_the_traced_order(device):
    """A compiled backward holds that order, even if forward is later given other strides."""
    op, (x, *rest, _) = real_call("_record", device)
    found = op(channels_last(x), *rest, [0, 1, 2, 3])
    for tensor, expected in zip(found, op(x, *rest, []), strict=True):
        assert_equal(tensor, expected)
        assert tensor.is_contiguous()
    with pytest.raises(ValueError, match=r"_record: the order must list 4 dimensions"):
        op(x, *rest, [0, 1, 2, 2])


@pytest.mark.parametrize("position", range(4), ids=["masks", "checkpoint", "weight", "missing"])
@pytest.mark.parametrize(
    "damage", [lambda t: t[..., :-1], torch.Tensor.double], ids=["short", "dtype"]
)
def test_backward_refuses_wrong_saved_tensors(position, damage, device):
    op, args = real_call("_backward", device)
    saved = args[3]
    saved[position:] = [damage(t) for t in saved[position:]] or [saved[0]]
    with pytest.raises(ValueError, match=r"_backward: .* save"):
        op(*args)


def damaged(argument, rng):
    if isinstance(argument, torch.Tensor):
        choices = [argument.flatten(), argument[:1], argument.half(), argument.long()]
        return rng.choice([*choices, argument.sum(), argument.float()._neg_view()])
    if isinstance(argument, list):
        argument = argument or [0]
        position = rng.randrange(len(argument))
        element = argument[position]
        replacement = rng.choice([[], [element, element], *[[damaged(element, rng)]] * 6])
        return argument[:position] + replacement + argument[position + 1 :]
    return type(argument)(rng.choice([-1, rng.randrange(34), 64, 2**16 + 31, 2**63 - 1, -(2**63)]))


@pytest.mark.parametrize("name", NAMES)
def test_damaged_arguments_run_or_raise(name, device):
    op, args = real_call(name, device)
    rng = random.Random(name)
    ran = 0
    for _ in range(2000):
        position = rng.randrange(len(args))
        with contextlib.suppress(ValueError, TypeError):
            op(*args[:position], damaged(args[position], rng), *args[position + 1 :])
            ran += 1
    assert 0 < ran < 2000
