"""Small models of repeated blocks, in the ways in which people write them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_postops as tp

WIDTH, CLASSES = 32, 100


class Block(nn.Module):
    def __init__(self, index=0, width=WIDTH):
        super().__init__()
        self.index, self.norm = index, nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, cache=None):
        h = F.gelu(self.up(self.norm(x)))
        if cache is not None:
            h = cache.update(h, self.index)
        return x + self.down(h)


class Cache:
    def __init__(self, depth):
        self.sums = [0.0] * depth

    def update(self, h, index):
        self.sums[index] = self.sums[index] + h
        return self.sums[index]


class Trunk(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.embed = nn.Embedding(CLASSES, WIDTH)
        self.layers = nn.ModuleList(Block(index) for index in range(depth))
        self.checkpoints = None

    def forward(self, tokens, cache=None):
        x = self.embed(tokens)
        for layer in self.layers:
            x = (
                layer(x, cache)
                if not self.checkpoints
                else checkpoint(layer, x, **self.checkpoints)
            )
        return x


class Nested(nn.Module):
    """As in Transformers."""

    def __init__(self, depth):
        super().__init__()
        self.trunk, self.head = Trunk(depth), nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens, cache=None):
        return F.cross_entropy(self.head(self.trunk(tokens, cache)).flatten(0, 1), tokens.flatten())


class Flat(nn.Module):
    """As in nanoGPT: one function has the loop and the loss."""

    def __init__(self, depth):
        super().__init__()
        blocks = nn.ModuleList(Block(index) for index in range(depth))
        self.parts = nn.ModuleDict({"embed": nn.Embedding(CLASSES, WIDTH), "h": blocks})
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens, scale=1.0):
        x = self.parts.embed(tokens)
        for block in self.parts.h:
            x = block(x)
        x = self.norm(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten()) * scale


class Sequence(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.embed, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.blocks = nn.Sequential(*(self.block() for _ in range(depth)))
        self.judge = nn.CrossEntropyLoss()

    def block(self):
        return Block()

    def forward(self, tokens):
        return self.judge(
            self.head(self.blocks(self.embed(tokens))).flatten(0, 1), tokens.flatten()
        )


class Builtin(Sequence):
    def block(self):
        return nn.TransformerEncoderLayer(WIDTH, 2, 64, 0.1, "gelu", batch_first=True)


class Wrapper(nn.Module):
    """As in PEFT, it goes round the inner model's `__call__`."""

    def __init__(self, depth):
        super().__init__()
        self.model = Nested(depth)

    def forward(self, *args):
        return self.model.forward(*args)


STACKS = [Nested, Flat, Sequence, Builtin, Wrapper]


def tokens(batch=4, length=8):
    return torch.randint(CLASSES, (batch, length))


def through_the_backend(model):
    model.compile(backend="postops")
    return model


each_way = pytest.mark.parametrize("compile", [tp.compile, through_the_backend])
