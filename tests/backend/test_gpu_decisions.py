"""What the backend decides for a GPU: its launches, its bytes, and that the simulation is true."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, channels_last, kept_bytes, plain_models, randn, small_integers
from support.backend_support import check, through_backend
from support.single_fusions import FUSIONS
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode

import simulated_cuda
import torch_postops as tp
from benchmarks.models import blocks
from benchmarks.subjects.counts import count
from simulated_cuda.counting import counting
from torch_postops import _C, steps
from torch_postops._compiler import pipeline

pytestmark = pytest.mark.slow

BLOCKS = {
    name: block
    for name, block in blocks.BLOCKS.items()
    if name.startswith(("bottleneck", "bert", "llama", "unet"))
}
WORKS = BLOCKS | {block.title: block for block in FUSIONS}


@pytest.mark.parametrize("name", WORKS)
def test_launches_and_bytes(simulator_library, name):
    block = WORKS[name]
    eager, ours, _ = count(block)
    assert block.launches is None or ours.launches <= block.launches * eager.launches
    assert round(ours.bytes / eager.bytes, 2) <= block.bytes


def test_the_model_of_eager_agrees_with_a_count_by_hand(simulator_library):
    """Each batch norm is 3 launches and 6 bytes forward, and 2 and 10 in backward."""
    eager, _, elements = count(BLOCKS["bottleneck"])
    products, casts, counters, norms, relus, additions = 9, 6, 3, 15, 6, 2
    assert eager.launches == products + casts + counters + norms + relus + additions
    assert round(eager.bytes / elements) == 1.5 * (16 + 10) + 2 * 6


def prepared_calls(block, device):
    with torch.device(device):
        module, x = block.build()
    if not torch.cuda.is_available():  # Without cuDNN, a fake convolution's result is contiguous.
        x = x.contiguous()
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                weight = layer.weight.clone(memory_format=torch.contiguous_format)
                layer.weight = nn.Parameter(weight, weight.requires_grad)
    # `torch.autocast` turns itself off without a GPU.
    dtype = torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, block.autocast)
    torch.set_autocast_dtype(device, torch.bfloat16)
    try:
        with mock.patch.object(_C, "prepare_call", wraps=_C.prepare_call) as prepare:
            options = {"fast_dropout": block.fast_dropout}
            through_backend(module, options=options)(x.requires_grad_().clone())
    finally:
        torch.set_autocast_enabled(device, False)
        torch.set_autocast_dtype(device, dtype)
    return [call.kwargs for call in prepare.call_args_list]


@pytest.mark.filterwarnings("ignore:torch_postops was built without CUDA")
@pytest.mark.parametrize(
    "name", [name for name in WORKS if "quant" not in WORKS[name].title.lower()]
)
def test_fake_cuda_tensors_get_the_same_calls(simulator_library, name):
    if not torch.backends.cuda.is_built():
        pytest.skip("this PyTorch cannot fake CUDA tensors")
    with simulated_cuda.gpu():
        expected = prepared_calls(WORKS[name], "cpu")
    with (
        simulated_cuda.engine_for_fake_tensors(),
        FakeTensorMode(allow_non_fake_inputs=True),
        mock.patch.object(pipeline, "_PLAIN_TYPES", (FakeTensor, nn.Parameter)),
    ):
        assert prepared_calls(WORKS[name], "cuda") == expected


@pytest.mark.usefixtures("recomputation_everywhere", "own_losses_everywhere")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", plain_models.MODELS)
def test_a_gpu_keeps_as_little_as_the_cpu(simulator_library, name, autocast):
    def kept(context):
        model, batch = plain_models.MODELS[name](True)
        with context, torch.autocast("cpu", enabled=autocast, cache_enabled=False):
            compiled = through_backend(model)
            compiled(**batch)
            return kept_bytes(lambda: compiled(**batch).loss)

    # A choice of max pooling takes 2 bytes there, and not 1.
    allowance = 1.06 if name == "ResNet-50" else 1.0
    assert kept(simulated_cuda.gpu()) <= allowance * kept(contextlib.nullcontext())


def step_counts(function, *leaves):
    compiled = through_backend(function)
    grad = torch.ones_like(compiled(*leaves))
    with counting() as counts:
        torch.autograd.grad(compiled(*leaves), leaves, grad)
    return counts


@pytest.mark.usefixtures("own_losses_everywhere")
def test_the_loss_on_returned_logits_is_a_few_launches(simulator):
    logits = randn(16, 5001, device="cpu", dtype=torch.bfloat16, grad=True)
    counts = step_counts(lambda z: F.cross_entropy(z.float(), torch.arange(16)), logits)
    assert counts.launches - counts.by_kernel["aten::arange"][0] <= 12
    assert round(counts.bytes / logits.numel()) <= 8


@pytest.mark.usefixtures("own_losses_everywhere", "own_products_everywhere")
def test_a_head_gets_aligned_rows_even_across_a_graph_break(simulator):
    x, weight = (randn(n, 8, device="cpu", dtype=torch.bfloat16, grad=True) for n in (16, 21))
    logits, strides = through_backend(lambda x: F.linear(x, weight))(x), []
    logits.register_hook(lambda grad: strides.append(grad.stride()))
    through_backend(lambda z: F.cross_entropy(z, torch.arange(16)))(logits).backward()
    assert strides == [(24, 1)]


def test_a_recomputed_rms_norm_is_a_few_launches(simulator):
    x, weight = (
        randn(rows, 64, device="cpu", dtype=torch.bfloat16, grad=True) for rows in (2048, 64)
    )
    norm = plain_models.WrittenRmsNorm(64).bfloat16()
    counts = step_counts(lambda x, _, weight: norm(x) @ weight, x, norm.weight, weight)
    assert counts.launches - counts.by_kernel["aten::mm"][0] <= 5
    assert round(counts.bytes / x.numel()) <= 14


def launches_of(function):
    with counting() as counts:
        result = function()
    return result, counts.launches


@pytest.mark.parametrize(
    "make", [nn.BatchNorm2d, nn.LayerNorm, nn.RMSNorm, lambda n: nn.GroupNorm(2, n)]
)
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_norm_is_recomputed_in_one_launch_and_in_16_bits(simulator, make, layout, dtype):
    norm, conv = make(16), nn.Conv2d(16, 16, 3, bias=False)
    x = randn(16, 16, 16, 16, device="cpu", dtype=dtype, grad=True)
    if not isinstance(norm, (nn.LayerNorm, nn.RMSNorm)):
        x, conv.weight.data = layout(x), layout(conv.weight.data)
    if isinstance(norm, nn.RMSNorm) and torch.__version__ < "2.13":
        norm.to(dtype)  # Autocast leaves it alone there, and with two dtypes it stays PyTorch's.
    with torch.autocast("cpu"):
        y = through_backend(lambda x: conv(F.silu(norm(x * 2))))(x)
        expected = F.silu(norm(x * 2)).bfloat16()
    saved, launches = launches_of(lambda: y.grad_fn._saved_input)
    assert launches == 1
    torch.testing.assert_close(saved, expected)


@pytest.mark.parametrize("fast_dropout", [False, True])
def test_dropout_does_not_block_recomputation(simulator, fast_dropout):
    x, weight = randn(256, 256, device="cpu", grad=True), torch.eye(256, requires_grad=True)
    function = through_backend(
        lambda x: F.dropout(F.gelu(x @ weight)).mm(weight), options={"fast_dropout": fast_dropout}
    )
    y = function(x)
    saved, launches = launches_of(lambda: y.grad_fn._saved_self)
    assert launches == 1
    assert_equal(saved, y.detach())
    assert kept_bytes(lambda: function(x)) == 2 * x.nbytes + x.numel() // 8


def test_a_dropout_without_saved_bits_is_not_drawn_again(gpu):
    x, weight = randn(256, 256, device=gpu), torch.eye(256, device=gpu, requires_grad=True)

    def function(x):
        h = x.sin()
        return F.dropout(h).mm(weight), h.mm(weight)

    y, _ = through_backend(function, options={"fast_dropout": True})(x)
    assert_equal(y.grad_fn._saved_self, y.detach())


def test_a_chain_draws_in_its_own_launch(simulator):
    x = randn(64, 64, device="cpu", grad=True)
    chain = [steps.gelu(), steps.dropout(0.1), steps.add(x.detach())]
    assert launches_of(lambda: tp.fused_postops(x, chain))[1] == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32], ids=str)
def test_an_expanded_mask_is_read_as_it_is(simulator, dtype):
    x, mask = small_integers(16, 64, 64, device="cpu", dtype=dtype), torch.rand(64, 64) > 0.5
    with counting() as counts:
        y = tp.fused_postops(x, [steps.masked_fill(mask.expand_as(x), 7)])
    assert_equal(y, x.masked_fill(mask, 7))
    assert (counts.launches, counts.bytes) == (1, 2 * x.nbytes + mask.nbytes)


def test_a_group_norm_stays_channels_last_only_where_nothing_can_tell(gpu):
    conv = nn.Conv2d(8, 8, 3).to(gpu)
    x = channels_last(randn(2, 8, 6, 6, device=gpu, grad=True))

    def hidden(x):
        return F.silu(F.group_norm(x, 2))

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for function in (hidden, lambda x: conv(hidden(x)), lambda x: conv(F.dropout(hidden(x)))):
            check(function, [x])
        conv.to(memory_format=torch.channels_last)
        check(lambda x: conv(F.dropout(hidden(x))), [x])
        assert check(lambda x: conv(hidden(x)), [x]).operators == ["group_norm, silu"]
