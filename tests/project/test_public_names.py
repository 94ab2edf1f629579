"""New pickles name only public modules, so that the private ones are free to move."""

import pickle
import re

import pytest
import torch
from support.saved_layers import LAYERS, SLOPES

import torch_postops as tp

MODULES = (tp, tp.aidge, tp.arm, tp.infini, tp.nn, tp.steps)


def private_paths(value):
    paths = re.findall(rb"torch_postops(?:\.\w+)*", pickle.dumps(value, protocol=2))
    assert paths
    return [path for path in paths if b"._" in path]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_public_classes_and_functions(module):
    members = [getattr(module, name) for name in module.__all__]
    for member in filter(callable, members):
        assert private_paths(member) == []
        assert pickle.loads(pickle.dumps(member)) is member


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    assert private_paths(LAYERS[name][0](SLOPES)) == []


def test_a_trace_that_calls_a_public_function():
    traced = torch.fx.symbolic_trace(lambda x, w, b: tp.linear(x, w, b, post_ops=[tp.steps.relu()]))
    assert private_paths(traced) == []
    x, w, b = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    torch.testing.assert_close(pickle.loads(pickle.dumps(traced))(x, w, b), (x @ w.t() + b).relu())


def test_a_trace_of_an_int8_layer():
    def layer(x, w, b, scale):
        chain = [tp.steps.dequantize(scale, dim=-1), tp.steps.relu(), tp.steps.quantize(0.5, 3)]
        return tp.linear(x, w, b, post_ops=chain)

    traced = torch.fx.symbolic_trace(layer)
    opened = pickle.loads(pickle.dumps(traced))
    assert private_paths(traced) == private_paths(opened) == []
    x, w = torch.randint(-9, 9, (2, 4, 4), dtype=torch.int8)
    inputs = x, w, torch.arange(4, dtype=torch.int32), torch.rand(4) + 0.1
    assert torch.equal(opened(*inputs), layer(*inputs))
