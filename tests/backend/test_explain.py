"""`tp.explain`, and what else the backend tells: its log and its warnings."""

import inspect
import logging
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.backend_support import through_backend
from torch import nn
from torch._dynamo.testing import CompileCounter

import torch_postops as tp
from torch_postops._compiler import pipeline

pytestmark = pytest.mark.slow


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.linear, self.norm, self.breaks = nn.Linear(4, 4), nn.BatchNorm1d(4), breaks

    def forward(self, x, scale=2):
        h = F.gelu(self.linear(x)) * scale
        if self.breaks:
            torch._dynamo.graph_break()
        return self.norm(h.cumsum(0)) if scale == 3 else h.cumsum(0) ** 3


def line_of(text):
    lines, first = inspect.getsourcelines(Block)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


@pytest.fixture(autouse=True)
def _no_earlier_compilations():
    torch.compiler.reset()


@pytest.mark.parametrize("breaks", [False, True])
def test_entries_and_table(breaks):
    report = tp.explain(nn.Sequential(*(Block(breaks) for _ in range(3))), torch.randn(5, 4))
    fused = (("bias", "gelu", "mul"), line_of("F.gelu"), None)
    left = (("pow",), line_of("** 3"), "its exponent is not 2")
    assert [(e.operators, e.source, e.reason) for e in report.fused] == [fused] * 3
    assert [(e.operators, e.source, e.reason) for e in report.left] == [left] * 3
    lines = str(report).splitlines()
    assert lines[0] == "Kept for backward: 0.0 MiB. Recomputed in backward: 0.0 MiB."
    assert lines[lines.index("Fused: 3") :] == [
        "Fused: 3",
        f"  3 x bias, gelu, mul  {fused[1].rpartition('/')[2]}",
        "Products on our kernels: 0",
        "Left alone: 3",
        f"  3 x pow  {left[1].rpartition('/')[2]}  {left[2]}",
        "No loss on logits was found. One that is computed inside the model takes less memory.",
        *["Code that Dynamo could not trace is not listed: see TORCH_LOGS=graph_breaks."] * breaks,
    ]


def test_the_model_is_called_once_with_its_keywords():
    block = Block()
    assert tp.explain(block, x=torch.randn(5, 4), scale=3).fused
    assert block.norm.num_batches_tracked == 1


def test_a_model_of_pytorchs_layers_points_to_the_call():
    (entry,) = tp.explain(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(5, 4)).fused
    assert entry.source == f"{__file__}:{inspect.currentframe().f_lineno - 1}"


def test_a_call_is_either_fused_or_left():
    # The product can be read from its left side only, and the sum from its right.
    report = tp.explain(
        lambda x, row: (row + x.relu() * row).tanh(), torch.randn(5, 4), torch.ones(4)
    )
    assert [entry.operators for entry in report.fused] == [("relu", "mul", "add", "tanh")]
    assert report.left == []


@pytest.mark.parametrize("compiler", ["postops", "eager"])
def test_a_model_that_is_already_compiled(compiler):
    wrapped, in_place, x = torch.compile(Block(), backend=compiler), Block(), torch.randn(5, 4)
    in_place.compile(backend=compiler)
    by_hand = Block()
    by_hand.forward = torch.compile(by_hand.forward, backend=compiler)
    for model in (wrapped, in_place, by_hand.forward):
        model(x)
        assert len(tp.explain(model, x).fused) == 1
    # Inside a model, a function stays with the backend that it was compiled for.
    assert len(tp.explain(by_hand, x).fused) == (compiler == "postops")


def test_other_compiled_functions_stay_as_they_were():
    block, counter = Block().eval(), CompileCounter()
    compiled = torch.compile(block, backend=counter, fullgraph=True)
    compiled(torch.randn(5, 4))
    # PyTorch 2.11 counts these among the function's recompilations.
    for rows in range(2, 12 if torch.__version__ >= "2.13" else 4):
        assert len(tp.explain(block, torch.randn(rows, 4)).fused) == 1
    compiled(torch.randn(5, 4))
    assert counter.frame_count == 1
    compiled(torch.randn(6, 4))
    assert counter.frame_count == 2


