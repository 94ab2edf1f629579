"""`tp.compile` trains a model as eager does, traces little, and leaves it an ordinary model."""

import contextlib
import copy
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from support import kept_bytes, stacks
from support.backend_support import logged
from support.stacks import STACKS, Block, tokens
from torch import nn
from torch._dynamo.utils import counters
from torch.autograd import forward_ad
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize

import torch_postops as tp
from torch_postops._compiler.regions import running

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_losses_everywhere")]
each_stack = pytest.mark.parametrize("stack", STACKS)


def twins(stack, depth=4, **options):
    eager = stack(depth)
    return tp.compile(copy.deepcopy(eager), **options), eager


def step(model, *batch):
    torch.manual_seed(1)
    loss = model(*batch)
    if not torch.is_grad_enabled():
        return loss
    model.zero_grad()
    loss.backward()
    return [loss, *(parameter.grad for parameter in model.parameters())]


def check_step(ours, eager, *batch):
    """Returns the chains that ran."""
    batch = batch or [tokens()]
    with logged() as log:
        found = step(ours, *batch)
    torch.testing.assert_close(found, step(eager, *batch))
    return log.operators


def count_gelus(chains):
    return sum("gelu" in chain for chain in chains)


@contextlib.contextmanager
def traced():
    """Gives a function that counts the calls which Dynamo has put into graphs in the block."""
    before = counters["stats"]["calls_captured"]
    yield lambda: counters["stats"]["calls_captured"] - before


@each_stack
def test_depth_costs_no_tracing_and_the_head_meets_its_loss(stack):
    calls = []
    for depth in (2, 12):
        torch.compiler.reset()
        with traced() as count:
            chains = check_step(*twins(stack, depth))
        calls.append(count())
        assert count_gelus(chains) == depth
        assert chains[-1] == "linear, cross_entropy"
    # One function that has both the loop and the loss is traced whole.
    assert (calls[0] == calls[1]) == (stack is not stacks.Flat)


@pytest.mark.parametrize("stack", [stacks.Nested, stacks.Flat, stacks.Sequence, stacks.Wrapper])
@pytest.mark.usefixtures("recomputation_everywhere")
def test_it_keeps_as_little_as_one_graph_and_explain_says_how_much(stack):
    (ours, whole), batch = twins(stack), tokens(8, 32)
    whole.compile(backend="postops")
    ours(batch), whole(batch)
    kept = kept_bytes(lambda: ours(batch))
    assert kept <= kept_bytes(lambda: whole(batch))
    with traced() as count:
        report = tp.explain(ours, batch)
    assert count() == 0
    assert sum(entry.nbytes for entry in report.kept) == pytest.approx(kept, abs=8)
    assert "graph break" not in repr(report)


def test_explain_counts_what_the_eager_parts_keep():
    model = tp.compile(nn.Sequential(Block(), Block(), nn.Tanh(), nn.Linear(32, 1)))
    x = torch.randn(1024, 32)
    report = tp.explain(model, x)
    assert [e.nbytes for e in report.kept if "outside the compiled" in e.reason] == [x.nbytes]


def test_many_shapes_and_modes_stay_fused():
    ours, eager = twins(stacks.Nested)
    for shape in [(4, 8), (4, 9), (3, 9), (1, 9), (5, 1), (1, 1)]:
        for is_training in (True, False):
            ours.train(is_training), eager.train(is_training)
            with torch.set_grad_enabled(is_training):
                assert count_gelus(check_step(ours, eager, tokens(*shape))) == 4
    with traced() as count:
        for length in range(2, 12):
            check_step(ours, eager, tokens(length + 1, length))
    assert count() == 0


def test_a_cache_with_a_place_for_each_block_costs_no_tracing():
    calls = []
    for depth in (3, 12):
        torch.compiler.reset()
        models, batch, results = twins(stacks.Nested, depth), tokens(), []
        with traced() as count, logged() as log:
            for model in models:
                cache = stacks.Cache(depth)
                model(batch, cache)
                results.append([step(model, batch, cache), cache.sums])
        torch.testing.assert_close(*results)
        assert count_gelus(log.operators) == 2 * depth
        calls.append(count())
    assert calls[0] == calls[1]


def test_decoding_a_token_is_left_to_eager():
    (ours, eager), caches = twins(stacks.Nested), [stacks.Cache(4), stacks.Cache(4)]
    with torch.no_grad(), logged() as log:
        for batch in tokens().split(1, dim=1):
            assert ours(batch, caches[0]) == eager(batch, caches[1])
    assert not log.operators


