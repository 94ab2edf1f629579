"""Corrects Dynamo's examples where they are known to have other strides than the real tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from torch_postops._compat import pytorch
from torch_postops._compiler.graph.calls import function_of, read_call
from torch_postops._compiler.graph.examples import (
    example,
    is_channels_last,
    is_dense_example,
    on_gpu,
)
from torch_postops._compiler.graph.operators import operator_of


def correct_examples(graph: Graph) -> None:
    """On the CPU, a group norm keeps channels-last. Its example, and so those after it, may not.

    On a GPU, PyTorch's own does not either. Ours may, where no later result can tell.
    """
    corrected: set[Node] = set()
    for node in graph.nodes:
        call, old = read_call(node), example(node)
        if call is None or not is_dense_example(old) or "out" in call.kwargs:
            continue
        if operator_of(call).keeps_channels_last and is_channels_last(input := example(call.first)):
            is_kept = not on_gpu(input) or _layout_is_unseen(node)
            pytorch.set_example_value(
                node, _laid_out_as(input if is_kept else input.contiguous(), old)
            )
        elif not operator_of(call).is_elementwise or corrected.isdisjoint(node.all_input_nodes):
            continue
        elif call.inplace:
            pytorch.set_example_value(node, example(call.first))
        else:
            pytorch.set_example_value(node, _laid_out_as(_evaluate(node, old), old))
        corrected.add(node)


def _layout_is_unseen(node: Node) -> bool:
    """Whether it goes only to convolutions whose weights make their results channels-last."""
    waiting, seen = [node], {node}
    while waiting:
        for user in (value := waiting.pop()).users.keys() - seen:
            call = read_call(user)
            if call is None or "out" in call.kwargs:
                return False
            operator = operator_of(call)
            if operator.follows_weight_layout and call.first is value:
                weight = example(call.argument(1, "weight"))
                if not (is_channels_last(example(user)) and pytorch.suggests_channels_last(weight)):
                    return False
            elif operator.is_elementwise and not operator.may_draw(call):  # A mask follows layout.
                waiting.append(user)
                seen.add(user)
            elif operator.reads_values:
                return False
    return True


def _laid_out_as(layout: Tensor, old: Tensor) -> Tensor:
    return torch.empty_like(layout, dtype=old.dtype).requires_grad_(old.requires_grad)


def _evaluate(node: Node, old: Any) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), example)
    with pytorch.fake_mode_of(old), torch.no_grad():
        return function_of(node)(*args, **kwargs)
