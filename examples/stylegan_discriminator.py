"""A StyleGAN-style discriminator in plain PyTorch, trained with an R1 gradient penalty.

The penalty differentiates a gradient. Stock `torch.compile` refuses that, and `backend="postops"`
runs it. The images are generated, so nothing is downloaded.
"""

import copy
import math
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHANNELS, BLOCKS, SIDE, BATCH, STEPS = 16, 4, 64, 8, 20
SLOPE, GAIN = 0.2, math.sqrt(2)
R1_WEIGHT = 1.0


class Layer(nn.Module):
    """A convolution, then StyleGAN's bias, leaky ReLU and gain."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs))
        nn.init.kaiming_normal_(self.conv.weight, nonlinearity="linear")

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(self.conv(x) + self.bias[:, None, None], SLOPE) * GAIN


class Block(nn.Module):
    """Halves the resolution."""

    def __init__(self) -> None:
        super().__init__()
        self.first = Layer(CHANNELS, CHANNELS, 3)
        self.second = Layer(CHANNELS, CHANNELS, 3, stride=2)
        self.skip = nn.Conv2d(CHANNELS, CHANNELS, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.skip(F.avg_pool2d(x, 2))
        return (self.second(self.first(x)) + skip) * math.sqrt(0.5)


def make_discriminator() -> nn.Sequential:
    return nn.Sequential(
        Layer(3, CHANNELS, 1),
        *(Block() for _ in range(BLOCKS)),
        nn.Flatten(),
        nn.Linear(CHANNELS * (SIDE >> BLOCKS) ** 2, 1),
    )


def make_batch() -> tuple[Tensor, Tensor]:
    """Smooth images stand in for real ones, and noise for an untrained generator's."""
    real = F.interpolate(torch.randn(BATCH, 3, 4, 4), size=SIDE, mode="bicubic")
    return real, torch.randn_like(real)


def r1_penalty(scores: Tensor, images: Tensor) -> Tensor:
    (slopes,) = torch.autograd.grad(scores.sum(), images, create_graph=True)
    return slopes.square().sum((1, 2, 3)).mean()


def discriminator_loss(discriminator: Callable, real: Tensor, fake: Tensor) -> Tensor:
    real = real.detach().requires_grad_()
    scores = discriminator(real)
    logistic = F.softplus(-scores).mean() + F.softplus(discriminator(fake)).mean()
    return logistic + R1_WEIGHT * r1_penalty(scores, real)


def try_stock_compile() -> None:
    """One layer is enough to meet the refusal, and compiles sooner than the whole model."""
    layer = torch.compile(Layer(3, CHANNELS, 1))
    images = make_batch()[0].requires_grad_()
    try:
        r1_penalty(layer(images), images).backward()
    except RuntimeError as error:
        print(f"Stock torch.compile fails: {str(error).splitlines()[0]}")
    else:
        print("Stock torch.compile runs the penalty in this version of PyTorch.")


def train(models: dict[str, nn.Module]) -> None:
    """The models take turns on the same batches, so both meet the same machine.

    Each step starts from eager's weights. A last bit can move a value across a kink, after which
    any two runs drift apart, as eager's in float32 and in float64 do.
    """
    eager, compiled = models.values()
    gradient_gap = 0.0
    optimizers = {name: torch.optim.SGD(m.parameters(), lr=0.02) for name, m in models.items()}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    losses: dict[str, list[float]] = {name: [] for name in models}
    for step in range(1, STEPS + 1):
        real, fake = make_batch()
        for ours, theirs in zip(compiled.parameters(), eager.parameters(), strict=True):
            ours.detach().copy_(theirs)
        for name, model in models.items():
            start = time.perf_counter()
            loss = discriminator_loss(model, real, fake)
            optimizers[name].zero_grad()
            loss.backward()
            optimizers[name].step()
            seconds[name].append(time.perf_counter() - start)
            losses[name].append(loss.item())
        expected, found = (
            torch.cat([p.grad.flatten() for p in m.parameters()]) for m in models.values()
        )
        gradient_gap = max(gradient_gap, ((found - expected).norm() / expected.norm()).item())
        if step == 1 or step % 5 == 0:
            progress = "   ".join(f"{name} {values[-1]:.5f}" for name, values in losses.items())
            print(f"step {step:2}   loss: {progress}", flush=True)

    gap = max(abs(a - b) for a, b in zip(*losses.values(), strict=True))
    print(f"Largest difference in a loss: {gap:.1e}")
    print(f"Largest relative difference in the gradients: {gradient_gap:.1e}")
    # The first step compiles.
    plain, fused = (statistics.median(samples[1:]) for samples in seconds.values())
    print(
        f"One step: eager {plain * 1e3:.0f} ms, postops {fused * 1e3:.0f} ms, {plain / fused:.2f}x"
    )


def main() -> None:
    torch.manual_seed(0)
    model = make_discriminator()
    train({"eager": model, "postops": torch.compile(copy.deepcopy(model), backend="postops")})
    try_stock_compile()


if __name__ == "__main__":
    main()
