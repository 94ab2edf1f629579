"""`tp.compile` with the loss's size threshold on, as users have it."""

import copy

import pytest
import torch
from support.backend_support import logged
from support.stacks import STACKS, Nested, tokens

import torch_postops as tp

pytestmark = pytest.mark.slow

SMALL, LARGE = (4, 8), (256, 16)


@pytest.fixture(autouse=True)
def _fresh_graphs():
    """Other files trace these models with the threshold off, and a graph keeps that choice."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def step(model, batch):
    torch.manual_seed(1)
    loss = model(batch)
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("stack", STACKS)
def test_the_size_of_each_batch_decides_whether_its_loss_is_fused(stack):
    eager = stack(2)
    ours = tp.compile(copy.deepcopy(eager))
    for shape in (SMALL, LARGE, SMALL):
        batch = tokens(*shape)
        with logged() as log:
            found = step(ours, batch)
        torch.testing.assert_close(found, step(eager, batch))
        assert sum("gelu" in chain for chain in log.operators) == 2
        assert log.operators[-1].endswith("cross_entropy") == (shape == LARGE)


def log_probs_of(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels[..., None])


class ByHand(Nested):
    def forward(self, tokens):
        return -log_probs_of(self.head(self.trunk(tokens)), tokens).mean()


def test_a_loss_that_is_written_by_hand_is_compiled():
    eager, batch = ByHand(2), tokens(1024, 16)
    with logged() as log:
        found = step(tp.compile(copy.deepcopy(eager)), batch)
    torch.testing.assert_close(found, step(eager, batch))
    assert "linear, log_softmax, gather" in log.operators
