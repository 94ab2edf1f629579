"""Every way to call the package, as a module with a twin in plain PyTorch.

The tests of PyTorch's other features run over this table.
"""

from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import nn

import torch_postops as tp
from support import eager_residual, residual, small_integers, with_gradients
from support.formulas import ACTIVATIONS, BINARY, FLOATING, REVERSIBLE, Call
from torch_postops import steps

CHANNELS = 4
SHAPE = (4, CHANNELS, 3, CHANNELS)


class Function(nn.Module):
    """`function(x, skip, *parameters)`."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.empty(shape) for shape in shapes)

    def forward(self, x, skip):
        # Under Python 3.10, PyTorch 2.11's strict export cannot unpack the list itself.
        return self.function(x, skip, *[self.weights[i] for i in range(len(self.weights))])


class Unary(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, skip):
        return self.layer(x)


class EagerTail(nn.Module):
    def __init__(self):
        super().__init__()
        self.operand_0 = nn.Parameter(torch.empty(CHANNELS))
        self.register_buffer("operand_3", torch.empty(CHANNELS))

    def forward(self, x, skip):
        return eager_residual(x, self.operand_0, skip, self.operand_3)


def fused_tail(inplace=False):
    chain = residual(nn.Parameter(torch.empty(CHANNELS)), steps.INPUT, torch.empty(CHANNELS))
    return tp.nn.FusedPostOps(chain, inplace)


# Each function takes `x`, `skip` and its parameters, and ours also `inplace` and `out`.
def _relu(x, skip, **options):
    return tp.relu(x, **options)


def _leaky_relu(x, skip, **options):
    return tp.leaky_relu(x, -0.5, **options)


def _masks(x, skip, bias, slope, **options):
    return tp.fused_postops(x, residual(bias, skip, slope), **options)


def _smooth(x, skip, bias, **options):
    chain = [steps.add(bias, dim=1), steps.silu(), steps.mul(skip), steps.tanh()]
    return tp.fused_postops(x, chain, **options)


def _eager_smooth(x, skip, bias):
    return torch.tanh(F.silu(x + bias[:, None, None]) * skip)


def _in_place(function, x, *others):
    function(x, *others, inplace=True)
    return x


# `out=` takes no gradient, so these two get theirs from a factor.
def _into_out(function, x, *others):
    out = torch.empty_like(x)
    function(x.detach(), *(tensor.detach() for tensor in others), out=out)
    return out * reduce(torch.add, others, x)


def _detached(function, x, *others):
    y = function(x.detach(), *(tensor.detach() for tensor in others))
    return y * reduce(torch.add, others, x)


def _functions(ours, theirs, *shapes):
    return lambda: (Function(ours, *shapes), Function(theirs, *shapes))


def _three_ways(name, ours, theirs, *shapes):
    return {
        name: _functions(ours, theirs, *shapes),
        f"{name}_inplace": _functions(partial(_in_place, ours), theirs, *shapes),
        f"{name}_out": _functions(partial(_into_out, ours), partial(_detached, theirs), *shapes),
    }


def _namesakes(name, *arguments, **options):
    ours, theirs = getattr(tp.nn, name), getattr(nn, name)
    return lambda: (Unary(ours(*arguments, **options)), Unary(theirs(*arguments)))


FORMS = {
    **_three_ways("relu", _relu, lambda x, skip: F.relu(x)),
    **_three_ways("leaky_relu", _leaky_relu, lambda x, skip: F.leaky_relu(x, -0.5)),
    **_three_ways(
        "masks", _masks, lambda x, skip, b, w: eager_residual(x, b, skip, w), CHANNELS, CHANNELS
    ),
    **_three_ways("smooth", _smooth, _eager_smooth, CHANNELS),
    "linear": _functions(
        lambda x, skip, w, b: tp.linear(x, w, b, post_ops=[steps.leaky_relu(0.5)]),
        lambda x, skip, w, b: F.leaky_relu(F.linear(x, w, b), 0.5),
        (CHANNELS, CHANNELS),
        CHANNELS,
    ),
    "conv2d": _functions(
        lambda x, skip, w, b: tp.conv2d(x, w, b, post_ops=[steps.relu(), steps.mul(skip)]),
        lambda x, skip, w, b: F.relu(F.conv2d(x, w, b)) * skip,
        (CHANNELS, CHANNELS, 1, 1),
        CHANNELS,
    ),
    "ReLU": _namesakes("ReLU"),
    "LeakyReLU_inplace": _namesakes("LeakyReLU", 0.25, inplace=True),
    "PReLU": _namesakes("PReLU", CHANNELS),
    "FusedPostOps": lambda: (fused_tail(), EagerTail()),
    "FusedPostOps_inplace": lambda: (fused_tail(inplace=True), EagerTail()),
}


class Form(nn.Module):
    """Hands `body` a tensor of its own to overwrite."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, skip):
        return self.body(x - skip, skip)


class SideBySide(nn.Module):
    """Several forms in one module, for features that are slow to start."""

    def __init__(self, forms):
        super().__init__()
        self.forms = nn.ModuleDict(forms)

    def forward(self, x, skip):
        return {name: form(x, skip) for name, form in self.forms.items()}


def twins(name, device="cpu", dtype=torch.float32):
    """Our module and PyTorch's, with equal small integers for weights."""
    ours, theirs = (Form(body).to(device, dtype) for body in FORMS[name]())
    state = {key: small_integers(*t.shape, device=device) for key, t in ours.state_dict().items()}
    ours.load_state_dict(state)
    theirs.load_state_dict(state)
    return ours, theirs


def all_twins(device="cpu", dtype=torch.float32):
    pairs = {name: twins(name, device, dtype) for name in FORMS}
    return [SideBySide({name: pair[side] for name, pair in pairs.items()}) for side in (0, 1)]


def inputs(device="cpu", dtype=torch.float32, grad=True, batch=SHAPE[0]):
    """`x` and `skip`. Small integers land on the kinks."""
    shape = (batch, *SHAPE[1:])
    return tuple(small_integers(*shape, device=device, dtype=dtype, grad=grad) for _ in range(2))


def trained(module, arguments):
    """The result, and the gradients of the arguments and the parameters."""
    parameters = [tensor for _, tensor in sorted(module.named_parameters())]
    return with_gradients(module(*arguments), [*arguments, *parameters])


def every_step(operand):
    """Each activation, and each binary step in each direction on `operand` and on a number."""
    calls = [*ACTIVATIONS, Call("add", operand, alpha=-2.5), Call("add", 2, alpha=3)]
    for name in BINARY:
        for options in [{}, {"reverse": True}] if name in REVERSIBLE else [{}]:
            calls += [Call(name, operand, dim=1, **options), Call(name, 0.75, **options)]
    return calls


def eager_step(call, v):
    operand = call.operand
    if isinstance(operand, torch.Tensor):
        operand = call.align(operand, v.dim())
    elif operand is not None:
        operand = v.new_tensor(operand)
    return FLOATING[call.name](*call.arguments(v, operand), **call.parameters())
