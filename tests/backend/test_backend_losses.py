"""Cross-entropy through the backend: its spellings, and who else may hold the logits."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import assert_equal, channels_last, peak_bytes, randn, switches
from support.backend_support import check, logged, through_backend
from support.gpu import on_a_late_stream
from support.losses import (
    CLASSES,
    assert_as_accurate,
    flat,
    language_inputs,
    random_options,
    random_target,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_postops as tp

pytestmark = pytest.mark.slow

everywhere = pytest.mark.usefixtures("own_losses_everywhere")


def shifting_labels(z, y):
    return flat(
        z.float() if z.dtype in (torch.bfloat16, torch.float16) else z,
        F.pad(y, (0, 1), value=-100)[..., 1:],
    )


SPELLINGS = {
    "flat": (flat, ""),
    "module": (lambda z, y: nn.CrossEntropyLoss()(z.view(-1, CLASSES), y.view(-1)), ""),
    "shifted labels": (shifting_labels, ""),
    "shifted logits": (lambda z, y: flat(z[..., :-1, :].contiguous(), y[..., 1:]), ""),
    "each shifted token": (lambda z, y: flat(z[:, :-1], y[:, 1:], reduction="none"), ""),
    "classes second": (lambda z, y: F.cross_entropy(z.transpose(1, 2), y, reduction="none"), ""),
    "time first": (lambda z, y: flat(z.permute(1, 0, 2), y.t(), reduction="none"), ""),
    "smoothed": (lambda z, y: flat(z, y, label_smoothing=0.2, ignore_index=-100), ""),
    "temperature": (lambda z, y: flat(z / 0.7, y), "div, "),
    "cap": (lambda z, y: flat(torch.tanh(z / 3) * 3, y), "div, tanh, mul, "),
    "in place": (lambda z, y: flat((z + 1).mul_(2), y), "add, mul, "),
}


@everywhere
@pytest.mark.parametrize("returns_logits", [False, True], ids=["private", "returned"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(device, name, returns_logits):
    loss_of, chain = SPELLINGS[name]

    def model(x, weight, labels):
        logits = F.linear(x, weight)
        loss = loss_of(logits, labels)
        return (loss, logits) if returns_logits else loss

    log = check(model, language_inputs(device), fullgraph=name != "module")
    assert log.operators == ["linear, " * (not returns_logits) + chain + "cross_entropy"]


@everywhere
def test_log_softmax_with_nll_loss(device):
    def model(x, weight, labels):
        log_probabilities = (x @ weight.t()).log_softmax(-1)
        return F.nll_loss(log_probabilities.view(-1, CLASSES), labels.view(-1))

    assert check(model, language_inputs(device)).operators == ["linear, log_softmax, nll_loss"]


@everywhere
def test_learned_operands_and_class_weights(device):
    def model(x, weight, labels, scale, bias, class_weight):
        return flat(
            F.linear(x, weight, bias) * scale.exp() + bias[None], labels, weight=class_weight
        )

    more = [randn(*s, device=device, dtype=torch.float64, grad=True) for s in [(), (CLASSES,)]]
    log = check(model, [*language_inputs(device), *more, more[1].detach().exp()])
    assert log.operators == ["linear, mul, add, cross_entropy"]


@everywhere
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("crop", [slice(None), slice(1, None), slice(2, 3)])
def test_classes_of_an_image(device, layout, crop):
    def model(x, weight, labels):
        logits = F.conv2d(layout(x), weight)
        return F.cross_entropy((logits * 2)[:, :, crop], labels[:, crop], ignore_index=3), logits

    x, weight = (
        randn(*shape, device=device, dtype=torch.float64, grad=True)
        for shape in [(2, 3, 10, 5), (CLASSES, 3, 1, 1)]
    )
    log = check(model, [x, weight, torch.randint(CLASSES, (2, 10, 5)).to(device)])
    assert log.operators == ["mul, " * (crop.stop is None) + "cross_entropy"]


LEFT = {
    "its targets are not int64": lambda z, y: F.cross_entropy(z[0], z[1].softmax(-1)),
    "not a log_softmax that": lambda z, y: F.nll_loss(z[0].log_softmax(0), y[1]),
    "is not a log_softmax": lambda z, y: (F.nll_loss(p := z[0].log_softmax(1), y[1]), p),
}


@everywhere
@pytest.mark.parametrize("reason", LEFT)
def test_what_stays_pytorchs(device, reason):
    log = check(lambda x, w, y: LEFT[reason](F.linear(x, w), y), language_inputs(device))
    assert any(reason in given for given in log.reasons)


def test_a_small_loss_stays_pytorchs(device):
    def model(x, weight, labels):
        return flat(F.linear(x, weight) / 2, labels)

    assert check(model, language_inputs(device)).reasons == [
        "it has too few logits or classes to gain"
    ]
    log = check(model, language_inputs(device), dynamic=True)
    assert not log.operators
    assert "too small to gain" in log.reasons[0]


@everywhere
def test_a_write_between_the_product_and_the_loss(device):
    def model(x, weight, labels):
        logits = F.linear(x, weight.detach())
        shifted = logits[:, 1:].contiguous()
        x.mul_(2)
        return flat(shifted, labels[:, 1:])

    assert check(model, language_inputs(device)).operators == ["cross_entropy"]


@everywhere
@pytest.mark.parametrize("returns_logits", [False, True], ids=["private", "returned"])
def test_changing_sizes_and_numbers(device, returns_logits):
    def model(x, weight, labels, temperature):
        logits = F.linear(x, weight)
        shifted = (logits / temperature)[:, :-1].contiguous()
        batch, length, classes = shifted.shape
        loss = F.cross_entropy(shifted.view(batch * length, classes), labels[:, 1:].flatten())
        return loss * shifted.size(1), logits if returns_logits else x

    compiled = through_backend(model, dynamic=True)
    for batch, length, temperature in [(2, 9, 0.5), (3, 12, 0.7), (5, 11, 1.5)]:
        inputs = language_inputs(device, batch=batch, length=length)
        with logged() as log:
            losses = [f(*inputs, temperature)[0] for f in (compiled, model)]
        torch.testing.assert_close(*losses)
        torch.testing.assert_close(*(torch.autograd.grad(loss, inputs[:2]) for loss in losses))
        assert log.operators == ["linear, " * (not returns_logits) + "div, cross_entropy"]


@everywhere
@pytest.mark.parametrize("classes", [6, CLASSES])
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("after", [torch.clone, torch.sqrt])
def test_a_dropped_row_never_reaches_the_gradients(device, after, create_graph, classes):
    def model(logits, labels):
        return flat(after(logits[:, :-1]), labels[:, 1:])

    logits = torch.rand(3, 5, classes).to(device)
    logits[:, -1] = torch.tensor([[0], [-torch.inf], [torch.nan]])
    inputs = logits.requires_grad_(), torch.randint(classes, (3, 5)).to(device)
    losses = [f(*inputs) for f in (through_backend(model), model)]
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, logits, create_graph=create_graph) for loss in losses)
    )


class Blocking(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


ODD_PROGRAMS = {
    "no gradient arrives": lambda z, y: Blocking.apply(flat(z, y)),
    "a view that cuts the gradient": lambda z, y: flat(z.view(z.dtype), y),
    "one row": lambda z, y: flat((z.sum((0, 1)) * z.detach()[0, 0]).unsqueeze(0), y[0, :1]),
    "the last token": lambda z, y: F.cross_entropy(z[:, -1], y[:, -1]),
}


@everywhere
@pytest.mark.parametrize("name", ODD_PROGRAMS)
def test_odd_programs(device, name):
    check(lambda x, w, y: ODD_PROGRAMS[name](F.linear(x, w), y), language_inputs(device))


@everywhere
def test_writes_to_what_eager_does_not_keep(device):
    def model(x, weight, labels):
        return F.cross_entropy(F.linear(x.detach(), weight).transpose(1, 2), labels[:, ::2])

    def write(tensors):
        *_, weight, labels = tensors
        weight.mul_(2), labels.zero_()

    x, weight, labels = language_inputs(device)
    check(model, [x, weight, labels.repeat(1, 2)], afterwards=write)


HUNGRY = {
    "chunks": (lambda z, y: sum(flat(z[i : i + 2], y[i : i + 2]) for i in (0, 2, 4, 6)), 8, 2048),
    "a crop": (lambda z, y: flat(z[..., :2040][:, :17], y[:, :17] // 2), 8, 2048),
    "many features": (flat, 2048, 512),
}


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("name", HUNGRY)
def test_the_peak_does_not_rise(name, trains):
    loss_of, features, classes = HUNGRY[name]
    x, weight = (torch.randn(*s, features, requires_grad=trains) for s in [(8, 128), (classes,)])
    labels = torch.randint(classes, (8, 128))

    def step(function):
        loss = function()
        return trains and torch.autograd.grad(loss, [x, weight])

    def model():
        return loss_of(F.linear(x, weight), labels)

    compiled = through_backend(model)
    step(compiled)
    for_the_rows = labels.nbytes  # We keep two float32 numbers for each.
    assert peak_bytes(lambda: step(compiled)) <= peak_bytes(lambda: step(model)) + for_the_rows


def returning_logits(x, weight, labels):
    logits = F.linear(x, weight)
    return shifting_labels(logits, labels), logits


HOLDERS = {
    "the logits": lambda z: z,
    "a view": lambda z: z[0, 1:],
    "detached": lambda z: z.detach(),
    "its data": lambda z: z.data,
    "its storage": lambda z: z.untyped_storage(),
    "an array": lambda z: z.detach().cpu().numpy(),
    "a capsule's tensor": lambda z: torch.from_dlpack(z.detach()),
}


@everywhere
@pytest.mark.parametrize("name", HOLDERS)
def test_held_logits_are_unchanged_after_backward(device, name):
    inputs = language_inputs(device)
    loss, logits = through_backend(returning_logits)(*inputs)
    held, expected = HOLDERS[name](logits), HOLDERS[name](logits.detach().clone())
    del logits
    loss.backward()
    assert held.tolist() == expected.tolist()


WRITES = {
    "in place": lambda z: z.detach().mul_(-3),
    "through data": lambda z: z.data.fill_(1),
    "through an array": lambda z: z.detach().numpy().fill(1) if z.is_cpu else z.data.zero_(),
    "freeing": lambda z: z.untyped_storage().resize_(0),
}


@everywhere
@pytest.mark.parametrize("name", WRITES)
def test_the_logits_may_be_written_before_backward(device, name):
    inputs, grads = language_inputs(device), []
    for function in (through_backend(returning_logits), returning_logits):
        loss, logits = function(*inputs)
        WRITES[name](logits)
        grads.append(torch.autograd.grad(loss, inputs[:2]))
    torch.testing.assert_close(*grads)


@everywhere
def test_logits_from_outside_the_graph_keep_their_memory():
    logits = torch.randn(6, CLASSES, requires_grad=True) * 1
    array, labels = logits.detach().numpy(), torch.arange(6)
    expected = torch.autograd.grad(F.cross_entropy(logits, labels), logits)
    loss = through_backend(flat)(logits, labels)
    logits.data.add_(5 * torch.eye(6, CLASSES))
    assert_equal(torch.from_numpy(array), logits.detach())
    array.fill(0)
    torch.testing.assert_close(torch.autograd.grad(loss, logits), expected)


@everywhere
def test_the_gradient_flows_through_returned_logits(device):
    inputs, results = language_inputs(device), []
    for function in (through_backend(returning_logits), returning_logits):
        loss, logits = function(*inputs)
        logits.retain_grad()
        logits.register_hook(lambda grad: 2 * grad)
        (loss + logits.square().mean()).backward()
        results.append([logits.grad, inputs[0].grad])
        inputs[0].grad = None
    torch.testing.assert_close(*results)


@everywhere
@pytest.mark.parametrize("returns_logits", [False, True], ids=["private", "returned"])
@pytest.mark.parametrize(
    "way", ["retained", "second", "batched", "checkpoint", "hooks", "mode", "compiled_autograd"]
)
def test_other_ways_through_backward(device, way, returns_logits):
    def model(x, weight, labels):
        logits = F.linear(x, weight)
        return flat((logits / 2)[:, :-1], labels[:, 1:]), logits if returns_logits else None

    def gradients(function):
        *leaves, labels = inputs
        stash = []
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: stash.append((t, t.clone())) or t, lambda t: t
        )
        with hooks if way == "hooks" else contextlib.nullcontext():
            arguments = function, *leaves, labels
            loss = (
                checkpoint(*arguments, use_reentrant=False)
                if way == "checkpoint"
                else function(*inputs)
            )[0]
        if way == "batched":
            upstream = torch.tensor([1.0, -2.0]).to(loss)
            return torch.autograd.grad(loss, leaves, upstream, is_grads_batched=True)
        if way == "retained":
            torch.autograd.grad(loss, leaves, retain_graph=True)[0].zero_()
        if way == "second":
            loss = sum(
                g.square().sum() for g in torch.autograd.grad(loss, leaves, create_graph=True)
            )
        context = {
            "mode": lambda: FlopCounterMode(display=False),
            "compiled_autograd": lambda: torch._dynamo.compiled_autograd._enable(
                torch.compile(backend="eager")
            ),
        }
        with context.get(way, contextlib.nullcontext)():
            grads = torch.autograd.grad(3 * loss, leaves)
        assert all(torch.equal(*pair) for pair in stash)
        return grads

    inputs = language_inputs(device)
    torch.testing.assert_close(gradients(through_backend(model)), gradients(model))


@pytest.mark.parametrize("order", [1, -1])
def test_two_sizes_under_a_checkpoint(order):
    """The small one is too small to gain, and a graph for any size recomputes both."""

    def model(x, weight, labels):
        return flat(torch.tanh(F.linear(x, weight) / 3) * 3, labels)

    calls = [language_inputs("cpu", length=length, classes=2000) for length in (3, 150)][::order]
    leaves = [leaf for inputs in calls for leaf in inputs[:2]]
    grads = [
        torch.autograd.grad(sum(checkpoint(f, *c, use_reentrant=False) for c in calls), leaves)
        for f in (through_backend(model), model)
    ]
    torch.testing.assert_close(*grads)


@everywhere
def test_a_replaced_function_is_called(device, monkeypatch):
    inputs, compiled = language_inputs(device), through_backend(returning_logits)
    compiled(*inputs)
    monkeypatch.setattr(F, "cross_entropy", lambda z, y: z.sum())
    torch.testing.assert_close(compiled(*inputs), returning_logits(*inputs))


@everywhere
def test_an_error_names_the_users_line():
    x, weight, labels = language_inputs("cpu")
    with pytest.raises(IndexError, match="out of bounds") as raised:
        through_backend(returning_logits)(x, weight, labels + CLASSES)
    assert any("F.cross_entropy(" in str(entry.statement) for entry in raised.traceback[1:])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize(
    ("name", "returns_logits", "most"),
    [
        ("shifted labels", True, 1.1),
        ("shifted logits", True, 1.1),
        ("classes second", True, 1.1),
        ("temperature", True, 1.4),
        ("flat", False, 0.4),
        ("cap", False, 0.5),
    ],
)
def test_peak_in_logits(name, returns_logits, most, trains, autocast, monkeypatch):
    # On some processors, oneDNN's bfloat16 products have working memory of their own.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    def model(x, weight, labels):
        with torch.autocast("cpu", enabled=autocast):
            logits = F.linear(x, weight)
            return SPELLINGS[name][0](logits, labels), logits if returns_logits else None

    def step():
        with torch.set_grad_enabled(trains):
            loss = compiled(*inputs)[0].sum()
        if trains:
            torch.autograd.grad(loss, inputs[:2])

    inputs = language_inputs("cpu", torch.float32, batch=4, length=300, classes=6000)
    compiled = through_backend(model)
    step()
    assert peak_bytes(step) <= most * 4 * 300 * 6000 * (2 if autocast else 4)


VIEWS = [
    "z.contiguous()",
    "z.transpose(0, 1)",
    "z[:, 1:]",
    "z[None][0]",
    "z.flatten(0, 1).unflatten(0, z.shape[:2])",
    "z.float() if z.dtype in (torch.bfloat16, torch.float16) else z",
    "z * 0.5",
    "z.tanh()",
    "z * scale",
    "z + bias",
    "F.gelu(z)",
    "z[..., :]",
    "z.flip(0)",
    "z.exp().log()",
]


@pytest.mark.share_of_cases(0.5)
def test_random_ways_to_a_loss(device, rng):
    dtype = rng.choice([torch.float64, torch.float32, torch.float32, torch.bfloat16, torch.float16])
    lines = ["z = F.linear(x, weight, bias)", *(f"z = {v}" for v in rng.choices(VIEWS, k=4))]
    lines.insert(rng.randint(1, len(lines)), rng.choice(["kept = z", "pass"]))
    loss = rng.choice(["z.flatten(0, 1), y.flatten()", "z.permute(0, 2, 1), y"])
    source = "\n    ".join(
        [
            "def model(x, weight, bias, scale, labels, options):",
            "kept = x",
            *lines,
            "y = labels[: z.size(0), : z.size(1)]",
            "options = {k: v.to(z.dtype) if torch.is_tensor(v) else v for k, v in options.items()}",
            f"return F.cross_entropy({loss}, **options), kept",
        ]
    )
    print(source)
    exec(source, scope := {"F": F, "torch": torch})
    options = random_options(rng, CLASSES, device, dtype)
    labels = random_target(rng, (12, 12), CLASSES, device, options["ignore_index"])
    shapes = (12, 11, 4), (CLASSES, 4), (CLASSES,), ()
    tensors = [randn(*shape, device=device, dtype=dtype) / 2 for shape in shapes]
    trained = [True, *(rng.random() < 0.7 for _ in shapes[1:])]

    def results(function, dtype):
        leaves = [
            t.detach().to(dtype).requires_grad_(r) for t, r in zip(tensors, trained, strict=True)
        ]
        loss, kept = function(*leaves, labels, options)
        (loss.sum() * 8).backward()
        grads = [leaf.grad for leaf in leaves if leaf.grad is not None]
        return [loss.detach(), kept.detach(), *grads]

    compiled = through_backend(scope["model"], dynamic=rng.random() < 0.2)
    with switches.own_losses_everywhere(), logged() as log:
        found = results(compiled, dtype)
    assert log.operators[-1].endswith("cross_entropy")
    assert_as_accurate(
        found, results(scope["model"], dtype), results(scope["model"], torch.float64)
    )


def test_explain_lists_the_loss():
    report = tp.explain(returning_logits, *language_inputs("cpu", length=150, classes=2000))
    assert [entry.operators for entry in report.fused] == [("cross_entropy",)]
    assert report.fused[0].source.startswith(flat.__code__.co_filename)


@everywhere
def test_a_hook_that_compresses_is_as_accurate_as_in_eager(device):
    """GPT-2's logits lie near -100, where bfloat16 has steps of a half."""
    logits, target = randn(64, 50, device=device) - 100, torch.randint(50, (64,)).to(device)

    def gradient(function):
        leaf = logits.clone().requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: (t.bfloat16() if t.is_floating_point() else t, t.dtype),
            lambda packed: packed[0].to(packed[1]),
        ):
            loss = function(leaf * 1, target)
        return torch.autograd.grad(loss, leaf)[0]

    ours = through_backend(lambda z, target: F.cross_entropy(z, target))
    torch.testing.assert_close(gradient(ours), gradient(F.cross_entropy))


def check_overwriting_the_returned_logits(device, context):
    x, weight = randn(8, 4, device=device), randn(51, 4, device=device, grad=True)
    target = torch.arange(8, device=device)

    def function(x):
        logits = F.linear(x, weight)
        return F.cross_entropy(logits, target), logits

    with context:
        loss, logits = through_backend(function)(x)
        assert not torch._C._is_cow_tensor(logits)
        logits.detach().zero_()
        found = torch.autograd.grad(loss, weight)
    torch.testing.assert_close(found, torch.autograd.grad(function(x)[0], weight))


@everywhere
def test_a_gpus_returned_logits_are_an_ordinary_tensor(gpu):
    check_overwriting_the_returned_logits(gpu, contextlib.nullcontext())


@everywhere
def test_returned_logits_may_be_overwritten_on_a_side_stream(cuda):
    """PyTorch would copy copy-on-write memory on the default stream."""
    check_overwriting_the_returned_logits(cuda, on_a_late_stream(cuda))
