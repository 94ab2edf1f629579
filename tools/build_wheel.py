"""Builds a wheel for the PyTorch of this environment, to run on other machines too.

It has every instruction set, and with a CUDA build of PyTorch the kernels for every family of GPUs.
PyTorch's libraries stay out of it. The machine's glibc is the oldest that it is sure to run on.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build" / "wheel"
# `import torch` has loaded these.
PYTORCHS_LIBRARIES = ("libtorch*", "libc10*", "libcudart*")


def local_version() -> str:
    """As in 0.3.0+torch2.14cu130."""
    major, minor, *_ = torch.__version__.split(".")
    variant = f"cu{torch.version.cuda.replace('.', '')}" if torch.version.cuda else "cpu"
    return f"+torch{major}.{minor}{variant}"


def run(*arguments: str | Path) -> None:
    environment = os.environ | {
        "POSTOPS_NATIVE": "0",
        "FORCE_CUDA": "1" if torch.version.cuda else "0",
        "PYTHONWARNINGS": "ignore:setup.py install is deprecated",  # bdist_wheel calls it.
        "CUDA_VISIBLE_DEVICES": "",  # Or it would build for this machine's GPUs alone.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
    }
    if code := subprocess.call([sys.executable, *arguments], cwd=ROOT, env=environment):
        sys.exit(code)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, dist = Path(name), ROOT / "dist"
        # Only the compiled objects are used again, so no stale file gets into the wheel.
        run(
            *("setup.py", "--quiet"),
            *("egg_info", "--egg-base", folder, f"--tag-build={local_version()}"),
            *("build", "--build-base", BUILD, "--build-lib", folder / "lib"),
            *("bdist_wheel", "--skip-build", "--dist-dir", folder),
        )
        (wheel,) = folder.glob("*.whl")
        dist.mkdir(exist_ok=True)
        if sys.platform == "linux":
            excluded = (f"--exclude={library}" for library in PYTORCHS_LIBRARIES)
            run("-m", "auditwheel", "repair", *excluded, "--wheel-dir", dist, wheel)
        else:
            print(shutil.copy(wheel, dist))


if __name__ == "__main__":
    main()
