"""Each layer through checkpoints, pickles and copies: today's, and those of earlier releases."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from support import assert_equal, small_integers
from support.saved_layers import DIRECTORY, DROPOUT_RATE, INPUT_DTYPES, LAYERS, SLOPES

each_layer = pytest.mark.parametrize("name", LAYERS)


def assert_computes(layer, name):
    formula = LAYERS[name][1]
    dtypes = INPUT_DTYPES.get(name, [torch.float32] * len(inspect.signature(formula).parameters))
    inputs = [small_integers(64, 3, device="cpu", dtype=dtype) for dtype in dtypes]
    expected = formula(*inputs)
    assert_equal(layer(*inputs), expected)


def old_pickle(name):
    return pickle.loads((DIRECTORY / f"{name}.pickle").read_bytes())


@each_layer
def test_old_pickle_opens(name):
    assert_computes(old_pickle(name), name)


def test_old_pickle_drops_at_its_rate_in_training():
    y = old_pickle("fused_dropout").train()(torch.ones(20_000, 3))
    torch.testing.assert_close(y, (y != 0) * SLOPES / (1 - DROPOUT_RATE))
    assert (y == 0).float().mean().item() == pytest.approx(DROPOUT_RATE, abs=0.01)


def test_old_pickle_of_a_half_layer_can_be_cast_back():
    assert_computes(old_pickle("fused_half").float(), "fused_fake_quantize")


@each_layer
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


@each_layer
@pytest.mark.parametrize("clone", [copy.deepcopy, through_torch_save])
def test_copy_owns_its_tensors(name, clone):
    layer = LAYERS[name][0](SLOPES)
    twin = clone(layer)
    assert repr(twin) == repr(layer)
    for tensor in layer.state_dict().values():
        tensor.zero_()
    assert_computes(twin, name)
