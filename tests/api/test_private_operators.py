"""The operators behind the public ones. `torch.ops` lets anyone call them with anything."""

import pytest
import torch
from support import (
    PrivateCalls,
    assert_equal,
    channels_last,
    fused_residual,
    residual,
    residual_inputs,
)
from torch.utils._pytree import tree_map_only

import torch_postops as tp

NAMES = ["_chain", "_chain_out", "_record", "_record_", "_backward"]


def real_call(name, device):
    """The operator, and arguments that the library itself gave it."""
    x, *operands = residual_inputs(device, grad=True)
    with PrivateCalls() as calls:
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
