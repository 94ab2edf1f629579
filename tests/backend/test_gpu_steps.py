"""Whole training steps on a GPU: their memory, and that they are good citizens there."""

import contextlib
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, randn, switches
from support.backend_support import logged, through_backend
from support.gpu import captured, on_a_late_stream, synchronisation_forbidden
from support.plain_models import MODELS

import torch_postops as tp
from benchmarks.harness.agreement import check_agreement, exact_convolutions, gradient_tolerance
from benchmarks.harness.allocations import footprint

pytestmark = pytest.mark.usefixtures("_loss_threshold", "_repeatable_convolutions")
each_loss_threshold = pytest.mark.parametrize("_loss_threshold", ["off", "default"], indirect=True)
each_model = pytest.mark.parametrize("name", MODELS)
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture
def _loss_threshold(request):
    """These models are too small for the fused loss, so the threshold is off unless a test asks."""
    is_off = getattr(request, "param", "off") == "off"
    torch.compiler.reset()  # A compiled graph keeps the choice that was made when it was traced.
    with switches.own_losses_everywhere() if is_off else contextlib.nullcontext():
        yield


@pytest.fixture
def _repeatable_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


class Step:
    def __init__(self, name, device, dtype=torch.bfloat16, options=None, compile=through_backend):
        """Without options, it is eager's. Without a dtype, it is in float32."""
        torch.manual_seed(0)
        model, batch = MODELS[name](True)
        self.model = copy.deepcopy(model).to(device)
        self.call = self.model if options is None else compile(self.model, options=options)
        self.batch = {key: tensor.to(device) for key, tensor in batch.items()}
        self.device, self.dtype = device, dtype

    def forward(self):
        # A graph cannot capture autocast's cache.
        with torch.autocast(self.device.type, self.dtype, bool(self.dtype), cache_enabled=False):
            return self.call(**self.batch).loss

    def backward(self, loss):
        return torch.autograd.grad(loss * 1024, list(self.model.parameters()))

    def __call__(self):
        loss = self.forward()
        return [loss.detach(), *self.backward(loss)]

    def seeded(self):
        torch.manual_seed(1)
        return self()

    def memory(self):
        self()
        return footprint(self.forward, self.backward, self.device.type)


@each_model
@each_loss_threshold
def test_float32_gives_eagers_results_and_masks(gpu, name):
    ours, eager = Step(name, gpu, None, {}), Step(name, gpu, None)
    check_agreement(ours.seeded(), eager.seeded(), None, gradient_tolerance(eager.model))
    torch.testing.assert_close(*(list(step.model.buffers()) for step in (ours, eager)))


@each_model
@each_half
def test_autocast_is_as_accurate_as_eagers(gpu, name, dtype):
    steps = Step(name, gpu, dtype, {}), Step(name, gpu, None), Step(name, gpu, dtype)
    for step in steps:
        step.model.train(name != "BERT")  # A GPU's masks follow the dtype.
    with exact_convolutions():
        check_agreement(*(step() for step in steps), gradient_tolerance(steps[0].model))


@each_half
def test_16_bit_dropout_has_eagers_masks(gpu, dtype):
    ours, eager = Step("BERT", gpu, dtype, {}), Step("BERT", gpu, dtype)
    # Other masks would move each gradient by a third.
    check_agreement(ours.seeded(), eager.seeded(), gradient_tolerance=0.03)


def written_rms(h, weight):
    wide = h.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype)


TAILS = {
    "gelu": lambda h, g, w: F.gelu(h),
    "gate": lambda h, g, w: F.silu(h) * g,
    "batch norm": lambda h, g, w: F.relu(F.batch_norm(h, None, None, w, w, True) + g),
    "group norm": lambda h, g, w: F.silu(F.group_norm(h.view(4, 128, 64), 8, w, w)).view_as(h),
    "layer norm": lambda h, g, w: F.layer_norm(F.dropout(h) + g, [128], w, w),
    "rms norm": lambda h, g, w: F.rms_norm(h.float() + g, [128], w),
    "written rms norm": lambda h, g, w: written_rms(h, w),
}


