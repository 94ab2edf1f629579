"""Finds out what one of PyTorch's operators saves for its backward.

PyTorch's choice depends on layouts and on which tensors need a gradient. So its operator runs on
fake tensors, once for each kind of call, and its autograd nodes tell. A wrong answer costs memory
or time, and never changes a result.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from torch_postops._compat import pytorch
from torch_postops._compiler.graph.calls import Call, function_of
from torch_postops._compiler.graph.examples import example, is_dense_example, is_tensor


class Probed(NamedTuple):
    inputs: frozenset[int]  # the places, among `tensor_inputs`, of those that are saved as they are
    result: bool
    copies: frozenset[int]  # the places of those that seem to be saved as contiguous copies


def tensor_inputs(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if is_tensor(source)]


class _Layout(NamedTuple):
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class _Place(NamedTuple):
    place: int


class Prober:
    def __init__(self) -> None:
        self._known: dict[object, Probed | None] = {}

    @functools.cached_property
    def _mode(self) -> Any:
        return pytorch.FakeTensorMode()

    def saved_by(self, node: Node, call: Call, casts: Mapping[Node, torch.dtype]) -> Probed | None:
        """None where that cannot be found out. Some inputs are first cast, as `casts` says."""
        inputs = tensor_inputs(node)
        if not all(is_dense_example(example(source)) for source in inputs):
            return None
        layouts = tuple(_layout_of(example(source), casts.get(source)) for source in inputs)
        args, kwargs = map_arg(
            (node.args, node.kwargs),
            lambda x: _Place(inputs.index(x)) if x in inputs else pytorch.hints_in(example(x)),
        )
        key = node.target, layouts, repr((args, kwargs))
        if key not in self._known:
            try:
                self._known[key] = self._probe(node, call, layouts, (args, kwargs))
            except Exception:  # Some operators cannot run without values.
                self._known[key] = None
        return self._known[key]

    def _probe(
        self, node: Node, call: Call, layouts: Sequence[_Layout], arguments: Any
    ) -> Probed | None:
        with pytorch.recording_unseen(), self._mode:
            tensors = [
                torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=grad)  # type: ignore[arg-type]
                for shape, strides, dtype, device, grad in layouts
            ]
            if call.inplace:  # A leaf cannot be written.
                tensors[0] = tensors[0].clone()
            args, kwargs = pytorch.tree_map_only(
                _Place, lambda x: tensors[x.place], arguments, is_leaf=lambda x: type(x) is _Place
            )
            outputs = pytorch.tree_leaves(function_of(node)(*args, **kwargs))
            results = [output for output in outputs if torch.is_tensor(output)]
            saved = pytorch.saved_tensors_behind(results)
        if is_tensor(node) and results[0].dtype != example(node).dtype:
            return None  # Autocast makes copies that it keeps instead.
        storages = {tensor.untyped_storage() for tensor in saved}
        kept = {i for i, tensor in enumerate(tensors) if tensor.untyped_storage() in storages}
        sizes = {tensor.numel() for tensor in saved}
        copies = {i for i, t in enumerate(tensors) if t.numel() in sizes and not t.is_contiguous()}
        keeps_result = any(result.untyped_storage() in storages for result in results)
        return Probed(
            frozenset(kept - {0} if call.inplace else kept), keeps_result, frozenset(copies - kept)
        )


def _layout_of(tensor: Tensor, dtype: torch.dtype | None) -> _Layout:
    shape, strides = (tuple(map(pytorch.size_hint, x)) for x in (tensor.shape, tensor.stride()))
    if dtype is not None and None not in (*shape, *strides):
        strides = torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()  # type: ignore[arg-type]
    return _Layout(shape, strides, dtype or tensor.dtype, tensor.device, tensor.requires_grad)
