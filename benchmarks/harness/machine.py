"""The machine under test: its description, its device and its allocator."""

import contextlib
import ctypes
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.harness.subject import Settings
from torch_postops import _C, __version__

# These are from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_VARIABLES = ("MALLOC_", "LD_PRELOAD", "GLIBC_TUNABLES", "THP_MEM_", "TORCH_POSTOPS_", "ONEDNN_")
_LIBRARIES = ("transformers", "peft", "trl", "timm", "torchvision", "onnxruntime")


def using(device: str) -> contextlib.AbstractContextManager[None]:
    if device != "simulated":
        return contextlib.nullcontext()
    import simulated_cuda

    return simulated_cuda.gpu()


def describe(settings: Settings) -> dict[str, str]:
    """Everything that a reader needs in order to compare these figures with others."""
    facts = {}
    if settings.device != "cpu":
        facts["GPU"] = torch.cuda.get_device_name() if settings.device == "cuda" else "simulated"
    facts["CPU"] = _find("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    if family := _find("/proc/cpuinfo", r"cpu family\s*: (.*)"):
        model = _find("/proc/cpuinfo", r"model\s*: (.*)")
        facts["CPU"] += f" (family {family}, model {model})"
    facts["threads"] = str(torch.get_num_threads())
    facts["instruction set"] = _C.instruction_set()
    facts |= {"PyTorch": str(torch.__version__), "torch_postops": __version__}
    if huge_pages := _find("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]"):
        facts["huge pages"] = huge_pages
    for library in _LIBRARIES + ("liger_kernel",) * (settings.device == "cuda"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[library] = metadata.version(library)
    if settings.scale > 1:
        facts["batches"] = f"{settings.scale} times those shown"
    if settings.quick:
        facts["sizes"] = "tiny, so the figures mean nothing"
    return facts | {name: text for name, text in os.environ.items() if name.startswith(_VARIABLES)}


def warm_allocator() -> None:
    """Makes malloc keep freed memory from now on, so that fresh outputs cause no page faults."""
    if platform.libc_ver()[0] != "glibc":
        print("Without glibc the allocator stays cold, so page faults count too", file=sys.stderr)
        return
    mallopt = ctypes.CDLL(None).mallopt
    if not (mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1)):
        raise RuntimeError("mallopt refused to keep freed memory")


def _find(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match[1] if match else None
