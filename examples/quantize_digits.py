"""Train the digits network with fake quantisation, and then run its linear layers in int8.

The network is that of train_digits.py, with a hidden linear layer before its last.
"""

import copy
import timeit

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from train_digits import BATCH, Network, accuracy, load_data

import torch_postops as tp
from torch_postops import steps

HIDDEN, EPOCHS = 256, 4
LOW, HIGH = -128, 127


class Classifier(nn.Module):
    """Two linear layers, trained on the values that their int8 twins will see."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(features, HIDDEN), nn.Linear(HIDDEN, 10)])
        # Of each layer's input. A fixed range is enough, since training adapts to it.
        self.scales = (4 / HIGH, 8 / HIGH)

    def forward(self, x: Tensor) -> Tensor:
        first, last = self.layers
        entering, hidden = (steps.fake_quantize(scale, 0, LOW, HIGH) for scale in self.scales)
        x = tp.fused_postops(x, [entering])
        x = tp.linear(x, rounded(first.weight), first.bias, post_ops=[steps.relu(), hidden])
        return tp.linear(x, rounded(last.weight), last.bias)


def scale_of(weight: Tensor) -> Tensor:
    """One for each output."""
    return weight.detach().abs().amax(1) / HIGH


def rounded(weight: Tensor) -> Tensor:
    return tp.fused_postops(weight, [steps.fake_quantize(scale_of(weight), 0, LOW, HIGH, dim=0)])


class Int8Linear(nn.Module):
    """Takes int8 values, in units of `input_scale`."""

    def __init__(self, layer: nn.Linear, input_scale: float, tail: list[steps.Step]) -> None:
        super().__init__()
        scale = scale_of(layer.weight)
        weight = tp.fused_postops(layer.weight, [steps.quantize(scale, dim=0)])
        self.register_buffer("weight", weight)
        self.register_buffer("scale", scale * input_scale)  # of the int32 sums
        self.register_buffer("bias", (layer.bias.detach() / self.scale).round().int())
        self.tail = tail

    def forward(self, x: Tensor) -> Tensor:
        chain = [steps.dequantize(self.scale, dim=-1), *self.tail]
        return tp.linear(x, self.weight, self.bias, post_ops=chain)


def in_int8(classifier: Classifier) -> nn.Module:
    (first, last), (entering, hidden) = classifier.layers, classifier.scales
    return nn.Sequential(
        tp.nn.FusedPostOps([steps.quantize(entering)]),
        Int8Linear(first, entering, [steps.relu(), steps.quantize(hidden)]),
        Int8Linear(last, hidden, []),
    )


def train(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for epoch in range(1, EPOCHS + 1):
        for batch in torch.randperm(len(images)).split(BATCH):
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}/{EPOCHS}   loss {loss.item():.4f}", flush=True)


@torch.no_grad()
def microseconds(head: nn.Module, features: Tensor) -> float:
    return min(timeit.repeat(lambda: head(features), number=20, repeat=5)) / 20 * 1e6


def main() -> None:
    torch.manual_seed(0)
    images, labels = load_data()
    split = 22 * BATCH
    model = Network().to(memory_format=torch.channels_last)
    features = torch.randn(len(images) - split, model.head.in_features)
    model.head = Classifier(features.shape[1])
    train(model, images[:split], labels[:split])
    converted = copy.deepcopy(model)
    converted.head = in_int8(model.head)

    print(f"\n{'':28}{'fake int8':>10}{'int8':>10}")
    rows = {"Held-out accuracy": [], "Linear layers (KiB)": [], "Linear layers (us a batch)": []}
    for network in (model, converted):
        size = sum(tensor.nbytes for tensor in network.head.state_dict().values())
        cells = (
            f"{accuracy(network, images[split:], labels[split:]):10.1%}",
            f"{size / 1024:10.0f}",
            f"{microseconds(network.head, features):10.0f}",
        )
        for row, cell in zip(rows.values(), cells, strict=True):
            row.append(cell)
    for title, row in rows.items():
        print(f"{title:28}{''.join(row)}")


if __name__ == "__main__":
    main()
