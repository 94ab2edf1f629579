"""Corrects Dynamo's examples where they are known to have other strides than the real tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from torch_postops._compat import pytorch
from torch_postops._compiler.graph.calls import Call, example, is_dense_example, on_gpu, read_call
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
        if call.name == "group_norm" and _is_channels_last(input := example(call.first)):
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


def _is_channels_last(tensor: Tensor) -> bool:
    formats = (torch.channels_last, torch.channels_last_3d)
    return (
        is_dense_example(tensor)
        and not pytorch.is_laid_out_as(tensor, memory_format=torch.contiguous_format)
        and any(pytorch.is_laid_out_as(tensor, memory_format=layout) for layout in formats)
    )


def _layout_is_unseen(node: Node) -> bool:
    """Whether it goes only to convolutions whose weights make their results channels-last."""
    waiting, seen = [node], {node}
    while waiting:
        for user in (value := waiting.pop()).users.keys() - seen:
            call = read_call(user)
            if call is None or "out" in call.kwargs:
                return False
            if call.name in ("conv2d", "conv3d") and call.first is value:
                weight = example(call.argument(1, "weight"))
                if not (
                    _is_channels_last(example(user)) and pytorch.suggests_channels_last(weight)
                ):
                    return False
            elif operator_of(call).is_elementwise and not _draws(call):
                waiting.append(user)
                seen.add(user)
            elif call.name not in ("size", "numel"):
                return False
    return True


def _draws(call: Call) -> bool:
    """A dropout's mask follows the layout."""
    is_off = call.argument(1, "p") == 0 or call.argument(2, "training") is False
    return operator_of(call).may_draw and not (call.name == "dropout" and is_off)


def _laid_out_as(layout: Tensor, old: Tensor) -> Tensor:
    return torch.empty_like(layout, dtype=old.dtype).requires_grad_(old.requires_grad)


def _evaluate(node: Node, old: Any) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), example)
    function: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
    with old.fake_mode, torch.no_grad():
        return function(*args, **kwargs)
