"""Small real architectures train through `model.compile(backend="postops")` as they do in eager."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from support.backend_support import logged
from torch import nn
from torch.nn.parallel import DistributedDataParallel

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:`gradient_checkpointing")]

WORDS, WIDTH = 50, 32
SIZES = {"vocab_size": WORDS, "num_hidden_layers": 2, "num_attention_heads": 2}


def tokens():
    ids = torch.randint(1, WORDS, (4, 32))
    return {"input_ids": ids, "labels": ids}


def images():
    pixels = torch.randn(4, 3, 16, 16).contiguous(memory_format=torch.channels_last)
    return {"pixel_values": pixels, "labels": torch.randint(2, (4,))}


def distilbert(p):
    rates = {"dropout": p, "attention_dropout": p}
    config = transformers.DistilBertConfig(dim=WIDTH, hidden_dim=64, **rates, **SIZES)
    return transformers.DistilBertForMaskedLM(config), tokens


def gpt2(p):
    rates = {"resid_pdrop": p, "embd_pdrop": p, "attn_pdrop": p}
    config = transformers.GPT2Config(n_embd=WIDTH, use_cache=False, **rates, **SIZES)
    return transformers.GPT2LMHeadModel(config), tokens


def llama(p):
    config = transformers.LlamaConfig(
        hidden_size=WIDTH, intermediate_size=64, attention_dropout=p, use_cache=False, **SIZES
    )
    return transformers.LlamaForCausalLM(config), tokens


def convnext(p):
    config = transformers.ConvNextConfig(
        num_stages=2, hidden_sizes=[8, 16], depths=[1, 2], drop_path_rate=p
    )
    config.layer_scale_init_value = 0.5
    return transformers.ConvNextForImageClassification(config), images


def resnet(p):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config)
    # As in fine-tuning: the statistics are frozen, and their weights still learn.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval().running_mean.normal_(std=0.1)
    return model, images


def resnet_from_scratch(p):
    model, batch = resnet(p)
    return model.train(), batch


def t5(p):
    sizes = {"d_model": WIDTH, "d_ff": 64, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=WORDS, dropout_rate=p, decoder_start_token_id=0, use_cache=False, **sizes
    )
    return transformers.T5ForConditionalGeneration(config), tokens


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def train(model, batches, autocast=False):
    """The gradients of each step, side by side."""
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.05), []
    torch.manual_seed(1)
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16) if autocast else contextlib.nullcontext():
            loss = model(**batch).loss
        loss.backward()
        history += [p.grad.flatten() for p in model.parameters()]
        optimizer.step()
    return torch.cat(history)


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


# Every two features meet in some row.
@pytest.mark.parametrize(
    ("build", "features"),
    [
        (distilbert, "dropout checkpointing"),
        (distilbert, "dropout checkpointing autocast ddp"),
        (gpt2, "dropout reentrant ddp"),
        (gpt2, "checkpointing autocast"),
        (llama, "dropout checkpointing ddp side_effects"),
        (llama, "dropout autocast"),
        (convnext, "dropout ddp"),
        (resnet, ""),
        (resnet, "autocast ddp"),
        (resnet_from_scratch, "ddp"),
        (t5, "dropout"),
    ],
)
@pytest.mark.usefixtures("recomputation_everywhere")
def test_training_matches_eager(request, monkeypatch, build, features):
    model, make_batch = build(0.2 if "dropout" in features else 0.0)
    if make_batch is tokens:  # By default, the processor decides whether attention is fused.
        request.getfixturevalue("own_products_everywhere")
    if "checkpointing" in features or "reentrant" in features:
        model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in features})
    batches, autocast = [make_batch() for _ in range(3)], "autocast" in features
    exact, eager = (train(copy.deepcopy(model), batches, mixed) for mixed in (False, autocast))

    if "side_effects" in features:  # Llama's attention has one, which Dynamo would stop at.
        setting = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
        request.addfinalizer(lambda: setting.__exit__(None, None, None))
        setting.__enter__()
    if "ddp" in features:
        request.getfixturevalue("process_group")
        # Dynamo splits the graph at each bucket.
        monkeypatch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024)
        model = DistributedDataParallel(model, bucket_cap_mb=0.002)
    torch.compiler.reset()
    model.compile(backend="postops")
    with logged() as log:
        found = train(model, batches, autocast)
    assert relative_error(found, exact) <= 1e-5 + 1.5 * relative_error(eager, exact)
    # At least one chain for each layer, in each step.
    assert len(log.report.fused) >= 2 * len(batches)
    assert not [entry for entry in log.report.left if "one of its" in entry.reason]
    assert ("scaled_dot_product_attention" in log.operators) == (make_batch is tokens)


def test_hugging_faces_trainer(tmp_path):
    def trained(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=2,
            optim="sgd",
            learning_rate=0.1,
            gradient_checkpointing=True,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        transformers.Trainer(model, arguments, train_dataset=samples).train()
        return model.state_dict()

    model, _ = distilbert(0.1)
    samples = [{"input_ids": ids, "labels": ids} for ids in tokens()["input_ids"]]
    expected = trained(copy.deepcopy(model))
    torch.compiler.reset()
    model.compile(backend="postops")
    with logged() as log:
        torch.testing.assert_close(trained(model), expected)
    assert "bias, gelu" in log.operators


def test_generation():
    model, prompt = llama(0.0)[0].eval(), tokens()["input_ids"]
    expected = model.generate(prompt, max_new_tokens=3, do_sample=False)
    torch.compiler.reset()
    model.compile(backend="postops")
    with logged() as log:
        assert torch.equal(model.generate(prompt, max_new_tokens=3, do_sample=False), expected)
    assert log.operators.count("silu, mul") == 2 * 3


@pytest.mark.xfail(torch.__version__ < "2.14", reason="Dynamo skips them, for any backend")
@pytest.mark.parametrize("container", [nn.Sequential, type("Own", (nn.Sequential,), {})])
def test_a_model_of_pytorchs_own_layers(container):
    model = container(nn.Linear(4, 4), nn.ReLU())
    torch.compiler.reset()
    model.compile(backend="postops")
    with logged() as log:
        model(torch.randn(3, 4))
    assert log.operators == ["bias, relu"]
