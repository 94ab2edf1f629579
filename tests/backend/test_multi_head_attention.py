"""The attention inside `nn.MultiheadAttention` reaches our kernel."""

import pytest
import torch
import torch.nn.functional as F
from support.backend_support import check, through_backend
from torch import nn

PADDING = torch.arange(24) >= torch.tensor([[24], [17], [20]])
FUTURE = torch.ones(24, 24, dtype=torch.bool).triu(1)
OPTIONS = {
    "plain": {},
    "padded": {"key_padding_mask": PADDING},
    "causal": {"attn_mask": FUTURE, "is_causal": True},
    "both masks": {"key_padding_mask": PADDING, "attn_mask": FUTURE},
}


def layer_and_input(**options):
    layer = nn.MultiheadAttention(16, 2, dropout=0.2, batch_first=True, **options)
    return layer, torch.randn(3, 24, 16, requires_grad=True)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_without_weights_it_is_fused(options, dynamic):
    layer, x = layer_and_input()
    log = check(lambda x: layer(x, x, x, need_weights=False, **options)[0], [x], dynamic=dynamic)
    assert "scaled_dot_product_attention" in log.operators


def test_keys_of_another_width_with_their_own_biases():
    layer, x = layer_and_input(kdim=8, vdim=8, add_bias_kv=True, add_zero_attn=True)
    memory = torch.randn(3, 24, 8, requires_grad=True)
    log = check(lambda x, y: layer(x, y, y, PADDING, need_weights=False)[0], [x, memory])
    assert "scaled_dot_product_attention" in log.operators


def test_weights_that_are_asked_for_are_made():
    layer, x = layer_and_input()
    assert "attention" not in check(lambda x: layer(x, x, x), [x]).operators


@pytest.mark.parametrize("options", ["plain", "padded", "causal"])
@pytest.mark.usefixtures("own_products_everywhere")
def test_weights_that_nothing_reads_are_not_made(options):
    layer, x = layer_and_input()
    assert "attention" in check(lambda x: layer(x, x, x, **OPTIONS[options])[0], [x]).operators


@pytest.mark.filterwarnings("ignore:torch_postops. a function runs in eager PyTorch")
def test_a_padding_mask_of_the_wrong_shape_raises_eagers_error():
    layer, x = layer_and_input()
    compiled = through_backend(
        lambda x, mask: layer(x, x, x, mask, need_weights=False)[0], fullgraph=False, dynamic=True
    )
    compiled(x, PADDING)
    with pytest.raises(AssertionError, match="key_padded_mask"):
        compiled(x, PADDING[:, :20].clone())


@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_a_call_that_cannot_be_traced_does_not_break_the_graph():
    layer, x = layer_and_input()
    projections = layer.in_proj_weight, layer.in_proj_bias, None, None, False, 0.0

    def function(x):
        x = x.transpose(0, 1)
        # PyTorch warns of masks of two dtypes.
        masks = {"key_padding_mask": PADDING, "attn_mask": FUTURE.float(), "need_weights": False}
        weights = *projections, layer.out_proj.weight, layer.out_proj.bias
        return F.multi_head_attention_forward(x, x, x, 16, 2, *weights, **masks)[0]

    check(function, [x])
