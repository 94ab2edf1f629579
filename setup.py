"""Describes the compiled libraries. The rest of the metadata is in pyproject.toml."""

import os
import platform
import sys
from glob import glob
from pathlib import Path

if sys.platform == "win32":
    sys.exit(
        "torch_postops does not build on Windows: its kernels need the vector types of GCC or "
        "Clang. Use it under WSL."
    )

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

# Build front ends run this file without its folder on the path.
sys.path.insert(0, str(Path(__file__).parent))

from build_support.command import build_command
from build_support.cuda import NoCuda, Toolkit, configure_cuda

CXX_FLAGS = [
    "-O3",
    "-g0",
    "-Wall",
    "-Wextra",
    "-Wno-psabi",
    # Implicit fused multiply-adds would let a vector loop and its remainder round differently.
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
    # PyTorch's headers then declare only the operators that they use, which saves much parsing.
    "-DAT_PER_OPERATOR_HEADERS",
    "-fopenmp-simd",
]
NVCC_FLAGS = ["-O3", "--fmad=false"]
# For `make sanitize`. The first finding ends the process.
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
# Python's own flags have -fwrapv, under which signed overflow is not reported.
SANITIZED_CXX_FLAGS = [*SANITIZERS, "-fno-wrapv", "-O1", "-g1", "-D_GLIBCXX_ASSERTIONS"]


def capability(name: str) -> list[str]:
    """The macros by which `at::vec` picks its implementation."""
    return [f"-DCPU_CAPABILITY={name}", f"-DCPU_CAPABILITY_{name}"]


BASELINE_KERNELS = {"csrc/kernels/cpu/kernels_baseline.cpp": capability("DEFAULT")}
X86_KERNELS = {
    "csrc/kernels/cpu/kernels_avx2.cpp": ["-mavx2", "-mfma", "-mf16c", *capability("AVX2")],
    "csrc/kernels/cpu/kernels_avx512.cpp": [
        *("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma", "-mf16c"),
        *capability("AVX512"),
    ],
}


def x86_kernels() -> dict[str, list[str]]:
    """With POSTOPS_NATIVE=1, only those that this machine can run."""
    if platform.machine() != "x86_64":
        return {}
    runnable = {"AVX512": 2, "AVX2": 1}.get(torch.backends.cpu.get_cpu_capability(), 0)
    count = runnable if os.environ.get("POSTOPS_NATIVE") == "1" else None
    return dict(list(X86_KERNELS.items())[:count])


CHOICE_OF_KERNELS = {"csrc/kernels/cpu/choice.cpp": [f"-DPOSTOPS_WIDER_SETS={len(x86_kernels())}"]}
KERNEL_FLAGS = CHOICE_OF_KERNELS | BASELINE_KERNELS | x86_kernels()


def extension(cuda: Toolkit | NoCuda) -> Extension:
    with_cuda = isinstance(cuda, Toolkit)
    sources = {*glob("csrc/**/*.cpp", recursive=True), *glob("csrc/**/*.cu", recursive=True)}
    if not with_cuda:
        sources -= {*glob("csrc/kernels/cuda/*")}

    cxx_flags = list(CXX_FLAGS)
    for folder in cpp_extension.include_paths("cuda" if with_cuda else "cpu"):
        cxx_flags += ["-isystem", folder]
    if os.environ.get("POSTOPS_WERROR") == "1":
        cxx_flags.append("-Werror")
    sanitized = os.environ.get("POSTOPS_SANITIZE") == "1"
    if sanitized:
        cxx_flags += SANITIZED_CXX_FLAGS

    make = cpp_extension.CUDAExtension if with_cuda else cpp_extension.CppExtension
    result = make(
        "torch_postops._C",
        sorted((sources - X86_KERNELS.keys()) | KERNEL_FLAGS.keys()),
        include_dirs=[os.path.abspath("csrc"), os.path.abspath("torch_postops/include")],
        depends=sorted(glob("csrc/**/*.*h", recursive=True)),
        define_macros=[("POSTOPS_WITH_CUDA", None)] if with_cuda else [],
        extra_compile_args={"cxx": cxx_flags, "nvcc": NVCC_FLAGS},
        extra_link_args=list(SANITIZERS) if sanitized else [],
    )
    if with_cuda:
        # NVIDIA's toolkit on PyPI has no unversioned libcudart.so.
        result.libraries[result.libraries.index("cudart")] = f":libcudart.so.{cuda.major}"
    return result


cuda = configure_cuda()
torch_minor_version = ".".join(torch.__version__.split(".")[:2])
setup(
    # PyTorch's C++ ABI holds within a minor version only.
    install_requires=[f"torch=={torch_minor_version}.*"],
    ext_modules=[extension(cuda)],
    cmdclass={"build_ext": build_command(KERNEL_FLAGS, cuda)},
)
