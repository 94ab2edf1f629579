"""Corrects Dynamo's examples where they are known to have other strides than the real tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from torch_postops._backend.graph.calls import example, is_dense_example, read_call
from torch_postops._backend.graph.operators import operator_of
from torch_postops._platform import pytorch


def correct_examples(graph: Graph) -> None:
    """On the CPU, a group norm keeps channels-last. Its example, and so those after it, do not."""
    corrected: set[Node] = set()
    for node in graph.nodes:
        call, old = read_call(node), example(node)
        if call is None or not is_dense_example(old) or "out" in call.kwargs:
            continue
        if call.name == "group_norm" and _is_channels_last_on_cpu(example(call.first)):
            pytorch.set_example_value(node, _laid_out_as(example(call.first), old))
        elif not operator_of(call).is_elementwise or corrected.isdisjoint(node.all_input_nodes):
            continue
        elif call.inplace:
            pytorch.set_example_value(node, example(call.first))
        else:
            pytorch.set_example_value(node, _laid_out_as(_evaluate(node, old), old))
        corrected.add(node)


def _is_channels_last_on_cpu(tensor: Tensor) -> bool:
    formats = (torch.channels_last, torch.channels_last_3d)
    return (
        is_dense_example(tensor)
        and tensor.is_cpu
        and not pytorch.is_laid_out_as(tensor, memory_format=torch.contiguous_format)
        and any(pytorch.is_laid_out_as(tensor, memory_format=layout) for layout in formats)
    )


def _laid_out_as(layout: Tensor, old: Tensor) -> Tensor:
    return torch.empty_like(layout, dtype=old.dtype).requires_grad_(old.requires_grad)


def _evaluate(node: Node, old: Any) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), example)
    function: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
    with old.fake_mode, torch.no_grad():
        return function(*args, **kwargs)
