"""What changes after compiling, or between forward and backward, matters no more than in eager."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, kept_bytes
from support.backend_support import through_backend
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.slow


def parameter(*shape, device, trained=True):
    return nn.Parameter(torch.randn(shape, dtype=torch.float64).to(device), trained)


@pytest.mark.parametrize(
    "reader",
    [
        "F.linear(h, frozen)",
        "h @ frozen",
        "torch.addmm(h, x, trained)",
        "F.rms_norm(h.float(), [128]).double()",
        "F.scaled_dot_product_attention(h, x, x)",
    ],
)
def test_a_write_to_what_another_reader_does_not_keep(device, reader):
    x, trained = parameter(256, 128, device=device), parameter(128, 128, device=device)
    names = {"torch": torch, "F": F, "trained": trained, "frozen": trained.detach().clone()}
    source = f"def f(x):\n h = x * 2\n h += {reader} + F.dropout(h, 0.1) @ trained\n return h"
    exec(source, names)

    def gradients(function):
        torch.manual_seed(0)
        return torch.autograd.grad(function(x).sin().sum(), [x, trained])

    ours, eagers = gradients(through_backend(names["f"])), gradients(names["f"])
    torch.testing.assert_close(ours, eagers, rtol=1e-4, atol=1e-4)


def through_data(tensor):
    tensor.data.clamp_(-0.5, 0.5)


def by_fused_adam(tensor):
    tensor.grad = torch.ones_like(tensor)
    torch.optim.Adam([tensor], lr=0.5, fused=True).step()


# Each with the tensor that changes, and those whose gradients eager still gets right.
UNSEEN_WRITES = [
    ("F.linear(x, F.layer_norm(w, [128]))", "w", "x"),
    ("F.linear(x, F.gelu(w.t()))", "w", "x"),
    ("F.layer_norm(w, [128]) * x", "w", "x"),
    ("F.silu(F.layer_norm(x, [128], scale, shift))", "shift", "x scale shift"),
    ("F.silu(F.layer_norm(x, [128], scale, shift))", "scale", "scale shift"),
    ("F.silu(F.batch_norm(x * 2, None, None, scale, shift, True)) @ w", "scale", "w shift"),
    ("F.silu(x * scale + shift) @ w", "scale", "w scale shift"),
    ("F.silu(x * w)", "w", "w"),
    ("w.sigmoid() * x", "w", "w x"),
    ("F.silu(w) * x", "w", "x"),
]


@pytest.mark.parametrize("write", [through_data, by_fused_adam])
@pytest.mark.parametrize(("code", "written", "still_right"), UNSEEN_WRITES)
def test_a_write_that_leaves_no_trace(device, write, code, written, still_right):
    shapes = {"x": (128, 128), "w": (128, 128), "scale": (128,), "shift": (128,)}
    tensors = {name: parameter(*shape, device=device) for name, shape in shapes.items()}
    function = eval(f"lambda x, w, scale, shift: ({code}).sin().sum()")
    wanted = [tensors[name] for name in still_right.split()]
    expected = torch.autograd.grad(function(**tensors), wanted)
    loss = through_backend(function)(**tensors)
    write(tensors[written])
    torch.testing.assert_close(torch.autograd.grad(loss, wanted), expected)


def test_running_statistics_that_move_before_backward(device):
    model = nn.Sequential(nn.BatchNorm1d(64), nn.SiLU(), nn.Linear(64, 64)).to(device).double()
    x = parameter(256, 64, device=device)
    wanted = [x, *model.parameters()]
    expected = torch.autograd.grad(model.eval()(x * 1).sum(), wanted)
    loss = through_backend(lambda x: model(x * 1).sum())(x)
    model.train()(x * 3 + 5)
    torch.testing.assert_close(torch.autograd.grad(loss, wanted), expected)


def block():
    return nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128))


@pytest.mark.parametrize("rows", [(48, 512), (512, 48), (3, 9, 512)])
def test_a_checkpoint_recomputes_through_the_graph_of_another_size(device, rows):
    eager = block().to(device).double()
    ours = through_backend(copy.deepcopy(eager))
    inputs = [parameter(count, 128, device=device) for count in rows]

    def gradients(model):
        loss = sum(checkpoint(model, x * 1, use_reentrant=False).sin().sum() for x in inputs)
        return torch.autograd.grad(loss, [*inputs, *model.parameters()])

    torch.testing.assert_close(gradients(ours), gradients(eager))


def test_a_checkpoint_whose_first_length_happens_to_equal_the_width():
    a, b = (nn.Linear(64, 64).double() for _ in range(2))
    w, g = parameter(64, 64, device="cpu"), parameter(64, device="cpu")
    inputs = [parameter(4, length, 64, device="cpu") for length in (64, 100)]

    def gated(x):
        return F.gelu(a(x) + b(x)) * (w @ g)

    def gradients(function):
        loss = sum(checkpoint(function, x * 1, use_reentrant=False).sum() for x in inputs)
        return torch.autograd.grad(loss, [*inputs, w, g])

    torch.testing.assert_close(gradients(through_backend(gated)), gradients(gated))


def test_what_is_kept_does_not_depend_on_earlier_sizes():
    model = block()

    def kept_after(*rows):
        compiled = through_backend(lambda x: model(x * 1))
        for count in (*rows, 512):
            compiled(torch.randn(count, 128))
        x = torch.randn(512, 128)
        return kept_bytes(lambda: compiled(x))

    assert kept_after(512, 9) == kept_after(9, 10) == kept_after()


@pytest.mark.parametrize("in_forward", [False, True])
def test_recomputing_ignores_the_autocast_of_backward(in_forward):
    """The CPU's autocast leaves norms alone, so this gives layer norm the rule that CUDA has."""

    def in_float32(x, shape, weight=None, bias=None, eps=1e-5, cudnn_enable=True):
        with torch.autocast("cpu", enabled=False):
            return torch.layer_norm(x.float(), shape, None, None, eps)

    def function(x):
        # The gaps keep the norm on PyTorch's kernel, as on CUDA.
        return F.layer_norm((x * 1)[:, :128], [128]) @ weight

    def gradient(f):
        with torch.autocast("cpu", enabled=in_forward):
            loss = f(x).float().sum()
        with torch.autocast("cpu", enabled=not in_forward):
            return torch.autograd.grad(loss, weight)

    x, weight = (torch.randn(*s).bfloat16().requires_grad_() for s in [(512, 130), (128, 8)])
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("layer_norm", in_float32, "AutocastCPU")
        assert_equal(gradient(through_backend(function)), gradient(function))


