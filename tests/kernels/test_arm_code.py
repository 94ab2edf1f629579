"""What the cross compiler made of the kernels. `make test-arm` runs this."""

import re
import subprocess

import pytest
from support import emulated_arm

from torch_postops import _C

pytestmark = pytest.mark.kernel


@pytest.fixture(scope="module")
def functions(pytestconfig):
    if not pytestconfig.getoption("arm"):
        pytest.skip("it needs --arm")
    command = ["aarch64-linux-gnu-objdump", "-dC", emulated_arm.BUILD / "kernels.o"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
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


@pytest.mark.usefixtures("functions")
def test_the_emulated_kernels_are_the_ones_that_run():
    assert _C.instruction_set() == "NEON, emulated"
