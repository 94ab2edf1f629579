"""Unmodified models of Transformers, timm and torchvision, with random weights, at a GPU's size."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gpu.work import Batch, Work, liger_for_transformers
from benchmarks.models.unet import UNet


def language_model(
    name: str,
    shape: tuple[int, int],
    shrink: int,
    dtype: torch.dtype = torch.float32,
    judged: float = 1.0,
    **settings: object,
) -> tuple[nn.Module, Batch]:
    import transformers

    model_class = getattr(transformers, name)
    config = model_class.config_class(use_cache=False, **settings)
    if shrink > 1:
        config.num_hidden_layers, config.vocab_size = 2, 512
    tokens = torch.randint(config.vocab_size, (max(shape[0] // shrink, 1), shape[1] // shrink))
    labels = tokens.masked_fill(torch.rand(tokens.shape) >= judged, -100)
    return model_class(config).to(dtype), {"input_ids": tokens, "labels": labels}


llama = partial(
    language_model,
    "LlamaForCausalLM",
    (4, 1024),
    dtype=torch.bfloat16,
    vocab_size=128256,
    num_hidden_layers=16,
    hidden_size=2048,
    intermediate_size=8192,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
smollm = partial(
    language_model,
    "LlamaForCausalLM",
    (8, 1024),
    vocab_size=49152,
    num_hidden_layers=30,
    hidden_size=576,
    intermediate_size=1536,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)
qwen = partial(
    language_model,
    "Qwen3ForCausalLM",
    (4, 1000),
    dtype=torch.bfloat16,
    vocab_size=151936,
    num_hidden_layers=28,
    hidden_size=1024,
    intermediate_size=3072,
    num_attention_heads=16,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)


def llama_with_lora(shrink: int) -> tuple[nn.Module, Batch]:
    import peft

    model, batch = llama(shrink)
    # By default half of each adapter starts at zero, and so does the other half's gradient.
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config), batch


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.criterion = model, loss

    def forward(self, images: Tensor, target: Tensor) -> Tensor:
        return self.criterion(self.model(images), target)


def classifier(
    library: str, name: str, count: int, shrink: int, channels_last: bool = True
) -> tuple[nn.Module, Batch]:
    import timm
    import torchvision

    model = timm.create_model(name) if library == "timm" else torchvision.models.get_model(name)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    images = torch.randn(max(count // shrink**2, 1), 3, 224, 224).to(memory_format=layout)
    batch = {"images": images, "target": torch.randint(1000, images.shape[:1])}
    return WithLoss(model.to(memory_format=layout), F.cross_entropy), batch


def diffusion(shrink: int) -> tuple[nn.Module, Batch]:
    images = torch.randn(64 // shrink, 3, 128 // shrink, 128 // shrink)
    return WithLoss(UNet(), F.mse_loss), {"images": images, "target": torch.randn_like(images)}


_IN_BFLOAT16 = {"autocast": False, "to_liger": liger_for_transformers}

MODELS = {
    "llama": Work("Llama 3.2 1B, bfloat16, 4 x 1,024", llama, **_IN_BFLOAT16),
    "lora": Work("The same with LoRA", llama_with_lora, **_IN_BFLOAT16),
    "qwen": Work("Qwen3 0.6B, bfloat16, 4 x 1,000", qwen, **_IN_BFLOAT16),
    "smollm": Work("SmolLM2-135M, 8 x 1,024", smollm, to_liger=liger_for_transformers),
    "gpt2": Work(
        "GPT-2, 8 x 1,024", partial(language_model, "GPT2LMHeadModel", (8, 1024)), has_dropout=True
    ),
    "bert": Work(
        "BERT-base, masked, 32 x 512",
        partial(language_model, "BertForMaskedLM", (32, 512), judged=0.15),
        has_dropout=True,
    ),
    "vit": Work("ViT-B/16, 128", partial(classifier, "timm", "vit_base_patch16_224", 128)),
    "convnext": Work("ConvNeXt-T, 128", partial(classifier, "timm", "convnext_tiny", 128)),
    "resnet": Work("ResNet-50, 128", partial(classifier, "torchvision", "resnet50", 128)),
    "resnet_nchw": Work(
        "The same in NCHW", partial(classifier, "torchvision", "resnet50", 128, channels_last=False)
    ),
    "efficientnet": Work(
        "EfficientNet-B0, 128", partial(classifier, "timm", "efficientnet_b0", 128)
    ),
    "unet": Work("A diffusion U-Net in NCHW, 64", diffusion),
}
