"""`torch.fx.symbolic_trace`."""

import copy
import pickle

import pytest
import torch
from support import assert_equal, forms, our_nodes, randn
from torch.fx import symbolic_trace
from torch.testing import assert_close

import torch_postops as tp
from torch_postops import steps


@pytest.mark.parametrize("name", forms.FORMS)
def test_traced_module_trains(device, name):
    ours, theirs = forms.twins(name, device, torch.float64)
    traced = symbolic_trace(ours)
    # A write whose result nobody uses is not dead code.
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert len(our_nodes(traced)) == 1
    inputs = forms.inputs(device, torch.float64)
    assert_close(forms.trained(traced, inputs), forms.trained(theirs, inputs))


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_copy_of_a_traced_module_follows_new_weights(clone):
    traced = clone(symbolic_trace(forms.all_twins()[0]))
    _, theirs = forms.all_twins()
    traced.load_state_dict(theirs.state_dict())
    inputs = forms.inputs()
    assert_close(traced(*inputs), theirs(*inputs))


def test_layer_as_the_root():
    ours, theirs = (form.body for form in forms.twins("FusedPostOps"))
    inputs = forms.inputs()
    assert_equal(forms.trained(symbolic_trace(ours), inputs), forms.trained(theirs, inputs))


def test_layer_without_inputs_as_the_root():
    x = randn(5, device="cpu")
    traced = symbolic_trace(tp.nn.FusedPostOps([steps.mul(2), steps.relu()]))
    assert_equal(traced(x), torch.relu(x * 2))


def test_numbers_that_have_no_literal():
    x = randn(5, device="cpu")
    traced = symbolic_trace(lambda x: tp.fused_postops(x, [steps.clamp(-torch.inf, 0.5)]))
    assert_equal(traced(x), x.clamp(max=0.5))


def test_a_pickled_trace_of_an_int8_layer_opens():
    traced = symbolic_trace(lambda x, w: tp.linear(x, w, post_ops=[steps.dequantize(0.5)]))
    x, w = torch.randint(-9, 9, (2, 4, 4), dtype=torch.int8)
    assert_equal(pickle.loads(pickle.dumps(traced))(x, w), x.float() @ w.float().t() / 2)
