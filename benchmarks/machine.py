"""The machine under test: its description, and its allocator."""

import argparse
import contextlib
import ctypes
import os
import platform
import re
import sys
from pathlib import Path

import torch

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_SETTINGS = ("MALLOC_", "LD_PRELOAD", "GLIBC_TUNABLES", "THP_MEM_", "TORCH_POSTOPS_")


DEVICES = ("cpu", "cuda", "simulated")

_simulation = contextlib.ExitStack()


def add_device_options(parser: argparse.ArgumentParser, scales: bool = True) -> None:
    parser.add_argument(
        "--device",
        choices=DEVICES,
        default="cpu",
        help="`simulated` has a GPU's decisions and memory, and its times mean nothing",
    )
    if scales:
        parser.add_argument(
            "--scale", type=int, default=1, help="multiplies each batch, as for a GPU"
        )


def use(device: str) -> str:
    """For the rest of this process. Returns the type of its tensors' device."""
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("--device cuda needs a GPU, and PyTorch sees none")
    if device != "simulated":
        return device
    import simulated_cuda

    _simulation.close()
    _simulation.enter_context(simulated_cuda.gpu())
    return "cpu"


def describe(device: str) -> dict[str, str]:
    """Everything that a reader needs in order to compare these figures with others."""
    # Imported late, so that a model's time to its first result includes the import.
    from torch_postops import _C, __version__

    facts = {"GPU": torch.cuda.get_device_name()} if device == "cuda" else {}
    facts |= {"GPU": "simulated"} if device == "simulated" else {}
    facts["CPU"] = _find("/proc/cpuinfo", r"model name\s*: (.*)") or platform.machine()
    if family := _find("/proc/cpuinfo", r"cpu family\s*: (.*)"):
        model = _find("/proc/cpuinfo", r"model\s*: (.*)")
        facts["CPU"] += f" (family {family}, model {model})"
    facts["threads"] = str(torch.get_num_threads())
    facts["instruction set"] = _C.instruction_set()
    facts["PyTorch"] = str(torch.__version__)
    facts["torch_postops"] = __version__
    if huge_pages := _find("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]"):
        facts["huge pages"] = huge_pages
    return facts | {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}


def describe_scale(scale: int) -> dict[str, str]:
    return {"batches": f"{scale} times those shown"} if scale != 1 else {}


def can_warm_allocator() -> bool:
    return platform.libc_ver()[0] == "glibc"


def warm_allocator() -> None:
    """Make malloc keep freed memory from now on, so that fresh outputs cause no page faults.

    The same as starting with MALLOC_MMAP_MAX_=0 and a very large MALLOC_TRIM_THRESHOLD_.
    """
    mallopt = ctypes.CDLL(None).mallopt
    if not (mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1)):
        raise RuntimeError("mallopt refused to keep freed memory")


def _find(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except OSError:
        return None
    return match[1] if match else None
