"""Normalisations with chains: random cases, and their float64 values from the definitions."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

import torch_postops as tp
from support import cases, on_gpu
from support.formulas import FLOATING, Call, build

KINDS = ("batch", "group", "layer", "rms")
# They are well conditioned, so one tolerance serves any chain of them.
MILD = ("relu", "relu6", "leaky_relu", "silu", "gelu", "hardswish", "tanh", "sigmoid", "add", "mul")


@dataclass
class Case:
    kind: str
    x: torch.Tensor
    size: object = None  # the groups, or the normalised shape
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    chain: list = field(default_factory=list)
    eps: float = 1e-3

    def tensors(self):
        operands = [call.operand for call in self.chain]
        return [t for t in (self.x, self.weight, self.bias, *operands) if torch.is_tensor(t)]

    def call(self, module, **chain):
        x, w, b = self.x, self.weight, self.bias
        if self.kind == "batch":
            return module.batch_norm(x, None, None, w, b, True, 0.1, self.eps, **chain)
        if self.kind == "rms":
            return module.rms_norm(x, self.size, w, self.eps, **chain)
        return getattr(module, f"{self.kind}_norm")(x, self.size, w, b, self.eps, **chain)

    def fused(self):
        return self.call(tp, post_ops=build(self.chain))

    def unfused(self):
        return tp.fused_postops(self.call(F), build(self.chain))

    def normalised(self):
        """Differentiable, in float64."""
        x = self.x.double()
        if self.kind in ("layer", "rms"):
            dims, shape = list(range(-len(self.size), 0)), self.size
        else:
            dims, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
        if self.kind == "group":
            x, dims = x.reshape(len(x), self.size, -1), [2]
        if self.kind != "rms":
            x = x - x.mean(dims, keepdim=True)
        x = (x / (x.square().mean(dims, keepdim=True) + self.eps).sqrt()).reshape(self.x.shape)
        x = x if self.weight is None else x * self.weight.double().reshape(shape)
        return x if self.bias is None else x + self.bias.double().reshape(shape)

    def after(self, v):
        for call in self.chain:
            operand = call.operand
            if torch.is_tensor(operand):
                operand = call.align(operand.double(), v.dim())
            v = FLOATING[call.name](*call.arguments(v, operand), **call.parameters())
        return v

    def exact(self):
        return self.after(self.normalised())

    def upstream(self):
        """A gradient that is zero wherever a rounding could choose the other side of a kink."""
        v = self.normalised().detach()
        reach = 8 * max(torch.finfo(self.x.dtype).eps, 1e-5) * (1 + v.abs())
        sides = torch.stack([v - reach, v, v + reach]).requires_grad_()
        (slopes,) = torch.autograd.grad(sum(self.after(side).sum() for side in sides), sides)
        is_smooth = (slopes - slopes[1]).abs().amax(0) <= 4 * reach
        # A slope that is small on one side and 0 on the other still matters to the operands.
        is_smooth &= ((slopes == 0) == (slopes[1] == 0)).all(0)
        return (torch.randn(v.shape).to(v) * is_smooth).to(self.x.dtype)

    def __repr__(self):
        others = {"weight": self.weight, "bias": self.bias}
        return f"{self.kind} {self.size}\n" + cases.report(self.x, self.chain, **others)


def assert_near(actual, expected, dtype, context=""):
    """Within a few roundings of the largest element."""
    unit = {2: 4, 4: 64, 8: 4096}[dtype.itemsize] * torch.finfo(dtype).eps
    limit = unit * (expected.abs().max().item() + 1)
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=0, atol=limit, msg=lambda t: f"{t}\n{context}"
    )


def random_shape(rng, kind):
    if kind in ("layer", "rms"):
        width = cases.near_edge(rng, [4, 8, 128, 384, 4096]) + 2
        rows = [rng.choice([1, 2, 3, 17]) for _ in range(rng.randint(0, 2))]
        shape = [*rows, *rng.choice([[width], [width], [3, width]])]
    else:
        plane = rng.choice(
            [[], [5], [3, 3], [4, 4], [7, 7], [5, 13], [33, 31], [70, 70], [2, 3, 4]]
        )
        shape = [rng.choice([1, 2, 5, 40]), rng.choice([1, 3, 4, 6, 24, 32, 300]), *plane]
    count = math.prod(shape) // (shape[1] if kind in ("batch", "group") else 1)
    is_usable = count // (shape[0] if kind == "group" else 1) >= 4
    return shape if is_usable and math.prod(shape) <= 150_000 else random_shape(rng, kind)


def random_case(rng, device, dtypes):
    kind, dtype = rng.choice(KINDS), rng.choice(dtypes)
    shape = random_shape(rng, kind)
    x = torch.empty_strided(shape, cases.random_strides(rng, shape), dtype=dtype, device=device)
    case = Case(kind, x.copy_(torch.randn(shape) * 2 + rng.choice([0, 3])))
    if kind in ("layer", "rms"):
        case.size = affine = shape[-rng.randint(1, min(2, len(shape))) :]
    else:
        affine = shape[1:2]
        case.size = rng.choice([n for n in (1, 2, 3, 4, shape[1]) if shape[1] % n == 0])
    # On CUDA, only a batch norm takes parameters that are wider than its input.
    may_widen = dtype.itemsize == 2 and (kind == "batch" or (not on_gpu(device) and kind != "rms"))
    own = torch.float32 if may_widen and rng.random() < 0.5 else dtype
    if rng.random() < 0.8:
        case.weight = (torch.rand(affine) + 0.5).to(device, own)
        if kind != "rms" and rng.random() < 0.8:
            case.bias = torch.randn(affine).to(device, own)
    for name in rng.choices(MILD, k=rng.choice([0, 1, 1, 2, 3, 4])):
        if name not in ("add", "mul"):
            case.chain.append(Call(name))
            continue
        operand, dim = cases.random_operand(rng, x)
        case.chain.append(Call(name, operand.to(dtype).clamp(-1, 1), dim=dim))
    return case
