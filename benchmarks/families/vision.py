"""Families from timm and torchvision, unmodified, each in a module that adds its loss.

They are shallow and narrow where the library has a setting for it. Otherwise the images are small.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from timm.layers import GroupNorm1
from timm.models import MaxxVitCfg, regnet
from torch import Tensor, nn
from torchvision import models, ops
from torchvision.models.detection.backbone_utils import BackboneWithFPN

from benchmarks.steps.language_models import Batch

CLASSES = 10
_STAGES = {"depths": (2, 1, 1, 1), "dims": (32, 64, 96, 128)}


class Output(NamedTuple):
    loss: Tensor


class Classifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, labels: Tensor) -> Output:
        return Output(F.cross_entropy(self.model(images), labels))


class Segmenter(Classifier):
    def forward(self, images: Tensor, labels: Tensor) -> Output:
        return Output(F.cross_entropy(self.model(images)["out"], labels))


class PyramidClassifier(Classifier):
    """Stands in for a detector's heads: on every level, each channel is a class."""

    def forward(self, images: Tensor, labels: Tensor) -> Output:
        levels = self.model(images).values()
        logits = torch.cat([level.flatten(2) for level in levels], dim=2)
        return Output(F.cross_entropy(logits, labels[:, None].expand(-1, logits.shape[2])))


def from_timm(name: str, batch: int, side: int, **settings: object) -> tuple[nn.Module, Batch]:
    return Classifier(timm.create_model(name, num_classes=CLASSES, **settings)), _batch(batch, side)


def from_torchvision(
    make: Callable[..., nn.Module], batch: int, side: int, **settings: object
) -> tuple[nn.Module, Batch]:
    return Classifier(make(num_classes=CLASSES, **settings)), _batch(batch, side)


def resnet(**settings: object) -> tuple[nn.Module, Batch]:
    return from_timm("resnet50", 4, 96, layers=(2, 1, 1, 1), channels=(16, 32, 64, 64), **settings)


def regnet_y() -> tuple[nn.Module, Batch]:
    config = regnet.RegNetCfg(depth=6, w0=24, wa=36, wm=2.0, group_size=8, se_ratio=0.25)
    return Classifier(regnet.RegNet(config, num_classes=CLASSES)), _batch(4, 128)


def vgg() -> tuple[nn.Module, Batch]:
    # timm's, since torchvision's head has a fixed 120 million weights.
    layers = [16, 16, "M", 32, 32, "M", 64, "M"]
    return Classifier(timm.models.VGG(layers, CLASSES, mlp_ratio=1 / 64)), _batch(2, 112)


def nfnet() -> tuple[nn.Module, Batch]:
    config = timm.models.NfCfg(
        depths=(1, 2, 1, 1),
        channels=(64, 128, 192, 192),
        stem_type="deep_quad",
        stem_chs=64,
        group_size=16,
        bottle_ratio=0.5,
        extra_conv=True,
        num_features=256,
        attn_layer="se",
        attn_kwargs={"rd_ratio": 0.5},
        act_layer="silu",
    )
    return Classifier(timm.models.NormFreeNet(config, num_classes=CLASSES)), _batch(4, 96)


def coatnet() -> tuple[nn.Module, Batch]:
    config = MaxxVitCfg(embed_dim=(32, 64, 96, 128), depths=(1, 1, 1, 1), stem_width=(16, 32))
    return Classifier(timm.models.MaxxVit(config, 128, num_classes=CLASSES)), _batch(2, 128)


def mlp_mixer() -> tuple[nn.Module, Batch]:
    model = timm.models.MlpMixer(CLASSES, img_size=96, patch_size=8, num_blocks=2, embed_dim=128)
    model.head.reset_parameters()  # It starts at zero, and so would every gradient before it.
    return Classifier(model), _batch(3, 96)


def poolformer() -> tuple[nn.Module, Batch]:
    # The settings of timm's poolformer_s12, whose factory fixes the depths.
    model = timm.models.MetaFormer(
        num_classes=CLASSES,
        downsample_norm=None,
        mlp_act=nn.GELU,
        mlp_bias=True,
        norm_layers=GroupNorm1,
        layer_scale_init_values=1e-5,
        res_scale_init_values=None,
        use_mlp_head=False,
        **_STAGES,
    )
    return Classifier(model), _batch(4, 128)


def lr_aspp() -> tuple[nn.Module, Batch]:
    make = models.segmentation.lraspp_mobilenet_v3_large
    batch = _batch(2, 96) | {"labels": torch.randint(CLASSES, (2, 96, 96))}
    return Segmenter(make(weights_backbone=None, num_classes=CLASSES)), batch


def resnet_fpn() -> tuple[nn.Module, Batch]:
    block = models.resnet.BasicBlock
    body = models.ResNet(block, [1, 1, 1, 1], norm_layer=ops.FrozenBatchNorm2d)
    levels = {"layer1": "0", "layer2": "1", "layer3": "2"}
    return PyramidClassifier(BackboneWithFPN(body, levels, [64, 128, 256], 32)), _batch(2, 96)


def _batch(batch: int, side: int) -> Batch:
    return {"images": torch.randn(batch, 3, side, side), "labels": torch.randint(CLASSES, (batch,))}


_SWIN = {"depths": (2, 2), "num_heads": (2, 4), "embed_dim": 32, "img_size": 112}

FAMILIES: dict[str, Callable[[], tuple[nn.Module, Batch]]] = {
    "resnet": resnet,
    "resnext": partial(resnet, cardinality=8, base_width=16),
    "regnet": regnet_y,
    "densenet": partial(
        from_torchvision, models.DenseNet, 2, 96, growth_rate=16, block_config=(3, 3, 2)
    ),
    "vgg": vgg,
    "googlenet": partial(
        from_torchvision, models.GoogLeNet, 2, 64, aux_logits=False, init_weights=False
    ),
    "squeezenet": partial(from_torchvision, models.squeezenet1_1, 4, 112),
    "shufflenet": partial(
        from_torchvision,
        models.ShuffleNetV2,
        4,
        128,
        stages_repeats=[2, 2, 2],
        stages_out_channels=[24, 64, 128, 256, 512],
    ),
    "mobilenet_v3": partial(from_torchvision, models.mobilenet_v3_small, 4, 160),
    "efficientnet": partial(from_timm, "test_efficientnet", 4, 128),
    "convnext": partial(from_timm, "convnext_atto", 4, 128, **_STAGES),
    "vit": partial(from_timm, "vit_tiny_patch16_224", 3, 160, img_size=160, depth=2),
    "swin": partial(from_timm, "swin_tiny_patch4_window7_224", 4, 112, **_SWIN),
    "mlp_mixer": mlp_mixer,
    "poolformer": poolformer,
    "nfnet": nfnet,
    "coatnet": coatnet,
    "lr_aspp": lr_aspp,
    "resnet_fpn": resnet_fpn,
}
