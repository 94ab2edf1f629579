"""The program that version 0.2.0 exported and traced to data/, for every later release to load.

Run this file to save a form that is missing. It never replaces a file: the old bytes are the test.
"""

import torch
import torch.nn.functional as F
from torch import nn

import torch_postops as tp
from support import small_integers
from support.saved_layers import DIRECTORY, SCALES, SLOPES, ZERO_POINTS
from support.saved_program import save_missing_forms
from torch_postops import steps

EXPORT_PATH = DIRECTORY / "program_0_2.pt2"
TRACE_PATH = DIRECTORY / "trace_0_2.pickle"
EXPORTED_WITH = "2.14"  # PyTorch's version
NOT_IN_THE_TRACE = "int8 linear"  # Version 0.2.0 could not open its own pickle of that.

MATRIX = torch.tensor([[1.0, -2, 0], [3, 1, -1], [-1, 2, 2]])
DEPTHWISE = torch.arange(27.0).view(3, 1, 3, 3) % 5 - 2


class Program(nn.Module):
    """Takes images, a mask for them, and int8 rows. Each result uses something new in 0.2.0."""

    def __init__(self):
        super().__init__()
        self.bias, self.matrix, self.depthwise = (
            nn.Parameter(tensor.clone()) for tensor in (SLOPES, MATRIX, DEPTHWISE)
        )
        self.register_buffer("scales", SCALES.clone())
        self.register_buffer("zero_points", ZERO_POINTS.clone())
        self.register_buffer("int8_matrix", MATRIX.to(torch.int8))
        self.register_buffer("mean", SLOPES.clone())
        self.register_buffer("variance", SCALES.clone())

    def forward(self, x, mask, rows):
        return {**self.chains(x, mask, rows), **self.norms(x), **self.products(x, rows)}

    def chains(self, x, mask, rows):
        levels = self.scales, self.zero_points
        of_images = {
            "dropout": [steps.relu(), steps.dropout(0.25)],
            "masked_fill": [steps.masked_fill(mask, -2.5), steps.mul(0.5), steps.round()],
            "float64": [steps.abs(), steps.to(torch.float64)],
            "float16": [steps.div(3), steps.to(torch.float16)],
            "bfloat16": [steps.div(3), steps.to(torch.bfloat16)],
            "per tensor": [steps.fake_quantize(0.75, 1, -2, 3)],
            "per channel": [steps.fake_quantize(*levels, -4, 5, dim=1)],
            "int8": [steps.quantize(*levels, dim=1)],
            "uint8": [steps.quantize(2**-6, 100, torch.uint8)],
            "int16": [steps.quantize(2**-14, -3, torch.int16)],
        }
        return {
            **{name: tp.fused_postops(x, chain) for name, chain in of_images.items()},
            "float32": tp.fused_postops(x.bfloat16(), [steps.add(x), steps.to(torch.float32)]),
            "dequantize": tp.fused_postops(rows, [steps.dequantize(*levels, dim=-1), steps.relu()]),
            "dequantize by numbers": tp.fused_postops(rows, [steps.dequantize(0.75, -1)]),
        }

    def norms(self, x):
        affine, tail = (self.bias, self.bias), [steps.add(x), steps.silu()]
        return {
            "batch_norm": tp.batch_norm(x, None, None, *affine, training=True, post_ops=tail),
            "evaluation": tp.batch_norm(x, self.mean, self.variance, *affine, post_ops=tail),
            "group_norm": tp.group_norm(x, 3, *affine, post_ops=tail),
            "layer_norm": tp.layer_norm(x, [3], *affine, post_ops=tail),
            "rms_norm": tp.rms_norm(x, [3], self.bias, 0.125, post_ops=tail),
        }

    def products(self, x, rows):
        tail = [steps.leaky_relu(0.25), steps.add(x)]
        int8_tail = [steps.dequantize(self.scales, dim=-1), steps.quantize(0.5, -128)]
        return {
            "linear": tp.linear(x, self.matrix, self.bias, post_ops=tail),
            "1x1": tp.conv2d(x, self.matrix.view(3, 3, 1, 1), post_ops=tail),
            "depthwise": tp.conv2d(x, self.depthwise, self.bias, 1, 1, 1, 3, post_ops=tail),
            "int8 linear": tp.linear(rows, self.int8_matrix, self.zero_points, post_ops=int8_tail),
        }


def _quantized(real, scale, zero_point, dtype):
    limits = torch.iinfo(dtype)
    return ((real * (1 / scale)).round() + zero_point).clamp(limits.min, limits.max).to(dtype)


def expected(x, mask, rows):
    sums = rows.int() @ MATRIX.int().t() + ZERO_POINTS
    norms = {
        "batch_norm": F.batch_norm(x, None, None, SLOPES, SLOPES, training=True),
        "evaluation": F.batch_norm(x, SLOPES, SCALES, SLOPES, SLOPES),
        "group_norm": F.group_norm(x, 3, SLOPES, SLOPES),
        "layer_norm": F.layer_norm(x, [3], SLOPES, SLOPES),
        "rms_norm": F.rms_norm(x, [3], SLOPES, 0.125),
    }
    products = {
        "linear": F.linear(x, MATRIX, SLOPES),
        "1x1": F.conv2d(x, MATRIX.view(3, 3, 1, 1)),
        "depthwise": F.conv2d(x, DEPTHWISE, SLOPES, padding=1, groups=3),
    }
    return {
        # A stored program draws its mask as PyTorch's dropout does.
        "dropout": F.dropout(x.relu(), 0.25),
        "masked_fill": (x.masked_fill(mask, -2.5) * 0.5).round(),
        "float64": x.abs().double(),
        "float16": (x / 3).half(),
        "bfloat16": (x / 3).bfloat16(),
        "per tensor": torch.fake_quantize_per_tensor_affine(x, 0.75, 1, -2, 3),
        "per channel": torch.fake_quantize_per_channel_affine(x, SCALES, ZERO_POINTS, 1, -4, 5),
        "int8": _quantized(x, SCALES.view(3, 1, 1), ZERO_POINTS.view(3, 1, 1), torch.int8),
        "uint8": _quantized(x, 2**-6, 100, torch.uint8),
        "int16": _quantized(x, 2**-14, -3, torch.int16),
        "float32": x.bfloat16() + x,
        "dequantize": ((rows - ZERO_POINTS) * SCALES).relu(),
        "dequantize by numbers": (rows + 1) * 0.75,
        **{name: F.silu(y + x) for name, y in norms.items()},
        **{name: F.leaky_relu(y, 0.25) + x for name, y in products.items()},
        "int8 linear": _quantized(sums * SCALES, 0.5, -128, torch.int8),
    }


def inputs(batch):
    x = small_integers(batch, 3, 6, 3, device="cpu")
    rows = small_integers(batch, 3, device="cpu", dtype=torch.int8)
    return x, torch.rand(batch, 1, 6, 3) < 0.3, rows


def _trace():
    traced = torch.fx.symbolic_trace(Program())
    output = traced.graph.output_node()
    output.args = ({name: y for name, y in output.args[0].items() if name != NOT_IN_THE_TRACE},)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


if __name__ == "__main__":
    save_missing_forms(Program(), inputs(2), EXPORT_PATH, _trace, TRACE_PATH)
