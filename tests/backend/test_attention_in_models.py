"""The attention of real architectures is fused, and they train as they do in eager."""

import copy

import pytest
import torch
from support.backend_support import logged
from torch import nn

import torch_postops as tp

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("own_products_everywhere"),
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing"),
]

N, WORDS = 48, 50
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
DECODER = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "LlamaForCausalLM": DECODER,
    "Gemma2ForCausalLM": DECODER | {"num_hidden_layers": 2, "attn_logit_softcapping": 0.1},
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 1, "n_head": 4},
    "GPTNeoForCausalLM": {"hidden_size": 32, "num_layers": 1, "num_heads": 4}
    | {"attention_types": [[["global"], 1]]},
    "BertForMaskedLM": SIZES | {"num_attention_heads": 4},
    "T5ForConditionalGeneration": {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1},
}


def gradients(model, loss_of, autocasts):
    torch.manual_seed(1)
    with torch.autocast("cpu", enabled=autocasts):
        loss = loss_of(model)
    model.zero_grad()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def count_fused_attention(model, loss_of, autocasts=False, compile=tp.compile):
    exact = gradients(copy.deepcopy(model).double(), loss_of, False)
    eager = gradients(model, loss_of, autocasts)
    torch.compiler.reset()
    with logged() as log:
        ours = gradients(compile(model), loss_of, autocasts)
    assert (ours - exact).norm() <= 2 * (eager - exact).norm()
    return sum(name.endswith("attention") for name in log.operators)


def language_model(name, implementation, pads_left=False):
    model_class = getattr(pytest.importorskip("transformers"), name)
    tokens = {f"{kind}_token_id": 0 for kind in ("pad", "bos", "eos", "decoder_start")}
    config = model_class.config_class(
        vocab_size=WORDS,
        use_cache=False,
        attn_implementation=implementation,
        **tokens,
        **CONFIGS[name],
    )
    ids, mask = torch.randint(1, WORDS, (2, N)), torch.arange(N) < torch.tensor([[N], [30]])
    batch = {"input_ids": ids, "labels": ids, "attention_mask": mask.flip(1) if pads_left else mask}
    return model_class(config).train(), lambda model: model(**batch).loss


@pytest.mark.parametrize(
    ("name", "implementation", "features", "count"),
    [
        ("LlamaForCausalLM", "eager", "autocast", 1),
        ("Gemma2ForCausalLM", "eager", "checkpointing", 2),
        ("GPT2LMHeadModel", "eager", "pads_left", 1),
        ("BertForMaskedLM", "sdpa", "autocast checkpointing", 1),
        ("T5ForConditionalGeneration", "eager", "", 3),
    ],
)
def test_language_models_with_padding(name, implementation, features, count):
    model, loss_of = language_model(name, implementation, "pads_left" in features)
    if "checkpointing" in features:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert count_fused_attention(model, loss_of, "autocast" in features) == count


def test_blocks_that_return_their_weights_need_one_graph():
    def whole(model):
        return torch.compile(model, backend="postops")

    assert count_fused_attention(*language_model("GPTNeoForCausalLM", "eager"), compile=whole) == 1


def loss_on(*shape):
    x = torch.randn(shape)
    return lambda block: block(x.to(next(block.parameters()).dtype)).square().mean()


def torchvisions_block():
    swin = pytest.importorskip("torchvision").models.swin_transformer
    return swin.SwinTransformerBlock(32, 2, [7, 7], [3, 3], attention_dropout=0.1)


def timms_block():
    swin = pytest.importorskip("timm").models.swin_transformer
    block = swin.SwinTransformerBlock(32, (14, 14), num_heads=2, shift_size=3)
    block.attn.fused_attn = False
    return block


@pytest.mark.parametrize("build", [torchvisions_block, timms_block])
def test_swins_shifted_windows(build):
    assert count_fused_attention(build(), loss_on(4, 14, 14, 32)) == 1


class DiffusionAttention(nn.Module):
    """Over the pixels of an image, with two heads that keep their channels first."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.GroupNorm(4, 16),
            nn.Conv1d(16, 48, 1),
            nn.Conv1d(16, 16, 1),
        )

    def forward(self, image):
        packed = self.qkv(self.norm(image).flatten(2))
        q, k, v = packed.reshape(2 * len(image), 24, -1).chunk(3, dim=1)
        scores = torch.einsum("nci,ncj->nij", q * 0.6, k * 0.6)
        wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
        mixed = torch.einsum("nij,ncj->nci", wide.softmax(-1).type(scores.dtype), v)
        return image + self.out(mixed.reshape(len(image), 16, -1)).view_as(image)


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_diffusion_models_block(autocasts):
    assert count_fused_attention(DiffusionAttention(), loss_on(2, 16, 10, 10), autocasts) == 1
