"""Train one residual network twice from the same seed: on torch_postops and in plain PyTorch.

The data are the 8x8 handwritten digits that ship inside scikit-learn, so nothing is downloaded.
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import torch_postops as tp
from torch_postops import steps

CHANNELS, BLOCKS, BATCH, EPOCHS = 16, 6, 128, 20
SLOPE = 0.2
GAIN = BLOCKS**-0.5  # Keeps the sum of the branches in range, so no normalisation is needed.

Tail = Callable[[Tensor, Tensor, Tensor], Tensor]


def plain_tail(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    """Four passes over the activation, and a full copy of it kept for backward."""
    return F.leaky_relu(x + bias[:, None, None], SLOPE) * GAIN + skip


def fused_tail(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    """The same in one pass, keeping one bit an element. Steps are cheap to make on each call."""
    chain = [steps.add(bias, dim=1), steps.leaky_relu(SLOPE), steps.mul(GAIN), steps.add(skip)]
    return tp.fused_postops(x, chain)


class Block(nn.Module):
    def __init__(self, tail: Tail) -> None:
        super().__init__()
        self.conv = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False)
        self.bias = nn.Parameter(torch.zeros(CHANNELS))
        self.tail = tail

    def forward(self, x: Tensor) -> Tensor:
        return self.tail(self.conv(x), self.bias, x)


def make_model(tail: Tail) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, CHANNELS, 3, padding=1),
        *(Block(tail) for _ in range(BLOCKS)),
        nn.Flatten(),
        nn.Linear(CHANNELS * 8 * 8, 10),
    )
    return model.to(memory_format=torch.channels_last)


def load_data() -> tuple[Tensor, Tensor]:
    """All 1,797 images and their labels, shuffled."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return images[order], torch.tensor(digits.target)[order]


def train(models: dict[str, nn.Module], images: Tensor, labels: Tensor) -> dict[str, float]:
    """Return each model's median step time. They take turns, so both meet the same machine."""
    optimizers = {
        name: torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
        for name, model in models.items()
    }
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for epoch in range(1, EPOCHS + 1):
        batches = torch.randperm(len(images)).split(BATCH)
        losses = dict.fromkeys(models, 0.0)
        for batch in batches:
            for name, model in models.items():
                start = time.perf_counter()
                loss = F.cross_entropy(model(images[batch]), labels[batch], label_smoothing=0.1)
                optimizers[name].zero_grad()
                loss.backward()
                optimizers[name].step()
                seconds[name].append(time.perf_counter() - start)
                losses[name] += loss.item() / len(batches)
        progress = "   ".join(f"{name} {loss:.4f}" for name, loss in losses.items())
        print(f"epoch {epoch:2}/{EPOCHS}   loss: {progress}", flush=True)
    return {name: statistics.median(samples) for name, samples in seconds.items()}


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    return float((model(images).argmax(1) == labels).float().mean())


def saved_bytes(model: nn.Module, images: Tensor) -> int:
    """What one forward pass keeps for backward, counting each storage once."""
    storages: dict[int, torch.UntypedStorage] = {}

    def pack(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(images.clone())  # A slice would count the whole data set.
    return sum(storage.nbytes() for storage in storages.values())


def time_tails(tails: dict[str, Tail]) -> dict[str, float]:
    """Each tail's median time alone, forward and backward, at the size that the model uses."""
    x, skip, grad = (torch.randn(BATCH, 8, 8, CHANNELS).permute(0, 3, 1, 2) for _ in range(3))
    inputs = [t.requires_grad_() for t in (x, torch.randn(CHANNELS), skip)]
    seconds: dict[str, list[float]] = {name: [] for name in tails}
    for _ in range(300):
        for name, tail in tails.items():
            start = time.perf_counter()
            torch.autograd.grad(tail(*inputs), inputs, grad)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in seconds.items()}


def show(label: str, values: dict[str, float], unit: float) -> None:
    plain, fused = values["plain"] / unit, values["fused"] / unit
    print(f"{label:32}{plain:9.3f}{fused:9.3f}{plain / fused:8.2f}x")


def main() -> None:
    print(f"Instruction set: {tp._C.instruction_set()}, {torch.get_num_threads()} threads")
    images, labels = load_data()
    split = 11 * BATCH  # The other 389 images are held out.
    tails: dict[str, Tail] = {"plain": plain_tail, "fused": fused_tail}
    models = {name: make_model(tail) for name, tail in tails.items()}

    step_seconds = train(models, images[:split], labels[:split])

    plain, fused = (accuracy(model, images[split:], labels[split:]) for model in models.values())
    saved: dict[str, float] = {name: saved_bytes(m, images[:BATCH]) for name, m in models.items()}
    print(f"\n{'':32}{'plain':>9}{'fused':>9}{'gain':>9}")
    print(f"{'Held-out accuracy':32}{plain:9.1%}{fused:9.1%}")
    show("Training step (ms)", step_seconds, 1e-3)
    show("Saved for backward (MiB)", saved, 2**20)
    show("Tail, forward and backward (ms)", time_tails(tails), 1e-3)
    print("\nThe rest of a step, mostly convolutions, is the same PyTorch code in both.")


if __name__ == "__main__":
    main()
