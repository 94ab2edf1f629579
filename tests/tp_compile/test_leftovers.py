"""Compiling leaves nothing behind that eager PyTorch would not."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch
from support import stacks
from support.stacks import STACKS, each_way, tokens
from torch import nn
from torch._dynamo.testing import CompileCounter

import torch_postops as tp

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _without_the_garbage_collector():
    torch.compiler.reset()
    gc.disable()
    yield
    gc.enable()


@each_way
def test_parameters_can_be_swapped(compile):
    model, eager, batch = compile(stacks.Nested(2)), stacks.Nested(2), tokens()
    model(batch).backward()
    for ours, other in zip(model.parameters(), eager.parameters(), strict=True):
        torch.utils.swap_tensors(ours, nn.Parameter(other.detach().clone()))
    torch.testing.assert_close(model(batch), eager(batch))


@pytest.mark.parametrize("stack", STACKS)
def test_a_model_is_freed_at_once(stack):
    model = tp.compile(stack(2))
    model(tokens()).backward()
    weights = list(map(weakref.ref, model.parameters()))
    del model
    assert [weight() for weight in weights] == [None] * len(weights)


@each_way
def test_a_deleted_block_is_freed(compile):
    model = compile(stacks.Nested(3))
    model(tokens()).backward()
    weight = weakref.ref(model.trunk.layers[0].up.weight)
    del model.trunk.layers[0]
    assert weight() is None


@each_way
def test_an_embedding_can_be_resized_after_the_step_that_compiled(compile):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=2, **sizes)
    model, batch = compile(transformers.LlamaForCausalLM(config)), tokens()
    model(batch, labels=batch).loss.backward()
    model.zero_grad()
    embedding = model.resize_token_embeddings(120, mean_resizing=False)
    model(batch, labels=batch).loss.backward()
    assert embedding.weight.grad.shape == (120, 32)


def test_another_backend_keeps_all_its_recompilations():
    x, counter = torch.randn(4, stacks.WIDTH), CompileCounter()
    with torch._dynamo.config.patch(recompile_limit=2, accumulated_recompile_limit=2):
        for _ in range(3):
            tp.compile(stacks.Block())(x)
        other = torch.compile(stacks.Block(), backend=counter, dynamic=False)
        for rows in (1, 2, 3):
            other(x[:rows])
    assert counter.frame_count == 2


@pytest.mark.spawns
def test_distributions_still_check_their_arguments():
    code = """
import torch, torch_postops as tp
tp.explain(tp.compile(torch.nn.Linear(2, 2)), torch.ones(2))
tp.explain(torch.sin, torch.ones(2))
torch.distributions.Normal(0.0, -1.0)"""
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    assert "ValueError: Expected parameter scale" in result.stderr
