"""Training steps on a GPU, with the loss and without the optimiser.

The models are those of Transformers, timm and torchvision, with their published shapes and random
weights. They run under bfloat16 autocast unless they are stored in bfloat16. Inductor has its
default mode and static shapes, and Liger-Kernel its patches for Transformers.
"""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness.modules import INDUCTOR, LIGER, Modules
from benchmarks.harness.subject import Settings, Subject
from benchmarks.models import language, unet, vision


def cases(settings: Settings) -> Iterator[Modules]:
    stored = partial(Modules, peers=INDUCTOR | LIGER)
    llama = partial(language.llama_1b, shape=(4, 1024), dtype=torch.bfloat16)
    yield stored("Llama 3.2 1B", "bfloat16, 4 x 1,024", build=llama)
    lora = partial(language.with_lora, llama)
    yield stored("Llama 3.2 1B with LoRA", "bfloat16, 4 x 1,024", build=lora)
    qwen = partial(language.qwen3, shape=(4, 1000), dtype=torch.bfloat16)
    yield stored("Qwen3 0.6B", "bfloat16, 4 x 1,000", build=qwen)

    cast = partial(Modules, peers=INDUCTOR, autocast=True)
    smollm2 = partial(language.smollm2, shape=(8, 1024))
    yield cast("SmolLM2-135M", "8 x 1,024", build=smollm2, peers=INDUCTOR | LIGER)
    gpt2 = partial(language.gpt2, shape=(8, 1024))
    yield cast("GPT-2", "8 x 1,024", build=gpt2, has_dropout=True)
    bert = partial(language.masked_bert, shape=(32, 512))
    yield cast("BERT-base, masked", "32 x 512", build=bert, has_dropout=True)
    for work, name, channels_last in [
        ("ViT-B/16", "timm/vit_base_patch16_224", True),
        ("ConvNeXt-T", "timm/convnext_tiny", True),
        ("ResNet-50", "resnet50", True),
        ("ResNet-50 in NCHW", "resnet50", False),
        ("EfficientNet-B0", "timm/efficientnet_b0", True),
    ]:
        build = partial(vision.classifier, name, 128, channels_last=channels_last)
        yield cast(work, "128", build=build)
    diffusion = partial(vision.image_to_image, unet.UNet, 64, 128, channels_last=False)
    yield cast("A diffusion U-Net in NCHW", "64", build=diffusion)


SUBJECT = Subject(__doc__, cases, devices=("cuda",), default_on="cuda", side_by_side=True)
