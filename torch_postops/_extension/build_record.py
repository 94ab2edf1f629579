"""What the compiled library was built for, as the build wrote it down."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import torch

HOW_TO_BUILD = """\
In a checkout of torch_postops, build and install it for this PyTorch with
    pip install --no-build-isolation --no-deps --no-cache-dir --force-reinstall .
or, to import it from the checkout itself,
    python setup.py egg_info build_ext --inplace"""


class BuildRecord(NamedTuple):
    torch_version: str
    torch_cuda_version: str | None
    cuda_architectures: str | None
    why_no_cuda: str | None
    digest: str


def read_record() -> BuildRecord:
    path = Path(__file__).parents[1] / f"_build.{sys.implementation.cache_tag}.json"
    if not path.exists():
        raise ImportError(
            f"torch_postops in {path.parent} has not been built for this Python.\n{HOW_TO_BUILD}"
        )
    return BuildRecord(**json.loads(path.read_text()))


def check_running_torch(record: BuildRecord) -> None:
    """Refuses a PyTorch under which loading the library could fail obscurely, or crash."""
    same_minor = record.torch_version.split(".")[:2] == torch.__version__.split(".")[:2]
    if not same_minor or record.torch_cuda_version != torch.version.cuda:
        built = describe_torch(record.torch_version, record.torch_cuda_version)
        running = describe_torch(torch.__version__, torch.version.cuda)
        raise ImportError(
            f"torch_postops was built for PyTorch {built}, but {running} is running.\n"
            f"{HOW_TO_BUILD}"
        )


def describe_torch(version: str, cuda_version: str | None) -> str:
    return f"{version} (CUDA {cuda_version})" if cuda_version else f"{version} (no CUDA)"
