"""Inference in float32, beside tools that treat the weights as constants.

Inductor runs with freezing. ONNX Runtime runs what `torch.onnx.export` gives, with its default
optimisations, its own layouts and as many threads as PyTorch. So does OpenVINO, held to float32, if
it is installed. The image models are channels-last.
BERT has 6 layers of width 384, and the Llama 4 of SmolLM2-135M's layers. Neither has a head.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness.modules import FROZEN_INDUCTOR, ONNX_RUNTIME, OPENVINO, Modules
from benchmarks.harness.subject import Settings, Subject
from benchmarks.models import language, vision, weights


def cases(settings: Settings) -> Iterator[Modules]:
    encoder = partial(language.language_model, judged=None)
    bert = language.SMALL_BERT | {"num_attention_heads": 12}
    llama = language.SMOLLM2 | {"num_hidden_layers": 4}
    peers = FROZEN_INDUCTOR | (ONNX_RUNTIME | OPENVINO if settings.device == "cpu" else {})
    for work, size, build in [
        ("MobileNetV2", "batch 8", partial(vision.network, "mobilenet_v2", 8)),
        ("ResNet-18", "batch 8", partial(vision.network, "resnet18", 8)),
        ("ResNet-18", "batch 1", partial(vision.network, "resnet18", 1)),
        ("ResNet-50", "batch 8", partial(vision.network, "resnet50", 8)),
        ("ResNet-50", "batch 1", partial(vision.network, "resnet50", 1)),
        ("VGG-16's convolutions", "batch 2", partial(vision.vgg_convolutions, 2)),
        ("BERT", "8 x 128", partial(encoder, "BertModel", shape=(8, 128), **bert)),
        ("Llama", "4 x 128", partial(encoder, "LlamaModel", shape=(4, 128), **llama)),
    ]:
        trained = partial(weights.as_if_trained, build)
        yield Modules(work, size, build=trained, peers=peers, trains=False, rounds=15)


SUBJECT = Subject(__doc__, cases)
