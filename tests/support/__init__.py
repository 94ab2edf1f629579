"""Dtypes, tensors and assertions that several test files use."""

import contextlib
import inspect
import itertools
import platform

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import torch_postops as tp
from torch_postops import steps

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8)
BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def each_dtype(dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=lambda t: str(t).removeprefix("torch."))


def on_gpu(device):
    """A real one, or the simulated one."""
    return tp._C.on_gpu(torch.device(device))


def randn(*shape, device, dtype=torch.float32, grad=False):
    """Drawn on the CPU, so that every device sees the same numbers."""
    return torch.randn(shape, dtype=torch.float64).to(dtype).to(device).requires_grad_(grad)


def small_integers(*shape, device, dtype=torch.float32, grad=False):
    """Data on which short chains and their sums are exact, whatever the order of operations."""
    return torch.randint(-3, 4, shape).to(dtype).to(device).requires_grad_(grad)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


each_layout = pytest.mark.parametrize(
    "layout", [torch.clone, channels_last], ids=["nchw", "channels_last"]
)


def sized_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def whole_buffer(tensor):
    """All of the storage behind a view, gaps included."""
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided([size], [1], 0)


@contextlib.contextmanager
def thread_count(count):
    original = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(original)


def kept_bytes(function):
    """What the call leaves allocated on the CPU, its result included."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = function()
    del result
    return sum(event.nbytes() for event in profile.kineto_results.events())


def peak_bytes(function):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def assert_equal(actual, expected, context=""):
    torch.testing.assert_close(
        actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{text}\n{context}"
    )


def assert_same_bits(actual, expected, context=""):
    """Equal down to the sign of zero. Any NaN stands for any other."""
    assert_equal(actual, expected, context)
    bits = BITS[actual.element_size()]
    actual, expected = (t.detach().masked_fill(t.isnan(), 0).view(bits) for t in (actual, expected))
    assert_equal(actual, expected, f"the signs of zero differ\n{context}")


def assert_relu_bits(actual, expected, backend):
    """PyTorch's relu(-0.0) has one sign only on x86 CPUs, so elsewhere either zero passes."""
    if backend == "cpu" and platform.machine() == "x86_64":
        assert_same_bits(actual, expected)
    else:
        assert_equal(actual, expected)


def residual(bias, skip, weight):
    """The chain of a residual block, which is exact on `small_integers`."""
    return [steps.add(bias, dim=1), steps.leaky_relu(0.5), steps.add(skip), steps.prelu(weight)]


def fused_residual(x, *operands):
    return tp.fused_postops(x, residual(*operands))


def eager_residual(x, bias, skip, weight):
    v = torch.nn.functional.leaky_relu(x + bias[:, None, None], 0.5) + skip
    return torch.where(v > 0, v, weight[:, None, None] * v)


def residual_inputs(device, shape=(2, 3, 7, 7), dtype=torch.float32, grad=False):
    """Arguments for `eager_residual`; all but the first are those of `residual`."""
    shapes = (shape, shape[1:2], shape, shape[1:2])
    return [small_integers(*s, device=device, dtype=dtype, grad=grad) for s in shapes]


class OpLog(TorchDispatchMode):
    """Lists the operators that reach the backend."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))

    def names(self, namespace):
        return [op.overloadpacket.__name__ for op in self.ops if op.namespace == namespace]


class PrivateCalls(TorchDispatchMode):
    """Keeps the last call of each private operator, with copies of its arguments."""

    def __init__(self):
        super().__init__()
        self.by_name = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torch_postops":
            copies = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)
            self.by_name[op.overloadpacket.__name__] = (op, list(copies))
        return op(*args, **(kwargs or {}))


class _OperatorCalls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "namespace", None) == "torch_postops":
            self.calls.append((function, args, kwargs or {}))
        return function(*args, **(kwargs or {}))


def operator_call(function, *args, **kwargs):
    """The dispatcher operator that a public function calls, with its arguments and keywords."""
    with _OperatorCalls() as mode:
        function(*args, **kwargs)
    (call,) = (call for call in mode.calls if "_keep_mask" not in str(call[0]))
    return call


def upstream_for(y):
    """A gradient that is exact, and differs along the rows."""
    return (torch.arange(y.numel()) % 5 - 2).view(y.shape).to(y)


def with_gradients(y, inputs):
    return y, *torch.autograd.grad(y, list(inputs), upstream_for(y))


def our_nodes(traced):
    nodes = traced.graph.nodes
    return [node for node in nodes if getattr(node.target, "namespace", "") == "torch_postops"]


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def freshly_compiled(function, compiler="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, backend=compiler, fullgraph=True, **options)
