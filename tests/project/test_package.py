"""Importing the package, and `python -m torch_postops`."""

import importlib.metadata
import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_postops as tp

PACKAGE = Path(tp.__file__).parent


def python(*arguments, cwd):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_self_check_reports_the_build_and_each_device(device):
    result = python("-m", "torch_postops", cwd=PACKAGE.parent)
    assert result.returncode == 0, result.stderr
    lines = (line.rpartition(": ") for line in result.stdout.splitlines())
    report = {label: value.strip() for label, _, value in lines}
    assert report["PyTorch running"].startswith(torch.__version__)
    assert report["PyTorch built against"].split(".")[:2] == torch.__version__.split(".")[:2]
    assert report["CPU instruction set"] == tp._C.instruction_set()
    assert "CUDA architectures:" in result.stdout
    assert report[f"Check on {device}"] == "ok"


@pytest.mark.kernel
def test_instruction_set_follows_pytorchs():
    """Otherwise ATEN_CPU_CAPABILITY would rerun the kernel tests on the same code."""
    ours = tp._C.instruction_set().upper().replace("-", "")
    capability = torch.backends.cpu.get_cpu_capability()
    assert ours == capability if capability.startswith("AVX") else not ours.startswith("AVX")


@pytest.fixture
def copied_package(tmp_path):
    """A copy of the package whose library is not a library."""
    copy = tmp_path / PACKAGE.name
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    (copy / Path(tp._C.__file__).name).write_bytes(b"damaged" * 100)
    return copy


def import_error(package):
    result = python("-c", "import torch_postops", cwd=package.parent)
    assert result.returncode == 1
    return result.stderr[result.stderr.rindex("ImportError: ") :]


@pytest.mark.slow
def test_library_that_fails_to_load_is_an_error_with_its_cause(copied_package):
    message = import_error(copied_package)
    assert "invalid ELF header" in message
    assert "--no-build-isolation" in message


@pytest.mark.slow
def test_library_built_for_another_pytorch_says_how_to_rebuild(copied_package):
    for record in copied_package.glob("_build.*.json"):
        record.write_text(json.dumps(json.loads(record.read_text()) | {"torch_version": "2.1.0"}))
    message = import_error(copied_package)
    assert "2.1.0" in message
    assert torch.__version__ in message
    assert "--no-build-isolation --no-deps --no-cache-dir --force-reinstall" in message


def test_the_version_is_the_distributions():
    assert tp.__version__ == importlib.metadata.version("torch-postops").partition("+")[0]


@pytest.mark.parametrize(
    ("folder", "pattern", "order"),
    [
        (
            "csrc",
            r'#include "(\w+)/(?!step_list|postops)',
            "compat base kernels recompute ops python",
        ),
        ("csrc/kernels", r'#include "kernels/(\w+)/', "common cpu cuda"),
        (
            "csrc/kernels/cpu",
            r'#include "kernels/cpu/(\w+)/',
            "chain norm product loss pooling attention",
        ),
        (
            "csrc/ops",
            r'#include "ops/(\w+)/',
            "chain dropout fused norm product loss rotary pooling attention",
        ),
        ("csrc/ops/chain", r'#include "ops/chain/(\w+)/', "passes plain autograd library"),
        (
            "torch_postops",
            r"from torch_postops\.(_\w+)",
            "_compat _extension _operators _functional _compiler",
        ),
        (
            "torch_postops/_compiler",
            r"from torch_postops\._compiler\.(\w+)",
            "options graph report tracing memory chains fusions emit accounting pipeline backend "
            "regions explain",
        ),
    ],
    ids=["csrc", "kernels", "cpu", "ops", "chain", "package", "backend"],
)
def test_includes_and_imports_point_one_way(folder, pattern, order):
    """Each folder or module may use those before it."""
    root, layers = Path(__file__).parents[2] / folder, order.split()
    for position, layer in enumerate(layers):
        paths = [*root.glob(f"{layer}/**/*.*"), *root.glob(f"{layer}.py")]
        assert paths, layer
        for path in paths:
            if path.suffix != ".pyc":
                used = set(re.findall(pattern, path.read_text()))
                assert used <= set(layers[: position + 1]), path


@pytest.mark.parametrize(
    ("module", "name"),
    [
        *(("_functional", name) for name in ("relu", "leaky_relu", "fused_postops")),
        *(("_producers", name) for name in ("linear", "conv2d")),
    ],
)
def test_a_function_that_the_first_release_pickled(module, name):
    """As in a module with `self.activation = tp.relu`."""
    assert pickle.loads(f"ctorch_postops.{module}\n{name}\n.".encode()) is getattr(tp, name)


def lines_that_match(pattern, folder, allowed):
    paths = (path for path in folder.rglob("*.py") if not allowed & {*path.parts})
    lines = ((path.name, line) for path in paths for line in path.read_text().splitlines())
    return [(name, line) for name, line in lines if re.search(pattern, line)]


def test_only_one_folder_uses_pytorchs_private_api():
    # `torch._check` is in PyTorch's manual, and the operators under `torch.ops` are ours.
    private = r"\btorch(?!\.ops\.torch_postops)(\.\w+)*(\.| import )_(?!_|check\b)"
    assert lines_that_match(private, PACKAGE, allowed={"_compat"}) == []


def test_only_the_table_and_the_fusions_compare_the_names_of_operators():
    comparison = r"\b(call|link)\.name( [=!]= | (not )?in |\.(starts|ends)with)"
    # A fusion gives the matcher its names.
    allowed = {"operators.py", "fusions", "chains", "matching.py"}
    assert lines_that_match(comparison, PACKAGE / "_compiler", allowed) == []
