"""Three models with their losses that need nothing but PyTorch, at a GPU's size or a tiny one."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.models.blocks import Bottleneck, conv_and_norm

Batch = dict[str, Tensor]
HEAD_WIDTH = 64


class Output(NamedTuple):
    loss: Tensor
    logits: Tensor


class ResNet(nn.Module):
    def __init__(self, depths: tuple[int, ...], width: int, classes: int) -> None:
        super().__init__()
        layers = [*conv_and_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        inputs = width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
                inputs = 4 * width << stage
        self.body, self.head = nn.Sequential(*layers), nn.Linear(inputs, classes)

    def forward(self, images: Tensor, labels: Tensor) -> Output:
        logits = self.head(self.body(images).mean((2, 3)))
        return Output(F.cross_entropy(logits, labels), logits)


class Attention(nn.Module):
    def __init__(self, width: int, is_causal: bool) -> None:
        super().__init__()
        self.is_causal = is_causal
        self.projections = nn.ModuleList(nn.Linear(width, width, not is_causal) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        *inputs, output = self.projections
        heads = (f(x).view(*x.shape[:2], -1, HEAD_WIDTH).transpose(1, 2) for f in inputs)
        attended = F.scaled_dot_product_attention(*heads, is_causal=self.is_causal)
        return output(attended.transpose(1, 2).flatten(2))


class BertLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
        self.branches = nn.ModuleList([Attention(width, False), nn.Sequential(*hidden)])
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in self.branches)

    def forward(self, x: Tensor) -> Tensor:
        for branch, norm in zip(self.branches, self.norms, strict=True):
            x = norm(F.dropout(branch(x), 0.1, self.training) + x)
        return x


class WrittenRmsNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * (wide * scale).to(x.dtype)


class LlamaLayer(nn.Module):
    """Without rotary positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = width * 11 // 4
        self.norms = nn.ModuleList(WrittenRmsNorm(width) for _ in range(2))
        self.attention = Attention(width, is_causal=True)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norms[0](x))
        h = self.norms[1](x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Workload(nn.Module):
    def __init__(self, layers: list[nn.Module], width: int, classes: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(classes, width), *layers)
        self.head = nn.Linear(width, classes, bias=False)

    def forward(self, tokens: Tensor, labels: Tensor) -> Output:
        logits = self.head(self.body(tokens))
        return Output(F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), logits)


def resnet(is_tiny: bool) -> tuple[nn.Module, Batch]:
    depths, width, batch, side = ((2, 1), 8, 8, 64) if is_tiny else ((3, 4, 6, 3), 64, 64, 224)
    images = torch.randn(batch, 3, side, side).to(memory_format=torch.channels_last)
    model = ResNet(depths, width, 1000).to(memory_format=torch.channels_last)
    return model, {"images": images, "labels": torch.randint(1000, (batch,))}


def _on_tokens(
    layer: type[nn.Module], depth: int, width: int, classes: int, shape: tuple[int, int]
) -> tuple[nn.Module, Batch]:
    model = Workload([layer(width) for _ in range(depth)], width, classes)
    return model, {name: torch.randint(classes, shape) for name in ("tokens", "labels")}


def bert(is_tiny: bool) -> tuple[nn.Module, Batch]:
    sizes = (3, 64, 100, (8, 64)) if is_tiny else (12, 768, 30528, (16, 512))
    return _on_tokens(BertLayer, *sizes)


def llama(is_tiny: bool) -> tuple[nn.Module, Batch]:
    sizes = (3, 64, 100, (8, 64)) if is_tiny else (8, 2048, 49152, (4, 1024))
    return _on_tokens(LlamaLayer, *sizes)


MODELS: dict[str, Callable[[bool], tuple[nn.Module, Batch]]] = {
    "ResNet-50": resnet,
    "BERT": bert,
    "Llama": llama,
}
