"""Models of images, unmodified, with random weights. Each takes the factor to shrink by."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness.modules import Batch


class WithLoss(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.criterion = model, loss

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return self.criterion(self.model(x), target)


def network(
    name: str, count: int, shrink: int, channels_last: bool = True
) -> tuple[nn.Module, Batch]:
    """The name is torchvision's, or `timm/` and then timm's."""
    import timm
    import torchvision

    create = timm.create_model if name.startswith("timm/") else torchvision.models.get_model
    layout = torch.channels_last if channels_last else torch.contiguous_format
    images = torch.randn(max(count // shrink**2, 1), 3, 224, 224).to(memory_format=layout)
    return create(name.removeprefix("timm/")).to(memory_format=layout), {"x": images}


def classifier(
    name: str, count: int, shrink: int, channels_last: bool = True
) -> tuple[nn.Module, Batch]:
    model, batch = network(name, count, shrink, channels_last)
    target = torch.randint(1000, batch["x"].shape[:1])
    return WithLoss(model, F.cross_entropy), batch | {"target": target}


def vgg_convolutions(count: int, shrink: int) -> tuple[nn.Module, Batch]:
    model, batch = network("vgg16", count, shrink)
    return model.features, {"input": batch["x"]}


def image_to_image(
    make: Callable[[], nn.Module], count: int, side: int, shrink: int, channels_last: bool = True
) -> tuple[nn.Module, Batch]:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    side = max(side // shrink, 16)
    images = torch.randn(max(count // shrink, 1), 3, side, side).to(memory_format=layout)
    model = make().to(memory_format=layout)
    return WithLoss(model, F.mse_loss), {"x": images, "target": torch.randn_like(images)}
