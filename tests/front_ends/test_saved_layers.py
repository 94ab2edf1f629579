"""Each layer through checkpoints, pickles and copies: today's, and those of the first release."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from support import assert_equal, small_integers
from support.saved_layers import DIRECTORY, LAYERS, SLOPES

pytestmark = pytest.mark.parametrize("name", LAYERS)


def assert_computes(layer, name):
    formula = LAYERS[name][1]
    inputs = [small_integers(8, 3, device="cpu") for _ in inspect.signature(formula).parameters]
    expected = formula(*inputs)
    assert_equal(layer(*inputs), expected)


def test_old_pickle_opens(name):
    assert_computes(pickle.loads((DIRECTORY / f"{name}.pickle").read_bytes()), name)


@pytest.mark.parametrize("on_meta", [False, True])
def test_old_checkpoint_loads(name, on_meta):
    with torch.device("meta" if on_meta else "cpu"):
        layer = LAYERS[name][0](torch.zeros(3))
    state = torch.load(DIRECTORY / f"{name}.pt", weights_only=True)
    layer.load_state_dict(state, assign=on_meta)
    assert_computes(layer, name)


def through_torch_save(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, through_torch_save])
def test_copy_owns_its_tensors(name, clone):
    layer = LAYERS[name][0](SLOPES)
    twin = clone(layer)
    assert repr(twin) == repr(layer)
    for tensor in layer.state_dict().values():
        tensor.zero_()
    assert_computes(twin, name)
