"""The program that version 0.1.0 exported to data/, for every later release to load.

Run this file, on the oldest supported PyTorch, to save a program that is missing. It never replaces
a file: the old bytes are the test.
"""

import pickle
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import torch_postops as tp
from support import operator_call
from torch_postops import steps

PATH = Path(__file__).parents[1] / "data" / "program.pt2"
BIAS = torch.tensor([0.5, -1.0, 2.0])
LARGE = 2**62 + 1

_ops = torch.ops.torch_postops


def _cases(bias, skip):
    """Chains of the input, each with its meaning."""
    column = bias[:, None]
    return [
        ([steps.relu(), steps.sqrt()], lambda v: v.relu().sqrt()),
        ([steps.abs(), steps.log()], lambda v: v.abs().log()),
        ([steps.square(), steps.relu6()], lambda v: F.relu6(v * v)),
        ([steps.leaky_relu(0.25), steps.exp()], lambda v: F.leaky_relu(v, 0.25).exp()),
        ([steps.elu(0.5), steps.hardtanh(-0.25, 2)], lambda v: F.hardtanh(F.elu(v, 0.5), -0.25, 2)),
        ([steps.hardswish(), steps.hardsigmoid()], lambda v: F.hardsigmoid(F.hardswish(v))),
        ([steps.gelu(), steps.tanh()], lambda v: F.gelu(v).tanh()),
        ([steps.gelu("tanh"), steps.sigmoid()], lambda v: F.gelu(v, approximate="tanh").sigmoid()),
        ([steps.silu(), steps.softplus(2.0, 3.0)], lambda v: F.softplus(F.silu(v), 2.0, 3.0)),
        ([steps.mish(), steps.clamp(-0.125, 1.5)], lambda v: F.mish(v).clamp(-0.125, 1.5)),
        (
            [steps.swish(1.75), steps.clamp(min=-0.125), steps.clamp(max=2)],
            lambda v: (v * torch.sigmoid(1.75 * v)).clamp(-0.125, 2),
        ),
        (
            [steps.add(bias, alpha=0.5, dim=1), steps.sub(skip), steps.sub(2, reverse=True)],
            lambda v: 2 - (v + 0.5 * column - skip),
        ),
        (
            [steps.mul(bias, dim=-2), steps.div(1.5), steps.div(skip, reverse=True)],
            lambda v: skip / (v * column / 1.5),
        ),
        (
            [steps.minimum(skip), steps.maximum(-1.5), steps.prelu(bias)],
            lambda v: F.prelu(v.minimum(skip).clamp(min=-1.5), bias),
        ),
        (
            [steps.prelu(skip, dim=None, reverse=True)],
            lambda v: torch.where(skip > 0, skip, skip * v),
        ),
        ([], torch.clone),
    ]


class Program(nn.Module):
    """Step codes 1 to 33, every flag and every overload of the three operators."""

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(BIAS.double(), requires_grad=False)
        # Tracing turns the functions' writes into `copy_`, so call the operators themselves.
        chain = [steps.mul(3), steps.relu()]
        self.encoded = operator_call(tp.fused_postops, BIAS, chain)[1][1:]

    def forward(self, x, skip, small, large):
        return [
            *(tp.fused_postops(x, chain) for chain, _ in _cases(self.bias, skip)),
            tp.fused_postops(small, [steps.add(small, alpha=2, saturate=True), steps.mul(3)]),
            tp.fused_postops(large, [steps.add(LARGE), steps.clamp(0, LARGE + 2)]),
            tp.relu(x),
            _ops.relu_(x.clone()),
            _ops.relu.out(x, out=torch.empty_like(x)),
            tp.leaky_relu(x),
            _ops.leaky_relu_(x.clone(), 0.25),
            _ops.leaky_relu.out(x, -0.5, out=torch.empty_like(x)),
            _ops.fused_postops_(x.clone(), *self.encoded),
            _ops.fused_postops.out(x, *self.encoded, out=torch.empty_like(x)),
        ]


def expected(x, skip, small, large):
    return [
        *(meaning(x) for _, meaning in _cases(BIAS.double(), skip)),
        (small.long() * 3).clamp(-128, 127).to(torch.int8) * 3,
        (large + LARGE).clamp(0, LARGE + 2),
        *[x.relu()] * 3,
        *(F.leaky_relu(x, slope) for slope in (0.01, 0.25, -0.5)),
        *[(x * 3).relu()] * 2,
    ]


def inputs(batch):
    x, skip = (2 * torch.randn(batch, 3, 5, dtype=torch.float64) for _ in range(2))
    return x, skip, torch.tensor([-100, -3, 20, 100], dtype=torch.int8), torch.arange(-2, 5)


def save_without_paths(program, path):
    program.example_inputs = None
    for node in program.graph.nodes:
        # These hold the paths of the machine that traced.
        for key in ("stack_trace", "from_node"):
            node.meta.pop(key, None)
    torch.export.save(program, path)


def save_missing_forms(program, inputs, export_path, trace, trace_path):
    """For a program whose inputs all have the batch as their first dimension."""
    if not export_path.exists():
        shapes = [{0: torch.export.Dim("batch", min=2, max=64)}] * len(inputs)
        save_without_paths(torch.export.export(program, inputs, dynamic_shapes=shapes), export_path)
    if not trace_path.exists():
        trace_path.write_bytes(pickle.dumps(trace(), protocol=4))


if __name__ == "__main__" and not PATH.exists():
    batch = {0: torch.export.Dim("batch", min=2, max=64)}
    program = torch.export.export(Program(), inputs(2), dynamic_shapes=(batch, batch, None, None))
    save_without_paths(program, PATH)
