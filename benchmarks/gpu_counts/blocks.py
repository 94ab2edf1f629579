"""The blocks of real models, and single fusions, each with its input."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.models import unet
from benchmarks.steps.plain_models import Bottleneck

TOKENS = (8, 128)
WIDTH = 64  # Far less than the tokens, as in a real batch, so that the weights count for little.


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
    # At most, as fractions of eager's.
    launches: float | None = None
    bytes: float | None = None
    fast_dropout: bool = False
    autocast: bool = True


def _images(
    channels: int, channels_last: bool = True, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.randn(8, channels, 32, 32, dtype=dtype).contiguous(memory_format=layout)


def _on_images(block: nn.Module, channels: int, channels_last: bool) -> tuple[nn.Module, Tensor]:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for module in block.modules():  # `Module.to` refuses the fake tensors that a test builds on.
        if isinstance(module, nn.Conv2d):
            module.weight = nn.Parameter(module.weight.detach().to(memory_format=layout))
    return block, _images(channels, channels_last)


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
    "bottleneck_nchw": Block("The same in NCHW", lambda: bottleneck(False), 1.0, 0.9),
    "bert": Block("BERT layer, with dropout", bert_layer, 1.0, 1.0),
    "bert_fast": Block("The same with fast dropout", bert_layer, 1.0, 1.0, fast_dropout=True),
    "llama": Block("Llama layer", llama_layer, 0.7, 0.65),
    "unet": Block("U-Net block, group norm and SiLU", lambda: unet_block(True), 1.0, 0.8),
    "unet_nchw": Block("The same in NCHW", lambda: unet_block(False), 1.0, 0.8),
    "mobilenet": Block("MobileNetV2 block", inverted_residual),
    "convnext": Block("ConvNeXt block", convnext_block),
    "vit": Block("ViT block", vit_block),
    "encoder": Block("`nn.TransformerEncoderLayer`", encoder_layer),
}


def _fusion(title: str, function: Callable[..., Tensor], *parts: Callable[[], nn.Module]) -> Block:
    """Its result leaves the graph, so nothing is recomputed."""

    def build() -> tuple[nn.Module, Tensor]:
        block = Call(function, *(make() for make in parts))
        return block, _images(16, channels_last=False, dtype=torch.float32)

    return Block(title, build, 1.0, 1.0, autocast=False)


def _frozen_batch_norm() -> nn.Module:
    return nn.BatchNorm2d(16).eval().requires_grad_(False)


class _Quantizer(nn.Module):
    def __init__(self, per_channel: bool) -> None:
        super().__init__()
        self.scale = nn.Buffer(torch.full([16] if per_channel else [], 0.1))
        self.zero_point = nn.Buffer(torch.zeros_like(self.scale, dtype=torch.int32))

    def forward(self, x: Tensor) -> Tensor:
        if self.scale.dim():
            return torch.fake_quantize_per_channel_affine(x, self.scale, self.zero_point, 1, 0, 255)
        return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero_point, 0, 255)


class _CausalMask(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mask = nn.Buffer(torch.ones(32, 32, dtype=torch.bool).triu(1))

    def forward(self, scores: Tensor) -> Tensor:
        return scores.masked_fill(self.mask.expand(scores.shape), -1e4)


FUSIONS = [
    _fusion("GELU", F.gelu),
    _fusion("Leaky ReLU", F.leaky_relu),
    _fusion("SiLU in place", lambda x: F.silu(x * 2, inplace=True)),
    _fusion("`x * sigmoid(1.702 * x)`", lambda x: x * torch.sigmoid(1.702 * x)),
    _fusion("Add, ReLU", lambda x: F.relu(x + x.flip(0))),
    _fusion("SiLU, multiply", lambda x: F.silu(x) * x.flip(0)),
    _fusion("Scale, `masked_fill`", lambda x, mask: mask(x / 8), _CausalMask),
    _fusion("Dropout", F.dropout),
    _fusion("Dropout, add", lambda x: F.dropout(x) + x.flip(0)),
    _fusion("GELU, dropout", lambda x: F.dropout(F.gelu(x))),
    _fusion("Bias, ReLU", lambda x, conv: F.relu(conv(x)), lambda: nn.Conv2d(16, 16, 1)),
    _fusion("Bias, SiLU", lambda x, conv: F.silu(conv(x)), lambda: nn.Conv2d(16, 16, 1)),
    _fusion("Linear, GELU", lambda x, linear: F.gelu(linear(x)), lambda: nn.Linear(32, 32)),
    _fusion("PReLU, add", lambda x, prelu: prelu(x) + x.flip(0), lambda: nn.PReLU(16)),
    # Its backward has one more launch, and is measured to be faster even so.
    replace(
        _fusion("Batch norm", lambda x, norm: norm(x), lambda: nn.BatchNorm2d(16)), launches=None
    ),
    _fusion("Batch norm, SiLU", lambda x, norm: F.silu(norm(x)), lambda: nn.BatchNorm2d(16)),
    _fusion("Frozen batch norm, ReLU", lambda x, norm: F.relu(norm(x)), _frozen_batch_norm),
    _fusion("Group norm, SiLU", lambda x, norm: F.silu(norm(x)), lambda: nn.GroupNorm(4, 16)),
    _fusion("Layer norm, GELU", lambda x, norm: F.gelu(norm(x)), lambda: nn.LayerNorm(32)),
    _fusion("Layer norm, ReLU", lambda x, norm: F.relu(norm(x)), lambda: nn.LayerNorm(32)),
    _fusion("RMS norm, add", lambda x, norm: norm(x) + x.flip(0), lambda: nn.RMSNorm(32)),
    _fusion(
        "Fake quantisation", lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255)
    ),
    _fusion(
        "ReLU, fake quantisation by a tensor", lambda x, q: q(x.relu()), lambda: _Quantizer(False)
    ),
    _fusion(
        "ReLU, fake quantisation by channel", lambda x, q: q(x.relu()), lambda: _Quantizer(True)
    ),
]
