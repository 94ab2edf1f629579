"""`python -m torch_postops`: says what was built, then checks one chain on each device."""

import sys

import torch
from torch import Tensor

from torch_postops import fused_postops, steps
from torch_postops._extension import _C, BUILD
from torch_postops._extension.build_record import describe_torch


def _print_build() -> None:
    print(f"PyTorch built against: {describe_torch(BUILD.torch_version, BUILD.torch_cuda_version)}")
    print(f"PyTorch running:       {describe_torch(torch.__version__, torch.version.cuda)}")
    print(f"CPU instruction set:   {_C.instruction_set()}")
    print(f"CUDA architectures:    {BUILD.cuda_architectures or f'none, as {BUILD.why_no_cuda}'}")


def _check_chain(device: str) -> None:
    """Compares a residual tail and its gradients with plain PyTorch's."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    x, skip, upstream = (random(2, 5, 7, 9) for _ in range(3))
    bias = random(5)
    leaves = [tensor.requires_grad_() for tensor in (x, bias, skip)]
    actual = fused_postops(x, [steps.add(bias, dim=1), steps.leaky_relu(0.2), steps.add(skip)])
    expected = torch.nn.functional.leaky_relu(x + bias[:, None, None], 0.2) + skip
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, leaves, upstream),
        torch.autograd.grad(expected, leaves, upstream),
    )


def _main() -> int:
    _print_build()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    status = 0
    for device in ["cpu", *(f"cuda:{index}" for index in range(gpus))]:
        try:
            _check_chain(device)
        except (AssertionError, RuntimeError) as error:
            outcome, status = f"FAILED: {error}", 1
        else:
            outcome = "ok" if device == "cpu" or _C.has_cuda_kernels() else "ok, in plain PyTorch"
        print(f"{f'Check on {device}:':<23}{outcome}")
    if gpus == 0 and _C.has_cuda_kernels():
        print("Check on cuda:         skipped, as no GPU is visible")
    return status


if __name__ == "__main__":
    sys.exit(_main())
