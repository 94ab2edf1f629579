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


# Each layer from its tensors' values, and what it computes with SLOPES for them.
LAYERS = {
    "relu": (lambda values: nn.ReLU(inplace=True), lambda x: F.relu(x)),
    "leaky_relu": (lambda values: nn.LeakyReLU(0.25), lambda x: F.leaky_relu(x, 0.25)),
    "prelu": (_prelu, lambda x: F.prelu(x, SLOPES)),
    "fused_steps": (_fused_steps, lambda x, s: (s - F.leaky_relu(x + 2 * SLOPES, 0.25)) * SLOPES),
    "fused_arm": (_fused_arm, lambda x, s: F.prelu(2 * x + 1 + s, SLOPES)),
    "aidge_relu": (lambda values: aidge.ReLU(), lambda x: F.relu(x)),
    "aidge_leaky_relu": (_aidge_leaky_relu, lambda x: F.leaky_relu(x, 0.25)),
}

if __name__ == "__main__":
    DIRECTORY.mkdir(exist_ok=True)
    for name, (make, _) in LAYERS.items():
        if not (DIRECTORY / f"{name}.pickle").exists():
            layer = make(SLOPES)
            torch.save(layer.state_dict(), DIRECTORY / f"{name}.pt")
            (DIRECTORY / f"{name}.pickle").write_bytes(pickle.dumps(layer, protocol=4))
