"""Random chains, shapes, strides, dtypes and overlaps against the oracle.

The number in a test's name is its seed. `--cases N` runs more of them.
"""

import pytest
import torch
from support import FLOATS, INTEGERS, assert_equal, cases, oracle, thread_count, whole_buffer
from support.cases import random_input, report
from support.formulas import Call, build, describe

import torch_postops as tp

pytestmark = pytest.mark.kernel


def result_checker(x, chain, **others):
    """Reads the inputs now, and returns the check for a result that may overwrite them."""
    context = report(x, chain, **others)
    if x.is_floating_point():
        bounded = oracle.value(x, chain)
        return lambda y: bounded.check(y, context)
    expected = oracle.integers(x, chain)
    return lambda y: assert_equal(y, expected, context)


class Untouched:
    """Checks on exit that the tensors' buffers, gaps included, changed only inside `out`."""

    def __init__(self, tensors, out=None):
        self.buffers = [whole_buffer(t) for t in tensors]
        self.out = out

    def __enter__(self):
        self.before = [buffer.clone() for buffer in self.buffers]

    def __exit__(self, failure, *_):
        if failure is not None:
            return
        out = self.out
        for buffer, before in zip(self.buffers, self.before, strict=True):
            if out is not None and buffer.data_ptr() == whole_buffer(out).data_ptr():
                before.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(out)
            assert_equal(buffer, before, "memory outside the output was written")


def check_new_result(x, chain):
    check = result_checker(x, chain)
    with Untouched(cases.tensors_of(x, chain)):
        y = tp.fused_postops(x, build(chain))
    assert (y.dtype, y.device) == (x.dtype, x.device)
    assert y.stride() == torch.empty_like(x).stride(), report(x, chain)
    check(y)


def test_floating_values(device, rng):
    x = random_input(rng, device, FLOATS)
    check_new_result(x, cases.random_chain(rng, x))


def test_integer_values(device, rng):
    x = random_input(rng, device, INTEGERS, limit=rng.choice([5_000, 5_000, 50_000]))
    check_new_result(x, cases.random_chain(rng, x))


def random_alias(rng, x):
    """Another view of the shape of `x`, in its buffer: the same, shifted, or laid out afresh."""
    strides = rng.choice([x.stride(), cases.random_strides(rng, x.shape)])
    room = whole_buffer(x).numel() - cases.span(x.shape, strides)
    if room < 0:
        return random_alias(rng, x)
    offset = x.storage_offset() + rng.choice([0, 0, 1, -1, 8, -8, rng.randint(-room, room)])
    return x.as_strided(x.shape, strides, min(max(offset, 0), room))


def test_writes_with_overlaps(device, rng):
    dtype = rng.choice(FLOATS * 3 + INTEGERS)
    shape = cases.random_shape(rng, cases.MAX_ELEMENTS if dtype.is_floating_point else 5_000)
    strides = cases.random_strides(rng, shape)
    buffer = cases.random_values(rng, [2 * cases.span(shape, strides) + 32], dtype).to(device)
    x = buffer.as_strided(shape, strides, cases.random_offset(rng))
    mode = rng.choice(["inplace", "apart", "overlapping", "overlapping"])
    if mode == "apart":
        out = cases.similar_tensor(rng, x, dtype, writable=True)
    else:
        out = x if mode == "inplace" else random_alias(rng, x)
    # A slice of `out` is the sharpest case: a broadcast reads it again after it was written.
    corner = out[tuple(rng.choice([slice(None), slice(0, 1)]) for _ in shape)]
    chain = cases.random_chain(rng, x, aliases=[out, corner, random_alias(rng, x)])
    check = result_checker(x, chain, out=out)
    destination = {"inplace": True} if mode == "inplace" else {"out": out}
    with Untouched([*cases.tensors_of(x, chain), out], out):
        assert tp.fused_postops(x, build(chain), **destination) is out
    check(out)


