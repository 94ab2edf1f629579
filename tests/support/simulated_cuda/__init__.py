"""Runs the real CUDA device code and launch planning on the host, in place of the CPU engine."""

import contextlib
import ctypes
import functools
import os
import sys
import sysconfig
from pathlib import Path

import filelock
import torch
from torch.utils import cpp_extension

from torch_postops import _C

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


@functools.cache
def _library():
    os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for ninja
    folder = ROOT / "build" / f"simulated-{sys.implementation.cache_tag}-{torch.__version__}"
    folder.mkdir(parents=True, exist_ok=True)
    # Unlike PyTorch's own lock, this one dies with its process.
    with filelock.FileLock(folder / "build.lock"):
        (folder / "lock").unlink(missing_ok=True)
        path = cpp_extension.load(
            "simulated_cuda",
            [str(path) for path in (*HERE.glob("*.cpp"), ROOT / "csrc/cuda/launch_plan.cpp")],
            extra_include_paths=[str(HERE / "toolkit"), str(HERE), str(ROOT / "csrc")],
            # Hidden, or calls could bind to the real kernels' launchers in the extension.
            extra_cflags=[
                "-Og",
                "-ffp-contract=off",
                "-fno-strict-aliasing",
                "-fvisibility=hidden",
            ],
            extra_ldflags=[_C.__file__],
            build_directory=str(folder),
            is_python_module=False,
        )
    return ctypes.CDLL(path)


@contextlib.contextmanager
def engine():
    """CPU tensors run on the simulated grid inside this block."""
    _library().swap_cpu_engine()
    try:
        yield
    finally:
        _library().swap_cpu_engine()


def last_backward():
    """The elements that its threads visited, idle packs included, and the partial sums it left."""
    visited, partials = ctypes.c_int64(), ctypes.c_int64()
    _library().read_last_backward(ctypes.byref(visited), ctypes.byref(partials))
    return visited.value, partials.value
