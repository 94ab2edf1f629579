"""Runs a function eagerly and through `backend="postops"`, and compares all that a caller sees."""

import contextlib

import torch

from support.profiling import profiled
from torch_postops._compiler.report import reporting


class Log:
    """The report of every graph that ran, as `tp.explain` would give it."""

    def __init__(self, report):
        self.report = report

    @property
    def operators(self):
        return [", ".join(entry.operators) for entry in self.report.fused]

    @property
    def reasons(self):
        return [entry.reason for entry in self.report.left]


@contextlib.contextmanager
def logged():
    with reporting() as report:
        yield Log(report)


def through_backend(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="postops", **{"fullgraph": True} | options)


def observe(function, leaves, prepare=None, afterwards=None):
    """The results, the arguments as they are left, how all of them alias, and the gradients."""
    leaves = [leaf.detach().clone().requires_grad_(leaf.requires_grad) for leaf in leaves]
    # Copies, since a leaf that needs a gradient cannot be written.
    arguments = [leaf.clone() for leaf in leaves]
    arguments = prepare(*arguments) if prepare else arguments
    torch.manual_seed(1)
    results = function(*arguments)
    results = list(results) if isinstance(results, tuple | list) else [results]
    tensors = [*results, *arguments]
    addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    facts = {
        "strides": [tensor.stride() for tensor in tensors],
        "requires_grad": [tensor.requires_grad for tensor in tensors],
        "aliases": [addresses.index(address) for address in addresses],
    }
    values = {"values": [tensor.detach().clone() for tensor in tensors]}
    losses = [(y * weights_for(y)).sum() for y in results if y.requires_grad]
    if afterwards:
        with torch.no_grad():
            afterwards(tensors)
    if losses:
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        values["gradients"] = torch.autograd.grad(losses, wanted, allow_unused=True)
    return facts, values


def weights_for(y):
    return (torch.arange(y.numel()) % 5 - 2.5).view(y.shape).to(y)


def check(
    function, leaves, prepare=None, afterwards=None, tolerance=None, has_kernel=True, **options
):
    """Asserts that the backend changes nothing, and returns its log."""
    expected_facts, expected = observe(function, leaves, prepare, afterwards)
    with logged() as log, profiled() as profile:
        facts, values = observe(through_backend(function, **options), leaves, prepare, afterwards)
    assert facts == expected_facts
    torch.testing.assert_close(values, expected, equal_nan=True, **tolerance or {})
    # The report must not claim a chain that PyTorch ran. A lone normalisation may be PyTorch's.
    has_steps = any("," in chain or not chain.endswith("_norm") for chain in log.operators)
    assert profile.our_operators or not (has_steps and has_kernel)
    return log


def count_fresh_buffers(function, inputs, least_bytes):
    """How many the backend's own calls allocate in forward. A chain in place needs none."""
    compiled = through_backend(function)
    compiled(*inputs)
    with profiled(memory=True) as profile:
        compiled(*inputs)
    assert profile.our_operators
    return profile.count_our_buffers(least_bytes)
