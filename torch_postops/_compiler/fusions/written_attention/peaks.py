"""Compares the memory of our CPU kernel with that of the nodes, for the sizes of one call.

Each figure is the least that eager needs, less the most that the kernel does. An input that only
attention reads may be a temporary, which eager frees as soon as it can.
"""

import math
from collections.abc import Sequence

import torch

from torch_postops._compiler.fusions.written_attention.call import Arguments
from torch_postops._compiler.fusions.written_attention.pattern import Mask, Pattern
from torch_postops._compiler.graph.calls import is_graph_input
from torch_postops._compiler.graph.effects import Effects
from torch_postops._compiler.graph.examples import allocator_of, example


class Peaks:
    def __init__(self, pattern: Pattern, effects: Effects) -> None:
        self._pattern, self._dtype = pattern, example(pattern.nodes[-1]).dtype
        self._masks = [x for x in pattern.operations if isinstance(x, Mask)]
        inputs = [x.node for x in (pattern.query, pattern.key, pattern.value)]
        sources = query, key, value = [*map(allocator_of, inputs)]
        others = [value], [value], [query, key]
        # Whether eager may free each input before those that the other product reads.
        self._may_be_freed = [
            not is_graph_input(node) and node not in nodes
            for node, nodes in zip(sources, others, strict=True)
        ]
        # Whether its memory is freed if the kernel keeps a copy in its place.
        self._is_replaceable = [
            effects.is_private(node, pattern.nodes) and effects.forgets_result(source)
            for node, source in zip(inputs, sources, strict=True)
        ]
        self._makes_values_late = pattern.makes_values_late

    def spare_in_inference(self, arguments: Arguments) -> int:
        count, itemsize = arguments.score_count, self._dtype.itemsize
        inputs, result = arguments[:3], self._result_bytes(arguments)
        ours = result + sum(
            math.prod(x.shape) * itemsize
            for x in inputs
            if x.may_be_copied or x.view.dtype != self._dtype
        )
        if self._pattern.result_dims != self._pattern.memory_order:
            ours += result
        if not (len(self._masks) == 1 and self._masks[0].kind != "hide"):
            ours += self._mask_bytes(arguments) * min(len(self._masks), 2)
        freed = sum(
            x.view.nbytes * it for x, it in zip(inputs[:2], self._may_be_freed[:2], strict=True)
        )
        softmax, _, product = self._pattern.itemsizes
        late = inputs[2].view.nbytes * self._makes_values_late
        until_softmax = max(count * itemsize, count * (itemsize + softmax) - freed) - late
        return max(until_softmax, count * product + result - freed) - ours

    def spare_in_training(self, arguments: Arguments, exposed: Sequence[bool]) -> int:
        """For what is kept, or for backward's peak if that leaves less.

        The `exposed` inputs must be copied. Until that is known it is empty, and this is the most.
        """
        count, itemsize = arguments.score_count, self._dtype.itemsize
        softmax, dropout, product = self._pattern.itemsizes
        inputs, result = arguments[:3], self._result_bytes(arguments)
        query, key, value = (x.view.requires_grad for x in inputs)
        trains_mask = any(x.view.requires_grad for x in arguments.masks)
        trains_scores = query or key or trains_mask
        eagers = (softmax + dropout * bool(arguments.rate)) * trains_scores
        if value and (arguments.rate or product != softmax or not trains_scores):
            eagers += product
        rows, mask_bytes = math.prod(arguments.query.shape[:-1]), self._mask_bytes(arguments)
        ours = mask_bytes + result + rows * 2 * torch.float32.itemsize
        ours += count // 8 * bool(arguments.rate)
        if trains_mask:
            # The mask's gradient has a float32 row for each query, and is then cast or summed.
            shape = _merged_shape(arguments)
            gradient = math.prod(shape) // shape[-2] * arguments.query.shape[-2]
            ours += max(0, gradient * torch.float32.itemsize + mask_bytes - count * softmax)
        largest_storage = 0
        for place, (x, is_kept) in enumerate(zip(inputs, (key, query, trains_scores), strict=True)):
            is_copied = x.view.stride(-1) != 1 and not self._is_replaceable[place]
            is_copied |= bool(exposed) and exposed[place]
            in_eager = x.view.numel() if is_kept and not is_copied else 0
            ours += (math.prod(x.shape) - in_eager) * itemsize
            if exposed and not exposed[place]:
                largest_storage = max(largest_storage, x.view.untyped_storage().nbytes())
        # A product may copy a slice, where the kernel holds on to all that it was cut from.
        ours += max(0, largest_storage - sum(x.view.nbytes for x in inputs))

        # The kernel makes all gradients at once. Eager first makes that of the weights, then frees
        # the values and the result's gradient, and then makes that of the scores.
        gradients = sum(math.prod(x.shape) * itemsize for x in inputs[:2] if x.view.requires_grad)
        freed = result + inputs[2].view.nbytes * self._may_be_freed[2]
        of_scores = max(count * product, 2 * count * softmax - freed)
        return count * eagers - ours - max(0, gradients - of_scores)

    def _result_bytes(self, arguments: Arguments) -> int:
        rows = math.prod(arguments.query.shape[:-1])
        return rows * arguments.value.shape[-1] * int(self._dtype.itemsize)

    def _mask_bytes(self, arguments: Arguments) -> int:
        itemsizes = (x.dtype.itemsize if x.kind == "add" else 1 for x in self._masks)
        return math.prod(_merged_shape(arguments)) * max(itemsizes, default=0)


def _merged_shape(arguments: Arguments) -> list[int]:
    """That of the one mask that stands for all."""
    shapes = [x.shape[:-1] for x in arguments.masks]
    return [*map(max, zip(*shapes, strict=True)), arguments.key.shape[-2]]
