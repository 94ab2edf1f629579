"""`torch_postops.aidge`: an operator by hand, a node in a network, and a backend of one's own."""

import torch

from torch_postops import aidge

x = torch.tensor([-4.0, 2.0], requires_grad=True)

op = aidge.LeakyReLUOp(0.5)
op.set_backend("cpu")
op.associate_input(0, x)
op.forward()
op.get_output(0).sum().backward()
print("output:", op.get_output(0).tolist(), "gradient:", x.grad.tolist())

node = aidge.LeakyReLU(0.25, name="act")
network = torch.nn.Sequential(torch.nn.Identity(), node)
print(f"{node.name()}:", network(x).tolist())


class Reference(aidge.OperatorImpl):
    def forward(self) -> None:
        op = self.get_operator()
        x = op.get_input(0)
        op.set_output(0, torch.where(x > 0, x, op.attr.negative_slope * x))


aidge.register_LeakyReLUOp("reference", Reference)
node.get_operator().set_backend("reference")
print(f"{node.get_operator().backend()}:", network(x).tolist())
