"""Whatever else a graph computes from each row of logits, alone or beside a cross-entropy."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import peak_bytes, randn
from support.backend_support import check, logged, through_backend
from support.losses import CLASSES, assert_as_accurate, flat, language_inputs
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.slow
everywhere = pytest.mark.usefixtures("own_losses_everywhere")


def picked(rows, y):
    return rows.gather(-1, y.clamp(min=0).unsqueeze(-1)).squeeze(-1)


def masked_mean(losses, y):
    return (losses * (y >= 0)).sum() / (y >= 0).sum()


def gathered(z, y):
    return -masked_mean(picked(z[:, :-1].log_softmax(-1), y[:, 1:]), y[:, 1:])


def with_z_loss(z, y):
    return flat(z, y) + 1e-2 * z.logsumexp(-1).square().mean()


def with_accuracy(z, y):
    loss = flat(z[:, :-1], y[:, 1:])
    with torch.no_grad():
        return loss, (z[:, :-1].argmax(-1) == y[:, 1:]).double().mean()


def accuracy_first(z, y):
    """The targets are made after the first use of the logits."""
    hits = (z.detach().argmax(dim=-1) == y).sum()
    return flat(z, F.pad(y, (0, 1), value=-100)[..., 1:].contiguous()), hits


def smoothed_by_hand(z, y):
    surprises = -F.log_softmax(z[..., :-1, :].contiguous(), dim=-1)
    labels = y[..., 1:].unsqueeze(-1)
    nll = surprises.gather(dim=-1, index=labels.clamp(min=0))
    nll.masked_fill_(labels.eq(-100), 0)
    uniform = surprises.sum(dim=-1, keepdim=True)
    return 0.9 * nll.sum() + 0.1 * uniform.sum() / CLASSES


def clearing_ignored_labels(z, y):
    labels, logits = y[:, 1:].clone(), z[:, :-1, :]
    mask = labels != -100
    labels[labels == -100] = 0
    log_probs = torch.gather(logits.log_softmax(-1), dim=2, index=labels.unsqueeze(2)).squeeze(2)
    return (log_probs * mask).sum(-1)


def everything(z, y):
    log_probs = z.log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return picked(log_probs, y), entropy, log_probs.mean(-1), log_probs.argmax(-1, keepdim=True)


def watching_the_entropy(z, y):
    with torch.no_grad():
        entropy = z.logsumexp(-1) - torch.sum(z.softmax(-1) * z, dim=-1)
    return picked(z, y) - z.logsumexp(dim=-1), entropy


def weighted(z, y):
    weight = torch.arange(1, CLASSES + 1).to(y.device, z.dtype)
    return F.cross_entropy(z.transpose(1, 2), y, weight), torch.max(z, 2)[1]


SPELLINGS = {
    "gather": (gathered, "log_softmax, gather"),
    "take_along_dim": (
        lambda z, y: z.log_softmax(2).take_along_dim(y.abs()[..., None] % CLASSES, dim=2),
        "log_softmax, take_along_dim",
    ),
    "temperature": (lambda z, y: picked((z / 0.7).log_softmax(-1), y), "div, log_softmax, gather"),
    "cleared labels": (clearing_ignored_labels, "log_softmax, gather"),
    "z-loss": (with_z_loss, "cross_entropy, logsumexp"),
    "accuracy": (with_accuracy, "cross_entropy, argmax"),
    "accuracy first": (accuracy_first, "argmax, cross_entropy"),
    "smoothed by hand": (smoothed_by_hand, "log_softmax, neg, gather, sum"),
    "entropy alone": (lambda z, y: (-z.softmax(-1) * z.log_softmax(-1)).sum(-1), "entropy"),
    "everything": (everything, "log_softmax, entropy, gather, mean, argmax"),
    "watching the entropy": (watching_the_entropy, "logsumexp, entropy, gather, logsumexp"),
    "class weights": (weighted, "cross_entropy, max"),
    "smoothed rows": (
        lambda z, y: (flat(z, y, label_smoothing=0.1, reduction="none"), z.logsumexp(-1)),
        "cross_entropy, logsumexp",
    ),
    "time first": (
        lambda z, y: (picked(z.transpose(0, 1).log_softmax(-1), y.t()), z[:, 1:].logsumexp(-1)),
        "log_softmax, gather, logsumexp",
    ),
}


def model_of(loss_of, returns_logits=False):
    def model(x, weight, labels):
        logits = F.linear(x, weight)
        results = loss_of(logits, labels)
        return *(results if isinstance(results, tuple) else [results]), *[logits] * returns_logits

    return model


@everywhere
@pytest.mark.parametrize("returns_logits", [False, True], ids=["private", "returned"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(device, name, returns_logits):
    loss_of, operators = SPELLINGS[name]
    log = check(model_of(loss_of, returns_logits), language_inputs(device))
    losses = [", ".join(entry.operators) for entry in log.report.fused if entry._is_loss]
    assert losses == ["linear, " * (not returns_logits) + operators]


@pytest.mark.parametrize("name", ["accuracy", "everything", "watching the entropy"])
def test_a_call_that_is_too_small_runs_the_programs_own_operators(name):
    log = check(
        model_of(SPELLINGS[name][0]), language_inputs("cpu"), dynamic=True, has_kernel=False
    )
    assert any("too small to gain" in reason for reason in log.reasons)


@everywhere
def test_changing_sizes():
    def model(x, weight, labels):
        logits = F.linear(x, weight)
        sums = logits.logsumexp(-1)
        shifted = logits[:, :-1].contiguous()
        batch, length, classes = shifted.shape
        loss = F.cross_entropy(shifted.view(batch * length, classes), labels[:, 1:].flatten())
        return loss + sums.mean() * logits.size(1)

    compiled = through_backend(model, dynamic=True)
    for batch, length in [(2, 9), (3, 12)]:
        inputs = language_inputs("cpu", batch=batch, length=length)
        with logged() as log:
            losses = [function(*inputs) for function in (compiled, model)]
        torch.testing.assert_close(*losses)
        torch.testing.assert_close(*(torch.autograd.grad(loss, inputs[:2]) for loss in losses))
        assert log.operators[0] == "linear, logsumexp, cross_entropy"


@everywhere
def test_classes_of_an_image(device):
    def model(logits, labels):
        log_probs = (logits * 2).log_softmax(1)
        entropy = (log_probs.exp() * log_probs).sum(1)
        return log_probs.gather(1, labels[:, None]), entropy, log_probs.argmax(1)

    logits = randn(2, CLASSES, 5, 7, device=device, dtype=torch.float64, grad=True)
    log = check(model, [logits, torch.randint(CLASSES, (2, 5, 7)).to(device)])
    assert log.operators[0].endswith("log_softmax, entropy, gather, argmax")


def written_between(z, y):
    y = y.clone()
    sums = z.logsumexp(-1)
    y[0] = 0
    return flat(z, y), sums


def viewed_without_grad(z, y):
    with torch.no_grad():
        rows = z.view(-1, CLASSES)
    return flat(z, y) + rows.detach().logsumexp(-1).sum()


ODD_PROGRAMS = {
    "two targets": lambda z, y: (picked(p := z.log_softmax(-1), y), picked(p, y.flip(0))),
    "a loss and a gather": lambda z, y: (flat(z, y), picked(z.log_softmax(-1), y.flip(0))),
    "a gather at argmax": lambda z, y: z.log_softmax(-1).gather(-1, z.argmax(-1, keepdim=True)),
    "two classes a row": lambda z, y: z.log_softmax(-1).gather(
        -1, y.abs()[..., None].expand(2, 9, 2) % 5
    ),
    "fewer rows": lambda z, y: picked(z.log_softmax(-1), y[:1]),
    "returned log-probabilities": lambda z, y: (picked(p := z.log_softmax(-1), y), p),
    "a detached factor": lambda z, y: (z.softmax(-1).detach() * z.log_softmax(-1)).sum(-1),
    "factors of other rows": lambda z, y: (z[:, 1:].softmax(-1) * z[:, :-1].log_softmax(-1)).sum(
        -1
    ),
    "another dimension": lambda z, y: (flat(z, y), z.logsumexp(1), z.log_softmax(-1).sum(1)),
    "negated logits": lambda z, y: (picked((-z).log_softmax(-1), y), (-z).argmax(-1)),
    "the largest values": lambda z, y: (flat(z, y), *z.max(-1)),
    "a detached loss": lambda z, y: flat(z.detach(), y),
    "one statistic twice": lambda z, y: (z.argmax(-1).mul_(2), z.argmax(-1), flat(z, y)),
    "random targets": lambda z, y: (z.argmax(-1), flat(z, torch.randint_like(y, CLASSES))),
    "written between": written_between,
    "viewed without grad": viewed_without_grad,
}


@everywhere
@pytest.mark.parametrize("name", ODD_PROGRAMS)
def test_odd_programs(name):
    check(model_of(ODD_PROGRAMS[name]), language_inputs("cpu"), has_kernel=False)


@everywhere
def test_a_gather_at_an_ignored_label_raises_eagers_error():
    def model(x, weight, labels):
        log_probs = F.linear(x, weight).log_softmax(-1).gather(-1, labels[..., None])
        return log_probs.squeeze(-1) * (labels != -100)

    for function in (model, through_backend(model)):
        with pytest.raises(RuntimeError, match="index -100 is out of bounds for dimension 2"):
            function(*language_inputs("cpu"))


@everywhere
@pytest.mark.parametrize("classes", [5, 40])
def test_special_logits_give_eagers_values(device, classes):
    def model(logits, labels):
        z = logits * 1
        entropy = (z.softmax(-1) * z.log_softmax(-1)).sum(-1)
        return picked(z.log_softmax(-1), labels), z.logsumexp(-1), z.argmax(-1), entropy

    logits = randn(7, classes, device=device)
    logits[0, 3] = logits[1] = -math.inf
    logits[2, 2] = logits[4, 1] = math.inf
    logits[3, 4] = logits[4, 3] = math.nan
    logits[5, 2:] = torch.finfo(logits.dtype).min
    log = check(model, [logits, torch.zeros(7, dtype=torch.int64, device=device)])
    assert log.operators[0].endswith("argmax")


@everywhere
@pytest.mark.parametrize("way", ["second", "checkpoint", "retained"])
def test_other_ways_through_backward(way):
    def loss_of(z, y):
        return with_z_loss(z, y) + (z.softmax(-1) * z.log_softmax(-1)).sum(-1).mean()

    def gradients(function):
        run = (lambda *x: checkpoint(function, *x, use_reentrant=False), function)
        (loss,) = run[way != "checkpoint"](*inputs)
        grads = torch.autograd.grad(
            loss, inputs[:2], retain_graph=True, create_graph=way == "second"
        )
        again = sum(grad.square().sum() for grad in grads) if way == "second" else 2 * loss
        return grads, torch.autograd.grad(again, inputs[:2])

    inputs, model = language_inputs("cpu"), model_of(loss_of)
    torch.testing.assert_close(gradients(through_backend(model)), gradients(model))


@everywhere
def test_under_autocast_a_later_write_to_the_weight_has_no_effect():
    x, weight, labels = language_inputs("cpu", torch.float32)

    def results(function, dtype=torch.float32):
        leaves = [t.detach().to(dtype, copy=True).requires_grad_() for t in (x, weight)]
        with torch.autocast("cpu"):
            (loss,) = function(*leaves, labels)
        if dtype == torch.float32:
            leaves[1].data.zero_()
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    model = model_of(lambda z, y: gathered(z.to(torch.promote_types(z.dtype, torch.float32)), y))
    with logged() as log:
        found = results(through_backend(model))
    assert log.operators[0] == "linear, log_softmax, gather"
    exact, eagers = results(model, torch.float64), results(model)
    assert_as_accurate(*([t.bfloat16() for t in x] for x in (found, eagers)), exact)


@pytest.mark.usefixtures("own_products_everywhere")
@pytest.mark.parametrize("returns_logits", [False, True], ids=["private", "returned"])
def test_the_peak_is_near_that_of_plain_cross_entropy(returns_logits):
    inputs = language_inputs("cpu", torch.float32, batch=4, length=300, classes=6000)

    def peak_of(loss_of):
        compiled = through_backend(model_of(loss_of, returns_logits))

        def step():
            torch.autograd.grad(compiled(*inputs)[0], inputs[:2])

        step()
        return peak_bytes(step)

    plain = peak_of(flat)
    for loss_of in (gathered, with_z_loss, with_accuracy):
        assert peak_of(loss_of) <= 1.1 * plain


@everywhere
def test_a_z_loss_on_logits_from_another_graph_makes_no_copy():
    logits = randn(4, 50, 300, device="cpu", dtype=torch.float64, grad=True)

    def z_loss(z):
        return z[:, 1:].logsumexp(-1).square().mean()

    assert check(z_loss, [logits]).operators[0] == "logsumexp"
    compiled = through_backend(z_loss)
    compiled(logits)
    assert peak_bytes(lambda: compiled(logits)) < logits.nbytes / 4


@pytest.mark.parametrize("return_logits", [True, False])
def test_pytorchs_product_is_repeated_only_if_the_user_wants_no_logits(return_logits):
    inputs = language_inputs("cpu", torch.float32, batch=4, length=300, classes=6000)
    options = {"products": False, "return_logits": return_logits}
    model = through_backend(model_of(with_z_loss), options=options)
    model(*inputs)
    logits = peak_bytes(lambda: model(*inputs)[0].backward()) / (4 * 300 * 6000 * 4)
    assert 1 <= logits < 1.1 if return_logits else logits < 0.4


@everywhere
@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this PyTorch lacks it")
def test_pytorchs_own_linear_cross_entropy(device):
    def model(x, weight, labels):
        return F.linear_cross_entropy(x.flatten(0, 1), weight, labels.flatten())

    assert check(model, language_inputs(device)).operators == ["linear, cross_entropy"]
