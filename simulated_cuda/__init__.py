"""A GPU on the host, for tests and counts. Its tensors are ordinary CPU tensors.

library    compiles the real CUDA kernels and launch planning for a grid of host threads
operators  makes PyTorch's CPU operators behave as its CUDA ones do, where that matters to us
counting   counts launches and bytes
"""

import contextlib
import ctypes
from collections.abc import Iterator

from simulated_cuda import operators
from simulated_cuda.library import library


@contextlib.contextmanager
def gpu() -> Iterator[None]:
    """Inside this block, CPU tensors get CUDA's kernels and every decision that a GPU would get.

    Dynamo does not guard on that, so compile inside the block too.
    """
    with operators.like_cuda():
        library().swap_cpu_engine()
        try:
            yield
        finally:
            library().swap_cpu_engine()


@contextlib.contextmanager
def engine_for_fake_tensors() -> Iterator[None]:
    """The backend then plans for fake CUDA tensors, even in a build without CUDA."""
    library().swap_cuda_engine()
    try:
        yield
    finally:
        library().swap_cuda_engine()


def last_backward() -> tuple[int, int]:
    """The elements that its threads visited, idle packs included, and the partial sums it left."""
    visited, partials = ctypes.c_int64(), ctypes.c_int64()
    library().read_last_backward(ctypes.byref(visited), ctypes.byref(partials))
    return visited.value, partials.value
