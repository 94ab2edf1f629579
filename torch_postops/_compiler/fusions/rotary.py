"""Rotary position embeddings on a GPU, in two launches for eager's 13 (csrc/ops/rotary).

Matches: `x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin`.
Saves:   `cos` and `sin`, which must need no gradient.
Calls:   `_C.rotate`.
"""

import torch
from torch import Tensor
from torch.fx import Node

from torch_postops._compiler.fusions.base import FunctionCall, Search
from torch_postops._compiler.graph.autocast import dtype_of_readers, is_read_once
from torch_postops._compiler.graph.examples import (
    example,
    is_tensor,
    kernels_take,
    needs_grad,
    on_gpu,
    same_sizes,
)
from torch_postops._compiler.graph.matching import Matcher, is_last_dim
from torch_postops._compiler.memory.saves import Saves
from torch_postops._extension import _C


def find(search: Search) -> None:
    effects = search.effects
    for node, _ in search.calls_named("add"):
        if not (is_tensor(node) and on_gpu(example(node))):
            continue
        for is_sin_first in (False, True):
            matcher = Matcher(effects.calls)
            tensors = _match(matcher, node, is_sin_first)
            if tensors and _kernel_takes(*tensors, node):
                # If autocast casts the result for its one reader, the kernel stores it that way.
                is_alone = is_read_once(node, effects)
                dtype = dtype_of_readers(node, effects, search.reserved) if is_alone else None
                fusion = FunctionCall(
                    "rotary", matcher.matched, _C.rotate, [*tensors, dtype], Saves(tensors[1:])
                )
                search.propose(fusion, has_eagers_bits=True)


def _match(matcher: Matcher, total: Node, is_sin_first: bool) -> tuple[Node, Node, Node] | None:
    straight, turned = matcher.sides(total, "add")
    swapped, sin = matcher.sides(turned, "mul")[:: -1 if is_sin_first else 1]
    cat = matcher.call(swapped, "cat", "concat")
    if cat is None or not is_last_dim(cat.argument(1, "dim", 0), swapped):
        return None
    if len(pieces := cat.argument(0, "tensors")) != 2:
        return None
    x = _whole_of(matcher, matcher.first(pieces[0], "neg"), is_second=True)
    if x is None or x is not _whole_of(matcher, pieces[1], is_second=False):
        return None
    cos = matcher.other_factor(straight, x)
    return (x, cos, sin) if is_tensor(cos) and is_tensor(sin) else None


def _whole_of(matcher: Matcher, half: object, is_second: bool) -> Node | None:
    source, index = matcher.sides(half, "getitem")
    if chunks := matcher.call(source, "chunk"):
        x, dim = chunks.first, chunks.argument(2, "dim", 0)
        is_half = chunks.argument(1, "chunks") == 2 and is_last_dim(dim, x) and index == is_second
        return x if is_half else None
    if not is_tensor(source) or not isinstance(index, tuple) or example(source).dim() == 0:
        return None
    if type(width := example(source).shape[-1]) is not int:
        return None
    wanted = slice(width // 2, None) if is_second else slice(None, width // 2)
    return source if index == (..., wanted) else None


def _kernel_takes(x: Node, cos: Node, sin: Node, total: Node) -> bool:
    input, result = example(x), example(total)
    return (
        len({x, cos, sin}) == 3
        and all(kernels_take(example(node)) for node in (x, cos, sin))
        and not needs_grad([cos, sin])
        and same_sizes(result.shape, input.shape)
        and same_sizes(_strides_that_matter(result), _strides_that_matter(torch.empty_like(input)))
    )


def _strides_that_matter(tensor: Tensor) -> list[int]:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in dims if not same_sizes([size], [1])]