@pytest.mark.parametrize("tail", TAILS)
@each_half
@pytest.mark.usefixtures("recomputation_everywhere")
def test_a_recomputed_16_bit_value_has_forwards_bits(gpu, tail, dtype):
    """A product with the identity returns what forward gave it."""
    x, weight = randn(256, 128, device=gpu, grad=True), randn(128, device=gpu, grad=True)
    identity = torch.eye(128, device=gpu, requires_grad=True)

    def function(x):
        h, g = x.mm(identity), x.flip(0).mm(identity)
        return TAILS[tail](h, g, weight).mm(identity), (h.sin() + g.sin()).sum()

    with torch.autocast(gpu.type, dtype):
        y, _ = through_backend(function)(x)
    assert footprint(lambda: y.grad_fn._saved_self, id, gpu.type).kept >= y.nbytes  # made anew
    assert_equal(y.grad_fn._saved_self, y.detach())


@pytest.mark.parametrize(
    ("name", "kept", "peak"), [("ResNet-50", 0.66, 1), ("BERT", 0.66, 0.75), ("Llama", 0.6, 0.62)]
)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["float32", "autocast"])
@pytest.mark.usefixtures("recomputation_everywhere")
def test_less_is_kept(gpu, name, dtype, kept, peak):
    ours, eager = Step(name, gpu, dtype, {}).memory(), Step(name, gpu, dtype).memory()
    assert ours.kept <= kept * eager.kept
    if gpu.type != "cuda":  # There cuDNN's working memory would set the peak of so small a model.
        assert ours.peak <= peak * eager.peak


@each_model
@pytest.mark.parametrize("fast_dropout", [False, True])
@pytest.mark.usefixtures("recomputation_everywhere")
def test_nothing_synchronises(gpu, name, fast_dropout):
    step = Step(name, gpu, options={"fast_dropout": fast_dropout})
    step()
    with synchronisation_forbidden(gpu):
        step()


@each_model
@pytest.mark.usefixtures("recomputation_everywhere")
def test_a_step_on_a_side_stream(cuda, name):
    step = Step(name, cuda, options={})
    expected, batch = step.seeded(), step.batch
    step.batch = {key: torch.zeros_like(tensor) for key, tensor in batch.items()}
    with on_a_late_stream(cuda):
        for key, tensor in batch.items():
            step.batch[key].copy_(tensor)
        found = step.seeded()
    check_agreement(found, expected)


@pytest.mark.parametrize("name", ["ResNet-50", "Llama"])
@pytest.mark.parametrize("compile", [through_backend, tp.compile], ids=["whole", "in parts"])
@each_loss_threshold
@pytest.mark.usefixtures("recomputation_everywhere")
def test_a_graph_captures_a_whole_step(cuda, name, compile):
    step = Step(name, cuda, options={}, compile=compile)
    replay = captured(step)
    for _ in range(2):
        for tensor in step.batch.values():
            tensor.copy_(tensor.roll(1, -1))
        check_agreement(replay(), step())


@pytest.mark.parametrize("fast_dropout", [False, True])
@pytest.mark.usefixtures("recomputation_everywhere")
def test_each_replay_of_a_graph_draws_the_masks_of_its_seed(cuda, fast_dropout):
    step = Step("BERT", cuda, options={"fast_dropout": fast_dropout})
    replay = captured(step)
    torch.manual_seed(1)
    first, second = replay(), replay()
    assert first[0] != second[0]
    check_agreement(first, step.seeded())


@each_half
@pytest.mark.usefixtures("recomputation_everywhere")
def test_attention_with_a_row_that_is_wholly_masked(gpu, dtype):
    """Some of PyTorch's kernels hide a score with a finite number."""
    x = randn(2, 4, 128, 64, device=gpu, dtype=dtype, grad=True)
    shown = torch.ones(128, 128, dtype=torch.bool, device=gpu).tril(-1)

    def attend(x):
        return F.scaled_dot_product_attention(x, x * 2, x * 3, shown.clone())

    assert_equal(through_backend(attend)(x), attend(x))


@pytest.mark.usefixtures("recomputation_everywhere")
def test_a_written_gelu_that_autocast_widens_is_one_step(gpu):
    x, weight = randn(64, 32, device=gpu, grad=True), randn(32, 32, device=gpu, grad=True)

    def mlp(x):
        h = x @ weight
        inner = math.sqrt(2 / math.pi) * (h + 0.044715 * torch.pow(h, 3.0))
        return (0.5 * h * (1.0 + torch.tanh(inner))) @ weight

    def results(function, autocast):
        with torch.autocast(gpu.type, torch.bfloat16, autocast):
            y = function(x)
        return [y.detach(), *torch.autograd.grad(y.float().square().sum(), [x, weight])]

    with logged() as log:
        found = results(through_backend(mlp), True)
    assert log.operators == ["gelu_tanh"]
    check_agreement(found, results(mlp, False), results(mlp, True))