def run_for_training(rng, x, chain):
    """Out of place, or in place on a copy of `x`, which also stands in for it as an operand."""
    if rng.random() < 0.7:
        return tp.fused_postops(x, build(chain))
    copy = x.clone()
    if x.dim() > 0 and rng.random() < 0.5:  # a view, whose base autograd must rewrite
        copy = torch.cat([x, x])[len(x) :]
    chain = [Call(c.name, copy if c.operand is x else c.operand, **c.options) for c in chain]
    assert tp.fused_postops(copy, build(chain), inplace=True) is copy
    return copy


def check_gradients(found, expected, wrt, context):
    for actual, bounded, tensor in zip(found, expected, wrt, strict=True):
        # Autograd leaves out a gradient that is zero by construction.
        actual = torch.zeros_like(tensor) if actual is None else actual
        assert (actual.dtype, actual.device) == (tensor.dtype, tensor.device)
        bounded.check(actual, f"gradient of {describe(tensor)}\n{context}")


def test_gradients(device, rng):
    x = random_input(rng, device, (torch.float32, *FLOATS))
    chain = cases.random_chain(rng, x)
    wrt = cases.require_some_gradients(rng, x, chain)
    grad = cases.similar_tensor(rng, x, x.dtype)
    with Untouched([*cases.tensors_of(x, chain), grad]):
        y = run_for_training(rng, x, chain)
        found = torch.autograd.grad(y, wrt, grad)
    result_checker(x, chain)(y)
    check_gradients(found, oracle.gradients(x, chain, grad, wrt), wrt, report(x, chain, grad=grad))


def test_second_gradients(device, rng):
    limit = rng.choice([5_000, 5_000, 5_000, 40_000])
    x = random_input(rng, device, (torch.float32, *FLOATS), limit=limit)
    check_second_gradients(rng, x)


@pytest.mark.slow
@pytest.mark.share_of_cases(0.15)
def test_second_gradients_in_slices(device, rng):
    """With one thread, a slice has 32,768 elements. Some start inside a byte of the masks."""
    shape = rng.choice([(2, 7, 9_901), (1, 3, 37, 651), (67_001,), (611, 3, 41)])
    with thread_count(1):
        check_second_gradients(rng, cases.random_tensor(rng, shape, rng.choice(FLOATS), device))


def check_second_gradients(rng, x):
    chain = cases.random_chain(rng, x)
    wrt = cases.require_some_gradients(rng, x, chain)
    grad = cases.similar_tensor(rng, x, x.dtype).requires_grad_()
    weights = [cases.similar_tensor(rng, tensor, tensor.dtype) for tensor in wrt]
    context = report(x, chain, grad=grad)

    first = torch.autograd.grad(run_for_training(rng, x, chain), wrt, grad, create_graph=True)
    check_gradients(first, oracle.gradients(x, chain, grad, wrt), wrt, context)
    penalty = sum((g * w).sum() for g, w in zip(first, weights, strict=True))
    second = torch.autograd.grad(penalty + 0 * grad.sum(), [*wrt, grad], allow_unused=True)
    expected = oracle.second_gradients(x, chain, grad, wrt, weights)
    check_gradients(second, expected, [*wrt, grad], f"at second order\n{context}")


def test_broadcast_sums_count_every_term_once(device, rng):
    """On small whole numbers nothing rounds, so one lost term shows even in bfloat16."""
    x = random_input(rng, device, FLOATS)
    chain = []
    for name in rng.sample(["add", "sub", "mul", "prelu", "maximum"], rng.randint(1, 3)):
        operand, dim = cases.random_operand(rng, x)
        chain.append(Call(name, operand, dim=dim))
    chain.insert(rng.randint(0, len(chain)), Call(rng.choice(["relu", "abs", "hardtanh"])))
    grad = cases.similar_tensor(rng, x, x.dtype)
    for tensor in [*cases.tensors_of(x, chain), grad]:
        whole_buffer(tensor).round_().clamp_(-2, 2)
    wrt = cases.require_some_gradients(rng, x, chain)

    found = torch.autograd.grad(tp.fused_postops(x, build(chain)), wrt, grad)
    for actual, bounded in zip(found, oracle.gradients(x, chain, grad, wrt), strict=True):
        assert_equal(actual.cpu(), bounded.value.to(actual.dtype), report(x, chain, grad=grad))
