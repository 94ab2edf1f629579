"""Builds and loads the simulated grid."""

import ctypes
import functools
import os
import sys
import sysconfig
from pathlib import Path

import filelock
import torch
from torch.utils import cpp_extension

import torch_postops as tp

HERE = Path(__file__).parent
ROOT = HERE.parent
FLAGS = [
    *("-Og", "-ffp-contract=off", "-fno-strict-aliasing"),
    "-fvisibility=hidden",  # or calls could bind to the real kernels' launchers in the extension
    "-DNDEBUG",  # as in PyTorch, whose RecordFunction would have other members
]


@functools.cache
def library() -> ctypes.CDLL:
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for ninja
    folder = ROOT / "build" / f"simulated-{sys.implementation.cache_tag}-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    # Unlike PyTorch's own lock, this one dies with its process.
    with filelock.FileLock(folder / "build.lock"):
        (folder / "lock").unlink(missing_ok=True)
        path = cpp_extension.load(
            "simulated_cuda",
            [
                str(path)
                for path in (*HERE.glob("*.cpp"), ROOT / "csrc/kernels/cuda/launch_plan.cpp")
            ],
            extra_include_paths=[
                str(HERE / "toolkit"),
                str(HERE),
                str(ROOT / "csrc"),
                tp.get_include(),
            ],
            extra_cflags=FLAGS,
            extra_ldflags=[tp.get_library()],
            build_directory=str(folder),
            is_python_module=False,
        )
    loaded = ctypes.CDLL(path)
    loaded.end_trace.restype = ctypes.c_char_p
    return loaded
