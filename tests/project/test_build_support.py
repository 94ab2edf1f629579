"""Which GPUs the build compiles for, with a stand-in for nvcc and for the GPUs."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from build_support.cuda import NoCuda, configure_cuda

ARCHITECTURES = {12: (50, 61, 70, 75, 80, 86, 90), 13: (75, 80, 86, 90, 100, 120)}
NVCC = """#!/bin/sh
echo '#$ _HERE_={folder}' >&2
echo '#$ gcc -D__CUDACC_VER_MAJOR__={major}' >&2
echo {listing}
"""


@pytest.fixture
def configure(monkeypatch, tmp_path):
    def configure(major, gpus, **variables):
        nvcc = tmp_path / "bin/nvcc"
        nvcc.parent.mkdir()
        listing = " ".join(f"compute_{number}" for number in ARCHITECTURES[major])
        nvcc.write_text(NVCC.format(folder=nvcc.parent, major=major, listing=listing))
        nvcc.chmod(0o755)
        defaults = {"CUDA_HOME": str(tmp_path), "FORCE_CUDA": "", "TORCH_CUDA_ARCH_LIST": ""}
        for name, value in (defaults | {"POSTOPS_NATIVE": ""} | variables).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(cpp_extension, "CUDA_HOME", None)
        monkeypatch.setattr(torch.version, "cuda", f"{major}.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_capability", gpus.__getitem__)
        return configure_cuda()

    return configure


@pytest.mark.parametrize(
    ("major", "gpus", "expected"),
    [
        (12, [(7, 0)], "7.0+PTX"),
        (13, [(12, 0), (8, 6)], "8.6;12.0+PTX"),
        (13, [], "7.5;8.0;9.0;10.0;12.0+PTX"),
        (12, [(12, 0)], "7.5;8.0;9.0+PTX"),
    ],
)
def test_architectures_follow_the_visible_gpus(configure, major, gpus, expected):
    assert configure(major, gpus).architectures == expected
    assert os.environ["TORCH_CUDA_ARCH_LIST"] == expected


@pytest.mark.parametrize(("major", "gpu", "oldest"), [(12, (6, 1), "7.0"), (13, (7, 0), "7.5")])
def test_old_gpu_gets_cpu_kernels_and_the_reason(configure, capsys, major, gpu, oldest):
    cuda = configure(major, [gpu])
    assert isinstance(cuda, NoCuda)
    assert "compute capability {}.{}".format(*gpu) in cuda.reason
    assert f"need {oldest}" in cuda.reason
    message = capsys.readouterr().err
    assert f"CPU kernels only, because {cuda.reason}" in message
    assert "TORCH_CUDA_ARCH_LIST" in message


def test_old_gpu_is_an_error_when_cuda_is_forced(configure):
    with pytest.raises(SystemExit, match=r"FORCE_CUDA=1 is set, but .* capability 6\.1"):
        configure(12, [(6, 1)], FORCE_CUDA="1")


def test_old_gpu_beside_a_new_one_is_left_out(configure, capsys):
    assert configure(12, [(6, 1), (8, 6)]).architectures == "8.6+PTX"
    assert "will not run on the visible GPUs that have 6.1" in capsys.readouterr().err


def test_requested_architectures_ignore_an_old_gpu(configure):
    assert configure(12, [(6, 1)], TORCH_CUDA_ARCH_LIST="9.0").architectures == "9.0"


def test_a_build_for_this_machine_leaves_cuda_out_without_a_gpu(configure):
    assert "no GPU" in configure(13, [], POSTOPS_NATIVE="1").reason


def test_a_build_for_several_architectures_says_how_to_choose(configure, capsys):
    configure(13, [])
    assert "Set TORCH_CUDA_ARCH_LIST" in capsys.readouterr().err


def test_windows_is_refused_before_anything_else(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="does not build on Windows"):
        runpy.run_path(str(Path(__file__).parents[2] / "setup.py"))
