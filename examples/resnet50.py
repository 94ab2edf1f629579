"""A pretrained ResNet-50, unmodified, through `torch.compile(model, backend="postops")`.

It needs `pip install -r requirements/resnet50.txt`, and the first run downloads the weights
(100 MB). The two photos ship inside scikit-learn. One shows a palace, and the other a dahlia, for
which ImageNet has no class.
"""

import statistics
import time
from collections.abc import Callable

import torch
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images
from torch import Tensor
from transformers import AutoImageProcessor, AutoModelForImageClassification

import torch_postops as tp

NAME = "microsoft/resnet-50"
ROUNDS = 11


def load_batch() -> Tensor:
    """Four views of each photo."""
    views = []
    for photo in map(Image.fromarray, load_sample_images().images):
        for view in (photo, ImageOps.crop(photo, 60)):
            views += [view, ImageOps.mirror(view)]
    pixels = AutoImageProcessor.from_pretrained(NAME)(views, return_tensors="pt").pixel_values
    return pixels.contiguous(memory_format=torch.channels_last)


def median_seconds(models: dict[str, Callable], batch: Tensor) -> dict[str, float]:
    """The models take turns, so both meet the same machine."""
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            start = time.perf_counter()
            model(batch)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in seconds.items()}


@torch.no_grad()
def main() -> None:
    model = AutoModelForImageClassification.from_pretrained(NAME)
    model = model.eval().to(memory_format=torch.channels_last)
    batch = load_batch()

    print(tp.explain(model, batch))

    fused_model = torch.compile(model, backend="postops")
    fused, eager = fused_model(batch).logits, model(batch).logits

    print(f"\n{'eager':32}postops")
    for pair in zip(eager.softmax(1), fused.softmax(1), strict=True):
        labels = [model.config.id2label[int(p.argmax())].split(",")[0] for p in pair]
        print(f"{pair[0].max():6.1%} {labels[0]:25}{pair[1].max():6.1%} {labels[1]}")
    print(f"Same prediction: {(fused.argmax(1) == eager.argmax(1)).sum()} of {len(batch)}")
    print(f"Largest difference in a logit: {(fused - eager).abs().max():.1e}")

    plain, ours = median_seconds({"eager": model, "postops": fused_model}, batch).values()
    print(
        f"\nOne batch: eager {plain * 1e3:.0f} ms, postops {ours * 1e3:.0f} ms, {plain / ours:.2f}x"
    )


if __name__ == "__main__":
    main()
