"""Good citizenship on a GPU: streams, graphs, synchronisation and devices."""

import pytest
import torch
from support import (
    assert_equal,
    each_layout,
    eager_residual,
    fused_residual,
    residual_inputs,
)
from support.gpu import synchronisation_forbidden

import torch_postops as tp
from torch_postops import steps

SHAPE = (16, 24, 14, 14)


def train(function, tensors):
    """The result and all gradients. Fresh leaves keep autograd from remembering a stream."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    y = function(*leaves)
    return y.detach(), *torch.autograd.grad(y, leaves, torch.ones_like(y))


def everything(function, tensors):
    """Launches each kind of kernel: plain, recording, backward and the broadcast sums."""
    return function(*tensors), *train(function, tensors)


def test_kernels_run_on_the_current_stream(cuda):
    inputs = residual_inputs(cuda, SHAPE)
    late = [torch.zeros_like(tensor) for tensor in inputs]
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # Loading a kernel or growing the memory pool would wait for the stream, and hide a race.
        everything(fused_residual, late)
        torch.cuda._sleep(200_000_000)
        for target, source in zip(late, inputs, strict=True):
            target.copy_(source)
        found = everything(fused_residual, late)
    torch.cuda.synchronize()
    assert_equal(found, everything(eager_residual, inputs))


@each_layout
def test_graph_capture_and_replay(cuda, layout):
    static = residual_inputs(cuda, SHAPE)
    static[0] = layout(static[0])
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        everything(fused_residual, static)
    with torch.cuda.graph(graph, stream=stream):
        found = everything(fused_residual, static)
    for _ in range(2):
        for target, source in zip(static, residual_inputs(cuda, SHAPE), strict=True):
            target.copy_(source)
        graph.replay()
        assert_equal(found, everything(eager_residual, static))


def test_no_call_synchronises(cuda):
    inputs = residual_inputs(cuda, SHAPE)
    x, on_gpu = inputs[0], torch.ones((), device=cuda)
    splitting = [steps.add(x + n) for n in range(6)] + [steps.mul(on_gpu)] * 20
    scratch = x.clone()
    with synchronisation_forbidden(cuda):
        found = everything(fused_residual, inputs)
        long = tp.fused_postops(x, splitting)
        scaled = tp.fused_postops(x, [steps.mul(torch.tensor(2.0)), steps.add(1)])
        tp.relu(scratch, out=scratch.mT)
    assert_equal(found, everything(eager_residual, inputs))
    assert_equal([long, scaled, scratch.mT], [7 * x + 15, 2 * x + 1, torch.relu(x)])


def test_gradient_penalty_does_not_synchronise(cuda):
    x, bias, _, _ = residual_inputs(cuda, grad=True)

    def penalty_gradients(y):
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), [x, bias])

    chain = [steps.add(bias, dim=1), steps.leaky_relu(0.5), steps.square()]
    with synchronisation_forbidden(cuda):
        found = penalty_gradients(tp.fused_postops(x, chain))
    eager = torch.nn.functional.leaky_relu(x + bias[:, None, None], 0.5).square()
    assert_equal(found, penalty_gradients(eager))


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("inplace", [False, True])
def test_zero_dimensional_cpu_operand_trains(cuda, scale_dtype, inplace):
    x = torch.arange(-4.0, 12.0, device=cuda)
    scale = torch.tensor(2.0, dtype=scale_dtype)

    def function(x, scale):
        return tp.fused_postops(x.clone(), [steps.mul(scale), steps.relu()], inplace)

    expected = (torch.relu(2 * x), 2.0 * (x > 0), torch.tensor(66.0, dtype=scale_dtype))
    assert_equal(train(function, [x, scale]), expected)


def test_zero_dimensional_cpu_operand_keeps_all_64_bits(cuda):
    x, number = torch.arange(5, device=cuda), 2**62 + 1
    assert_equal(tp.fused_postops(x, [steps.add(torch.tensor(number))]), x + number)


def test_other_device_mixes_are_refused(cuda):
    on_gpu, on_cpu = torch.ones(3, device=cuda), torch.ones(3)
    for x, operand in [
        (on_gpu, on_cpu),
        (on_gpu, on_cpu[:1]),
        (on_cpu, on_gpu),
        (on_cpu, on_gpu[0]),
    ]:
        with pytest.raises(ValueError, match=r"step 0.*(cpu.*cuda|cuda.*cpu)"):
            tp.fused_postops(x, [steps.add(operand)], inplace=True)
    for x, out in [(on_gpu, on_cpu), (on_cpu, on_gpu), (on_gpu[0], on_cpu[0])]:
        with pytest.raises(ValueError, match="out"):
            tp.relu(x * 2, out=out)
    assert on_gpu.tolist() == on_cpu.tolist() == [1, 1, 1]


@pytest.fixture
def second_gpu(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return torch.device("cuda", (cuda.index + 1) % torch.cuda.device_count())


def test_kernels_run_on_the_tensors_device(cuda, second_gpu):
    inputs = residual_inputs(second_gpu, SHAPE)
    assert_equal(everything(fused_residual, inputs), everything(eager_residual, inputs))
    assert torch.cuda.current_device() == cuda.index


def test_two_gpus_in_one_call_are_refused(cuda, second_gpu):
    with pytest.raises(ValueError, match=str(second_gpu)):
        tp.fused_postops(torch.ones(3, device=cuda), [steps.add(torch.ones(3, device=second_gpu))])


def test_second_order_keeps_its_constants_off_the_bus(cuda):
    x = torch.tensor([-1.0, 3.0], device=cuda, requires_grad=True)
    chain = [steps.relu(), steps.mul(2.0), steps.mul(torch.tensor(0.5)), steps.square()]
    with synchronisation_forbidden(cuda):
        (first,) = torch.autograd.grad(tp.fused_postops(x, chain).sum(), x, create_graph=True)
        (second,) = torch.autograd.grad(first.sum(), x)
    assert second.tolist() == [0, 2]
