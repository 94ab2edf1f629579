"""The models: torchvision's and transformers' own, unmodified, with seeded random weights.

Each library is imported where it is used, because every measurement starts a process of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

Forward = Callable[[Callable], Tensor]  # Calls the model, or a compiled form of it, on its batch.

IMAGES = (8, 3, 224, 224)
TOKENS = (4, 128)
FRAMES = 100


@dataclass(frozen=True)
class Network:
    make: Callable[[], tuple[nn.Module, Forward]]
    trains: bool = False

    def build(self) -> tuple[nn.Module, Forward]:
        """The same weights and batch in every process."""
        torch.manual_seed(0)
        return self.make()


def classifier(name: str) -> tuple[nn.Module, Forward]:
    import torchvision

    model = torchvision.models.get_model(name).eval().to(memory_format=torch.channels_last)
    images = torch.randn(IMAGES).contiguous(memory_format=torch.channels_last)
    _randomize_biases(model)
    _calibrate_batch_norms(model, images)
    return model, lambda call: call(images)


def distilgpt2_body() -> tuple[nn.Module, Forward]:
    from transformers import GPT2Config, GPT2Model

    config = GPT2Config(n_layer=6, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    model = GPT2Model(config).train()
    _randomize_biases(model)
    tokens = torch.randint(config.vocab_size, TOKENS)
    return model, lambda call: call(tokens).last_hidden_state


def distilgpt2() -> tuple[nn.Module, Forward]:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=6, use_cache=False)
    model = GPT2LMHeadModel(config).train()
    model.loss_type = "ForCausalLM"  # The default, which otherwise logs and so breaks the graph.
    _randomize_biases(model)
    tokens = torch.randint(config.vocab_size, TOKENS)
    return model, lambda call: call(tokens, labels=tokens).loss


def hifigan() -> tuple[nn.Module, Forward]:
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    config = SpeechT5HifiGanConfig()
    model = SpeechT5HifiGan(config).train()
    # Under the library's own initialisation the signal dies out on its way through.
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    _randomize_biases(model)
    spectrogram = torch.randn(1, FRAMES, config.model_in_dim)
    return model, lambda call: call(spectrogram)


def _randomize_biases(model: nn.Module) -> None:
    """They start at zero, where a contender that lost one would pass the check."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)


@torch.no_grad()
def _calibrate_batch_norms(model: nn.Module, images: Tensor) -> None:
    """Give each one random gains and the statistics of its input, as training would."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5)
            module.momentum = 1.0
            module.train()
    model(images)
    model.eval()


NETWORKS = {
    "mobilenet_v2": Network(partial(classifier, "mobilenet_v2")),
    "efficientnet_b0": Network(partial(classifier, "efficientnet_b0")),
    "resnet50": Network(partial(classifier, "resnet50")),
    "distilgpt2_body": Network(distilgpt2_body, trains=True),
    "distilgpt2": Network(distilgpt2, trains=True),
    "hifigan": Network(hifigan, trains=True),
}
