"""`torch_postops.infini`: record a layout once, then run on any tensors that match it."""

import torch

from torch_postops import infini

x = torch.tensor([[1, -2], [3, -4]], dtype=torch.int8)
out = torch.empty_like(x)
op = infini.Relu(x, out)
print(op(x, out).tolist(), op(-x, out).tolist())

try:
    op(x.t(), out)
except ValueError as error:
    print(error)

# The output may overlap the input in any way.
infini.relu(x, x.t())
print("transposed in place:", x.tolist())
