"""Whole training steps on a GPU: their memory, and that they are good citizens there."""

import copy

import pytest
import torch
from support import assert_equal, switches
from support.backend_support import through_backend
from support.gpu import captured, on_a_late_stream, synchronisation_forbidden

from benchmarks.agreement import check_agreement, exact_convolutions
from benchmarks.allocations import footprint
from benchmarks.models.measure import gradient_tolerance
from benchmarks.steps.plain_models import MODELS

pytestmark = pytest.mark.usefixtures("own_losses_everywhere", "_repeatable_convolutions")
each_model = pytest.mark.parametrize("name", MODELS)
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture
def _repeatable_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


class Step:
    def __init__(self, name, device, dtype=torch.bfloat16, options=None):
        """Without options, it is eager's. Without a dtype, it is in float32."""
        torch.manual_seed(0)
        model, batch = MODELS[name](True)
        self.model = copy.deepcopy(model).to(device)
        self.call = self.model if options is None else through_backend(self.model, options=options)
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


@each_model
@each_half
def test_a_recomputed_16_bit_value_has_forwards_bits(gpu, name, dtype):
    """Under a hook nothing is recomputed. The weights' gradients would show any other bit."""
    step, seen = Step(name, gpu, dtype, {}), {}

    def run(key):
        torch.manual_seed(1)
        nodes, waiting = {}, [(loss := step.forward()).grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in nodes:
                nodes[node] = None
                waiting += [following for following, _ in node.next_functions]
        saved = ("_saved_input", "_saved_mat1", "_saved_self")
        products = [n for n in nodes if n.name().startswith(("Conv", "Addmm", "Mm"))]
        seen[key] = [getattr(n, s) for n in products for s in saved if hasattr(n, s)]
        return loss

    # The norms then take one way in both runs, with or without a recipe.
    with switches.own_norms_everywhere():
        with switches.recomputation_everywhere():
            run("recomputed")
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda tensor: tensor):
            run("kept")
    assert len(seen["kept"]) > 10
    assert_equal(seen["recomputed"], seen["kept"])


@pytest.mark.parametrize(
    ("name", "kept", "peak"), [("ResNet-50", 0.66, 0.9), ("BERT", 0.6, 0.7), ("Llama", 0.5, 0.65)]
)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["float32", "autocast"])
@pytest.mark.usefixtures("recomputation_everywhere")
def test_less_is_kept(gpu, name, dtype, kept, peak):
    ours, eager = Step(name, gpu, dtype, {}).memory(), Step(name, gpu, dtype).memory()
    print(ours.kept / eager.kept, ours.peak / eager.peak)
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
def test_a_step_on_a_side_stream(gpu, name):
    step = Step(name, gpu, options={})
    expected, batch = step.seeded(), step.batch
    step.batch = {key: torch.zeros_like(tensor) for key, tensor in batch.items()}
    with on_a_late_stream(gpu):
        for key, tensor in batch.items():
            step.batch[key].copy_(tensor)
        found = step.seeded()
    check_agreement(found, expected)


@pytest.mark.parametrize("name", ["ResNet-50", "Llama"])
@pytest.mark.usefixtures("recomputation_everywhere")
def test_a_graph_captures_a_whole_step(gpu, name):
    step = Step(name, gpu, options={})
    replay = captured(step, gpu)
    for _ in range(2):
        for tensor in step.batch.values():
            tensor.copy_(tensor.roll(1, -1))
        check_agreement(replay(), step())


@pytest.mark.parametrize("fast_dropout", [False, True])
@pytest.mark.usefixtures("recomputation_everywhere")
def test_each_replay_of_a_graph_draws_the_masks_of_its_seed(gpu, fast_dropout):
    step = Step("BERT", gpu, options={"fast_dropout": fast_dropout})
    replay = captured(step, gpu)
    torch.manual_seed(1)
    first, second = replay(), replay()
    assert first[0] != second[0]
    check_agreement(first, step.seeded())
