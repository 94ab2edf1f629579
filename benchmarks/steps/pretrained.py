"""Pretrained models as they are downloaded, with random inputs. No target names them."""

import torch
import transformers
from torch import nn

from benchmarks.steps.language_models import Batch, Workload, token_batch, with_lora


def smollm2() -> tuple[nn.Module, Batch]:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.LlamaForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, token_batch(model.config.vocab_size, (2, 512))


def t5() -> tuple[nn.Module, Batch]:
    model = transformers.T5ForConditionalGeneration.from_pretrained("google/flan-t5-small")
    classes = model.config.vocab_size
    return model, token_batch(classes, (4, 256)) | {"labels": torch.randint(classes, (4, 64))}


def whisper() -> tuple[nn.Module, Batch]:
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    sound = torch.randn(2, model.config.num_mel_bins, 3000)
    return model, {"input_features": sound, "labels": torch.randint(50257, (2, 64))}


def roberta() -> tuple[nn.Module, Batch]:
    model = transformers.RobertaForSequenceClassification.from_pretrained("FacebookAI/roberta-base")
    return model, token_batch(model.config.vocab_size, (8, 128)) | {"labels": torch.randint(2, [8])}


def vit() -> tuple[nn.Module, Batch]:
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, {"pixel_values": torch.randn(4, 3, 224, 224), "labels": torch.randint(1000, [4])}


PRETRAINED = {
    "smollm2": Workload("SmolLM2-135M", smollm2),
    "smollm2-lora": Workload("SmolLM2-135M with LoRA", with_lora(smollm2)),
    "t5": Workload("Flan-T5-small", t5, has_dropout=True),
    "whisper": Workload("Whisper-tiny", whisper),
    "roberta": Workload("RoBERTa-base", roberta, has_dropout=True),
    "vit": Workload("ViT-base", vit),
}
