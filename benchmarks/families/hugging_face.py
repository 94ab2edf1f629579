"""Families from Transformers, unmodified. Given labels, each computes its own loss."""

from collections.abc import Callable
from functools import partial

import peft
import torch
import transformers
from torch import nn

from benchmarks.steps.language_models import Batch, token_batch

VOCABULARY = 2048
TOKENS = (3, 128)
WIDTH = 128
MLP_WIDTH = 384
HEADS = 4

_ENCODER = {"num_hidden_layers": 2, "hidden_size": WIDTH, "num_attention_heads": HEADS}
_MLP = {"intermediate_size": MLP_WIDTH}
_GROUPED = _MLP | {"num_key_value_heads": 2, "head_dim": WIDTH // HEADS}
# The models' own special tokens lie beyond so small a vocabulary.
_TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER_DECODER = _TEXT | {
    "d_model": WIDTH,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": HEADS,
    "decoder_attention_heads": HEADS,
    "encoder_ffn_dim": MLP_WIDTH,
    "decoder_ffn_dim": MLP_WIDTH,
    "decoder_start_token_id": 1,
    "use_cache": False,
}


def causal(kind: str, **settings: object) -> tuple[nn.Module, Batch]:
    config = transformers.AutoConfig.for_model(
        kind, use_cache=False, **_ENCODER, **_TEXT, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config), token_batch(VOCABULARY, TOKENS)


def masked(kind: str, **settings: object) -> tuple[nn.Module, Batch]:
    config = transformers.AutoConfig.for_model(kind, **_ENCODER, **_TEXT, **settings)
    model = transformers.AutoModelForMaskedLM.from_config(config)
    return model, token_batch(VOCABULARY, TOKENS, judged=0.15)


def llama_with_lora() -> tuple[nn.Module, Batch]:
    model, batch = causal("llama", **_GROUPED)
    # By default half of each adapter starts at zero, and so does the other half's gradient.
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config), batch


def t5() -> tuple[nn.Module, Batch]:
    config = transformers.T5Config(
        num_layers=1,
        d_model=WIDTH,
        d_ff=MLP_WIDTH,
        d_kv=WIDTH // HEADS,
        num_heads=HEADS,
        decoder_start_token_id=0,
        use_cache=False,
        **_TEXT,
    )
    return transformers.T5ForConditionalGeneration(config), token_batch(VOCABULARY, TOKENS)


def bart() -> tuple[nn.Module, Batch]:
    config = transformers.BartConfig(**_ENCODER_DECODER)
    return transformers.BartForConditionalGeneration(config), token_batch(VOCABULARY, TOKENS)


def whisper() -> tuple[nn.Module, Batch]:
    batch, length = TOKENS
    config = transformers.WhisperConfig(max_source_positions=length, **_ENCODER_DECODER)
    return transformers.WhisperForConditionalGeneration(config), {
        "input_features": torch.randn(batch, config.num_mel_bins, 2 * length),
        "labels": torch.randint(VOCABULARY, TOKENS),
    }


def wav2vec2() -> tuple[nn.Module, Batch]:
    config = transformers.Wav2Vec2Config(
        conv_dim=(32, 32, 32),
        conv_kernel=(10, 3, 3),
        conv_stride=(5, 2, 2),
        num_conv_pos_embeddings=16,
        layerdrop=0.0,  # A dropped layer would have no gradients to compare.
        mask_time_prob=0.0,  # NumPy draws these masks, and PyTorch's seed does not reach it.
        **_ENCODER,
        **_MLP,
    )
    return transformers.Wav2Vec2ForCTC(config), {
        "input_values": torch.randn(2, 4000),
        "labels": torch.randint(1, config.vocab_size, (2, 20)),
    }


def clip() -> tuple[nn.Module, Batch]:
    config = transformers.CLIPConfig(
        text_config=_ENCODER | _MLP | _TEXT,
        vision_config=_ENCODER | _MLP | {"image_size": 64, "patch_size": 8},
        projection_dim=WIDTH,
    )
    tokens = torch.randint(3, VOCABULARY, (4, 72))
    tokens[:, -1] = config.text_config.eos_token_id
    # Its labels are implied: each text belongs to the image in the same place.
    batch = {"input_ids": tokens, "pixel_values": torch.randn(4, 3, 64, 64), "return_loss": True}
    model = transformers.CLIPModel(config)
    # Under autocast, eager's error in one number is too much a matter of luck to be a yardstick.
    model.logit_scale.requires_grad_(False)
    return model, batch


def segformer() -> tuple[nn.Module, Batch]:
    config = transformers.SegformerConfig(depths=[1] * 4, decoder_hidden_size=64, num_labels=10)
    return transformers.SegformerForSemanticSegmentation(config), {
        "pixel_values": torch.randn(2, 3, 128, 128),
        "labels": torch.randint(config.num_labels, (2, 128, 128)),
    }


FAMILIES: dict[str, Callable[[], tuple[nn.Module, Batch]]] = {
    "llama": partial(causal, "llama", **_GROUPED),
    "llama_lora": llama_with_lora,
    "qwen3": partial(causal, "qwen3", **_GROUPED),
    "gemma2": partial(causal, "gemma2", **_GROUPED),
    "mistral_eager": partial(causal, "mistral", attn_implementation="eager", **_GROUPED),
    "gpt2": partial(causal, "gpt2"),
    "gpt_neox": partial(causal, "gpt_neox", **_MLP),
    "opt": partial(causal, "opt", ffn_dim=MLP_WIDTH, word_embed_proj_dim=WIDTH),
    "phi": partial(causal, "phi", **_MLP),
    "bert": partial(masked, "bert", **_MLP),
    "distilbert": partial(masked, "distilbert", hidden_dim=MLP_WIDTH),
    "deberta_v2": partial(
        masked,
        "deberta-v2",
        relative_attention=True,
        position_buckets=32,
        pos_att_type=["p2c", "c2p"],
        **_MLP,
    ),
    "t5": t5,
    "bart": bart,
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "clip": clip,
    "segformer": segformer,
}
