"""Programs that link libtorch and our core library, and no Python."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torch_postops as tp

pytestmark = [pytest.mark.slow, pytest.mark.spawns]

EXAMPLE = Path(__file__).parents[2] / "examples" / "libtorch"


def build(source, folder):
    shutil.copy(source, folder)
    shutil.copy(EXAMPLE / "Makefile", folder)
    command = ["make", source.stem, f"PYTHON={sys.executable}", "CXXFLAGS=-Wall -Wextra -Werror"]
    environment = os.environ | {"PYTHONPATH": str(Path(tp.__file__).parents[1]), "MAKEFLAGS": ""}
    subprocess.run(command, cwd=folder, env=environment, check=True)
    return folder / source.stem


def lines_of(*command):
    return subprocess.check_output(command, text=True).splitlines()


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build(EXAMPLE / "train.cpp", tmp_path_factory.mktemp("example"))


def test_the_example_trains_without_python(program):
    losses = [float(line.split()[1]) for line in lines_of(program)]
    assert losses[-1] < losses[0] / 4
    if sys.platform == "linux":
        libraries = [Path(line.split()[0]).name for line in lines_of("ldd", program)]
        assert Path(tp.get_library()).name in libraries
        assert not [name for name in libraries if name.startswith(("libpython", "libtorch_py"))]


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch 2.16 has removed it")
def test_the_example_runs_a_trace(program, tmp_path):
    def tail(x):
        y = tp.fused_postops(tp.leaky_relu(x, 0.2), [tp.steps.mul(x), tp.steps.sub(1)])
        return tp.relu(y)

    traced = torch.jit.trace(tail, torch.randn(3, 16))
    assert str(traced.graph).count("torch_postops::") == 3
    traced.save(str(tmp_path / "tail.pt"))
    total = float(lines_of(program, tmp_path / "tail.pt")[-1].split()[1])
    torch.manual_seed(0)
    x = torch.randn(256, 16).double()
    assert total == pytest.approx((F.leaky_relu(x, 0.2) * x - 1).relu().sum().item(), rel=1e-5)


def test_the_headers_steps(tmp_path):
    row, column = torch.arange(1.0, 4).double(), torch.arange(1.0, 3).double()[:, None]
    oracles = {
        "tp::relu": F.relu,
        "tp::leaky_relu": F.leaky_relu,
        "leaky_relu(0.2)": lambda v: F.leaky_relu(v, 0.2),
        "gelu_tanh()": lambda v: F.gelu(v, approximate="tanh"),
        "clamp(-1, 2)": lambda v: v.clamp(-1, 2),
        "clamp_min(1)": lambda v: v.clamp(min=1),
        "clamp_max(1)": lambda v: v.clamp(max=1),
        "swish(2)": lambda v: v * (2 * v).sigmoid(),
        "add(row)": lambda v: v + row,
        "add(column, 0, 3)": lambda v: v + 3 * column,
        "sub(2)": lambda v: v - 2,
        "sub_reverse(row)": lambda v: row - v,
        "mul(0.5)": lambda v: v / 2,
        "div(row)": lambda v: v / row,
        "div_reverse(row)": lambda v: row / v,
        "minimum(row)": lambda v: v.minimum(row),
        "maximum(column, 0)": lambda v: v.maximum(column),
        "prelu(row)": lambda v: F.prelu(v, row),
    }
    rows = lines_of(build(Path(__file__).with_name("steps.cpp"), tmp_path))
    found = {name: rest for name, *rest in (line.split(";") for line in rows)}
    assert "must broadcast" in found.pop("add(column)")[0]
    assert "undefined tensor" in found.pop("add(at::Tensor())")[0]
    assert found.keys() > oracles.keys()
    for name, numbers in found.items():
        x = torch.linspace(-4, 7, 6, dtype=torch.float64).view(2, 3).requires_grad_()
        y = (oracles.get(name) or getattr(F, name[:-2], None) or getattr(torch, name[:-2]))(x)
        expected = torch.cat([y, *torch.autograd.grad(y.sum(), x)]).flatten().tolist()
        assert list(map(float, numbers)) == pytest.approx(expected, rel=1e-7), name
