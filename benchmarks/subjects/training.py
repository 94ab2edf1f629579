"""Training steps of image models in float32, with their losses.

The classifiers are torchvision's and timm's, with random weights. All are channels-last unless
marked NCHW. Inductor runs on only some rows, since each takes it about a minute to compile.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness.modules import INDUCTOR, Build, Modules
from benchmarks.harness.subject import Settings, Subject
from benchmarks.models import unet, vision, weights


def _case(work: str, count: int, build: Build, **options: object) -> Modules:
    trained = partial(weights.as_if_trained, build)
    return Modules(work, f"batch {count}", build=trained, rounds=9, **options)


def _classifier(work: str, name: str, count: int, **options: object) -> Modules:
    build = partial(vision.classifier, name, count, channels_last="NCHW" not in work)
    return _case(work, count, build, **options)


def cases(settings: Settings) -> Iterator[Modules]:
    yield _classifier("MobileNetV2", "mobilenet_v2", 8, peers=INDUCTOR, has_dropout=True)
    yield _classifier("MobileNetV2 in NCHW", "mobilenet_v2", 8, has_dropout=True)
    yield _classifier("EfficientNet-B0", "efficientnet_b0", 8, has_dropout=True)
    for work, name, count in [("ResNet-18", "resnet18", 16), ("ResNet-50", "resnet50", 8)]:
        yield _classifier(work, name, count)
        yield _classifier(f"{work} in NCHW", name, count)
    yield _case("VGG-16's convolutions", 2, partial(vision.vgg_convolutions, 2))
    yield _classifier("ConvNeXt-atto", "timm/convnext_atto", 4)
    yield _classifier("DenseNet-121", "densenet121", 2)
    yield _classifier("ViT-tiny", "timm/vit_tiny_patch16_224", 4, peers=INDUCTOR)
    yield _classifier("ViT-small", "timm/vit_small_patch16_224", 8)
    for work, make in [("A diffusion U-Net", unet.UNet), ("A classic U-Net", unet.ClassicUNet)]:
        yield _case(work, 4, partial(vision.image_to_image, make, 4, 64))


SUBJECT = Subject(__doc__, cases)
