"""A network of these layers against its twin in plain `torch.nn`: trained, and compiled."""

import pytest
import torch
import torch.nn.functional as F
from support import freshly_compiled, randn
from torch import nn

import torch_postops as tp
from torch_postops import aidge, arm, steps

CHANNELS, WIDTH, CLASSES = 4, 12, 3


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = (
            nn.Conv2d(2, CHANNELS, 3),
            nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1),
        )
        self.hidden, self.head = nn.Linear(CHANNELS * 16, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.gain = nn.Parameter(torch.rand(CHANNELS))
        self.alpha = nn.Parameter(torch.rand(WIDTH))
        self.first = nn.Sequential(nn.LeakyReLU(0.2, inplace=True), nn.PReLU(CHANNELS))
        self.last = nn.Sequential(nn.LeakyReLU(0.25), nn.Linear(WIDTH, WIDTH), nn.ReLU())

    def forward(self, x):
        x = self.first(self.stem(x))
        x = F.relu(F.silu(self.conv(x)) * self.gain[:, None, None] + x)
        x = F.prelu(1.5 * torch.tanh(0.5 * self.hidden(x.flatten(1))), self.alpha)
        return self.head(self.last(x))


class Fused(Plain):
    """Has the same parameters, in the same order."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(tp.nn.LeakyReLU(0.2, inplace=True), tp.nn.PReLU(CHANNELS))
        self.last[0], self.last[2] = aidge.LeakyReLU(0.25), tp.nn.ReLU()
        self.tail = tp.nn.FusedPostOps([steps.mul(self.gain, dim=1), steps.add(steps.INPUT)])
        self.relu = aidge.ReLU()

    def forward(self, x):
        x = self.first(self.stem(x))
        y = tp.conv2d(x, self.conv.weight, self.conv.bias, padding="same", post_ops=[steps.silu()])
        x = self.relu(self.tail(y, x))
        post_ops = arm.PostOpList()
        post_ops.push_back_op(
            arm.PostOpAct, arm.ActivationLayerInfo(arm.ActivationFunction.TANH, 1.5, 0.5)
        )
        post_ops.push_back_op(arm.PostOpEltwisePRelu, self.alpha, 0, arm.ConvertPolicy.WRAP)
        x = tp.linear(x.flatten(1), self.hidden.weight, self.hidden.bias, post_ops=post_ops)
        return self.head(self.last(x))


def twins(device, dtype):
    networks = []
    for cls in (Fused, Plain):
        torch.default_generator.manual_seed(1)
        networks.append(cls().to(device, dtype))
    return networks


def train(network, images, labels):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(60):
        loss = F.cross_entropy(network(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses), list(network.parameters())


@pytest.mark.parametrize(
    "compiler", [None, pytest.param("aot_eager", marks=pytest.mark.slow)], ids=str
)
def test_same_losses_and_weights(device, compiler):
    # In float64, so that 60 steps cannot grow rounding errors into room for a fault to hide in.
    fused, plain = twins(device, torch.float64)
    images = randn(48, 2, 6, 6, device=device, dtype=torch.float64)
    labels = images[:, 0, 1:4].sum(-1).argmax(-1)
    found = train(freshly_compiled(fused, compiler) if compiler else fused, images, labels)
    expected = train(plain, images, labels)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
    assert found[0][-1] < found[0][0] / 10


@pytest.mark.slow
@pytest.mark.parametrize("how", ["dynamic", "export"])
def test_one_graph_serves_every_batch_size(device, how):
    fused, plain = twins(device, torch.float64)
    small, large = (randn(n, 2, 6, 6, device=device, dtype=torch.float64) for n in (5, 7))
    if how == "export":
        shapes = [{0: torch.export.Dim.DYNAMIC}]
        traced = torch.export.export(fused, (small,), dynamic_shapes=shapes).module()
    else:
        traced = freshly_compiled(fused, "eager", dynamic=True)
    torch.testing.assert_close(traced(small), plain(small))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(traced(large), plain(large))
