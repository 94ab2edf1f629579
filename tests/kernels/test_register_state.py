"""The kernels leave the wide registers cleared. Otherwise they slow down SSE code after them."""

import ctypes
import platform
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_postops as tp
from torch_postops import steps

PROBE = r"""
void clear(void) { __asm__ volatile("vzeroupper"); }
int is_dirty(void) {
  unsigned in_use, high;
  __asm__ volatile("xgetbv" : "=a"(in_use), "=d"(high) : "c"(1));
  return (in_use & 0x44) != 0; /* the upper parts of registers 0 to 15 */
}
"""

CHAIN = [steps.relu6()]
CALLS = {
    "chain": lambda x, w: tp.fused_postops(x, CHAIN),
    "dropout": lambda x, w: tp.fused_postops(x, [steps.dropout()]),
    "batch norm": lambda x, w: tp.batch_norm(x, None, None, training=True, post_ops=CHAIN),
    "layer norm": lambda x, w: tp.layer_norm(x, [16], post_ops=CHAIN),
    "depthwise": lambda x, w: tp.conv2d(x, w[:, :1], groups=16, post_ops=CHAIN),
    "pointwise": lambda x, w: tp.conv2d(x, w, post_ops=CHAIN),
}


@pytest.fixture(scope="module")
def registers(tmp_path_factory):
    is_x86_linux = (sys.platform, platform.machine()) == ("linux", "x86_64")
    if not is_x86_linux or "xgetbv1" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("the processor does not tell which registers are in use")
    path = tmp_path_factory.mktemp("probe") / "probe.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=PROBE.encode(), check=True
    )
    probe = ctypes.CDLL(str(path))
    probe.clear()
    if probe.is_dirty():
        pytest.skip("the processor reports cleared registers as in use")
    return probe


@pytest.mark.parametrize("name", CALLS)
def test_forward_and_backward(registers, name):
    x, weight = torch.randn(2, 16, 4, 16, requires_grad=True), torch.randn(16, 16, 1, 1)
    grad = torch.ones_like(x)
    for _ in range(2):  # The first call imports and loads other code.
        registers.clear()
        y = CALLS[name](x, weight)
        after_forward = registers.is_dirty()
        registers.clear()
        torch.autograd.grad(y, x, grad)
        after_backward = registers.is_dirty()
    assert (after_forward, after_backward) == (0, 0)
