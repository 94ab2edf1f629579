"""The processor's measured limits, which no product can pass. It needs a C compiler."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch

from benchmarks.timing import Call

_WIDTHS = {"AVX512": 64, "AVX2": 32}
_SUMS = 12
_MULTIPLY_ADDS = """
typedef float Vector __attribute__((vector_size(BYTES)));
float multiply_add(long rounds, int threads) {
  float total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    Vector sums[SUMS], small = (Vector){0} + 1.f / rounds;
    for (int i = 0; i < SUMS; ++i) sums[i] = small * (float)i;
    for (long round = 0; round < rounds; ++round)
      for (int i = 0; i < SUMS; ++i) sums[i] = sums[i] * small + small;
    for (int i = 0; i < SUMS; ++i) total += sums[i][0] * sums[i][BYTES / 4 - 1];
  }
  return total;
}
"""


def _vector_bytes() -> int:
    return _WIDTHS.get(torch.backends.cpu.get_cpu_capability(), 16)


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "limits.so"
        flags = ["-O2", "-funroll-loops", "-fpeel-loops", "-march=native", "-fopenmp", "-fPIC"]
        flags += [f"-DBYTES={_vector_bytes()}", f"-DSUMS={_SUMS}", "-shared", "-xc", "-"]
        subprocess.run(["cc", *flags, "-o", path], input=_MULTIPLY_ADDS, text=True, check=True)
        return ctypes.CDLL(str(path))


def arithmetic(multiply_adds: int) -> Call:
    """Does that many in float32, in registers alone, on PyTorch's threads."""
    threads = torch.get_num_threads()
    rounds = max(1, multiply_adds // (threads * _SUMS * _vector_bytes() // 4))
    return functools.partial(_library().multiply_add, ctypes.c_long(rounds), threads)


def memory(total_bytes: int) -> Call:
    """Moves that many, as a copy of half of them does."""
    source = torch.ones(total_bytes // 8)
    return functools.partial(torch.empty_like(source).copy_, source)
