"""Times networks that are trained on their second derivative, through the backend and in eager."""

import copy
import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import machine, tables
from benchmarks.agreement import check_agreement
from benchmarks.allocations import footprint
from benchmarks.timing import time_interleaved
from examples import stylegan_discriminator

POINTS = 4096
ACTIVATIONS = (nn.Tanh, nn.SiLU, nn.GELU)
SHAPES = ((4, 64), (6, 128))  # Hidden layers, and their width.
ROUNDS = 9

SPEED_TARGET = 1.2
DISCRIMINATOR_TARGET = 1.0
KEPT_TARGET = 1.0  # At most, as a fraction of eager's.


def make_network(activation: type[nn.Module], depth: int, width: int) -> nn.Module:
    layers = []
    for inputs, outputs in itertools.pairwise([1, *[width] * depth]):
        linear = nn.Linear(inputs, outputs)
        # Under the default initialisation a deep network is nearly a straight line.
        nn.init.kaiming_normal_(linear.weight)
        layers += [linear, activation()]
    # A last bias would have no effect on a derivative, and so no gradient.
    return nn.Sequential(*layers, nn.Linear(width, 1, bias=False))


def poisson_loss(network: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """How far the network is from solving u'' = -sin(x) at these points."""
    (slope,) = torch.autograd.grad(network(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
    return (curvature + x.detach().sin()).square().mean()


def train_step(forward: Callable[[], Tensor], backward: Callable) -> Sequence[Tensor]:
    loss = forward()
    return [loss, *backward(loss)]


def penalised_loss(discriminator: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return stylegan_discriminator.discriminator_loss(discriminator, *images)


def measure(
    eager: nn.Module, loss: Callable, x: Tensor, goal: float, score: tables.Score
) -> list[str]:
    torch.compiler.reset()  # Past its recompile limit Dynamo would run eagerly.
    ours = torch.compile(copy.deepcopy(eager), backend="postops", fullgraph=True, dynamic=False)
    halves = {
        name: (
            partial(loss, network, x),
            partial(torch.autograd.grad, inputs=list(network.parameters())),
        )
        for name, network in {"ours": ours, "eager": eager}.items()
    }
    calls = {name: partial(train_step, *pair) for name, pair in halves.items()}
    check_agreement(calls["ours"](), calls["eager"]())
    kept = {name: footprint(*pair).kept / tables.MIB for name, pair in halves.items()}
    seconds = time_interleaved(calls, "cpu", min_rounds=ROUNDS)
    return [
        *(tables.time_cell(seconds[name], 1e-3) for name in calls),
        score.speed_cell(seconds["ours"], seconds["eager"], goal),
        *(f"{kept[name]:.1f}" for name in calls),
        score.cell(kept["ours"] / kept["eager"], KEPT_TARGET, at_most=True),
    ]


def main() -> None:
    machine.warm_allocator()
    print(tables.machine_line(machine.describe("cpu")))
    columns = ["network", "ours, ms", "eager, ms", "speed over eager's"]
    columns += ["MiB kept: ours", "MiB kept: eager", "ours / eager"]
    print(tables.heading("A training step, float32", columns), flush=True)
    score = tables.Score()
    x = torch.linspace(-2, 2, POINTS)[:, None].requires_grad_()
    for activation, (depth, width) in itertools.product(ACTIVATIONS, SHAPES):
        torch.manual_seed(0)
        cells = measure(
            make_network(activation, depth, width), poisson_loss, x, SPEED_TARGET, score
        )
        name = f"{activation.__name__}, {depth} layers of {width}"
        print(tables.row([name, *cells]), flush=True)
    images = torch.stack(stylegan_discriminator.make_batch())
    discriminator = stylegan_discriminator.make_discriminator()
    cells = measure(discriminator, penalised_loss, images, DISCRIMINATOR_TARGET, score)
    print(tables.row(["A discriminator with a gradient penalty", *cells]))
    print(score.summary())


if __name__ == "__main__":
    main()
