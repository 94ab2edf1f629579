"""Asks about a node's example: the fake tensor that Dynamo saw in its place."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import (
    has_free_unbacked_symbols,
    statically_known_true,
    sym_eq,
)

from torch_postops._compat import pytorch
from torch_postops._extension import _C

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
HALVES = (torch.float16, torch.bfloat16)
NO_KERNELS = "there are no kernels for"


def example(value: object) -> Any:
    """What Dynamo saw in a node's place: a fake tensor, or a symbolic number. Constants stay."""
    return pytorch.example_value(value) if isinstance(value, Node) else value


def is_tensor(value: object) -> bool:
    return isinstance(example(value), Tensor)


def is_dense_example(tensor: object) -> bool:
    """Whether this example is a dense tensor. Inside `torch.func`, it is a wrapper instead."""
    return (
        type(tensor) is pytorch.FakeTensor
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def on_gpu(tensor: Tensor) -> bool:
    """Decisions ask this, so that a simulated GPU gets them too. Its tensors are the CPU's."""
    return not tensor.is_cpu or _C.on_gpu(tensor.device)


def tensors_of(value: Any) -> list[Tensor]:
    """The dense tensors among some nodes' examples."""
    return [
        tensor
        for tensor in pytorch.tree_leaves(map_arg(value, example))
        if is_dense_example(tensor)
    ]


def storages_of(value: Any) -> list[UntypedStorage]:
    """Those of some nodes' examples. Real tensors may share memory where these do not."""
    return [tensor.untyped_storage() for tensor in tensors_of(value)]


def allocator_of(node: Node) -> Node:
    """The node that this one is a view of, or else itself. It serves to estimate memory only."""
    while node.all_input_nodes and storages_of(node) == storages_of(node.all_input_nodes[0]):
        node = node.all_input_nodes[0]
    return node


def same_sizes(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """For every size that this graph will serve, without adding a guard."""
    return len(these) == len(those) and statically_known_true(sym_eq(tuple(these), tuple(those)))


def is_contiguous(tensor: Tensor) -> bool:
    """For every size that this graph will serve."""
    return bool(pytorch.is_laid_out_as(tensor, memory_format=torch.contiguous_format))


def is_channels_last(tensor: Tensor) -> bool:
    """For every size, and not also contiguous."""
    formats = (torch.channels_last, torch.channels_last_3d)
    return (
        is_dense_example(tensor)
        and not is_contiguous(tensor)
        and any(pytorch.is_laid_out_as(tensor, memory_format=layout) for layout in formats)
    )


def needs_grad(value: Any) -> bool:
    """Whether the example of any of these nodes does."""
    return any(tensor.requires_grad for tensor in tensors_of(value))


def kernels_take(tensor: Tensor, dtypes: Collection[torch.dtype] = FLOATS) -> bool:
    return (
        is_dense_example(tensor)
        and tensor.dtype in dtypes
        and not has_free_unbacked_symbols(tensor)
    )


def why_not_device(tensor: Tensor) -> str | None:
    has_kernels = tensor.is_cpu or (tensor.is_cuda and _C.has_cuda_kernels())
    return None if has_kernels else f"{NO_KERNELS} {tensor.device.type} tensors"
