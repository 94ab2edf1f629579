"""Transformers' models with their own losses train through the backend as they do in eager."""

import copy

import pytest
import torch
from support import peak_bytes
from support.backend_support import logged

import torch_postops as tp

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow
everywhere = pytest.mark.usefixtures("own_losses_everywhere")

CLASSES = 300
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
DECODER = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False}
WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}
MODELS = {
    "LlamaForCausalLM": DECODER | {"tie_word_embeddings": True},
    "Qwen2ForCausalLM": DECODER,
    "Gemma2ForCausalLM": DECODER | {"head_dim": 8, "final_logit_softcapping": 2.0},
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 2, "n_head": 4, "use_cache": False},
    "BertForMaskedLM": SIZES | {"num_attention_heads": 4},
    "T5ForConditionalGeneration": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1},
    "WhisperForConditionalGeneration": WHISPER | {"d_model": 32, "max_source_positions": 8},
}
# The first shifts its labels, the second caps its logits, and the third does neither.
each_kind_of_loss = pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "Gemma2ForCausalLM", "BertForMaskedLM"]
)


def twins(name, device, classes=CLASSES, **options):
    model_class = getattr(transformers, name)
    tokens = dict.fromkeys(("pad", "bos", "eos", "decoder_start"), 0)
    settings = {f"{kind}_token_id": token for kind, token in tokens.items()} | MODELS[name]
    eager = model_class(model_class.config_class(vocab_size=classes, **settings)).to(device)
    ours = copy.deepcopy(eager)
    torch.compiler.reset()
    return eager, tp.compile(ours, options)


def batch(name, device, length=12):
    tokens = torch.randint(1, CLASSES, (3, length))
    inputs = (
        {"input_features": torch.randn(3, 80, 16)} if "Whisper" in name else {"input_ids": tokens}
    )
    inputs["labels"] = tokens.masked_fill(torch.rand(tokens.shape) < 0.3, -100)
    return {key: tensor.to(device) for key, tensor in inputs.items()}


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors if tensor is not None])


def assert_near(ours, eager, tolerance):
    assert (ours - eager).norm() <= tolerance * eager.norm()


def check_two_steps(name, device, classes=CLASSES, length=12):
    """Compares the logits and the accumulated gradients. Returns how many losses were fused."""
    batches, results = [batch(name, device, length) for _ in range(2)], []
    for model in twins(name, device, classes):
        torch.manual_seed(0)
        with logged() as log:
            kept = model(**batches[0])
            kept.loss.backward()
            model(**batches[1]).loss.backward()
        results.append([kept.loss, kept.logits, flat(p.grad for p in model.parameters())])
    for eager, ours in zip(*results, strict=True):
        assert_near(ours, eager, 1e-5)
    return sum(chain.endswith("cross_entropy") for chain in log.operators)


@everywhere
@pytest.mark.parametrize("name", MODELS)
def test_accumulated_gradients_and_logits(device, name):
    assert check_two_steps(name, device) == 2


@each_kind_of_loss
def test_by_default_a_small_loss_is_pytorchs(device, name):
    assert check_two_steps(name, device) == 0


@each_kind_of_loss
def test_by_default_a_large_loss_is_fused(name):
    assert check_two_steps(name, "cpu", classes=4000, length=32) == 2


@each_kind_of_loss
def test_by_default_a_large_loss_is_fused_on_a_gpu(cuda, name):
    assert check_two_steps(name, cuda, classes=20_000, length=320) == 2


@everywhere
@pytest.mark.parametrize("way", ["float32", "scaled float16", "checkpoints"])
def test_twins_end_with_the_same_weights(device, way):
    name, is_scaled = "LlamaForCausalLM", way == "scaled float16"
    batches, models = [batch(name, device) for _ in range(4)], twins(name, device)
    start, moves = flat(models[0].parameters()), []
    for model in models:
        if way == "checkpoints":
            model.gradient_checkpointing_enable()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        scaler = torch.amp.GradScaler(device.type, enabled=is_scaled)
        for inputs in batches * 8:
            with torch.autocast(device.type, torch.float16, enabled=is_scaled):
                count = inputs["labels"].ne(-100).sum()
                loss = model(**inputs, num_items_in_batch=count).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        moves.append(flat(model.parameters()) - start)
    assert_near(moves[1], moves[0], 1e-2 if is_scaled else 1e-4)


