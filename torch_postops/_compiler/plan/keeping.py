"""What each node of a graph would keep for backward, once its chains have been rewritten."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from torch_postops._compiler.analysis.needs import Prober, saved_by_chain, tensor_inputs
from torch_postops._compiler.analysis.values import Value, find_values, is_small, typical_bytes
from torch_postops._compiler.graph.calls import Call, example, is_tensor, read_call, tensors_of
from torch_postops._compiler.graph.operators import Keeps, Operator, operator_of
from torch_postops._compiler.match.chain_steps import tensor_operands
from torch_postops._compiler.plan.fusion import Fused, Fusion
from torch_postops._compiler.plan.lowering import SharedCasts
from torch_postops._compiler.plan.rotations import RotationCall


class Copy(NamedTuple):
    """One that an operator makes of its argument, and keeps."""

    reader: Node  # the first, if several share it
    argument: Node
    dtype: torch.dtype
    is_contiguous: bool


class Keeping:
    def __init__(self, graph: Graph, shared_casts: SharedCasts) -> None:
        self._shared_casts = shared_casts
        heads = {n: n.target.fusion.head for n in graph.nodes if isinstance(n.target, Fused)}
        written = {n: [h.running_mean, h.running_var] if h else [] for n, h in heads.items()}
        written |= {n: [] for n in graph.nodes if isinstance(n.target, RotationCall)}
        self.values = find_values(graph, written)
        self.needed: set[Value] = set()
        self.kept_by_its_maker: set[Value] = set()
        self.kept_by_chain: dict[Node, int] = {}  # as a set of the chain's tensors
        self.savers: dict[Node, list[Value]] = defaultdict(list)  # what PyTorch's nodes may keep
        self.copies: dict[Copy, None] = {}  # in order
        # Their backward reads no value of their first argument.
        self.shape_readers: list[Node] = []
        self._prober = Prober()
        alive = _leading_to_outputs(graph)
        for node in graph.nodes:
            if node not in alive or not any(tensor.requires_grad for tensor in tensors_of(node)):
                continue
            if isinstance(node.target, Fused):
                self._add_chain(node, node.target.fusion)
            elif call := read_call(node):
                self._add_operator(node, call)

    def _add_chain(self, node: Node, fusion: Fusion) -> None:
        operands = tensor_operands(fusion.steps)
        large = sum(
            (isinstance(x, Node) and typical_bytes(x, 8) > typical_bytes(node, 1)) << bit
            for bit, x in enumerate(operands)
        )
        head = [fusion.source, fusion.head.weight, fusion.head.bias] if fusion.head else []
        head_is_trained = any(tensor.requires_grad for tensor in tensors_of(head))
        is_trained = head_is_trained or example(fusion.source).requires_grad
        kept, snapshots = saved_by_chain(fusion.steps, is_trained, large)
        # A normalisation keeps its own input, and computes the chain's from that.
        kept = self.kept_by_chain[node] = kept & ~1 | head_is_trained if fusion.head else kept
        for bit, tensor in enumerate([fusion.source, *operands]):
            if kept >> bit & 1 and isinstance(tensor, Node) and tensor in self.values:
                self.needed.add(self.values[tensor])
        if fusion.steps and len(fusion.steps) in snapshots:
            self._add_result(node)

    def _add_result(self, node: Node) -> None:
        if value := self.values.get(node):
            self.needed.add(value)
            self.kept_by_its_maker.add(value)

    def _add_operator(self, node: Node, call: Call) -> None:
        operator, inputs = operator_of(call), tensor_inputs(node)
        is_view = node in self.values and self.values[node].node is not node
        if is_view or operator.keeps is Keeps.NOTHING or not all(x in self.values for x in inputs):
            return
        if reads_only_shape := _reads_only_shape(node, call):
            self.shape_readers.append(node)
        casts = _casts_of(node, operator, inputs) if operator.lowers or operator.widens else {}
        if (saved := self._prober.saved_by(node, call, casts)) is None:
            self.savers[node] = [self.values[source] for source in inputs]
            return
        if saved.result:
            self._add_result(node)
        for place, source in enumerate(inputs):
            is_contiguous = place in saved.copies and call.name in ("linear", "matmul")
            if reads_only_shape and source is call.first:
                continue
            if is_contiguous or (source in casts and place in saved.inputs):
                dtype = casts.get(source, example(source).dtype)
                shared = self._shared_casts.get((node, source))
                copy = Copy(shared.readers[0] if shared else node, source, dtype, is_contiguous)
                if not is_small(source, dtype.itemsize):
                    self.copies[copy] = None
            elif place in saved.inputs:
                self.needed.add(value := self.values[source])
                self.savers[node].append(value)


def _leading_to_outputs(graph: Graph) -> set[Node]:
    """The autograd node of any other is freed as soon as it is made."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        call = read_call(node)
        has_effects = not isinstance(node.target, Fused) and (call is None or call.written)
        if has_effects or not found.isdisjoint(node.users):
            found.add(node)
    return found


def _casts_of(node: Node, operator: Operator, inputs: list[Node]) -> dict[Node, torch.dtype]:
    """Autocast's, and that of attention's boolean mask."""
    dtype = example(node).dtype
    is_widened = operator.widens and dtype.itemsize > example(inputs[0]).itemsize
    is_lowered = operator.lowers and dtype.itemsize == 2
    cast = [torch.float32, torch.float16, torch.bfloat16] if is_lowered or is_widened else []
    return {x: dtype for x in inputs if example(x).dtype in {*cast, torch.bool} - {dtype}}


def _reads_only_shape(node: Node, call: Call) -> bool:
    keeps = operator_of(call).keeps
    if not (is_tensor(call.first) and is_tensor(node)) or is_small(call.first):
        return False
    if keeps is Keeps.INPUT_FOR_WEIGHT:
        weight, padding = example(call.argument(1, "weight")), call.argument(4, "padding")
        is_as_given = weight.dim() == example(call.first).dim() and not isinstance(padding, str)
        return is_as_given and not weight.requires_grad
    return keeps is Keeps.SHAPE