class Scaled(Block):
    def forward(self, x, cache=None):
        h = super().forward(x) / (self.index + 1)
        return h if self.index % 3 else -h * [1, 2, 3, 4][self.index // 3]


def test_blocks_that_differ_in_a_constant_all_stay_fused():
    eager = stacks.Nested(12)
    eager.trunk.layers = nn.ModuleList(map(Scaled, range(12)))
    ours = tp.compile(copy.deepcopy(eager))
    for length in (8, 9, 1):
        assert count_gelus(check_step(ours, eager, tokens(4, length))) == 12


@each_stack
def test_a_hook_that_is_added_later_fires(stack):
    ours, eager = twins(stack)
    check_step(ours, eager)
    names = [name for name, _ in eager.named_modules()]
    block, head = (next(name for name in names if name.endswith(end)) for end in (".1", "head"))
    inner = next(name for name in names if name.startswith(f"{block}.norm"))
    for path in ("", block, inner, head):
        with contextlib.ExitStack() as hooks:
            for model in (ours, eager):
                module = model.get_submodule(path)
                hooks.enter_context(module.register_forward_hook(lambda _, __, y: y * 2))
            assert count_gelus(check_step(ours, eager)) == 4
        check_step(ours, eager)


@pytest.mark.parametrize("stack", [stacks.Nested, stacks.Flat])
@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_global_hook_that_is_added_later_fires(stack):
    ours, eager = twins(stack)
    check_step(ours, eager)
    with register_module_forward_hook(lambda _, __, y: y * 1.1):
        check_step(ours, eager)


def test_a_hook_that_collects_results_costs_no_tracing():
    ours, seen = twins(stacks.Nested)[0], []
    step(ours, tokens())
    for block in ours.trunk.layers:
        block.register_forward_hook(lambda _, __, y: seen.append(y))
    with traced() as count:
        step(ours, tokens()), step(ours, tokens())
    assert (len(seen), count()) == (8, 0)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints(use_reentrant):
    models = twins(stacks.Nested)
    for model in models:
        model.trunk.checkpoints = {"use_reentrant": use_reentrant}
    for length in (8, 9):
        assert count_gelus(check_step(*models, tokens(4, length))) >= 4


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_the_checkpoints_of_transformers_are_fused_inside(use_reentrant):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=100,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=3,
        num_attention_heads=4,
        attention_dropout=0.1,
    )
    eager = transformers.LlamaForCausalLM(config)
    ours = tp.compile(copy.deepcopy(eager))
    for model in (ours, eager):
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})

    def run(model, batch):
        torch.manual_seed(0)
        model.zero_grad()
        with logged() as log:
            model(batch, labels=batch, use_cache=False).loss.backward()
        torch.testing.assert_close(*([x.grad for x in m.parameters()] for m in (model, eager)))
        return sum("silu" in chain for chain in log.operators)

    for batch in (tokens(2, 8), tokens(2, 9)):
        assert run(eager, batch) == 0
        assert run(ours, batch) == (6 if use_reentrant else 3)
    assert b"torch_postops" not in pickle.dumps(ours.model.layers)
    assert run(copy.deepcopy(ours), batch) == 0


def renamed(self, x, cache=None):
    return x + self.down(F.gelu(self.up(self.norm(x))))


def unnamed(function):
    return lambda *args: function(*args)


class Aliased(Block):
    forward = renamed


class Decorated(Block):
    @unnamed
    def forward(self, x, cache=None):
        return renamed(self, x)


class Patched(Block):
    def __init__(self, index):
        super().__init__(index)
        self.forward = types.MethodType(renamed, self)


@pytest.mark.parametrize("block", [Aliased, Decorated, Patched])
def test_a_forward_by_another_name(block):
    eager = stacks.Nested(3)
    eager.trunk.layers = nn.ModuleList(map(block, range(3)))
    assert count_gelus(check_step(tp.compile(copy.deepcopy(eager)), eager)) == 3


class Subclass(stacks.Nested):
    def forward(self, tokens):
        return super().forward(tokens) * 2


class Guarded(stacks.Sequence):
    def forward(self, tokens):
        x: torch.Tensor = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        x: torch.Tensor = x + 1
        if x.isnan().any():
            raise ValueError
        return self.judge(self.head(x).flatten(0, 1), tokens.flatten())


class Regularised(stacks.Sequence):
    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        loss = F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())
        for block in self.blocks:
            loss = loss + block.up.weight.square().mean()
        return loss


@pytest.mark.parametrize("stack", [Subclass, Guarded, Regularised])
def test_other_ways_to_the_loss(stack):
    chains = check_step(*twins(stack))
    assert count_gelus(chains) == 4
    assert "linear, cross_entropy" in chains


def with_func_grad(model, x):
    return torch.func.grad(lambda x: model(x).square().sum())(x)