@pytest.mark.parametrize(
    ("name", "tensors"), [("LlamaForCausalLM", 1), ("BertForMaskedLM", 1), ("Gemma2ForCausalLM", 2)]
)
def test_tensors_of_the_logits_size_at_the_peak(name, tensors):
    """A soft cap's derivative needs one more."""
    inputs, (_, model) = batch(name, "cpu", length=128), twins(name, "cpu", classes=20_000)
    model(**inputs).loss.backward()
    assert peak_bytes(lambda: model(**inputs).loss.backward()) < (tensors + 0.3) * 384 * 20_000 * 4


@pytest.mark.parametrize("name", ["Gemma2ForCausalLM", "BertForMaskedLM", "GPT2LMHeadModel"])
def test_without_returned_logits_none_exist(name):
    inputs = batch(name, "cpu", length=400)
    eager, ours = twins(name, "cpu", classes=20_000, return_logits=False)
    results = []
    for model in (eager, ours):
        torch.manual_seed(0)
        outputs = model(**inputs)
        outputs.loss.backward()
        results.append([outputs.loss, flat(p.grad for p in model.parameters())])
    assert outputs.logits is None
    for expected, found in zip(*results, strict=True):
        assert_near(found, expected, 1e-5)
    assert peak_bytes(lambda: ours(**inputs).loss.backward()) < 0.4 * 1200 * 20_000 * 4


@everywhere
def test_evaluation_and_generation_still_get_the_logits():
    name = "LlamaForCausalLM"
    inputs, models = batch(name, "cpu"), twins(name, "cpu", return_logits=False)
    tokens = inputs["input_ids"]
    torch.testing.assert_close(*(model(tokens).logits for model in models))
    with torch.no_grad():
        torch.testing.assert_close(*(model(**inputs).logits for model in models))
    torch.testing.assert_close(*(model.generate(tokens, max_new_tokens=2) for model in models))


@everywhere
@pytest.mark.parametrize("has_adapters", [False, True], ids=["whole", "lora"])
def test_trainer_without_returned_logits(has_adapters, tmp_path):
    pytest.importorskip("accelerate")
    name = "LlamaForCausalLM"
    (eager, _), tokens = twins(name, "cpu"), torch.randint(1, CLASSES, (16, 12))
    if has_adapters:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        eager = peft.get_peft_model(eager, config)
    ours, curves, logits = tp.compile(copy.deepcopy(eager), {"return_logits": False}), [], []
    ours.register_forward_hook(lambda module, args, outputs: logits.append(outputs.logits))
    settings = {"bf16": True, "gradient_accumulation_steps": 2}
    settings |= {"use_cpu": True, "per_device_train_batch_size": 4, "learning_rate": 1e-2}
    arguments = transformers.TrainingArguments(
        tmp_path, logging_steps=1, save_strategy="no", disable_tqdm=True, **settings
    )
    for model in (eager, ours):
        model.gradient_checkpointing_enable()
        rows = [{"input_ids": row, "labels": row} for row in tokens]
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        curves.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    assert logits == [None] * 12
    assert curves[0][-1] < curves[0][0]
    assert curves[1] == pytest.approx(curves[0], rel=1e-3)


def test_a_long_sequence_gets_no_mask_that_eager_skips():
    tokens = torch.randint(CLASSES, (1, 2048))

    def step(model):
        model(input_ids=tokens, labels=tokens).loss.backward()

    eager, _ = twins("LlamaForCausalLM", "cpu")
    models = eager, torch.compile(eager, backend="postops")
    for model in models:
        step(model)
    eagers, ours = (peak_bytes(lambda model=model: step(model)) for model in models)
    assert ours <= eagers


@everywhere
@pytest.mark.parametrize("settings", [{"fullgraph": True}, {"options": {"return_logits": False}}])
def test_a_function_that_returns_only_the_loss_makes_no_logits(settings):
    name = "LlamaForCausalLM"
    (model, _), inputs = twins(name, "cpu"), batch(name, "cpu")
    settings = settings | {"backend": "postops"}
    with logged() as log:
        torch.compile(lambda: model(**inputs, use_cache=True).loss, **settings)()
    assert log.operators[-1] == "linear, cross_entropy"
