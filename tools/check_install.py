"""Installs the last commit by each route, in a new environment, and uses it as a newcomer would."""

import argparse
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from email import message_from_bytes
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NOT_SHIPPED = (".ci/", ".github/", ".gitignore")

# Nothing here imports the package, so only its entry point can supply the backend.
COMPILED_CALL = """
import unittest
import torch

def tail(x, bias):
    return torch.relu(x + bias) * 2

x, bias = torch.randn(64, 64), torch.randn(64)
with unittest.TestCase().assertLogs("torch_postops", "INFO") as log:
    y = torch.compile(tail, backend="postops")(x, bias)
assert any("fused" in line for line in log.output), log.output
torch.testing.assert_close(y, tail(x, bias))
"""

TRAINING = """
import copy
import shutil
import torch
from torch import nn
import torch_postops as tp

assert not any(map(shutil.which, ["cc", "c++", "gcc", "g++", "clang", "nvcc", "ninja"]))
layer = nn.TransformerEncoderLayer(64, 4, 256, activation="gelu", batch_first=True)
eager, x = nn.TransformerEncoder(layer, 3), torch.randn(8, 64, 64)
ours = tp.compile(copy.deepcopy(eager))
curves = []
for model in (eager, ours):
    torch.manual_seed(0)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(nn.functional.mse_loss(model(x), x.flip(-1)))
        losses[-1].backward()
        optimizer.step()
    curves.append(torch.stack(losses))
torch.testing.assert_close(*curves, rtol=1e-4, atol=0)
assert losses[-1] < 0.9 * losses[0], losses
assert tp.explain(ours, x).recomputed
"""


class Environment:
    """A new virtual environment in `folder`."""

    def __init__(self, folder: Path, torch: str) -> None:
        venv.create(folder / "venv", with_pip=True, symlinks=True)
        self.folder = folder
        constraints = folder / "constraints.txt"
        constraints.write_text(f"torch=={torch}\n")
        # The Makefile's PYTHONPATH would let the checkout stand in for what was installed.
        self.variables = os.environ | {"PYTHONPATH": ""}
        self.variables |= dict.fromkeys(
            ["PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"], str(constraints)
        )

    def python(self, *arguments: str | Path) -> None:
        command = [str(part) for part in (self.folder / "venv/bin/python", *arguments)]
        if subprocess.run(command, cwd=self.folder, env=self.variables, check=False).returncode:
            sys.exit(f"Failed: {shlex.join(command)}")

    def pip(self, *arguments: str | Path) -> None:
        self.python("-m", "pip", "--quiet", *arguments)


def expect_same(what: str, actual: set[str], expected: set[str]) -> None:
    if actual != expected:
        sys.exit(f"{what}: missing {sorted(expected - actual)}, stray {sorted(actual - expected)}")


def tracked_files(clone: Path, folder: str = ".") -> set[str]:
    listing = subprocess.check_output(["git", "ls-files", folder], cwd=clone, text=True)
    return set(listing.splitlines())


def check_sdist(sdist: Path, clone: Path) -> None:
    with tarfile.open(sdist) as archive:
        files = {member.name.partition("/")[2] for member in archive if member.isfile()}
    expect_same(
        sdist.name,
        {name for name in files if ".egg-info/" not in name},
        {name for name in tracked_files(clone) if not name.startswith(NOT_SHIPPED)}
        | {"PKG-INFO", "setup.cfg"},
    )


def check_wheel(wheel: Path, clone: Path, torch: str) -> None:
    with zipfile.ZipFile(wheel) as archive:
        files = archive.namelist()
        (metadata,) = (name for name in files if name.endswith(".dist-info/METADATA"))
        requirements = message_from_bytes(archive.read(metadata)).get_all("Requires-Dist", [])
    built = {
        f"torch_postops/_C{EXTENSION_SUFFIXES[0]}",
        f"torch_postops/libtorch_postops{EXTENSION_SUFFIXES[0]}",
        f"torch_postops/_build.{sys.implementation.cache_tag}.json",
    }
    expect_same(
        wheel.name,
        {name for name in files if ".dist-info/" not in name and not name.endswith("/")},
        tracked_files(clone, "torch_postops") | built,
    )
    major, minor, *_ = torch.split(".")
    if f"+torch{major}.{minor}c" not in wheel.name or "manylinux" not in wheel.name:
        sys.exit(f"{wheel.name} does not name its PyTorch, or did not pass auditwheel")
    expect_same(
        f"The requirements of {wheel.name}",
        {line.replace(" ", "") for line in requirements if "extra ==" not in line},
        {f"torch=={major}.{minor}.*"},
    )


def install_wheel(environment: Environment, clone: Path, torch: str) -> None:
    """That of `make wheel`, with no compiler on the path."""
    subprocess.run(
        ["make", "wheel", f"TORCH={torch}", f"PYTHON={sys.executable}"], cwd=clone, check=True
    )
    (wheel,) = clone.glob("dist/*.whl")
    check_wheel(wheel, clone, torch)
    environment.variables["PATH"] = str(environment.folder / "venv/bin")
    environment.pip("install", wheel)
    environment.python("-c", TRAINING)


def install_sdist(environment: Environment, clone: Path, torch: str) -> None:
    """Beside a PyTorch that is there already."""
    environment.pip("install", "torch", "setuptools", "wheel", "ninja", "build")
    environment.python("-m", "build", "--quiet", "--sdist", "--no-isolation", clone)
    (sdist,) = clone.glob("dist/*.tar.gz")
    check_sdist(sdist, clone)
    environment.pip("install", "--no-build-isolation", sdist)


def install_from_git(environment: Environment, clone: Path, torch: str) -> None:
    """With build isolation, into an empty environment."""
    environment.pip("install", f"git+{clone.as_uri()}")


ROUTES = {"wheel": install_wheel, "sdist": install_sdist, "git": install_from_git}


def use(environment: Environment, clone: Path) -> None:
    readme = (clone / "README.md").read_text()
    blocks = (part.split("```")[0] for part in readme.split("```python")[1:])
    environment.python("-c", "".join(blocks))
    environment.python("-m", "torch_postops")
    environment.python("-c", COMPILED_CALL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", required=True, help="the PyTorch release, such as 2.13.0")
    parser.add_argument("--route", nargs="+", choices=ROUTES, default=list(ROUTES))
    args = parser.parse_args()
    for route in args.route:
        print(f"== {route}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            clone, environment = Path(folder, "clone"), Environment(Path(folder), args.torch)
            subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
            ROUTES[route](environment, clone, args.torch)
            use(environment, clone)
    print("Every route works")


if __name__ == "__main__":
    main()
