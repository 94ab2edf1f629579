"""Calls from many Python threads at once, and from forked workers."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    FLOATS,
    assert_equal,
    eager_residual,
    fused_residual,
    residual,
    residual_inputs,
    thread_count,
    with_gradients,
)
from torch.utils.data import DataLoader

import torch_postops as tp

THREADS = 8
ROUNDS = 40
TIMEOUT = 120
# The second is large enough for the OpenMP threads.
SHAPES = [(2, 3, 7, 7), (6, 24, 17, 17)]


def in_threads(function):
    start = threading.Barrier(THREADS, timeout=TIMEOUT)

    def run(index):
        start.wait()
        return function(index)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def eager_results(inputs):
    wide = [t.detach().double().requires_grad_() for t in inputs]
    return [t.detach().to(inputs[0].dtype) for t in with_gradients(eager_residual(*wide), wide)]


def test_threads_with_their_own_tensors(device):
    work = [residual_inputs(device, s, dtype, grad=True) for s in SHAPES for dtype in FLOATS]
    expected = [eager_results(inputs) for inputs in work]

    def count_right_rounds(index):
        x, *operands = inputs = work[index]
        right = 0
        for turn in range(ROUNDS):
            y = tp.fused_postops(x.clone(), residual(*operands), inplace=turn % 2 == 1)
            right += all(map(torch.equal, with_gradients(y, inputs), expected[index]))
        return right

    assert in_threads(count_right_rounds) == [ROUNDS] * THREADS


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_threads_that_share_steps_and_a_graph(device, shape):
    x, *operands = inputs = residual_inputs(device, shape, grad=True)
    chain, grad = residual(*operands), torch.ones_like(x)
    shared = tp.fused_postops(x, chain)
    expected = torch.autograd.grad(eager_residual(*inputs), inputs, grad * THREADS * ROUNDS)

    def accumulate(_):
        for turn in range(ROUNDS):
            y = shared if turn % 2 else tp.fused_postops(x, chain)
            y.backward(grad, retain_graph=True)

    in_threads(accumulate)
    assert_equal([t.grad for t in inputs], list(expected))


def run_in_worker(inputs, train):
    y = fused_residual(*(t.requires_grad_(train) for t in inputs))
    results = with_gradients(y, inputs) if train else [y]
    return torch.utils.data.get_worker_info().id, [t.detach() for t in results]


@pytest.mark.spawns
@pytest.mark.parametrize("train", [False, True], ids=["forward", "training"])
@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork", "ignore:This DataLoader will")
def test_forked_workers_after_the_parent_used_its_threads(train):
    """GNU OpenMP's threads do not survive a fork, and a child that waits for them hangs."""
    if train and torch.accelerator.device_count() > 0:
        pytest.skip("once autograd has a thread for a GPU, PyTorch refuses it in a forked child")
    samples = [residual_inputs("cpu", SHAPES[1]) for _ in range(4)]
    expected = [eager_results(inputs)[: None if train else 1] for inputs in samples]
    loader = DataLoader(
        samples,
        batch_size=None,
        num_workers=2,
        collate_fn=functools.partial(run_in_worker, train=train),
        multiprocessing_context="fork",
        timeout=TIMEOUT,
    )
    with thread_count(2):
        assert_equal(fused_residual(*samples[0]), expected[0][0])
        workers, found = zip(*loader, strict=True)
        assert_equal(fused_residual(*samples[0]), expected[0][0])
    assert set(workers) == {0, 1}
    assert_equal(list(found), expected)
