"""The option "return_logits" leaves out the logits that are only returned, and no others."""

import copy
import logging
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from support import stacks
from support.backend_support import logged, through_backend
from support.losses import CLASSES, flat, language_inputs
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_postops as tp

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_losses_everywhere")]

OPTIONS = {"return_logits": False}


def run_both(function, inputs, **settings):
    """Checks the loss, which comes first, and its gradients. Returns our other results."""
    with logged() as log:
        loss, *ours = through_backend(function, options=OPTIONS, **settings)(*inputs)
    expected, *eagers = function(*inputs)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs[:2]) for y in (loss, expected)))
    for found, eager in zip(ours, eagers, strict=True):
        torch.testing.assert_close(found, None if found is None else eager)
    return ours, log.operators


def capped(z, y):
    z = (z / 3).tanh() * 3
    return flat(z, y), z


OMITTED = {
    "as they are": lambda z, y: (flat(z, y), z),
    "twice": lambda z, y: (flat(z[:, :-1], y[:, 1:]), z, z),
    "views and casts": lambda z, y: (flat(z, y), z.detach(), z.float().view(-1, CLASSES)),
    "capped": capped,
    "with a z-loss": lambda z, y: (flat(z, y) + z.logsumexp(-1).mean(), z),
}
KEPT = {
    "another reader": lambda z, y: (flat(z, y) + z.square().mean(), z),
    "the last row": lambda z, y: (flat(z, y), z[:, -1]),
    "no loss": lambda z, y: (z.sum(), z),
    "log-probabilities": lambda z, y: (F.nll_loss(p := z[0].log_softmax(-1), y[0]), p),
}


@pytest.mark.parametrize("name", OMITTED)
def test_none_is_returned_in_their_place(device, name):
    others, operators = run_both(
        lambda x, w, y: OMITTED[name](F.linear(x, w), y), language_inputs(device)
    )
    assert all(other is None for other in others)
    assert operators[0].startswith("linear, ")


@pytest.mark.parametrize("name", KEPT)
def test_anything_else_is_returned(name):
    others, _ = run_both(lambda x, w, y: KEPT[name](F.linear(x, w), y), language_inputs("cpu"))
    assert others[0] is not None


def returning(x, weight, labels):
    logits = F.linear(x, weight)
    return flat(logits, labels), logits


def test_without_gradients_they_are_returned():
    inputs, compiled = language_inputs("cpu"), through_backend(returning, options=OPTIONS)
    assert compiled(*inputs)[1] is None
    with torch.no_grad():
        torch.testing.assert_close(compiled(*inputs), returning(*inputs))


def test_changing_sizes():
    compiled = through_backend(returning, options=OPTIONS, dynamic=True)
    for length in (9, 14):
        inputs = language_inputs("cpu", length=length)
        torch.testing.assert_close(compiled(*inputs), (returning(*inputs)[0], None))


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    inputs, grads = language_inputs("cpu"), []
    for function in (through_backend(returning, options=OPTIONS), returning):
        checkpoint(function, *inputs, use_reentrant=reentrant)[0].backward()
        grads.append([leaf.grad for leaf in inputs[:2]])
        inputs[0].grad = inputs[1].grad = None
    torch.testing.assert_close(*grads)


class Holder:
    pass


def in_a_new_object(state, z):
    holder = Holder()
    holder.z = z
    state.all.append(holder)


STORES = {
    "attribute": (lambda state, z: setattr(state, "z", z), lambda state: state.z),
    "list": (lambda state, z: state.all.append((z,)), lambda state: state.all[0][0]),
    "new object": (in_a_new_object, lambda state: state.all[0].z),
}


@pytest.mark.parametrize("name", STORES)
def test_logits_that_are_also_stored_are_made(name):
    (store, load), state, inputs = STORES[name], Holder(), language_inputs("cpu")
    state.all = []

    def model(*inputs):
        loss, z = returning(*inputs)
        store(state, z)
        return loss, z

    _, logits = through_backend(model, options=OPTIONS)(*inputs)
    assert load(state) is logits
    torch.testing.assert_close(logits, returning(*inputs)[1])


def test_logits_that_are_read_after_a_graph_break_are_made():
    def model(*inputs):
        loss, z = returning(*inputs)
        torch._dynamo.graph_break()
        return loss, z * 2

    assert run_both(model, language_inputs("cpu"), fullgraph=False)[0][0] is not None


@dataclass
class Outputs:
    loss: torch.Tensor
    logits: torch.Tensor | None


class Inner(stacks.Nested):
    def forward(self, tokens):
        logits = self.head(self.trunk(tokens))
        return Outputs(loss=flat(logits, tokens), logits=logits)


class OnlyTheLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner(2)

    def forward(self, tokens):
        return self.inner(tokens).loss


class ReadingTheLogits(OnlyTheLoss):
    def forward(self, tokens):
        outputs = self.inner(tokens)
        return outputs.loss + outputs.logits.square().mean()


@pytest.mark.parametrize("wrapper", [OnlyTheLoss, ReadingTheLogits])
def test_a_wrapper_gets_the_logits_if_it_reads_them(wrapper):
    torch.compiler.reset()
    eager, tokens = wrapper(), stacks.tokens()
    ours = tp.compile(copy.deepcopy(eager), OPTIONS)
    assert ours.inner(tokens).logits is None
    with logged() as log:
        losses = [model(tokens) for model in (ours, eager)]
    assert log.operators[-1] == "linear, " * (wrapper is OnlyTheLoss) + "cross_entropy"
    torch.testing.assert_close(*losses)
    grads = map(torch.autograd.grad, losses, [ours.parameters(), eager.parameters()])
    torch.testing.assert_close(*grads)


def test_a_warning_between_the_layer_and_the_loss_is_logged_at_each_call():
    """Transformers' loggers have this method, which keeps its own cache."""
    messages = []

    class Logger(logging.Logger):
        def warning_once(self, message):
            messages.append(message)

    logger = Logger("model")

    def judged(z, labels):
        logger.warning_once("the default loss")
        return flat(z, labels)

    def model(x, weight, labels):
        return judged(z := F.linear(x, weight), labels), z

    compiled, inputs = through_backend(model, options=OPTIONS), language_inputs("cpu")
    assert [compiled(*inputs)[1] for _ in range(2)] == [None, None]
    assert messages == ["the default loss"] * 2
