"""Where `torch.compile` keeps our kernels in the graph, and that they are right there."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_equal,
    channels_last,
    eager_residual,
    freshly_compiled,
    fused_residual,
    randn,
    residual,
    residual_inputs,
    small_integers,
    thread_count,
    with_gradients,
)
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
LARGE = (8, 12, 37, 39)
TRAINING = ["_record", "_backward"]


@pytest.fixture(autouse=True)
def _one_thread():
    """What counts as large depends on the number of threads."""
    with thread_count(1):
        yield


class Graphs:
    """A backend that runs the graphs Inductor would be given, and lists their operators."""

    def __init__(self):
        self.ops, self.count = [], 0

    def __call__(self, graph, inputs):
        self.count += 1
        partition = min_cut_rematerialization_partition
        return aot_autograd(fw_compiler=self._note, partition_fn=partition)(graph, inputs)

    def _note(self, graph, _):
        self.ops += [n.target for n in graph.graph.nodes if hasattr(n.target, "overloadpacket")]

        def run(arguments):
            return graph(*arguments)

        run._boxed_call = True
        return run

    def names(self, namespace="torch_postops"):
        return [op.overloadpacket.__name__ for op in self.ops if op.namespace == namespace]


def kernels_in_training(fused, eager, inputs, **options):
    """Checks values and gradients, and returns our operators in the graphs."""
    graphs, learned = Graphs(), [tensor for tensor in inputs if tensor.requires_grad]
    found = with_gradients(freshly_compiled(fused, graphs, **options)(*inputs), learned)
    assert_equal(found, with_gradients(eager(*inputs), learned))
    return graphs.names()


def masked_inputs(device=CPU, shape=LARGE):
    """With the slopes frozen, the residual chain's backward needs masks and no values."""
    *learned, slopes = residual_inputs(device, shape, grad=True)
    return [*learned, slopes.detach()]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [LARGE, (2, 3, 5, 7)], ids=["large", "tiny"])
def test_training_keeps_the_kernels_for_large_cpu_tensors(device, shape, dynamic):
    inputs = masked_inputs(device, shape)
    found = kernels_in_training(fused_residual, eager_residual, inputs, dynamic=dynamic)
    assert found == (TRAINING if device == CPU and shape == LARGE else [])


def test_training_leaves_to_inductor_what_it_does_faster():
    inputs = residual_inputs(CPU, LARGE, grad=True)
    assert kernels_in_training(fused_residual, eager_residual, inputs) == []
    assert kernels_in_training(tp.relu, F.relu, inputs[:1]) == []


@pytest.mark.parametrize(
    ("step", "eager", "kernels"),
    [
        (steps.gelu("tanh"), lambda v: F.gelu(v, approximate="tanh"), ["_chain"]),
        (steps.relu(), F.relu, []),
    ],
    ids=["costly", "cheap"],
)
def test_forward_keeps_the_kernel_for_costly_steps(step, eager, kernels):
    x, bias, graphs = randn(*LARGE, device=CPU), randn(LARGE[-1], device=CPU), Graphs()
    y = freshly_compiled(lambda x: tp.fused_postops(x, [steps.add(bias), step]), graphs)(x)
    torch.testing.assert_close(y, eager(x + bias))
    assert graphs.names() == kernels


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
def test_new_sizes_do_not_recompile(layout):
    def fused(x, bias):
        return tp.fused_postops(x, [steps.add(bias, dim=1), steps.gelu("tanh")])

    graphs = Graphs()
    compiled = freshly_compiled(fused, graphs, dynamic=True)
    for shape in [LARGE, (2, 12, 2, 2), (50, 12, 3, 5)]:
        x, bias, _, _ = residual_inputs(CPU, shape, grad=True)
        inputs = [layout(x.detach()).requires_grad_(), bias]
        assert_equal(*(with_gradients(f(*inputs), inputs) for f in (compiled, fused)))
    assert (graphs.count, graphs.names()) == (1, TRAINING)


def test_inductor_hands_over_any_layout():
    """Inductor is free to choose the strides of what it computes itself."""

    def function(chain):
        def run(x, *operands):
            layouts = [x, x.contiguous() * 2, (x + 1).mT.contiguous().mT, x[:1].expand_as(x)]
            return torch.cat(
                [chain(v, *operands) for v in [*layouts, x.repeat(1, 2, 1, 1)[:, ::2]]]
            )

        return run

    x, *operands, slopes = masked_inputs()
    inputs = [channels_last(x.detach()).requires_grad_(), *operands]
    expected = function(eager_residual)(*inputs, slopes)
    incoming = channels_last(small_integers(*expected.shape, device=CPU))

    def train():
        y = freshly_compiled(function(fused_residual), "inductor")(*inputs, slopes)
        return y, *torch.autograd.grad(y, inputs, incoming)

    found, (_, backward) = run_and_get_code(train)
    assert_equal(found, (expected, *torch.autograd.grad(expected, inputs, incoming)))
    assert backward.count("= torch.ops.torch_postops._backward.default(") == 5


