"""The rows of the model tables, and their targets, which are reported and never asserted."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from benchmarks.models import networks
from benchmarks.models.networks import Network, from_timm, from_torchvision

Table = Literal["training", "inference", "autocast", "others", "pytorchs_products"]

FIRST_RESULT = 0.25  # At most, as a fraction of Inductor's time.

MODELS: dict[str, tuple[str, Callable[[int], Network]]] = {
    "mobilenet_v2": ("MobileNetV2", partial(from_torchvision, "mobilenet_v2")),
    "mobilenet_v2_nchw": (
        "MobileNetV2, NCHW",
        partial(from_torchvision, "mobilenet_v2", channels_last=False),
    ),
    "efficientnet_b0": ("EfficientNet-B0", partial(from_torchvision, "efficientnet_b0")),
    "resnet50": ("ResNet-50", partial(from_torchvision, "resnet50")),
    "convnext_atto": ("ConvNeXt-atto", partial(from_timm, "convnext_atto")),
    "vit_tiny": ("ViT-tiny", partial(from_timm, "vit_tiny_patch16_224")),
    "bert": ("BERT", networks.bert),
    "llama": ("Llama", networks.llama),
    "densenet121": ("DenseNet-121", partial(from_torchvision, "densenet121")),
    "t5_encoder": ("T5 encoder", networks.t5_encoder),
    "unet": ("U-Net", networks.unet),
    "classic_unet": ("U-Net, classic", networks.classic_unet),
    "lora_mlp": ("Gated MLP with LoRA", networks.lora_mlp),
    "hifigan": ("HiFi-GAN", networks.hifigan),
}


@dataclass(frozen=True)
class Case:
    table: Table
    model: str
    batch: int
    less_kept: float | None = None  # At least, as a fraction of what eager keeps.
    speedup: float | None = None  # At least, against eager.
    against_peers: tuple[float | None, float | None] = (None, None)  # the same, in their order

    @property
    def key(self) -> str:
        return f"{self.table}/{self.model}/{self.batch}"

    @property
    def title(self) -> str:
        return MODELS[self.model][0]

    @property
    def trains(self) -> bool:
        return self.table != "inference"

    @property
    def peers(self) -> list[str]:
        peers = {"training": ["inductor"], "inference": ["inductor", "onnxruntime"]}
        return peers.get(self.table, [])

    @property
    def options(self) -> dict[str, bool]:
        """For our backend. Without its products, a transformer runs as on an Intel processor."""
        return {"products": False} if self.table == "pytorchs_products" else {}

    def build(self, scale: int) -> Network:
        return networks.build(MODELS[self.model][1], self.batch * scale, self.trains)


_TRAINING = [
    Case("training", "mobilenet_v2", 8, 0.55, 1.3),
    Case("training", "mobilenet_v2_nchw", 8, 0.55, 1.3),
    Case("training", "efficientnet_b0", 8, 0.50, 1.6),
    Case("training", "resnet50", 4, 0.25, 1.05),
    Case("training", "convnext_atto", 4, 0.35, 1.4),
    Case("training", "vit_tiny", 4, 0.33, 1.2),
    Case("training", "bert", 8, 0.45, 1.2),
    Case("training", "llama", 4, 0.38, 1.25),
]

# Under autocast, two thirds of the target in float32, except for these.
_AUTOCAST_LESS_KEPT = {"bert": 0.22 * 2 / 3}

CASES = [
    *_TRAINING,
    Case("inference", "mobilenet_v2", 8, against_peers=(1.0, None)),
    Case("inference", "mobilenet_v2", 1, against_peers=(1.0, None)),
    Case("inference", "mobilenet_v2_nchw", 8, against_peers=(0.9, None)),
    Case("inference", "efficientnet_b0", 8, against_peers=(1.0, None)),
    Case("inference", "resnet50", 4, against_peers=(0.9, None)),
    Case("inference", "bert", 8, against_peers=(1.0, 1.0)),
    Case("inference", "llama", 4, against_peers=(1.0, 1.0)),
    Case("others", "densenet121", 2, 0.70, 1.0),
    Case("others", "t5_encoder", 4, speedup=1.0),
    Case("others", "unet", 4, speedup=1.0),
    Case("others", "classic_unet", 4, 0.55, 1.0),
    Case("others", "lora_mlp", 2, 0.45, 1.0),
    Case("others", "hifigan", 1, speedup=1.0),
    Case("pytorchs_products", "vit_tiny", 4, speedup=1.0),
    Case("pytorchs_products", "bert", 8, speedup=1.0),
    Case("pytorchs_products", "llama", 4, speedup=1.1),
    *(
        replace(
            case,
            table="autocast",
            less_kept=_AUTOCAST_LESS_KEPT.get(case.model, case.less_kept * 2 / 3),
            speedup=1.0,
        )
        for case in _TRAINING
    ),
]
