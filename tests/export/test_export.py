"""`torch.export`: tracing, lowering and saving. Old files are in test_saved_programs.py."""

import io

import pytest
import torch
from support import forms, our_nodes, with_gradients
from torch.testing import assert_close

import torch_postops as tp
from torch_postops import steps

pytestmark = pytest.mark.slow

FUNCTIONAL = {"relu.default", "leaky_relu.default", "fused_postops.default"}


def our_operators(program):
    return {node.target.__name__ for node in our_nodes(program)}


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def exported(module, device, **options):
    batch = {0: torch.export.Dim("batch", min=2, max=64)}
    inputs = forms.inputs(device, torch.float64, grad=False)
    return torch.export.export(module, inputs, dynamic_shapes=(batch, batch), **options)


@pytest.mark.parametrize("strict", [False, True])
def test_operators_stay_whole_and_survive_saving(device, strict):
    ours, theirs = forms.all_twins(device, torch.float64)
    program = exported(ours, device, strict=strict)
    inputs = forms.inputs(device, torch.float64, batch=5)
    for candidate in (program, reloaded(program)):
        assert our_operators(candidate) == FUNCTIONAL
        assert len(our_nodes(candidate)) == len(forms.FORMS)
        assert_close(candidate.module()(*inputs), theirs(*inputs))


def test_lowered_program_needs_only_pytorch(device):
    ours, theirs = forms.all_twins(device, torch.float64)
    program = reloaded(exported(ours, device).run_decompositions())
    assert not our_nodes(program)
    inputs = forms.inputs(device, torch.float64, batch=5)
    assert_close(program.module()(*inputs), theirs(*inputs))


@pytest.mark.parametrize("name", [name for name in forms.FORMS if not name.endswith("_out")])
def test_exported_module_trains(device, name):
    ours, theirs = forms.twins(name, device, torch.float64)
    inputs = forms.inputs(device, torch.float64, batch=5)
    module = exported(ours, device).module()
    assert_close(forms.trained(module, inputs), forms.trained(theirs, inputs))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", [name for name in forms.FORMS if name.endswith("_inplace")])
def test_lowered_write_trains(device, name, strict):
    ours, theirs = forms.twins(name, device, torch.float64)
    inputs = forms.inputs(device, torch.float64, batch=5)
    module = reloaded(exported(ours, device, strict=strict).run_decompositions()).module()
    assert_close(forms.trained(module, inputs), forms.trained(theirs, inputs))


def test_lowered_write_to_a_view_keeps_special_values_and_trains(device):
    class Halves(torch.nn.Module):
        def forward(self, x):
            h = x.clone()
            tp.leaky_relu(h[:, 1], 0.5, inplace=True)
            return h

    x = torch.tensor([-0.0, 0.0, -torch.inf, torch.inf, torch.nan, -2], device=device)
    x = x[:, None].repeat(1, 2).requires_grad_()
    module = reloaded(torch.export.export(Halves(), (x,)).run_decompositions()).module()
    assert_close(*(with_gradients(m(x), [x]) for m in (module, Halves())), equal_nan=True)
    assert module(x)[:2, 1].signbit().tolist() == [True, False]


@pytest.mark.parametrize("name", ["smooth_inplace", "FusedPostOps_inplace"])
def test_module_exported_without_gradients_trains(device, name):
    ours, theirs = forms.twins(name, device, torch.float64)
    inputs = forms.inputs(device, torch.float64)
    with torch.no_grad():
        module = exported(ours, device).module()
    assert_close(*(with_gradients(m(*inputs), inputs) for m in (module, theirs)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: tp.fused_postops(x, [steps.sub(y.t(), reverse=True), steps.relu()]),
        lambda x, y: tp.layer_norm(x.t(), [4], post_ops=[steps.mul(y)]),
    ],
    ids=["chain", "norm"],
)
def test_a_decomposed_program_trains_where_its_result_is_laid_out_anew(function):
    class Model(torch.nn.Module):
        def forward(self, x, y):
            return function(x, y)

    inputs = tuple(torch.randn(4, 4, requires_grad=True) for _ in range(2))
    module = torch.export.export(Model(), inputs).run_decompositions().module()
    results = [f(*inputs) for f in (module, function)]
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in results))
