"""Decides whether the CUDA kernels are built, with which toolkit and for which GPUs."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils import cpp_extension

# One for each binary-compatible family, from Turing on.
DEFAULT_ARCHITECTURES = ("7.5", "8.0", "9.0", "10.0", "12.0")
# The kernels take their arguments as __grid_constant__, which needs Volta.
OLDEST_ARCHITECTURE = "7.0"


@dataclass(frozen=True)
class Toolkit:
    home: Path
    major: int
    architectures: str  # In the syntax of TORCH_CUDA_ARCH_LIST.


@dataclass(frozen=True)
class NoCuda:
    reason: str
    remedy: str = f"point CUDA_HOME at a CUDA {torch.version.cuda} toolkit"


def configure_cuda() -> Toolkit | NoCuda:
    """Applies FORCE_CUDA, and points `cpp_extension` at the toolkit if there is a usable one."""
    force = os.environ.get("FORCE_CUDA", "")
    if force not in ("", "0", "1"):
        sys.exit(f"torch_postops: FORCE_CUDA must be 0 or 1, got {force!r}")
    if force == "0":
        return NoCuda("FORCE_CUDA=0 was set")

    if not force and os.environ.get("POSTOPS_NATIVE") == "1" and not torch.cuda.is_available():
        return NoCuda("no GPU was visible to a build for this machine")

    cuda = find_toolkit()
    if isinstance(cuda, Toolkit):
        cpp_extension.CUDA_HOME = str(cuda.home)
        if ";" in cuda.architectures and not os.environ.get("TORCH_CUDA_ARCH_LIST"):
            print(
                f"torch_postops: building for the CUDA architectures {cuda.architectures}, which "
                "takes minutes each. Set TORCH_CUDA_ARCH_LIST=9.0, say, for one, or FORCE_CUDA=0 "
                "for none.",
                file=sys.stderr,
            )
        os.environ["TORCH_CUDA_ARCH_LIST"] = cuda.architectures
    elif force == "1":
        sys.exit(f"torch_postops: FORCE_CUDA=1 is set, but {cuda.reason}")
    elif torch.version.cuda:
        print(
            f"torch_postops: building the CPU kernels only, because {cuda.reason}.\n"
            "CUDA tensors will run unfused, in plain PyTorch. For the CUDA kernels, "
            f"{cuda.remedy} and build again.",
            file=sys.stderr,
        )
    return cuda


def find_toolkit() -> Toolkit | NoCuda:
    if not torch.version.cuda:
        return NoCuda(f"PyTorch {torch.__version__} is not a CUDA build")

    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    from_pypi = f"{sysconfig.get_path('platlib')}/nvidia/cu{torch.version.cuda.split('.')[0]}/bin"
    usual = [*os.get_exec_path(), "/usr/local/cuda/bin", from_pypi]
    folders = f"{home}/bin" if home else os.pathsep.join(usual)
    nvcc = shutil.which("nvcc", path=folders)
    if nvcc is None:
        return NoCuda(f"there is no nvcc in {folders if home else 'PATH or /usr/local/cuda/bin'}")

    # Preprocessing an empty file shows that the headers and the host compiler are usable. The
    # trace gives the real root, which PyTorch gets wrong when nvcc is a wrapper script.
    host_compiler = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
    command = [nvcc, *host_compiler, "--verbose", "-E", "-x", "cu", os.devnull]
    probe = subprocess.run(command, capture_output=True, text=True, check=False)
    here = re.search(r"^#\$ _HERE_=(.+)$", probe.stderr, re.MULTILINE)
    major = re.search(r"__CUDACC_VER_MAJOR__=(\d+)", probe.stderr)
    if probe.returncode != 0 or here is None or major is None:
        errors = [line for line in probe.stderr.splitlines() if not line.startswith("#")]
        return NoCuda(f"{nvcc} does not work: {' '.join(errors) or 'it gave no message'}")
    if major[1] != torch.version.cuda.split(".")[0]:
        return NoCuda(f"{nvcc} is from CUDA {major[1]} and PyTorch needs CUDA {torch.version.cuda}")
    architectures = choose_architectures(nvcc)
    if isinstance(architectures, NoCuda):
        return architectures
    return Toolkit(Path(here[1]).resolve().parent, int(major[1]), architectures)


def choose_architectures(nvcc: str) -> str | NoCuda:
    """TORCH_CUDA_ARCH_LIST, else the visible GPUs, else the defaults that `nvcc` knows."""
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    if requested not in ("", "native"):
        return requested

    listing = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
    known = {f"{major}.{minor}" for major, minor in re.findall(r"compute_(\d+)(\d)", listing)}
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    visible = {"{}.{}".format(*torch.cuda.get_device_capability(gpu)) for gpu in gpus}
    oldest = max(OLDEST_ARCHITECTURE, min(known, key=float), key=float)
    usable = {gpu for gpu in visible if float(gpu) >= float(oldest)}
    if visible and not usable:
        return NoCuda(
            f"the newest visible GPU has compute capability {max(visible, key=float)}, and with "
            f"this nvcc the kernels need {oldest}",
            remedy="name a newer GPU in TORCH_CUDA_ARCH_LIST",
        )
    if too_old := sorted(visible - usable, key=float):
        print(
            f"torch_postops: the CUDA kernels need compute capability {oldest}, and will not run "
            f"on the visible GPUs that have {' or '.join(too_old)}.",
            file=sys.stderr,
        )
    chosen = usable if usable and usable <= known else known.intersection(DEFAULT_ARCHITECTURES)
    # PTX lets the driver compile for later GPUs.
    return ";".join(sorted(chosen, key=float)) + "+PTX"
