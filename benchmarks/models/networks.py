"""The models: torchvision's, timm's and transformers' own, unmodified, with random weights.

Each library is imported where it is used, because every measurement starts a process of its own.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.models.unet import ClassicUNet, UNet

Forward = Callable[[Callable], Tensor]  # Calls the model, or a compiled form of it, on its batch.
Network = tuple[nn.Module, Forward]

IMAGE = (3, 224, 224)
TOKENS = 128
FRAMES = 100
# The size of the embedding table changes no activation, and a large one's gradient hides the peak.
VOCABULARY = 4096


def from_torchvision(name: str, batch: int, channels_last: bool = True) -> Network:
    import torchvision

    return _on_images(torchvision.models.get_model(name), (batch, *IMAGE), channels_last)


def from_timm(name: str, batch: int, **settings: object) -> Network:
    import timm

    return _on_images(timm.create_model(name, **settings), (batch, *IMAGE))


def unet(batch: int) -> Network:
    return _on_images(UNet(), (batch, 3, 64, 64))


def classic_unet(batch: int) -> Network:
    return _on_images(ClassicUNet(), (batch, 3, 64, 64))


def bert(batch: int) -> Network:
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=6,
        hidden_size=384,
        intermediate_size=1536,
        num_attention_heads=12,
    )
    return _on_tokens(BertModel(config, add_pooling_layer=False), batch)


def llama(batch: int) -> Network:
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        num_hidden_layers=4,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=False,
    )
    return _on_tokens(LlamaModel(config), batch)


def lora_mlp(batch: int) -> Network:
    import peft
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    config = LlamaConfig(hidden_size=576, intermediate_size=1536, num_attention_heads=9)
    # By default half of each adapter starts at zero, and so does the other half's gradient.
    adapters = peft.LoraConfig(
        r=16, target_modules=["gate_proj", "up_proj", "down_proj"], init_lora_weights=False
    )
    # As inside a model, where the layers before it have adapters too.
    hidden = torch.randn(batch, 512, config.hidden_size, requires_grad=True)
    return peft.inject_adapter_in_model(adapters, LlamaMLP(config)), lambda call: call(hidden)


def t5_encoder(batch: int) -> Network:
    from transformers import T5Config, T5EncoderModel

    config = T5Config(
        vocab_size=VOCABULARY,
        num_layers=4,
        d_model=512,
        d_ff=1024,
        num_heads=6,
        feed_forward_proj="gated-gelu",
    )
    return _on_tokens(T5EncoderModel(config), batch)


def hifigan(batch: int) -> Network:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    config = SpeechT5HifiGanConfig()
    model = SpeechT5HifiGan(config)
    # Under the library's own initialisation the signal dies out on its way through.
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    spectrogram = torch.randn(batch, FRAMES, config.model_in_dim)
    return model, lambda call: call(spectrogram)


def build(make: Callable[[int], Network], batch: int, training: bool) -> Network:
    """The same weights and batch on every run."""
    torch.manual_seed(0)
    model, forward = make(batch)
    randomize_gains_and_biases(model)
    if not training:
        _calibrate_batch_norms(model, forward)
    return model.train(training), forward


def _on_images(model: nn.Module, shape: tuple[int, ...], channels_last: bool = True) -> Network:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    images = torch.randn(shape).contiguous(memory_format=layout)
    return model.to(memory_format=layout), lambda call: call(images)


def _on_tokens(model: nn.Module, batch: int) -> Network:
    tokens = torch.randint(VOCABULARY, (batch, TOKENS))
    return model, lambda call: call(tokens).last_hidden_state


def randomize_gains_and_biases(model: nn.Module) -> None:
    """They start at one and zero, where a contender that lost one would pass the check."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
        elif parameter.dim() == 1:
            nn.init.uniform_(parameter, 0.5, 1.5)


@torch.no_grad()
def _calibrate_batch_norms(model: nn.Module, forward: Forward) -> None:
    """Give each one the statistics of its input, as training would."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
            module.train()
    forward(model)
