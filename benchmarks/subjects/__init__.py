"""One file for each subject. To add one, define SUBJECT in a new file and name the file here."""

import importlib

from benchmarks.harness.subject import Subject

# They run in this order. Single layers come first, while the heap is still small.
NAMES = (
    "chains",
    "norms",
    "products",
    "attention",
    "quantization",
    "loss",
    "steps",
    "jobs",
    "autocast",
    "training",
    "inference",
    "wait",
    "accuracy",
    "counts",
    "gpu_models",
    "gpu_layers",
    "architectures",
)


def load(name: str) -> Subject:
    if name not in NAMES:
        raise ValueError(f"there is no subject {name!r}; choose from {', '.join(NAMES)}")
    return importlib.import_module(f"{__name__}.{name}").SUBJECT
