"""`torch_postops.nn`, and a chain attached to a convolution: one residual block, trained."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_postops as tp
from torch_postops import steps


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3)
        self.second = nn.Conv2d(channels, channels, 3, padding="same", bias=False)
        # The layer owns `gain`. The skip connection changes from call to call, so it is an INPUT.
        gain = nn.Parameter(torch.full((channels,), 0.1))
        self.tail = tp.nn.FusedPostOps([steps.mul(gain, dim=1), steps.add(steps.INPUT)])

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.first.weight, self.first.bias
        y = tp.conv2d(x, weight, bias, padding="same", post_ops=[steps.silu()])
        return self.tail(self.second(y), x)


torch.manual_seed(0)
model = nn.Sequential(Block(4), tp.nn.PReLU(4))
print(model)

x = torch.randn(16, 4, 8, 8)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for step in range(41):
    loss = F.mse_loss(model(x), x.abs())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.1f}")
