"""Counts the kernels that a GPU would launch, and the bytes that those would move.

Our own kernels are counted as they run on the simulated grid. ATen's are modelled:

- An operator that has a kernel of its own is one launch, which reads each of its tensors once and
  writes each result once. A view, an allocation or an operator made of others is nothing itself.
- The normalisations take several launches, and read their input twice. `_KERNELS` has those, as
  ATen's CUDA sources have them. cuDNN's batch norm may take fewer.
- A matrix product, a convolution and attention are a launch for each result, and their bytes are
  left out. A convolution's bias is a kernel of its own, forward and backward.
- No cache is modelled, so a tensor that is read twice counts twice.
"""

import collections
import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from simulated_cuda.library import library
from simulated_cuda.operators import COMPOSITES

Values = Sequence[Any]  # as trace.cpp describes them
Cost = tuple[int, int]  # launches and bytes


@dataclass
class Counts:
    by_kernel: dict[str, list[int]] = field(
        default_factory=lambda: collections.defaultdict(lambda: [0, 0])
    )
    synchronisations: int = 0  # of the host with the GPU

    @property
    def launches(self) -> int:
        return sum(launches for launches, _ in self.by_kernel.values())

    @property
    def bytes(self) -> int:
        return sum(moved for _, moved in self.by_kernel.values())

    def add(self, name: str, launches: int, moved: int) -> None:
        if launches:
            self.by_kernel[name][0] += launches
            self.by_kernel[name][1] += moved


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """Use it inside `gpu()`. The counts are filled when the block ends."""
    counts = Counts()
    library().start_trace()
    try:
        yield counts
    finally:
        trace = library().end_trace()
    running: list[tuple[str, Values]] = []
    for event, name, values in map(json.loads, trace.splitlines()):
        if event == "ours":
            counts.add(f"ours: {name}", *values)
        elif event == "start":
            running.append((name, values))
        else:
            _, inputs = running.pop()
            if _is_kernel(name) and not any(_is_kernel(outer) for outer, _ in running):
                counts.synchronisations += name in _SYNCHRONISING
                counts.add(name, *_cost(name.removeprefix("aten::"), inputs, values))


def _bytes(*values: Any) -> int:
    return sum(
        _bytes(*value) if isinstance(value, list) else value["elements"] * value["itemsize"]
        for value in values
        if value
    )


def _product(inputs: Values, outputs: Values) -> Cost:
    return 1, 0


def _convolution(inputs: Values, outputs: Values) -> Cost:
    return (2, 2 * _bytes(outputs[0])) if inputs[2] else (1, 0)


def _convolution_backward(inputs: Values, outputs: Values) -> Cost:
    return sum(map(bool, outputs)), _bytes(inputs[0]) if outputs[2] else 0


def _norm(launches: int, reads: int) -> Callable[[Values, Values], Cost]:
    return lambda inputs, outputs: (launches, reads * _bytes(inputs[0]) + _bytes(outputs[0]))


def _norm_backward(launches: int) -> Callable[[Values, Values], Cost]:
    return lambda inputs, outputs: (launches, 2 * _bytes(*inputs[:2]) + _bytes(outputs[0]))


def _row_norm_backward(inputs: Values, outputs: Values) -> Cost:
    """One kernel gives the input's gradient, and another the parameters'."""
    launches = bool(outputs[0]) + any(outputs[1:])
    return launches, launches * _bytes(*inputs[:2]) + _bytes(outputs[0])


def _batch_norm(inputs: Values, outputs: Values) -> Cost:
    measures = bool(_bytes(outputs[1]))
    return _norm(3, 2)(inputs, outputs) if measures else _norm(1, 1)(inputs, outputs)


def _writes_only(inputs: Values, outputs: Values) -> Cost:
    return 1, _bytes(inputs[0])


def _gathers(inputs: Values, outputs: Values) -> Cost:
    return 1, 2 * _bytes(*outputs)


_KERNELS: dict[str, Callable[[Values, Values], Cost]] = {
    **dict.fromkeys(("mm", "bmm", "addmm", "addmm_", "baddbmm"), _product),
    "_scaled_dot_product_flash_attention_for_cpu": _product,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _product,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _norm_backward(2),
    "native_group_norm": _norm(3, 2),
    "native_group_norm_backward": _norm_backward(5),
    # A row is still in the cache when it is read again.
    "native_layer_norm": _norm(1, 1),
    "_fused_rms_norm": _norm(1, 1),
    "native_layer_norm_backward": _row_norm_backward,
    "_fused_rms_norm_backward": _row_norm_backward,
    "copy_": lambda inputs, outputs: (1, _bytes(*inputs[:2])),
    "_foreach_copy_": lambda inputs, outputs: (1, _bytes(*inputs[:2])),
    "native_dropout_backward": lambda inputs, outputs: (1, _bytes(*inputs, *outputs)),
    "scatter_": lambda inputs, outputs: (1, 2 * _bytes(inputs[2])),
    **dict.fromkeys(("fill_", "zero_", "bernoulli_"), _writes_only),
    **dict.fromkeys(("gather", "take", "index_select"), _gathers),
}

_SYNCHRONISING = ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal")

# These have kernels for each device, and launch none.
_ON_THE_HOST = (
    *("empty", "empty_strided", "as_strided", "view", "_reshape_alias", "unfold", "resize_"),
    *("set_", "_local_scalar_dense", "_fused_sdp_choice", "scalar_tensor"),
)


@functools.cache
def _is_kernel(name: str) -> bool:
    namespace, _, bare = name.partition("::")
    if namespace != "aten" or bare in COMPOSITES:
        return False
    if bare in _KERNELS or bare in _ON_THE_HOST:
        return True
    packet = getattr(torch.ops.aten, bare)
    overloads = (getattr(packet, overload).name() for overload in packet.overloads())
    known = filter(torch._C._dispatch_has_kernel, overloads)
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU") for name in known)


def _cost(name: str, inputs: Values, outputs: Values) -> Cost:
    if name in _ON_THE_HOST:
        return 0, 0
    if name in _KERNELS:
        return _KERNELS[name](inputs, outputs)
    return 1, _bytes(*inputs, *outputs)
