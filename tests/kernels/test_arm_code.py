"""What GCC made of the kernels for Arm."""

import platform
import re
import shutil
import subprocess

import pytest

import torch_postops as tp

OBJDUMP = "aarch64-linux-gnu-objdump"

pytestmark = pytest.mark.skipif(
    platform.machine() != "aarch64" or not shutil.which(OBJDUMP), reason="needs a build for Arm"
)


@pytest.fixture(scope="module")
def functions():
    listing = subprocess.check_output([OBJDUMP, "-dC", tp.get_library()], text=True)
    return dict(re.findall(r"(?m)^\w+ <(.*)>:\n((?:.+\n)+)", listing))


@pytest.mark.parametrize(
    ("function", "instruction"),
    [
        (r"perform<float, .*Evaluate<postops::Gelu,", r"fmla\tv\d+\.4s"),
        (r"perform<double, .*Evaluate<postops::Add,", r"fmla\tv\d+\.2d"),
        (r"NormLines<float>::normalise", r"fmla\tv\d+\.4s"),
        (r"multiply_sliver", r"fmla\tv\d+\.4s"),
        (r"::filter\(.*::Stencil::", r"fmla\tv\d+\.4s"),
        (r"::correlate\(.*::Stencil::", r"fmla\tv\d+\.4s"),
        (r"::(filter|correlate)_sliding<", r"fmla\tv\d+\.4s"),
        (r"send_tiles<float, .*read_float16", r"fcvtl\tv\d+\.4s"),
        (r"perform<float, .*Store<.*read_float16", r"fcvtn2\tv\d+\.8h"),
        (r"perform<float, .*Evaluate<postops::Round,", r"frintn\tv\d+\.4s|frinti\tv\d+\.4s"),
    ],
)
def test_whole_vectors(functions, function, instruction):
    found = [code for name, code in functions.items() if re.search(function, name)]
    assert found
    assert all(re.search(instruction, code) for code in found)
