"""Transformers' own models, unmodified, with random weights. Each takes the factor to shrink by."""

from functools import partial

import torch
from torch import nn

from benchmarks.harness.modules import Batch, Build


def language_model(
    name: str,
    shrink: int,
    shape: tuple[int, int],
    dtype: torch.dtype = torch.float32,
    judged: float | None = 1.0,
    **settings: object,
) -> tuple[nn.Module, Batch]:
    """`judged` is the share of the tokens that have labels. With None, the batch has no labels."""
    import transformers

    model_class = getattr(transformers, name)
    config = model_class.config_class(**{"use_cache": False} | settings)
    if shrink > 1:
        config.num_hidden_layers, config.vocab_size = 2, 512
    tokens = torch.randint(config.vocab_size, (max(shape[0] // shrink, 1), shape[1] // shrink))
    batch = {"input_ids": tokens}
    if judged is not None:
        batch["labels"] = tokens.masked_fill(torch.rand(tokens.shape) >= judged, -100)
    return model_class(config).to(dtype), batch


def _decoder(classes: int, depth: int, width: int, mlp: int, heads: int, groups: int) -> dict:
    return {
        "vocab_size": classes,
        "num_hidden_layers": depth,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "tie_word_embeddings": True,
    }


SMOLLM2 = _decoder(49152, 30, 576, 1536, 9, 3)
SMALL_BERT = {
    "num_hidden_layers": 6,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_attention_heads": 6,
}

smollm2 = partial(language_model, "LlamaForCausalLM", **SMOLLM2)
llama_1b = partial(language_model, "LlamaForCausalLM", **_decoder(128256, 16, 2048, 8192, 32, 8))
qwen3 = partial(language_model, "Qwen3ForCausalLM", **_decoder(151936, 28, 1024, 3072, 16, 8))
gpt2 = partial(language_model, "GPT2LMHeadModel")
masked_bert = partial(language_model, "BertForMaskedLM", judged=0.15)


def with_lora(build: Build, shrink: int) -> tuple[nn.Module, Batch]:
    import peft

    model, batch = build(shrink)
    # By default half of each adapter starts at zero, and so does the other half's gradient.
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config), batch
