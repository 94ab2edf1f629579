"""The layers whose checkpoints and pickles lie in data/, for every later release to open.

Run this file to save a new one. It never replaces a file: the old bytes are the test.
"""

import pickle
from pathlib import Path

import torch
import torch.nn.functional as F

from torch_postops import aidge, arm, nn, steps

DIRECTORY = Path(__file__).parents[1] / "data"
SLOPES = torch.tensor([0.5, -1.0, 2.0])
DROPOUT_RATE = 0.25


def _prelu(values):
    layer = nn.PReLU(3)
    layer.weight.data.copy_(values)
    return layer


def _fused_steps(values):
    chain = [
        steps.add(torch.nn.Parameter(values.clone()), alpha=2, dim=1),
        steps.leaky_relu(0.25),
        steps.sub(steps.INPUT, reverse=True),
        steps.mul(values.clone()),
    ]
    return nn.FusedPostOps(chain)


def _fused_arm(values):
    post_ops = arm.PostOpList()
    post_ops.push_back_op(
        arm.PostOpAct, arm.ActivationLayerInfo(arm.ActivationFunction.LINEAR, 2.0, 1.0)
    )
    post_ops.push_back_op(arm.PostOpEltwiseAdd, steps.INPUT, 1, arm.ConvertPolicy.SATURATE)
    post_ops.push_back_op(
        arm.PostOpEltwisePRelu, torch.nn.Parameter(values.clone()), 0, arm.ConvertPolicy.WRAP
    )
    return nn.FusedPostOps(post_ops)


def _aidge_leaky_relu(values):
    node = aidge.LeakyReLU(0.25, "act")
    node.get_operator().set_backend("cpu")
    return node


def _levels(values):
    """A scale and a zero point for each column. The scales are exact in float16."""
    return values.abs() * 0.75, (values * 2).int()


SCALES, ZERO_POINTS = _levels(SLOPES)


def _fused_masks(values):
    chain = [
        steps.masked_fill(values < 0, -2.5),
        steps.mul(0.5),
        steps.round(),
        steps.masked_fill(steps.INPUT, 7),
        steps.to(torch.float64),
    ]
    return nn.FusedPostOps(chain)


def _masks(x, mask):
    return (x.masked_fill(SLOPES < 0, -2.5) * 0.5).round().masked_fill(mask, 7).double()


def _fused_dropout(values):
    chain = [steps.mul(values.clone()), steps.dropout(DROPOUT_RATE), steps.dropout(0.75, False)]
    return nn.FusedPostOps(chain).eval()


def _fused_requantize(values):
    scales, zero_points = _levels(values)
    chain = [
        steps.dequantize(scales, zero_points, dim=1),
        steps.relu(),
        steps.quantize(scales / 4, zero_points + 240, torch.uint8, dim=-1),
    ]
    return nn.FusedPostOps(chain)


def _requantize(levels):
    real = ((levels - ZERO_POINTS) * SCALES).relu()
    return ((real * 4 / SCALES).round() + ZERO_POINTS + 240).clamp(0, 255).byte()


def _fused_number_scales(values):
    chain = [
        steps.dequantize(0.75, -1),
        steps.fake_quantize(0.5, 2, 0, 7),
        steps.quantize(0.125, -300, torch.int16),
    ]
    return nn.FusedPostOps(chain)


def _number_scales(levels):
    real = torch.fake_quantize_per_tensor_affine((levels + 1) * 0.75, 0.5, 2, 0, 7)
    return ((real * 8).round() - 300).short()


def _fused_fake_quantize(values):
    chain = [
        steps.add(torch.nn.Parameter(values.clone()), dim=1),
        steps.fake_quantize(*_levels(values), -4, 5, dim=1),
    ]
    return nn.FusedPostOps(chain)


def _fake_quantize(x):
    biased = x.float() + SLOPES
    return torch.fake_quantize_per_channel_affine(biased, SCALES, ZERO_POINTS, 1, -4, 5).to(x.dtype)


# Each layer from its tensors' values, and what it computes with SLOPES for them.
LAYERS = {
    # Saved by version 0.1.0.
    "relu": (lambda values: nn.ReLU(inplace=True), lambda x: F.relu(x)),
    "leaky_relu": (lambda values: nn.LeakyReLU(0.25), lambda x: F.leaky_relu(x, 0.25)),
    "prelu": (_prelu, lambda x: F.prelu(x, SLOPES)),
    "fused_steps": (_fused_steps, lambda x, s: (s - F.leaky_relu(x + 2 * SLOPES, 0.25)) * SLOPES),
    "fused_arm": (_fused_arm, lambda x, s: F.prelu(2 * x + 1 + s, SLOPES)),
    "aidge_relu": (lambda values: aidge.ReLU(), lambda x: F.relu(x)),
    "aidge_leaky_relu": (_aidge_leaky_relu, lambda x: F.leaky_relu(x, 0.25)),
    # Saved by version 0.2.0.
    "fused_masks": (_fused_masks, _masks),
    "fused_dropout": (_fused_dropout, lambda x: x * SLOPES),
    "fused_requantize": (_fused_requantize, _requantize),
    "fused_number_scales": (_fused_number_scales, _number_scales),
    "fused_fake_quantize": (_fused_fake_quantize, _fake_quantize),
    "fused_half": (lambda values: _fused_fake_quantize(values).half(), _fake_quantize),
    # Saved by version 0.3.0, which leaves the scales in float32.
    "fused_bfloat16": (lambda values: _fused_fake_quantize(values).bfloat16(), _fake_quantize),
}
# Of the layers that take anything but float32.
INPUT_DTYPES = {
    "fused_masks": (torch.float32, torch.bool),
    "fused_requantize": (torch.int8,),
    "fused_number_scales": (torch.int8,),
    "fused_half": (torch.float16,),
    "fused_bfloat16": (torch.bfloat16,),
}

if __name__ == "__main__":
    DIRECTORY.mkdir(exist_ok=True)
    for name, (make, _) in LAYERS.items():
        if not (DIRECTORY / f"{name}.pickle").exists():
            layer = make(SLOPES)
            torch.save(layer.state_dict(), DIRECTORY / f"{name}.pt")
            (DIRECTORY / f"{name}.pickle").write_bytes(pickle.dumps(layer, protocol=4))
