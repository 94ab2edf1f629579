"""The models: Transformers' own, unmodified, with random weights, and a batch with labels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor, nn

Batch = dict[str, Tensor]
Build = Callable[[], tuple[nn.Module, Batch]]


@dataclass(frozen=True)
class Workload:
    title: str
    build: Build
    less_peak: float | None = None  # The target, as a fraction of eager's peak.
    has_dropout: bool = False


def llama() -> tuple[nn.Module, Batch]:
    config = transformers.LlamaConfig(
        vocab_size=49152,
        num_hidden_layers=8,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config), token_batch(config.vocab_size, (2, 512))


def with_lora(build: Build) -> Build:
    def adapted() -> tuple[nn.Module, Batch]:
        import peft

        model, batch = build()
        # By default half of each adapter starts at zero, and so does the other half's gradient.
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config), batch

    return adapted


def gpt2() -> tuple[nn.Module, Batch]:
    config = transformers.GPT2Config(n_layer=6, n_embd=384, n_head=6, use_cache=False)
    return transformers.GPT2LMHeadModel(config), token_batch(config.vocab_size, (4, 256))


def bert() -> tuple[nn.Module, Batch]:
    config = transformers.BertConfig(
        num_hidden_layers=6, hidden_size=384, intermediate_size=1536, num_attention_heads=6
    )
    return transformers.BertForMaskedLM(config), token_batch(
        config.vocab_size, (4, 256), judged=0.15
    )


def token_batch(classes: int, shape: tuple[int, int], judged: float = 1.0) -> Batch:
    tokens = torch.randint(classes, shape)
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(shape) >= judged, -100)}


MODELS = {
    "llama": Workload("Llama", llama, 0.45),
    "lora": Workload("Llama with LoRA", with_lora(llama), 0.52),
    "gpt2": Workload("GPT-2", gpt2, 0.55, has_dropout=True),
    "bert": Workload("BERT, masked", bert, 0.48, has_dropout=True),
}
