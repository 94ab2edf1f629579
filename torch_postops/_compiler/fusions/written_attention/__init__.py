"""Attention that a program writes out, as one operator that never holds the scores.

Matches: a product of queries and keys, steps with numbers, masks, a softmax, a dropout and a
         product with the values, in that order (pattern.py).
Saves:   the inputs and the result, one mask that stands for all, and with dropout a bit for each
         weight. It declines a call where that would be more than the nodes save.
Calls:   our kernel on the CPU (on_cpu.py), and PyTorch's function on a GPU (on_gpu.py).
"""

from torch_postops._compiler.fusions.base import Search
from torch_postops._compiler.fusions.written_attention.on_cpu import CpuAttention
from torch_postops._compiler.fusions.written_attention.on_gpu import GpuAttention
from torch_postops._compiler.fusions.written_attention.pattern import match_before
from torch_postops._compiler.graph.examples import example, on_gpu


def find(search: Search) -> None:
    if not search.options.products:
        return
    for node, call in search.calls_named("matmul", "bmm", "einsum"):
        found = match_before(node, call, search.effects)
        if isinstance(found, str):
            search.leave(node, "attention", found)
        elif found is not None:
            kind = GpuAttention if on_gpu(example(node)) else CpuAttention
            if objection := kind.why_not(found):
                search.leave(node, "attention", objection)
                continue
            search.propose(fusion := kind(found, search.effects))
            if search.fusions.get(node) is fusion and (objection := fusion.why_never()):
                search.withdraw(fusion, objection)