def with_forward_ad(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent


def with_fx(model, x):
    return torch.fx.symbolic_trace(model)(x)


def with_jit_trace(model, x):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("PyTorch 2.16 has no TorchScript")
    return torch.jit.trace(model, x)(x)


@pytest.mark.parametrize("use", [with_func_grad, with_forward_ad, with_fx, with_jit_trace])
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_transforms_see_the_plain_model_and_leave_it_fused(use):
    (ours, eager), x = twins(lambda _: nn.Sequential(Block(), Block(), Block())), torch.randn(4, 32)
    torch.testing.assert_close(use(ours, x), use(eager, x))
    with logged() as log:
        ours(x)
    assert count_gelus(log.operators) == 3


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_that_makes_nested_tensors_stays_fused_in_training():
    torch.compiler.reset()  # After another rate of dropout, Dynamo would make this one dynamic.
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, "gelu", batch_first=True)
    ours, eager = twins(lambda depth: nn.TransformerEncoder(layer, depth).eval())
    x, padding = torch.randn(3, 6, 32), torch.arange(6) >= torch.tensor([[6], [4], [3]])
    with torch.no_grad():
        torch.testing.assert_close(*(m(x, src_key_padding_mask=padding) for m in (ours, eager)))
    with logged() as log:
        ours.train()(x)
    assert count_gelus(log.operators) == 4


@each_stack
def test_a_replica_of_data_parallel_runs_its_own_layers(stack):
    model, batch = tp.compile(stack(2)), tokens()
    other, replica = stack(2), model._replicate_for_data_parallel()
    replica._modules = other.eval()._modules
    running._warn_of_replicas.cache_clear()
    with pytest.warns(UserWarning, match="DataParallel run uncompiled") as caught:
        assert replica(batch) == replica(batch) == other(batch)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error:The .grad attribute")
def test_where_warnings_are_errors():
    check_step(*twins(stacks.Flat))


@each_stack
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_an_ordinary_model(stack, duplicate):
    ours, eager = twins(stack)
    step(ours, tokens())
    assert b"torch_postops" not in pickle.dumps(ours)
    other = duplicate(ours)
    nn.init.zeros_(next(ours.parameters()))
    assert check_step(other, eager) == []


def test_a_copy_of_a_parametrized_model_is_ordinary_too():
    """Its class copies every attribute."""
    eager = stacks.Nested(3)
    eager.scale = nn.Parameter(torch.ones(1))
    parametrize.register_parametrization(eager, "scale", nn.Identity())
    ours = tp.compile(copy.deepcopy(eager))
    assert check_step(copy.deepcopy(ours), eager) == []


@each_stack
def test_it_changes_the_model_in_place_and_can_be_called_twice(stack):
    model = stack(3)
    eager = copy.deepcopy(model)
    assert tp.compile(model) is model
    assert type(model) is stack
    assert model.forward.__func__ is stack.forward
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    chains = check_step(model, eager)
    with traced() as count:
        assert check_step(tp.compile(model), eager) == chains
    assert count() == 0


@pytest.mark.usefixtures("recomputation_everywhere")
def test_the_last_options_hold():
    model = tp.compile(stacks.Nested(3), {"recompute": False})
    assert not tp.explain(model, tokens()).recomputed
    assert tp.explain(tp.compile(model), tokens()).recomputed


def test_a_model_without_repeated_blocks_is_one_graph():
    eager = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.SiLU(), nn.Flatten(0))
    ours, x = tp.compile(copy.deepcopy(eager)), torch.randn(4, 8)
    graphs = counters["stats"]["unique_graphs"]
    with logged() as log:
        torch.testing.assert_close(ours(x), eager(x))
    assert counters["stats"]["unique_graphs"] == graphs + 1
    assert log.operators == ["bias, gelu", "bias, silu"]


def test_a_lazy_model():
    ours = tp.compile(nn.Sequential(*(nn.Sequential(nn.ReLU(), nn.LazyLinear(8)) for _ in "abc")))
    x = torch.randn(4, 5)
    for _ in range(2):
        torch.testing.assert_close(ours(x), copy.deepcopy(ours)(x))


@each_stack
def test_other_compilers_see_the_plain_model(stack):
    (ours, eager), batch = twins(stack), tokens()
    step(ours, batch)
    graphs = []
    whole = torch.compile(
        ours, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    torch.testing.assert_close(step(whole, batch), step(eager, batch))
    assert len(graphs) == 1
    ours.eval(), eager.eval()
    torch.testing.assert_close(torch.export.export(ours, (batch,)).module()(batch), eager(batch))


def test_it_leaves_no_setting_changed_and_no_code_skipped():
    def settings():
        configs = torch._dynamo.config, torch.compiler.config
        return [config.get_config_copy() for config in configs]

    torch.compile(torch.sin, backend="postops")(torch.ones(1))
    before, (ours, eager) = settings(), twins(stacks.Wrapper)
    check_step(ours, eager)
    assert settings() == before
    eager.compile(backend="postops", fullgraph=True)
    assert check_step(eager, ours)[-1] == "linear, cross_entropy"


def test_many_models_of_one_class_all_stay_fused():
    for _ in range(10):
        assert count_gelus(check_step(*twins(stacks.Nested, 2))) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([F.relu], "must be an nn.Module, got function"),
        ([Block], "must be an nn.Module, got type"),
        ([Block(), "fast"], "options must be a dict or None, got str"),
        ([Block(), {"recompute": 1}], "'recompute' must be a bool"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(TypeError, match=message):
        tp.compile(*arguments)
