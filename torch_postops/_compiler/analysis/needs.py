"""Finds out what a node keeps for its backward.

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
from torch_postops._compiler.graph.calls import Call, example, is_dense_example, is_tensor
from torch_postops._compiler.match.chain_steps import ChainStep, tensor_operands, tensors_in
from torch_postops._extension import _C


class Saved(NamedTuple):
    inputs: frozenset[int]  # places among the node's `tensor_inputs`, kept as they are
    result: bool
    copies: frozenset[int]  # the places of those that seem to be kept as contiguous copies


class ChainSaves(NamedTuple):
    tensors: int  # as a set of the chain's tensors
    snapshots: list[int]  # the steps whose entering value is kept


def tensor_inputs(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if is_tensor(source)]


def saved_by_chain(chain: Sequence[ChainStep], input_is_trained: bool, large: int) -> ChainSaves:
    """`large` has a bit for each operand that is a good part of the input's size."""
    operands = tensor_operands(tuple(chain))
    wanted = input_is_trained | sum(
        any(tensor.requires_grad for tensor in tensors_in(operand)) << bit
        for bit, operand in enumerate(operands, 1)
    )
    codes = [code for step in chain for code in step.codes]
    return ChainSaves(*_C.plan_saves(codes, [0.0, 1.0] * len(chain), len(operands), wanted, large))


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
        self._known: dict[object, Saved | None] = {}

    @functools.cached_property
    def _mode(self) -> Any:
        return pytorch.FakeTensorMode()

    def saved_by(self, node: Node, call: Call, casts: Mapping[Node, torch.dtype]) -> Saved | None:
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
    ) -> Saved | None:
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
            is_method = node.op == "call_method"
            function: Any = getattr(Tensor, str(node.target)) if is_method else node.target
            results = [
                x for x in pytorch.tree_leaves(function(*args, **kwargs)) if torch.is_tensor(x)
            ]
            saved = pytorch.saved_tensors_behind(results)
        if is_tensor(node) and results[0].dtype != example(node).dtype:
            return None  # Autocast makes copies that it keeps instead.
        storages = {tensor.untyped_storage() for tensor in saved}
        kept = {i for i, tensor in enumerate(tensors) if tensor.untyped_storage() in storages}
        sizes = {tensor.numel() for tensor in saved}
        copies = {i for i, t in enumerate(tensors) if t.numel() in sizes and not t.is_contiguous()}
        keeps_result = any(result.untyped_storage() in storages for result in results)
        return Saved(
            frozenset(kept - {0} if call.inplace else kept), keeps_result, frozenset(copies - kept)
        )


def _layout_of(tensor: Tensor, dtype: torch.dtype | None) -> _Layout:
    shape, strides = (tuple(map(pytorch.size_hint, x)) for x in (tensor.shape, tensor.stride()))
    if dtype is not None and None not in (*shape, *strides):
        strides = torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()  # type: ignore[arg-type]
    return _Layout(shape, strides, dtype or tensor.dtype, tensor.device, tensor.requires_grad)
