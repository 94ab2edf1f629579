"""Each step as the manual defines it, written with no help from the package.

Kinks are spelt out with `torch.where`, so autograd gives the promised one-sided derivatives.
"""

import math

import torch
from torch import where

from torch_postops import steps


class Call:
    """A call of a step function, which both the package and the oracle can read."""

    def __init__(self, name, operand=None, **options):
        self.name = name
        self.operand = operand
        self.options = options

    def step(self):
        arguments = () if self.operand is None else (self.operand,)
        return getattr(steps, self.name)(*arguments, **self.options)

    def parameters(self):
        """The options that enter the formula."""
        return {k: v for k, v in self.options.items() if k not in ("dim", "reverse", "saturate")}

    def align(self, tensor, rank):
        """`tensor`, shaped like the operand, reshaped to broadcast against an input of `rank`."""
        dim = self.options.get("dim", 1 if self.name == "prelu" else None)
        if tensor.numel() == 1:
            return tensor.reshape(())
        if dim is None:
            return tensor
        return tensor.reshape([tensor.numel()] + [1] * (rank - 1 - dim % rank))

    def arguments(self, v, operand):
        if self.operand is None:
            return (v,)
        return (operand, v) if self.options.get("reverse") else (v, operand)

    def __repr__(self):
        words = [f"{key}={value!r}" for key, value in self.options.items()]
        if self.operand is not None:
            words.insert(0, describe(self.operand))
        return f"{self.name}({', '.join(words)})"


def describe(t):
    if not isinstance(t, torch.Tensor):
        return repr(t)
    grad = " grad" if t.requires_grad else ""
    return f"<{t.dtype} {list(t.shape)} strides {list(t.stride())} +{t.storage_offset()}{grad}>"


def build(chain):
    return [call.step() for call in chain]


def clamp(v, min=None, max=None):
    if min is not None:
        v = where(v <= min, min, v)
    if max is not None:
        v = where(v >= max, max, v)
    return v


def elu(v, alpha=1.0):
    return where(v > 0, v, alpha * torch.expm1(where(v > 0, 0, v)))


def gelu(v, approximate="none"):
    if approximate == "tanh":
        return v * torch.sigmoid(math.sqrt(8 / math.pi) * (v + 0.044715 * v**3))
    return v * (0.5 * torch.erfc(-v / math.sqrt(2)))


def hardsigmoid(v):
    return clamp(v + 3, 0, 6) / 6


def softplus(v, beta=1.0, threshold=20.0):
    return where(beta * v > threshold, v, -torch.nn.functional.logsigmoid(-beta * v) / beta)


def minimum(a, b):
    return where(a < b, a, where(b < a, b, a / 2 + b / 2))


FLOATING = {
    "relu": lambda v: clamp(v, 0),
    "relu6": lambda v: clamp(v, 0, 6),
    "leaky_relu": lambda v, negative_slope=0.01: where(v > 0, v, negative_slope * v),
    "elu": elu,
    "hardtanh": lambda v, min_val=-1.0, max_val=1.0: clamp(v, min_val, max_val),
    "hardswish": lambda v: v * hardsigmoid(v),
    "hardsigmoid": hardsigmoid,
    "gelu": gelu,
    "silu": lambda v: v * torch.sigmoid(v),
    "mish": lambda v: v * torch.tanh(softplus(v, threshold=math.inf)),
    "softplus": softplus,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "abs": lambda v: where(v == 0, 0, where(v > 0, v, -v)),
    "square": lambda v: v * v,
    "sqrt": torch.sqrt,
    "exp": torch.exp,
    "log": torch.log,
    "clamp": clamp,
    "swish": lambda v, beta=1.0: v * torch.sigmoid(beta * v),
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "minimum": minimum,
    "maximum": lambda a, b: -minimum(-a, -b),
    "prelu": lambda a, b: where(a > 0, a, b * a),
}


def clamp_integer(v, low, high):
    v = v if low is None else max(v, int(low))
    return v if high is None else min(v, int(high))


# On Python's unbounded integers: the oracle wraps or saturates after each step.
INTEGER = {
    "relu": lambda v: max(v, 0),
    "relu6": lambda v: clamp_integer(v, 0, 6),
    "clamp": lambda v, min=None, max=None: clamp_integer(v, min, max),
    "hardtanh": lambda v, min_val=-1, max_val=1: clamp_integer(v, min_val, max_val),
    "abs": abs,
    "square": lambda v: v * v,
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "minimum": min,
    "maximum": max,
    "prelu": lambda a, b: a if a > 0 else a * b,
}

BINARY = ("add", "sub", "mul", "div", "minimum", "maximum", "prelu")
REVERSIBLE = ("sub", "div", "prelu")
SATURATING = ("add", "sub", "mul")
# These return one of their arguments, so they never round.
SELECTING = ("relu", "relu6", "hardtanh", "clamp", "abs", "minimum", "maximum")
PIECEWISE_LINEAR = (*SELECTING, "leaky_relu", "add", "sub", "mul", "prelu")
# These round once. All others are approximations, good to a few units in the last place.
ARITHMETIC = ("leaky_relu", "square", "add", "sub", "mul", "div", "prelu")
# These have a derivative that can be written in terms of their result.
FROM_OUTPUT = ("sigmoid", "tanh", "exp", "sqrt", "elu")

# Every step without an operand: with its defaults where it has them, and with other parameters.
ACTIVATIONS = [Call(name) for name in FLOATING if name not in (*BINARY, "clamp")] + [
    Call("leaky_relu", negative_slope=-1.5),
    Call("elu", alpha=0.5),
    Call("hardtanh", min_val=-0.5, max_val=2.0),
    Call("gelu", approximate="tanh"),
    Call("softplus", beta=2.0, threshold=3.0),
    Call("softplus", beta=-0.5),
    Call("clamp", min=-0.25),
    Call("clamp", max=0.75),
    Call("clamp", min=-2.0, max=1.5),
    Call("clamp", min=1.0, max=-1.0),
    Call("swish", beta=1.75),
    Call("swish", beta=-0.5),
]
