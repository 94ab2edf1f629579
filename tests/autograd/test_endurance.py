"""Memory stays flat over 100,000 training steps."""

import ctypes
import gc
import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from support.backend_support import logged, through_backend

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.large

WARM_UP = 2_000
STEPS = 100_000


def malloc_bytes():
    """What malloc has handed out. The resident size would hide a leak that fills freed memory."""

    class Info(ctypes.Structure):
        names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
        _fields_ = tuple((name, ctypes.c_size_t) for name in names.split())

    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        pytest.skip("needs glibc 2.33 or later")
    mallinfo.restype = Info
    info = mallinfo()
    return info.uordblks + info.hblkhd


def check_flat_memory(loss_of):
    x = torch.randn(4, 3, 5, 5, requires_grad=True)
    bias, scale = (torch.randn(3, 1, 1, requires_grad=True) for _ in range(2))

    def train(count):
        for _ in range(count):
            loss = loss_of(x, bias, scale)
            grads = torch.autograd.grad(loss, [bias, scale])
            for parameter, grad in zip((bias, scale), grads, strict=True):
                parameter.data.sub_(grad, alpha=1e-6)
        gc.collect()
        return loss.item(), malloc_bytes(), sys.getallocatedblocks()

    first_loss, first_bytes, first_objects = train(WARM_UP)
    last_loss, last_bytes, last_objects = train(STEPS)
    assert last_loss < first_loss
    # The least that a step could leak is 16 bytes, or one object.
    assert last_bytes - first_bytes < STEPS
    assert last_objects - first_objects < STEPS / 100


@pytest.mark.parametrize("inplace", [False, True], ids=["plain", "inplace"])
def test_training(inplace):
    def loss_of(x, bias, scale):
        chain = [steps.add(bias), steps.leaky_relu(0.2), steps.mul(scale), steps.square()]
        return tp.fused_postops(x.clone(), chain, inplace).sum()

    check_flat_memory(loss_of)


def test_gradient_penalty():
    def loss_of(x, bias, scale):
        # The first chain's second order runs on masks, and the other's on values.
        hidden = tp.fused_postops(x, [steps.add(bias), steps.leaky_relu(0.2)])
        score = tp.fused_postops(hidden, [steps.mul(scale), steps.tanh()]).sum()
        return torch.autograd.grad(score, x, create_graph=True)[0].square().sum()

    check_flat_memory(loss_of)


def test_compile_backend():
    def loss_of(x, bias, scale):
        return (F.leaky_relu(x + bias, 0.2) * scale).square().sum()

    compiled = through_backend(loss_of)
    with logged() as log:
        compiled(*(torch.ones(4, requires_grad=True) for _ in range(3)))
    assert log.operators
    check_flat_memory(compiled)


@pytest.mark.usefixtures("recomputation_everywhere")
def test_recomputation_at_thousands_of_sizes():
    def layers(x, bias, scale):
        hidden = F.gelu(F.layer_norm(x * 2, [3], scale, bias)) @ torch.diag(scale)
        return (F.silu(hidden + bias) @ torch.diag(scale)).mean()

    # Each size comes back after the warm-up, so the losses that are compared are of like inputs.
    sizes, compiled = itertools.cycle(range(2, 2 + WARM_UP)), through_backend(layers, dynamic=True)

    def loss_of(x, bias, scale):
        rows = x.detach().flatten()[:3].repeat(next(sizes), 1)
        return compiled(rows, bias.flatten(), scale.flatten())

    check_flat_memory(loss_of)
