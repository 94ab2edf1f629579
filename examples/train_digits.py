"""Train a plain PyTorch network with batch norm twice: in eager mode, and with one line added.

The data are the handwritten digits that ship inside scikit-learn, so nothing is downloaded.
"""

import copy
import os
import statistics
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import torch_postops as tp

SIDE, CHANNELS, BLOCKS = 16, 32, 3
BATCH, EPOCHS = 64, 6


def layer(inputs: int, outputs: int, kernel: int, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())


class Network(nn.Module):
    """Depthwise and 1x1 convolutions in turn, as in MobileNet."""

    def __init__(self) -> None:
        super().__init__()
        self.body = layer(1, CHANNELS, 3)
        for _ in range(BLOCKS):
            self.body.append(layer(CHANNELS, CHANNELS, 3, groups=CHANNELS))
            self.body.append(layer(CHANNELS, CHANNELS, 1))
        self.head = nn.Linear(CHANNELS * (SIDE // 4) ** 2, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(F.avg_pool2d(self.body(images), 4).flatten(1))


def load_data() -> tuple[Tensor, Tensor]:
    """All 1,797 images and their labels, shuffled, and enlarged from 8x8."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
    order = torch.randperm(len(images))
    return F.interpolate(images[order], SIDE, mode="bilinear"), torch.tensor(digits.target)[order]


def train(models: dict[str, nn.Module], images: Tensor, labels: Tensor) -> list[float]:
    """Return each model's median step time. They take turns, so both meet the same machine."""
    optimizers = {name: torch.optim.Adam(m.parameters(), fused=True) for name, m in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for epoch in range(1, EPOCHS + 1):
        batches = torch.randperm(len(images)).split(BATCH)
        losses = dict.fromkeys(models, 0.0)
        for batch in batches:
            for name, model in models.items():
                start = time.perf_counter()
                loss = F.cross_entropy(model(images[batch]), labels[batch])
                optimizers[name].zero_grad()
                loss.backward()
                optimizers[name].step()
                seconds[name].append(time.perf_counter() - start)
                losses[name] += loss.item() / len(batches)
        progress = "   ".join(f"{name} {loss:.4f}" for name, loss in losses.items())
        print(f"epoch {epoch}/{EPOCHS}   loss: {progress}", flush=True)
    return [statistics.median(samples) for samples in seconds.values()]


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return float((model.eval()(images).argmax(1) == labels).float().mean())


def kept_bytes(model: nn.Module, images: Tensor) -> int:
    """What a forward pass allocates and does not free: the memory that waits for backward."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        logits = model.train()(images)
    del logits  # Only now, because it holds the graph.
    return sum(event.self_cpu_memory_usage for event in profiler.events())


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs every start and stop.
    torch.manual_seed(0)
    images, labels = load_data()
    split = 22 * BATCH  # The other 389 images are held out.
    eager = Network().to(memory_format=torch.channels_last)
    model = copy.deepcopy(eager)

    tp.compile(model)  # The one line.

    print("Training twin networks, one after tp.compile(model)")
    models = {"eager": eager, "postops": model}
    seconds = train(models, images[:split], labels[:split])
    correct = [accuracy(m, images[split:], labels[split:]) for m in models.values()]
    kept = [kept_bytes(m, images[:BATCH].clone()) / 2**20 for m in models.values()]

    print(f"\n{'':25}{'eager':>9}{'postops':>9}")
    print(f"{'Held-out accuracy':25}{correct[0]:9.1%}{correct[1]:9.1%}")
    print(f"{'Kept for backward (MiB)':25}{kept[0]:9.1f}{kept[1]:9.1f}", end="")
    print(f"   {kept[1] / kept[0]:.0%} of the memory")
    print(f"{'Training step (ms)':25}{seconds[0] * 1e3:9.1f}{seconds[1] * 1e3:9.1f}", end="")
    print(f"   {seconds[0] / seconds[1]:.2f} times the speed")


if __name__ == "__main__":
    main()
