"""The blocks of real models, each with its input."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.models import unet

TOKENS = (8, 128)
WIDTH = 64  # Far less than the tokens, as in a real batch, so that the weights count for little.


def conv_and_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(*conv_and_norm(inputs, width, 1), nn.ReLU(inplace=True)),
            *(*conv_and_norm(width, width, 3, stride), nn.ReLU(inplace=True)),
            *conv_and_norm(width, 4 * width, 1),
        )
        projects = inputs != 4 * width or stride != 1
        self.skip = nn.Sequential(*conv_and_norm(inputs, 4 * width, 1, stride) if projects else ())

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        y += self.skip(x)
        return y.relu_()


class Call(nn.Module):
    """`function` takes the input, and then the parts."""

    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.parts)


@dataclass(frozen=True)
class Block:
    title: str
    build: Callable[[], tuple[nn.Module, Tensor]]
    # The tests allow at most these fractions of eager's counts.
    launches: float | None = None
    bytes: float | None = None
    fast_dropout: bool = False
    autocast: bool = True


def _on_images(block: nn.Module, channels: int, channels_last: bool) -> tuple[nn.Module, Tensor]:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for module in block.modules():  # `Module.to` refuses the fake tensors that a test builds on.
        if isinstance(module, nn.Conv2d):
            module.weight = nn.Parameter(module.weight.detach().to(memory_format=layout))
    images = torch.randn(8, channels, 32, 32, dtype=torch.bfloat16)
    return block, images.contiguous(memory_format=layout)


def bottleneck(channels_last: bool) -> tuple[nn.Module, Tensor]:
    return _on_images(Bottleneck(64, 16), 64, channels_last)


def unet_block(channels_last: bool) -> tuple[nn.Module, Tensor]:
    return _on_images(unet.Block(32, 32), 32, channels_last)


def convnext_block() -> tuple[nn.Module, Tensor]:
    from timm.models.convnext import ConvNeXtBlock

    return _on_images(ConvNeXtBlock(32), 32, True)


def inverted_residual() -> tuple[nn.Module, Tensor]:
    from torchvision.models.mobilenetv2 import InvertedResidual

    return _on_images(InvertedResidual(16, 16, 1, 4), 16, True)


def _hidden() -> Tensor:
    return torch.randn(*TOKENS, WIDTH)


def bert_layer() -> tuple[nn.Module, Tensor]:
    from transformers.models.bert.modeling_bert import BertConfig, BertLayer

    config = BertConfig(hidden_size=WIDTH, intermediate_size=4 * WIDTH, num_attention_heads=2)
    config._attn_implementation = "sdpa"
    return Call(lambda x, layer: _first(layer(x)), BertLayer(config)), _hidden()


def llama_layer() -> tuple[nn.Module, Tensor]:
    from transformers.models.llama import modeling_llama as llama

    config = llama.LlamaConfig(
        hidden_size=WIDTH, intermediate_size=172, num_attention_heads=2, use_cache=False
    )
    config._attn_implementation = "sdpa"
    rotation = llama.LlamaRotaryEmbedding(config)(_hidden(), torch.arange(TOKENS[1])[None])
    layer = llama.LlamaDecoderLayer(config, 0)
    return Call(lambda x, layer: _first(layer(x, position_embeddings=rotation)), layer), _hidden()


def vit_block() -> tuple[nn.Module, Tensor]:
    from timm.models.vision_transformer import Block

    return Block(WIDTH, 2, qkv_bias=True), _hidden()


def encoder_layer() -> tuple[nn.Module, Tensor]:
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, activation="gelu", batch_first=True)
    return layer, _hidden()


def _first(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


BLOCKS = {
    "bottleneck": Block("ResNet bottleneck", lambda: bottleneck(True), 1.0, 0.9),
    "bottleneck_nchw": Block("ResNet bottleneck in NCHW", lambda: bottleneck(False), 1.0, 0.9),
    "bert": Block("BERT layer, with dropout", bert_layer, 1.0, 1.0),
    "bert_fast": Block("BERT layer, fast dropout", bert_layer, 1.0, 1.0, fast_dropout=True),
    "llama": Block("Llama layer", llama_layer, 0.7, 0.65),
    "unet": Block("U-Net block, group norm and SiLU", lambda: unet_block(True), 1.0, 0.8),
    "unet_nchw": Block("U-Net block in NCHW", lambda: unet_block(False), 1.0, 0.8),
    "mobilenet": Block("MobileNetV2 block", inverted_residual),
    "convnext": Block("ConvNeXt block", convnext_block),
    "vit": Block("ViT block", vit_block),
    "encoder": Block("`nn.TransformerEncoderLayer`", encoder_layer),
}
