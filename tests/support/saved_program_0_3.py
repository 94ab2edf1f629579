"""The program that version 0.3.0 exported, traced and pickled to data/, for later releases to load.

Run this file to save a form that is missing. It never replaces a file: the old bytes are the test.
"""

import pickle

import torch
import torch.nn.functional as F
from torch import nn

import torch_postops as tp
from support import small_integers
from support.saved_layers import DIRECTORY, SCALES, SLOPES, ZERO_POINTS
from support.saved_program import save_missing_forms
from support.saved_program_0_2 import MATRIX
from torch_postops import steps

EXPORT_PATH = DIRECTORY / "program_0_3.pt2"
TRACE_PATH = DIRECTORY / "trace_0_3.pickle"
MODEL_PATH = DIRECTORY / "compiled_model_0_3.pickle"
EXPORTED_WITH = "2.14"  # PyTorch's version

SETTINGS = {"reduction": "sum", "ignore_index": 1, "label_smoothing": 0.25}


class Program(nn.Module):
    """Takes features, their classes, and int8 rows. Each result is new in 0.3.0 in some form."""

    def __init__(self):
        super().__init__()
        self.bias, self.matrix = nn.Parameter(SLOPES.clone()), nn.Parameter(MATRIX.clone())
        self.register_buffer("scales", SCALES.clone())
        self.register_buffer("zero_points", ZERO_POINTS.clone())
        self.register_buffer("int8_matrix", MATRIX.to(torch.int8))

    def forward(self, x, target, rows):
        capped = [steps.mul(self.scales), steps.tanh(), steps.mul(3)]
        int8_tail = [steps.dequantize(self.scales, dim=-1)]
        arguments = x, self.matrix, target
        return {
            "mean": tp.linear_cross_entropy(*arguments),
            "none": tp.linear_cross_entropy(*arguments, reduction="none"),
            "capped": tp.linear_cross_entropy(
                *arguments, linear_bias=self.bias, weight=self.scales, post_ops=capped, **SETTINGS
            ),
            "int8 linear": tp.linear(rows, self.int8_matrix, self.zero_points, post_ops=int8_tail),
        }


def expected(x, target, rows):
    capped = (F.linear(x, MATRIX, SLOPES) * SCALES).tanh() * 3
    return {
        "mean": F.cross_entropy(F.linear(x, MATRIX), target),
        "none": F.cross_entropy(F.linear(x, MATRIX), target, reduction="none"),
        "capped": F.cross_entropy(capped, target, SCALES, **SETTINGS),
        "int8 linear": (rows.int() @ MATRIX.int().t() + ZERO_POINTS) * SCALES,
    }


def inputs(batch):
    rows = small_integers(batch, 3, device="cpu", dtype=torch.int8)
    return small_integers(batch, 3, device="cpu") / 4, torch.randint(3, (batch,)), rows


def model():
    """It holds the library's function, and was compiled and run before it was pickled."""
    layers = nn.Sequential(nn.Linear(3, 3, bias=False), tp.nn.LeakyReLU(0.25))
    layers[0].weight.data.copy_(MATRIX)
    layers.loss = tp.linear_cross_entropy
    return layers


if __name__ == "__main__":
    save_missing_forms(
        Program(), inputs(2), EXPORT_PATH, lambda: torch.fx.symbolic_trace(Program()), TRACE_PATH
    )
    if not MODEL_PATH.exists():
        compiled = tp.compile(model())
        compiled(torch.ones(2, 3))
        MODEL_PATH.write_bytes(pickle.dumps(compiled, protocol=4))
