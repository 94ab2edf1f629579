"""InfiniOps' `Relu`: it writes to `out`, with any strides and any overlap, and has no gradient."""

from collections.abc import Callable
from numbers import Integral

import torch
from torch import Tensor

from torch_postops._functional import chains
from torch_postops._operators.encoding import describe

__all__ = ["Relu", "relu"]

_OnStream = Callable[[Tensor, Tensor, int], Tensor]


class Relu:
    """Checks and records the shapes, strides, dtype and device of `input` and `out`.

    It computes nothing and keeps neither tensor. Call it on any two that match the record.
    """

    def __init__(self, input: Tensor, out: Tensor) -> None:
        self._records = _record("input", input), _record("out", out)
        if out.device != input.device:
            raise ValueError(
                f"Relu: out must be on the input's device, {input.device}, got {out.device}"
            )
        # The operator's own checks, on tensors that have no memory to write.
        chains.relu(_on_meta(input), out=_on_meta(out))

    def __call__(self, input: Tensor, out: Tensor) -> Tensor:
        """Writes `max(input, 0)` to `out`, and returns `out`."""
        _check_match("input", input, self._records[0])
        _check_match("out", out, self._records[1])
        return chains.relu(input, out=out)

    @staticmethod
    def active_implementation_indices(device: str | torch.device) -> list[int]:
        """The values that `relu` takes as `implementation_index`. Every device has only 0."""
        if not isinstance(device, (str, torch.device)):
            raise TypeError(
                f"Relu: device must be a string or a torch.device, got {describe(device)}"
            )
        return [0]


def relu(input: Tensor, out: Tensor, *, stream: int = 0, implementation_index: int = 0) -> Tensor:
    """`Relu(input, out)(input, out)`.

    `stream` is a raw CUDA stream of the tensors' device, such as `torch.cuda.Stream().cuda_stream`,
    or 0 for PyTorch's current one. The only `implementation_index` is 0.
    """
    # Tensors match their own record, so only the operator's checks remain. It would take None.
    _check_dense("relu", "out", out)
    _check_integer("implementation_index", implementation_index)
    _check_integer("stream", stream)
    if implementation_index != 0:
        raise ValueError(f"relu: implementation_index must be 0, got {implementation_index}")
    if stream == 0:
        return chains.relu(input, out=out)
    if not 0 < stream < 1 << 63:
        raise ValueError(f"relu: stream must be 0 or the address of a CUDA stream, got {stream}")
    if not out.is_cuda:
        raise ValueError(f"relu: stream must be 0 for tensors on {out.device}, got {stream}")
    # A compiled graph may not keep the stream. A decorator would import Dynamo with the package.
    disable: Callable[[_OnStream], _OnStream] = torch.compiler.disable
    return disable(_relu_on_stream)(input, out, int(stream))


def _relu_on_stream(input: Tensor, out: Tensor, stream: int) -> Tensor:
    with torch.cuda.stream(torch.cuda.get_stream_from_external(stream, out.device)):
        return chains.relu(input, out=out)


def _check_integer(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)):
        raise TypeError(f"relu: {name} must be an int, got {describe(value)}")


def _check_dense(op: str, role: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {role} must be a tensor, got {describe(tensor)}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(
            f"{op}: {role} must be a dense tensor, got a sparse, nested or quantized one"
        )


def _record(role: str, tensor: Tensor) -> dict[str, object]:
    _check_dense("Relu", role, tensor)
    return {
        "dtype": tensor.dtype,
        "device": tensor.device,
        "shape": tuple(tensor.shape),
        "strides": tensor.stride(),
    }


def _check_match(role: str, tensor: Tensor, record: dict[str, object]) -> None:
    for field, found in _record(role, tensor).items():
        if found != record[field]:
            error = TypeError if field == "dtype" else ValueError
            raise error(
                f"Relu: {role} must have the recorded {field}, {record[field]}, got {found}"
            )


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
