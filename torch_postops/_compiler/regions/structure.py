"""Finds a model's repeated blocks, and the code around them that is worth compiling.

An outer module has blocks somewhere below it. Its own code runs in eager PyTorch, unless that
computes a loss. Its other children are compiled one by one.

Each choice is a guess from names and shapes. A wrong one costs memory or time, never a result.
"""

import functools
import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType

from torch import jit, nn

CROSS_ENTROPY = re.compile("cross_?entropy|nll_?loss|logsumexp", re.IGNORECASE)
_LOSS = re.compile(f"{CROSS_ENTROPY.pattern}|loss|criterion", re.IGNORECASE)
_GATHERS = ("gather", "take_along_dim")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
# Outside a container, `w1` and `w3` are more likely the parts of one block.
_FEWEST_NUMBERED_BLOCKS = 4
# Where less of the tracing is saved, the larger graph is the better one.
_LEAST_SAVING = 1 / 4


@dataclass
class Structure:
    has_repeats: bool = False
    blocks: list[nn.Module] = field(default_factory=list)
    others: list[nn.Module] = field(default_factory=list)  # compiled whole
    # The outer modules that compute a loss or contain one that does, and the rest of them.
    outer_with_loss: list[nn.Module] = field(default_factory=list)
    outer_in_eager: list[nn.Module] = field(default_factory=list)

    def index_names(self) -> set[str]:
        """The integer attributes that tell one block from another, such as `layer_idx`."""
        values = defaultdict(list)
        for block in self.blocks:
            kind = _kind(block)
            for path, module in block.named_modules():
                for name, value in vars(module).items():
                    if type(value) is int:
                        values[kind, path, name].append(value)
        return {key[-1] for key, found in values.items() if len(set(found)) == len(found) > 1}


def read_structure(model: nn.Module) -> Structure:
    rows = list(_rows_of_blocks(model))
    blocks = dict.fromkeys(
        x for row in rows if not any(map(_needs_its_neighbour, row)) for x in row
    )
    size = functools.cache(lambda module: sum(1 for _ in module.modules()))
    kinds = {(_kind(block), _rates(block)): block for block in blocks}
    saved = sum(map(size, blocks)) - sum(map(size, kinds.values()))
    if saved < _LEAST_SAVING * size(model):
        return Structure(has_repeats=bool(rows), others=[model])
    structure = Structure(has_repeats=True, blocks=list(blocks))
    _add_outer(model, structure, set(blocks))
    return structure


def computes_a_loss(module: nn.Module, code: CodeType) -> bool:
    """For one of its methods."""
    children = dict(module.named_children())
    called = (type(children[name]).__name__ for name in code.co_names if name in children)
    helpers = map(getattr(inspect.unwrap(module.forward), "__globals__", {}).get, code.co_names)
    codes = [code, *(helper.__code__ for helper in helpers if isinstance(helper, FunctionType))]
    return any(map(_LOSS.search, [*code.co_names, *called])) or any(map(calls_cross_entropy, codes))


def calls_cross_entropy(code: CodeType) -> bool:
    """Also one that is written by hand."""
    names = set(code.co_names)
    picks_a_log_prob = "log_softmax" in names and not names.isdisjoint(_GATHERS)
    return picks_a_log_prob or any(map(CROSS_ENTROPY.search, names))


def _add_outer(outer: nn.Module, structure: Structure, blocks: set[nn.Module]) -> bool:
    """Returns whether there is a loss in or below it."""
    has_loss = any(computes_a_loss(outer, code) for code in _code_of_forward(outer))
    for child in outer.children():
        if child in blocks:
            continue
        if blocks.isdisjoint(child.modules()):
            structure.others += _worth_compiling(child)
        else:
            has_loss |= _add_outer(child, structure, blocks)
    if has_forward(outer):
        (structure.outer_with_loss if has_loss else structure.outer_in_eager).append(outer)
    return has_loss


def _worth_compiling(module: nn.Module) -> Iterator[nn.Module]:
    if not has_forward(module):
        for child in module.children():
            yield from _worth_compiling(child)
    elif any(True for _ in module.parameters()) and not _is_one_operator(module):
        yield module


def _is_one_operator(module: nn.Module) -> bool:
    is_pytorchs = any(cls.__module__.startswith("torch.") for cls in type(module).__mro__[:-2])
    return is_pytorchs and not any(True for _ in module.children())


def has_forward(module: nn.Module) -> bool:
    return inspect.getattr_static(module, "forward") is not nn.Module.forward


def code_of(function: Callable[..., object]) -> CodeType | None:
    """That of the function inside any decorators."""
    return getattr(inspect.unwrap(function), "__code__", None)


def _code_of_forward(module: nn.Module) -> Iterator[CodeType]:
    """That of `forward`, and of every method that it may call."""
    names, seen = ["forward"], {"forward"}
    for name in names:
        for base in type(module).__mro__:  # It may call `super()`.
            method = vars(base).get(name)
            if isinstance(method, FunctionType) and (code := code_of(method)):
                yield code
                names += [name for name in code.co_names if name not in seen]
                seen.update(code.co_names)


def _rows_of_blocks(module: nn.Module) -> Iterator[Sequence[nn.Module]]:
    """Each row has the children of one class in one module. At least two of them are alike."""
    by_class = defaultdict(list)
    for name, child in module.named_children():
        is_listed = isinstance(module, _CONTAINERS) or name[-1].isdigit()
        if is_listed and _may_be_a_block(child):
            by_class[type(child)].append(child)
    fewest = 2 if isinstance(module, _CONTAINERS) else _FEWEST_NUMBERED_BLOCKS
    rows = [row for row in by_class.values() if max(Counter(map(_kind, row)).values()) >= fewest]
    yield from rows
    for child in module.children():
        if not any(child in row for row in rows):
            yield from _rows_of_blocks(child)


def _may_be_a_block(module: nn.Module) -> bool:
    is_python = has_forward(module) and not isinstance(module, jit.ScriptModule)
    return is_python and _matrices(module) > 0 and not _is_one_operator(module)


def _needs_its_neighbour(block: nn.Module) -> bool:
    """Whether the next block would have to keep a result that one graph for both could recompute.

    That is so where a block ends in a batch norm or an activation, and has little else to keep.
    """
    if any(name.endswith("running_mean") for name, _ in block.named_buffers()):
        return True
    *_, last = (x for x in block.modules() if not isinstance(x, (nn.Dropout, nn.Identity)))
    return _matrices(last) == 0 and (isinstance(block, nn.Sequential) or _matrices(block) == 1)


def _matrices(module: nn.Module) -> int:
    return sum(nn.parameter.is_lazy(weight) or weight.dim() > 1 for weight in module.parameters())


def _kind(module: nn.Module) -> Hashable:
    """Blocks of one kind can share their compiled code."""
    # Only weights count, since the first block may have an identity where the others drop paths.
    weights = module.named_parameters()
    shapes = ((name, () if nn.parameter.is_lazy(x) else x.shape) for name, x in weights)
    return id(type(module)), *shapes


def _rates(block: nn.Module) -> Hashable:
    """Blocks that differ in such a constant, as with stochastic depth, are each traced anyway."""
    return tuple(x for part in block.modules() for x in vars(part).values() if type(x) is float)
