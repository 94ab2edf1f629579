"""Runs the CPU kernels as compiled for 64-bit Arm, under qemu, in place of this machine's.

All else stays on the host: the checks, the planner, the threads, autograd and the oracle.
"""

import contextlib
import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

from torch_postops import _C

# `make test-arm` builds these.
BUILD = Path(__file__).parents[3] / "build" / "arm"
DRIVER, PROXY = BUILD / "driver", BUILD / "proxy.so"
SHARED_BYTES = 2**32  # as in message.h


@contextlib.contextmanager
def kernels():
    """For the rest of the process."""
    ctypes.CDLL(_C.__file__, os.RTLD_GLOBAL)
    with tempfile.NamedTemporaryFile() as shared:
        shared.truncate(SHARED_BYTES)
        command = ["qemu-aarch64", "-cpu", "cortex-a72", DRIVER, shared.name]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
            files = (file.fileno() for file in (shared, driver.stdin, driver.stdout))
            assert ctypes.CDLL(PROXY).use_emulated_kernels(*files) & 1
            yield