def test_a_dropout_rate_that_changes_to_zero_or_one():
    def function(x, p):
        return F.dropout(x.relu(), p) + 1

    compiled, x = through_backend(function), torch.randn(100)
    for p in (0.1, 0.2, 0.0, 1.0, 0.3):
        seen = []
        for f in (compiled, function):
            torch.manual_seed(0)
            seen.append((f(x, p), torch.rand(1)))
        assert_equal(*seen)


@pytest.mark.parametrize("code", ["x.clamp(max=n)", "F.hardtanh(x, 0.0, n)", "x.add(x, alpha=n)"])
@pytest.mark.parametrize("earlier", [(), (1.0, 2.0)], ids=["constant", "changing"])
def test_a_parameter_that_overflows_the_dtype_is_refused(code, earlier):
    function = eval(f"lambda x, n: ({code} * 2).relu()")
    compiled, x = through_backend(function, fullgraph=False), torch.randn(8).half()
    for n in earlier:
        assert_equal(compiled(x, n), function(x, n))
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(x, 1e6)


@pytest.mark.parametrize("code", ["w * 2 + 1", "(w * row).exp()", "F.silu(w - row)"])
def test_a_sparse_gradient_stays_sparse(device, code):
    w, row = parameter(6, 4, device=device), parameter(4, device=device, trained=False)
    function = eval(f"lambda w, row: {code}")

    def gradient(f):
        picked = F.embedding(torch.tensor([1, 4, 1], device=device), f(w, row), sparse=True)
        return torch.autograd.grad(picked.sum(), w)[0]

    ours, eagers = gradient(through_backend(function)), gradient(function)
    assert ours.is_sparse
    torch.testing.assert_close(ours.to_dense(), eagers.to_dense())


@pytest.mark.parametrize(
    ("dtype", "trains_input"), [(torch.float32, False), (torch.bfloat16, True)]
)
def test_a_write_to_an_input_that_an_rms_norm_does_not_keep(dtype, trains_input):
    weight = torch.ones(64, dtype=dtype, requires_grad=True)
    source = torch.randn(4, 64).to(dtype).requires_grad_(trains_input)

    def gradient(function):
        y = function(x := source.clone(), [64], scale := weight.clone())
        x.detach().zero_()
        if not trains_input:
            scale.detach().zero_()
        return torch.autograd.grad(y.sum(), weight)

    ours = gradient(through_backend(lambda *args: F.rms_norm(*args)))
    torch.testing.assert_close(ours, gradient(F.rms_norm))
