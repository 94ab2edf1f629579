"""What is kept is chosen over the whole graph, and PyTorch's cheap operators are recomputed too."""

import contextlib
import copy
import gc
import itertools
import threading

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, channels_last, each_layout, kept_bytes, peak_bytes, randn
from support.backend_support import check, through_backend
from support.profiling import profiled
from support.switches import own_products_everywhere
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_postops as tp
from torch_postops._compiler.memory import cut

pytestmark = pytest.mark.slow

everywhere = pytest.mark.usefixtures("recomputation_everywhere")


def conv(inputs, outputs, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False, **options)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(8 * n), nn.ReLU(), conv(8 * n, 8)) for n in range(1, 6)
        )
        self.stem = conv(8, 8)

    def forward(self, x):
        features = [self.stem(x)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return features[-1]


class Hourglass(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom = (
            nn.Sequential(conv(8, 8), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(2)
        )
        self.up = conv(16, 1)

    def forward(self, x):
        skip = self.down(x)
        low = self.bottom(F.max_pool2d(skip, 2))
        return self.up(torch.cat([skip, F.interpolate(low, scale_factor=2, mode="bilinear")], 1))


class Adapted(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(inputs, 2, False), nn.Linear(2, outputs, False))

    def forward(self, x):
        return self.base(x) + self.adapter(x) * 0.5


class AdaptedMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = Adapted(64, 256), Adapted(64, 256), Adapted(256, 1)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Attention(nn.Module):
    def __init__(self, is_written_out=False):
        super().__init__()
        self.qkv, self.is_written_out = nn.Linear(64, 12), is_written_out

    def forward(self, x):
        q, k, v = self.qkv(x).flatten(1, 2)[:, None, :128].chunk(3, -1)
        if self.is_written_out:
            return F.dropout((q @ k.mT).softmax(-1), 0.1) @ v
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.1)


def frozen():
    stages = [nn.Sequential(conv(8, 8), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(3)]
    layers = [*stages, conv(8, 8), nn.ReLU(), nn.AvgPool2d(3, 1, 1), conv(8, 1)]
    return nn.Sequential(*layers).eval().requires_grad_(False)


# Each with the share of eager's memory that is enough for it.
NETWORKS = {
    "dense": (Dense, 0.25),
    "hourglass": (Hourglass, 0.35),
    "adapted": (AdaptedMlp, 0.53),
    "attention": (Attention, 0.45),
    "written_attention": (lambda: Attention(is_written_out=True), 0.5),
    "frozen": (frozen, 0.05),
}
each_network = pytest.mark.parametrize("name", NETWORKS)


@pytest.fixture(autouse=True)
def _fused_however_small(request):
    if "name" in request.fixturenames and request.getfixturevalue("name") == "written_attention":
        request.getfixturevalue("own_products_everywhere")


def network_and_input(name, device="cpu", dtype=torch.float32):
    x = randn(2, 8, 64, 64, device=device, dtype=dtype, grad=True)
    return NETWORKS[name][0]().to(device, dtype), x


def gradients(loss, model, x, **options):
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    return torch.autograd.grad(loss, leaves, **options)


def loss_of(model, x):
    torch.manual_seed(0)
    return model(x).square().mean()


@each_network
def test_less_is_kept_and_the_report_agrees_with_the_allocator(name):
    model, x = network_and_input(name)
    compiled = through_backend(model)
    compiled(x)
    ours, eagers = (kept_bytes(lambda f=f: f(x).sum()) for f in (compiled, model))
    assert ours < NETWORKS[name][1] * eagers
    peaks = [peak_bytes(lambda f=f: gradients(f(x).sum(), model, x)) for f in (compiled, model)]
    assert peaks[0] <= peaks[1]
    report = tp.explain(model, x)
    the_sum = 4
    assert sum(entry.nbytes for entry in report.kept) + the_sum == ours
    assert all(entry.reason and entry.source and entry.operators for entry in report.kept)
    assert bool(report.recomputed) == (name in ("dense", "hourglass", "adapted"))


@each_network
@pytest.mark.parametrize("dynamic", [False, True])
def test_repeated_and_double_backward(backend, device, name, dynamic):
    if (backend, name) == ("simulated", "attention"):
        pytest.skip("its fused attention has no second derivative")

    def observe(function):
        loss = loss_of(function, x)
        found = [gradients(loss, model, x, retain_graph=True) for _ in range(2)]
        penalty = gradients(loss, model, x, create_graph=True)[0].square().sum()
        return found, gradients(penalty + loss, model, x), gradients(loss_of(function, x), model, x)

    model, x = network_and_input(name, device, torch.float64)
    torch.testing.assert_close(observe(through_backend(model, dynamic=dynamic)), observe(model))


@each_network
def test_backward_on_another_thread_and_under_autocast(name):
    model, x = network_and_input(name)
    compiled, found = through_backend(model), []
    expected, loss = gradients(loss_of(compiled, x), model, x), loss_of(compiled, x)
    thread = threading.Thread(target=lambda: found.append(gradients(loss, model, x)))
    thread.start()
    thread.join()
    torch.testing.assert_close(found[0], expected)

    def gradient(function, backward_inside):
        with torch.autocast("cpu"):
            loss = loss_of(function, x[:1])
        with torch.autocast("cpu", enabled=backward_inside):
            return torch.autograd.grad(loss, x)[0]

    exact = torch.autograd.grad(loss_of(model, x[:1]), x)[0]
    for inside in (False, True):
        ours, eagers = ((gradient(f, inside) - exact).norm() for f in (compiled, model))
        assert ours < 2 * eagers


@each_network
def test_nothing_outlives_the_graph(name):
    model, x = network_and_input(name)
    compiled = through_backend(model)
    compiled(x)
    gc.collect()
    gc.disable()
    try:
        assert kept_bytes(lambda: compiled(x).shape) == 0
        assert kept_bytes(lambda: (y := loss_of(compiled, x), gradients(y, model, x))[0]) < 1000
    finally:
        gc.enable()


def test_no_product_runs_twice():
    model, x = network_and_input("hourglass")
    loss = through_backend(model)(x).sum()
    with profiled() as profile:
        loss.backward()
    assert "aten::cat" in profile.operators
    assert not {"aten::conv2d", "aten::convolution", "torch_postops::product"} & {
        *profile.operators
    }


@everywhere
@pytest.mark.parametrize("when", ["in the graph", "afterwards"])
def test_a_piece_of_a_cat_is_written(device, when):
    def function(x, weight):
        piece, other = x.sin(), x.cos()
        both = torch.cat([piece, other, other], 1)
        if when == "in the graph":
            piece.mul_(3)
        return both @ weight, piece

    inputs = [randn(*shape, device=device, grad=True) for shape in [(6, 4), (12, 2)]]
    check(function, inputs, afterwards=lambda tensors: tensors[1].add_(1))


@everywhere
def test_a_node_that_never_runs_does_not_protect_an_input(device):
    def function(x, weight):
        return (x + 1).flip(0) @ weight, x.sin().detach()

    inputs = [randn(*shape, device=device, grad=True) for shape in [(6, 4), (4, 2)]]
    check(function, inputs, afterwards=lambda tensors: tensors[2].add_(1))


@everywhere
@each_layout
@pytest.mark.parametrize(
    "options",
    [
        (2,),
        (3, 2, 1),
        ((2, 5), (1, 3), (1, 2)),
        (3, 2, 0, 1, True),
        (9, 1, 4),
        (17, 1, 8),
        (2, 1, 0, 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("width", [6, 300])
def test_max_pooling_over_ties_and_nan(device, layout, options, width):
    x = torch.randint(-1, 2, (2, 3, 8, width)).float().to(device)
    x[0, 0, 1, 1] = x[1, 2, 3:5, 2] = torch.nan
    if device.type == "cpu":
        x[1, 0] = -torch.inf
    check(lambda x: F.max_pool2d(x, *options), [layout(x).requires_grad_()])
    check(lambda x: F.max_pool2d(x, *options), [x[0].clone().requires_grad_()])


@everywhere
def test_a_stack_of_very_many_tensors(device):
    def function(x, weight):
        return torch.stack([x := x.sin() for _ in range(70)]) @ weight

    check(function, [randn(*shape, device=device, grad=True) for shape in [(3, 4), (4, 2)]])


@everywhere
@pytest.mark.parametrize(
    "operator",
    [lambda x: F.pad(x, (1, 1), mode="reflect")[:, 2:], torch.erf, lambda x: x.flip(0).erf()],
    ids=["pad", "erf", "flip"],
)
def test_a_write_through_data_to_an_operators_input(device, operator):
    x, weight = (randn(*shape, device=device, grad=True) for shape in [(6, 4), (4, 2)])
    grads = []
    for function in (
        through_backend(lambda x: operator(x) @ weight),
        lambda x: operator(x) @ weight,
    ):
        y = function(argument := x * 1)
        argument.data.zero_()
        grads.append(torch.autograd.grad(y.sum(), weight))
    torch.testing.assert_close(*grads)


@everywhere
def test_running_statistics_that_are_an_ingredient(device):
    def function(x, weight):
        square = x @ x
        y, statistics = square.repeat(1, 4) @ weight, square.detach()
        F.batch_norm(x.detach() + 1, statistics[0], statistics[1], training=True)
        return y

    check(function, [randn(*shape, device=device, grad=True) for shape in [(4, 4), (16, 2)]])


def shrunk(x, first, second):
    return F.conv2d(F.interpolate(F.conv2d(x, first[:3]), size=(224, 224)), second[:1, :3])


def beside_a_dead_reader(x, first, second):
    hidden = F.conv2d(x, first)
    F.conv2d(hidden, second)
    return F.conv2d(torch.cat([hidden[:, :1]] * 4, 1), second[:1, :4])


def pooled_beside_a_reader(x, first, second):
    hidden = F.conv2d(x, first)
    return F.avg_pool2d(hidden, 2).sum() + F.conv2d(hidden, second[:1]).sum()


def pooled_in_wide_windows(x, first, second):
    return F.max_pool2d(F.conv2d(x, first), 3, 1, 1) * second.sum()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function", [shrunk, beside_a_dead_reader, pooled_beside_a_reader, pooled_in_wide_windows]
)
def test_never_more_than_eager(function, dynamic):
    weights = [torch.randn(8, inputs, 1, 1, requires_grad=True) for inputs in (1, 8)]
    x, compiled = torch.randn(1, 1, 400, 408), through_backend(function, dynamic=dynamic)
    compiled(x, *weights)

    def step(function):
        torch.autograd.grad(function(x, *weights).sum(), weights)

    ours, eagers = (kept_bytes(lambda f=f: f(x, *weights).sum()) for f in (compiled, function))
    assert ours <= eagers
    assert peak_bytes(lambda: step(compiled)) <= peak_bytes(lambda: step(function))


def test_the_planner_fuses_a_lone_step_only_where_that_frees_its_result():
    x, weight = torch.randn(512, 64), torch.randn(64, 64, requires_grad=True)
    frozen_weight = weight.detach()

    def fused(function):
        return [entry.operators for entry in tp.explain(function, x).fused]

    assert fused(lambda x: (x @ weight).relu() @ frozen_weight) == [("relu",)]
    assert fused(lambda x: (x @ weight).relu() @ weight) == []
    assert fused(lambda x: (x @ weight).relu()) == []
    assert fused(lambda x: F.layer_norm(x @ weight, [64]) @ weight) == [("layer_norm",)]
    assert fused(lambda x: F.layer_norm(x @ weight, [64]) @ frozen_weight) == []


@pytest.mark.parametrize("name", ["relu", "layer_norm", "mul"])
def test_a_checkpoint_runs_again_through_a_graph_that_made_another_choice(name):
    """The lone step is too small to be offered in the first graph, but not in the second."""

    def block(x):
        hidden = F.linear(x, weight)
        if name == "relu":
            return F.linear(hidden.relu(), weight.detach())
        return F.linear(hidden * scale if name == "mul" else F.layer_norm(hidden, [64]), weight)

    def gradient(function):
        outputs = [checkpoint(function, x, use_reentrant=False) for x in inputs]
        return torch.autograd.grad(sum(y.square().mean() for y in outputs), weight)

    weight, scale = (torch.randn(shape, requires_grad=True) for shape in [(64, 64), (64,)])
    inputs = [torch.randn(rows, 64) for rows in (8, 1024, 512)]
    torch.testing.assert_close(
        gradient(through_backend(block)), gradient(block), rtol=1e-4, atol=1e-3
    )


def without_hooks(x):
    with torch.autograd.graph.disable_saved_tensors_hooks("not here"):
        return x.sin()


@pytest.mark.parametrize(
    "function",
    [torch.vmap(torch.sin), torch.func.grad(lambda x: x.sin().sum()), without_hooks],
    ids=["vmap", "grad", "without_hooks"],
)
def test_explain_where_no_hooks_may_watch(function):
    report = tp.explain(lambda x: F.gelu(function(x) + 1), torch.randn(4, 4, requires_grad=True))
    assert [entry.operators for entry in report.fused] == [("add", "gelu")]


def test_max_pooling_keeps_a_byte_for_each_window():
    x = channels_last(torch.randn(4, 8, 64, 64)).requires_grad_()
    compiled = through_backend(lambda x: F.max_pool2d(x.sin(), 2).sum())
    compiled(x)
    assert kept_bytes(lambda: compiled(x)) == x.numel() // 4 + 4


def assert_last_bits_differ(ours, eagers, exact):
    """Our error may be two bits above eager's, because backward reads the rounded result."""
    for our, eager, truth in zip(ours, eagers, exact, strict=True):
        assert (our - truth).norm() <= 4 * (eager - truth).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("mask", [None, "causal", "boolean", "float", "trained"])
@pytest.mark.parametrize(("key_heads", "scale"), [(4, None), (2, 0.3), (1, -0.7)])
@everywhere
def test_attention_with_dropout_has_eagers_masks_and_accuracy(dtype, mask, key_heads, scale):
    q, k, v = (
        randn(2, heads, 19, 8, device="cpu", dtype=dtype, grad=True)
        for heads in (4, key_heads, key_heads)
    )
    allowed = torch.rand(2, 1, 19, 19) < 0.7
    allowed[0, 0, 3] = False  # a row that is wholly masked
    added = torch.randn(allowed.shape, dtype=dtype).masked_fill(~allowed, -torch.inf)
    given = {"boolean": allowed, "float": added, "trained": added.clone().requires_grad_()}.get(
        mask
    )

    def attend(q, k, v, given):
        options = {"is_causal": mask == "causal", "enable_gqa": key_heads == 2, "scale": scale}
        return F.scaled_dot_product_attention(q, k, v, given, 0.25, **options)

    def observe(function, dtype):
        arguments = [x if x is None or x is allowed else x.to(dtype) for x in (q, k, v, given)]
        torch.manual_seed(0)
        y = function(*arguments)
        leaves = [x for x in arguments if x is not None and x.requires_grad]
        return [y, *torch.autograd.grad(y.square().sum(), leaves)], (y.stride(), torch.rand(3))

    exact, _ = observe(attend, torch.float64)
    (ours, facts), (eagers, eagers_facts) = (
        observe(function, dtype) for function in (through_backend(attend), attend)
    )
    assert_equal(facts, eagers_facts)
    assert_last_bits_differ(ours, eagers, exact)


def test_one_boolean_mask_serves_every_layer():
    def layers(x):
        allowed = torch.ones(256, 256, dtype=torch.bool).tril()
        for _ in range(4):
            x = F.scaled_dot_product_attention(x, x, x, allowed)
        return x.sum()

    x = randn(1, 1, 256, 4, device="cpu", grad=True)
    compiled = through_backend(layers)
    runs = (compiled, x), (layers, x), (layers, x.double())
    assert_last_bits_differ(*(torch.autograd.grad(f(x), x) for f, x in runs))
    assert kept_bytes(lambda: compiled(x)) < 1.5 * 256 * 256


@pytest.mark.parametrize("queries", [8, 64])
def test_no_float_copy_of_a_boolean_mask_is_kept(queries):
    """Our kernel declines the fewer queries. With the others, it makes no such copy at all."""
    allowed = torch.rand(queries, 8192) < 0.7
    q, k = (randn(1, 1, n, 2, device="cpu", grad=True) for n in (queries, 8192))

    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, allowed).sum()

    with own_products_everywhere() if queries == 64 else contextlib.nullcontext():
        log = check(attend, [q, k])
        assert bool(log.operators) == (queries == 64)
        compiled = through_backend(attend)
        compiled(q, k)
        assert kept_bytes(lambda: compiled(q, k)) < 2 * allowed.numel()
        if log.operators:
            assert peak_bytes(lambda: compiled(q, k)) < 4 * allowed.numel()


@pytest.mark.parametrize("written", [lambda weight: weight, lambda weight: weight.data])
def test_a_frozen_weight_that_is_written_under_autocast_before_backward(written):
    def gradient(wrap):
        layer = copy.deepcopy(original)
        with torch.autocast("cpu"):
            loss = wrap(layer)(x).sum()
        written(layer.weight).add_(1)
        return torch.autograd.grad(loss, x)

    original = nn.Linear(256, 256).requires_grad_(False)
    x = torch.randn(4, 256, requires_grad=True)
    assert_equal(gradient(tp.compile), gradient(lambda layer: layer))


def test_the_copy_that_matmul_makes_is_recomputed():
    def function(x, weight):
        hidden = F.gelu(x.sin())
        return (hidden.permute(0, 2, 1, 3) @ weight).sum()

    x, weight = (randn(*s, device="cpu", grad=True) for s in [(4, 8, 32, 32), (4, 32, 32, 1)])
    check(function, [x, weight], tolerance={"rtol": 1e-4, "atol": 1e-4})
    compiled = through_backend(function)
    compiled(x, weight)
    assert kept_bytes(lambda: compiled(x, weight)) < 1.1 * x.nbytes


def test_the_report_of_a_small_model():
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.Softmax(-1))
    report = tp.explain(model, torch.randn(1024, 64))
    assert [(e.operators, e.nbytes, e.reason) for e in report.kept] == [
        (("linear", "bias", "gelu"), 2**20, "a product made it, and no product runs twice"),
        (("linear", "bias", "gelu"), 1024, "its operator makes it inside, for its own backward"),
        (("softmax",), 2**18, "its own operator's backward needs it"),
    ]
    assert [(e.operators[-1], e.nbytes) for e in report.recomputed] == [("gelu", 2**20)]
    assert str(report).startswith("Kept for backward: 1.3 MiB. Recomputed in backward: 1.0 MiB.")


@pytest.mark.share_of_cases(0.5)
def test_the_cut_is_the_cheapest_of_all_choices(backend, rng):
    if backend != "cpu":
        pytest.skip("no device is involved")
    choices = {}
    for result in range(7):
        ingredients = rng.sample(range(result), min(result, rng.randint(1, 2)))
        compute = rng.randint(1, 4) if ingredients and rng.random() < 0.7 else None
        choices[result] = cut.Choice(rng.randint(1, 12), compute, ingredients)
    needed = set(rng.sample(range(7), 2))  # Too few to lie too deep.

    def cost(computed):
        at_hand = needed.union(*(choices[result].ingredients for result in computed))
        kept = sum(choices[result].cost_to_keep for result in at_hand - set(computed))
        return kept + sum(choices[result].cost_to_compute for result in computed)

    possible = [result for result, choice in choices.items() if choice.cost_to_compute]
    subsets = (s for n in range(8) for s in itertools.combinations(possible, n))
    assert cost(cut.choose(choices, needed)[0]) == min(map(cost, subsets))