def test_inductor_trains_in_place_on_the_callers_tensor():
    """Backward recomputes from the input, which the call overwrites."""

    def fused(x, bias):
        return tp.fused_postops(x, [steps.add(bias, dim=1), steps.mish(), steps.mul(x)], True)

    x, bias, _, _ = masked_inputs()
    found, expected = x.clone(), x.clone()
    freshly_compiled(fused, "inductor", dynamic=True)(found, bias)
    fused(expected, bias)
    assert_equal(with_gradients(found, [x, bias]), with_gradients(expected, [x, bias]))


def test_out_may_overlap_the_input():
    x, graphs = randn(400, 400, device=CPU), Graphs()
    expected = F.gelu(x, approximate="tanh")
    freshly_compiled(lambda x: tp.fused_postops(x, [steps.gelu("tanh")], out=x.t()), graphs)(x)
    torch.testing.assert_close(x.t(), expected)
    assert graphs.names() == ["_chain"]


def test_checkpoint_records_again_in_backward():
    def fused(*inputs):
        return checkpoint(fused_residual, *inputs, use_reentrant=False)

    assert kernels_in_training(fused, eager_residual, masked_inputs()) == ["_record", *TRAINING]


def test_a_chain_of_several_passes():
    def fused(x, *operands):
        return tp.fused_postops(x, residual(*operands) * 2)

    def eager(x, *operands):
        return eager_residual(eager_residual(x, *operands), *operands)

    assert sorted(kernels_in_training(fused, eager, masked_inputs())) == sorted(TRAINING * 2)


def test_autocast():
    def fused(x, weight, bias):
        with torch.autocast("cpu"):
            return tp.linear(x, weight, bias, post_ops=[steps.leaky_relu(0.5), steps.mul(2)])

    def eager(x, weight, bias):
        with torch.autocast("cpu"):
            return F.leaky_relu(F.linear(x, weight, bias), 0.5) * 2

    inputs = [small_integers(*s, device=CPU, grad=True) for s in [(300, 4), (301, 4), (301,)]]
    assert kernels_in_training(fused, eager, inputs) == TRAINING


def test_a_subclass_gets_plain_operators():
    x, *operands = residual_inputs(CPU, LARGE)
    x, graphs = TwoTensor(x, -x).requires_grad_(), Graphs()
    y = freshly_compiled(fused_residual, graphs)(x, *operands)
    assert_equal([y.a, y.b], [eager_residual(part, *operands) for part in (x.a, x.b)])
    assert graphs.names() == []


def test_bad_input_is_refused_in_the_public_operators_name():
    x, bias, _, _ = masked_inputs()
    with pytest.raises(Exception, match=r"fused_postops: step 1 \(add\): the operand must have 8"):
        freshly_compiled(lambda: tp.fused_postops(x, [steps.relu(), steps.add(bias, dim=0)]))()
    with pytest.raises(Exception, match=r"\brelu: the input must be float64"):
        freshly_compiled(lambda: tp.relu(x > 0))()


def clamp(x):
    return tp.fused_postops(x, [steps.clamp(-1, 2)])


def test_clamp_needs_no_selection_without_derivatives(device):
    x, graphs = torch.tensor([-3, -1, 0, 2, 5, torch.nan], device=device), Graphs()
    assert_equal(freshly_compiled(clamp, graphs)(x), x.clamp(-1, 2))
    assert graphs.names("aten") == ["clamp"]


def by_autograd(x, function):
    return torch.autograd.grad(function(x.requires_grad_()).sum(), x)[0]


def by_dual_numbers(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(clamp(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


def by_export(x, strict):
    program = torch.export.export(tp.nn.FusedPostOps([steps.clamp(-1, 2)]), (x,), strict=strict)
    lowered = program.run_decompositions()
    # From PyTorch 2.14 on, the plain clamp would give the same gradient.
    assert torch.ops.aten.where.self in [node.target for node in lowered.graph.nodes]
    return by_autograd(x, lowered.module())


DERIVATIVES = {
    "training": lambda x, compile: by_autograd(x, compile(clamp)),
    "grad": lambda x, compile: compile(torch.func.grad(lambda x: clamp(x).sum()))(x),
    "jvp": lambda x, compile: compile(lambda x: torch.func.jvp(clamp, (x,), (x * 0 + 1,))[1])(x),
    "vmap": lambda x, compile: by_autograd(x, compile(torch.vmap(clamp))),
    "dual": lambda x, compile: compile(by_dual_numbers)(x),
}


@pytest.mark.parametrize("name", DERIVATIVES)
def test_compiled_clamp_has_no_slope_on_a_bound(device, name):
    x, graphs = torch.tensor([-3.0, -1, 0, 2, 5], device=device), Graphs()
    slopes = DERIVATIVES[name](x, lambda function: freshly_compiled(function, graphs))
    assert slopes.tolist() == [0, 0, 1, 0, 0]
    assert "where" in graphs.names("aten")


@pytest.mark.parametrize("strict", [False, True])
def test_exported_clamp_can_be_trained_later(device, strict):
    x = torch.tensor([-3.0, -1, 0, 2, 5], device=device)
    assert by_export(x, strict).tolist() == [0, 0, 1, 0, 0]