def test_later_compilations_start_afresh():
    def note_sizes(module, inputs):
        sizes.extend(x for x in inputs if isinstance(x, torch.SymInt))
        return module

    block, sizes = Block(), []
    for rows in range(2, 12):
        assert tp.explain(block, torch.randn(rows, 4)).fused
    torch.compile(block, backend=note_sizes, fullgraph=True)(torch.randn(20, 4))
    assert sizes == []


def test_what_cannot_be_called():
    with pytest.raises(TypeError, match="explain: model must be callable, got Tensor"):
        tp.explain(torch.ones(1))


def test_the_log_has_a_line_for_each_row(caplog):
    with caplog.at_level(logging.DEBUG, "torch_postops"):
        through_backend(nn.Sequential(Block(), Block()))(torch.randn(5, 4))
    lines = [r.getMessage().partition(" at ")[0] for r in caplog.records if "postops" in r.name]
    assert lines == ["fused 2 x bias, gelu, mul", "left 2 x pow"]


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (torch.ones(3).as_subclass(Tagged), r"subclass \(Tagged\)"),
        (torch.ones(3, device="meta"), "no kernels for meta"),
    ],
)
def test_one_warning_where_a_whole_graph_is_left_alone(x, cause):
    pipeline._warn_once.cache_clear()
    with pytest.warns(UserWarning, match=f"left a whole graph unfused.*{cause}"):
        through_backend(lambda x: (x + 1).relu())(x)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch_postops")
        through_backend(lambda x: (x + 2).relu())(x)


@pytest.mark.parametrize(
    ("setting", "named"),
    [({"mode": "max-autotune"}, "max-autotune"), ({"options": {"epilogue_fusion": 1}}, "epilogue")],
)
def test_a_setting_that_is_not_ours_warns_and_is_ignored(setting, named):
    x = torch.randn(3, requires_grad=True)
    with pytest.warns(UserWarning, match=f"ignores .*{named}"):
        y = through_backend(lambda x: (x + 1).relu(), **setting)(x)
    assert "FusedPostops" in y.grad_fn.name()


def with_a_head(loss_of):
    """A function and its arguments, with logits of 2 MiB."""
    tensors = torch.randn(256, 8), torch.randn(2048, 8, requires_grad=True), torch.arange(256)
    return lambda x, weight, y: loss_of(F.linear(x, weight), y), *tensors


@pytest.mark.parametrize(
    ("loss_of", "advice"),
    [
        (lambda z, y: (F.cross_entropy(z, y), z), 'pass options={"return_logits": False}'),
        (lambda z, y: F.cross_entropy(z, y) + z.sum(), "`sum` reads them too"),
        (lambda z, y: F.cross_entropy(z.flip(0), y), "by a linear layer right before the loss"),
    ],
)
def test_the_logits_are_named_with_a_way_to_avoid_them(loss_of, advice):
    report = tp.explain(*with_a_head(loss_of))
    (logits,) = (entry for entry in report.kept if entry.nbytes == 2 * 2**20)
    assert logits.operators == ("logits",)
    assert advice in logits.reason
    assert "No loss" not in str(report)


def test_it_says_that_it_found_no_loss_or_left_one_alone():
    assert "No loss on logits was found" in str(tp.explain(*with_a_head(lambda z, y: z.tanh())))
    soft = str(tp.explain(*with_a_head(lambda z, y: F.cross_entropy(z, z.detach().softmax(1)))))
    assert "is left alone: its targets are not int64 class indices" in soft
    assert "No loss" not in soft


def test_it_says_that_recomputation_is_off():
    layers = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.ZeroPad1d(1), nn.Linear(258, 8))
    tp.compile(layers, options={"recompute": False})
    report = tp.explain(layers, torch.randn(1024, 64))
    reasons = {entry.operators[-1]: entry.reason for entry in report.kept}
    assert reasons["pad"] == 'the option "recompute" is off'
