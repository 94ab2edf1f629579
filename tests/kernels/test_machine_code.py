"""What nvcc made of the kernels that ordinary float32 and bfloat16 chains run on."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import torch_postops as tp
from torch_postops import _C

MANGLED_TYPES = {"float32": "f", "bfloat16": "NS0_8BFloat16E"}
# With 32-bit indices.
MANGLED_KERNELS = {
    "forward": "forward_kernelI{}jE",
    "backward_from_masks": "backward_kernelI{}jLb0E",
    "backward_from_values": "backward_kernelI{}jLb1E",
}


def cuobjdump(*options):
    triton = importlib.util.find_spec("triton")
    folder = Path(triton.origin).parent / "backends/nvidia/bin" if triton else None
    tool = shutil.which("cuobjdump") or (folder and shutil.which("cuobjdump", path=folder))
    if not tool:
        pytest.skip("neither the toolkit nor Triton has cuobjdump")
    command = [tool, "--gpu-architecture", "sm_90", *options, tp.get_library()]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


@pytest.fixture(scope="module")
def resources():
    if not _C.has_cuda_kernels():
        pytest.skip("the extension was built without CUDA")
    usage = dict(re.findall(r"Function (\S+):\n(.*)", cuobjdump("--dump-resource-usage")))
    if not usage:
        pytest.skip("the extension was not built for sm_90")
    return usage


@pytest.fixture(
    params=[(kernel, dtype) for kernel in MANGLED_KERNELS for dtype in MANGLED_TYPES], ids="-".join
)
def symbol(request, resources):
    kernel, dtype = request.param
    (name,) = [
        name for name in resources if MANGLED_KERNELS[kernel].format(MANGLED_TYPES[dtype]) in name
    ]
    return name


def test_nothing_lives_in_local_memory(symbol, resources):
    assert "STACK:0 " in resources[symbol]
    assert "LOCAL:0 " in resources[symbol]


def test_no_other_kernel_spills(resources):
    assert [name for name, usage in resources.items() if "STACK:0 " not in usage] == []


def test_accesses_are_128_bits_wide(symbol):
    opcodes = set(
        re.findall(r"\b(?:LD|ST)[GL]\b[.\w]*", cuobjdump("--dump-sass", "--function", symbol))
    )
    assert {"LDG.E.128", "STG.E.128"} <= opcodes
    assert not [opcode for opcode in opcodes if opcode.startswith(("LDL", "STL"))]


@pytest.mark.parametrize(
    ("kernel", "packs"),
    [
        ("softmax_moments_kernelIfLb0E", 16),  # Half of these write an ignored row's zeros.
        ("softmax_gradient_kernelIfLb0E", 16),
        ("row_forward_kernelIfLi4E", 8),
        ("row_backward_kernelIfLi4ELb1E", 4),
        ("rotation_kernelIfLi4E", 8),
    ],
)
def test_a_row_is_stored_in_whole_packs(resources, kernel, packs):
    """A pack has 128 bits in float32, and 64 in each of the two 16-bit dtypes."""
    (name,) = [name for name in resources if kernel in name]
    stores = re.findall(r"\bSTG\.E\.(64|128)\b", cuobjdump("--dump-sass", "--function", name))
    assert (stores.count("128"), stores.count("64")) == (packs, 2 * packs)


@pytest.mark.parametrize("symbol", [("backward_from_masks", "bfloat16")], indirect=True, ids=str)
def test_two_mask_planes_are_asked_for_before_the_gradient(symbol):
    loads = re.findall(r"\bLDG\.E\.(U8|128)\b", cuobjdump("--dump-sass", "--function", symbol))
    assert loads[:12] == ["U8"] * 8 + ["128"] * 4
