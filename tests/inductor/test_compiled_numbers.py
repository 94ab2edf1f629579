"""Numbers and sizes that a traced graph must not take for constants."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, freshly_compiled, randn, small_integers, with_gradients
from torch._dynamo.testing import CompileCounterWithBackend

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.slow


def test_batch_size_as_an_operand(device):
    def function(x):
        n = x.shape[0]
        return tp.fused_postops(x, [steps.add(n, alpha=2), steps.minimum(2 * n), steps.div(n)])

    counter = CompileCounterWithBackend("aot_eager")
    compiled = freshly_compiled(function, counter, dynamic=True)
    for n in (2, 4, 8, 64):
        x = small_integers(n, 5, device=device, grad=True)
        expected = (x + 2 * n).minimum(x.new_tensor(2 * n)) / n
        assert_equal(with_gradients(compiled(x), [x]), with_gradients(expected, [x]))
    assert counter.frame_count == 1


@pytest.mark.parametrize("compiler", ["eager", "aot_eager", "inductor"])
def test_changing_operands_keep_all_their_bits(device, compiler):
    def function(x, counts, scale, offset):
        scaled = tp.fused_postops(x, [steps.mul(scale)])
        return scaled, tp.fused_postops(counts, [steps.add(offset)])

    x, counts = randn(9, device=device, dtype=torch.float64), torch.arange(9, device=device)
    counter = CompileCounterWithBackend(compiler)
    compiled = freshly_compiled(function, counter)
    for k in range(12):
        scale, offset = 0.1 * (k + 1), (-1) ** k * (2**62 + k)
        assert_equal(compiled(x, counts, scale, offset), (x * scale, counts + offset))
        if k == 1:
            frames = counter.frame_count
    assert counter.frame_count == frames


def test_a_changing_operand_must_still_fit(device):
    x = torch.zeros(3, dtype=torch.int8, device=device)
    compiled = freshly_compiled(lambda x, n: tp.fused_postops(x, [steps.add(n)]), dynamic=True)
    for n in (5, 127, -128):
        assert_equal(compiled(x, n), x + n)
    with pytest.raises(Exception, match=r"step 0 \(add\): .* fit the input's torch.int8, got 128"):
        compiled(x, 128)


@pytest.mark.parametrize("strict", [False, True])
def test_exported_batch_size_as_an_operand(device, strict):
    class Mean(torch.nn.Module):
        def forward(self, x):
            return tp.fused_postops(x, [steps.div(x.shape[0])])

    shapes = [{0: torch.export.Dim("batch")}]
    example, x = randn(3, 5, device=device), randn(8, 5, device=device)
    program = torch.export.export(Mean(), (example,), dynamic_shapes=shapes, strict=strict)
    assert_equal(program.module()(x), x / 8)


@pytest.mark.parametrize("inplace", [False, True])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_sizes_that_depend_on_data(device, inplace):
    def fused(x, bias, scales, keep):
        x, scales = x[keep], scales[keep]
        chain = [steps.add(bias), steps.relu(), steps.mul(scales, dim=0), steps.add(x)]
        return tp.fused_postops(x, [*chain, steps.mul(x.shape[0])], inplace)

    def eager(x, bias, scales, keep):
        x, scales = x[keep], scales[keep]
        return (F.relu(x + bias) * scales[:, None] + x) * x.shape[0]

    inputs = [small_integers(*shape, device=device, grad=True) for shape in [(6, 5), (5,), (6,)]]
    counter = CompileCounterWithBackend("aot_eager")
    compiled = freshly_compiled(fused, counter)
    for count in (4, 1, 0):
        keep = torch.arange(6, device=device) < count
        found, expected = (with_gradients(f(*inputs, keep), inputs) for f in (compiled, eager))
        assert_equal(found, expected)
    assert counter.frame_count == 1
