"""Installs the last commit by each route, in a new environment, and uses it as a newcomer would."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from email import message_from_bytes
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ("sdist", "wheel", "git")
NOT_SHIPPED = {".ci/run", ".gitignore"}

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


class Environment:
    """A new virtual environment in `folder`. Unless builds are isolated, it has PyTorch."""

    def __init__(self, folder: Path, torch: str, *, isolated: bool) -> None:
        venv.create(folder / "venv", with_pip=True, symlinks=True)
        self.folder = folder
        constraints = folder / "constraints.txt"
        constraints.write_text(f"torch=={torch}\n")
        # The Makefile's PYTHONPATH would let the checkout stand in for what was installed.
        self.variables = os.environ | {"PYTHONPATH": "", "PIP_CONSTRAINT": str(constraints)}
        if isolated:
            # From 26.2 on, pip keeps PIP_CONSTRAINT out of isolated builds.
            self.variables["PIP_BUILD_CONSTRAINT"] = str(constraints)
        else:
            self.pip("install", "torch", "setuptools", "wheel", "ninja")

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


def build_sdist(clone: Path, torch: str) -> Path:
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(Path(folder), torch, isolated=False)
        environment.pip("install", "build")
        environment.python("-m", "build", "--quiet", "--sdist", "--no-isolation", clone)
    (sdist,) = clone.glob("dist/*.tar.gz")
    return sdist


def check_sdist(sdist: Path, clone: Path) -> None:
    with tarfile.open(sdist) as archive:
        files = {member.name.partition("/")[2] for member in archive if member.isfile()}
    expect_same(
        sdist.name,
        {name for name in files if ".egg-info/" not in name},
        (tracked_files(clone) - NOT_SHIPPED) | {"PKG-INFO", "setup.cfg"},
    )


def check_wheel(wheel: Path, clone: Path, torch: str) -> None:
    with zipfile.ZipFile(wheel) as archive:
        files = archive.namelist()
        (metadata,) = (name for name in files if name.endswith(".dist-info/METADATA"))
        requirements = message_from_bytes(archive.read(metadata)).get_all("Requires-Dist", [])
    built = {
        f"torch_postops/_C{EXTENSION_SUFFIXES[0]}",
        f"torch_postops/_build.{sys.implementation.cache_tag}.json",
    }
    expect_same(
        wheel.name,
        {name for name in files if ".dist-info/" not in name},
        tracked_files(clone, "torch_postops") | built,
    )
    major, minor, *_ = torch.split(".")
    expect_same(
        f"The requirements of {wheel.name}",
        {line.replace(" ", "") for line in requirements if "extra ==" not in line},
        {f"torch=={major}.{minor}.*"},
    )


def check_route(source: str, clone: Path, sdist: Path, torch: str, *, isolated: bool) -> None:
    flags = [] if isolated else ["--no-build-isolation"]
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(Path(folder), torch, isolated=isolated)
        # pip caches a wheel under its sdist's path, and would hand it to the next route.
        target = f"git+{clone.as_uri()}" if source == "git" else shutil.copy(sdist, folder)
        if source == "wheel":
            environment.pip("wheel", "--no-deps", *flags, target)
            (wheel,) = Path(folder).glob("*.whl")
            check_wheel(wheel, clone, torch)
            target = str(wheel)
        environment.pip("install", *flags, target)

        readme = (clone / "README.md").read_text()
        blocks = (part.split("```")[0] for part in readme.split("```python")[1:])
        environment.python("-c", "".join(blocks))
        environment.python("-m", "torch_postops")
        environment.python("-c", COMPILED_CALL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", required=True, help="the PyTorch release, such as 2.13.0")
    torch = parser.parse_args().torch

    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder)
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        sdist = build_sdist(clone, torch)
        check_sdist(sdist, clone)
        for source, isolated in product(SOURCES, (False, True)):
            print(f"== {source}, {'with' if isolated else 'without'} build isolation", flush=True)
            check_route(source, clone, sdist, torch, isolated=isolated)
    print("Every route works")


if __name__ == "__main__":
    main()
