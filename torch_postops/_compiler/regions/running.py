"""Runs the parts of a model: compiled blocks, and outer modules in eager PyTorch up to a loss."""

import functools
import inspect
import operator
import sys
import warnings
import weakref
from collections.abc import Callable, Container
from types import CodeType, FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn

from torch_postops._compat import pytorch
from torch_postops._compat.dynamo import selective
from torch_postops._compat.dynamo.selective import Runner, SelectiveCompiler
from torch_postops._compiler.backend import postops
from torch_postops._compiler.options import Options
from torch_postops._compiler.regions.structure import (
    Structure,
    calls_cross_entropy,
    code_of,
    computes_a_loss,
)

# A function may be compiled this often. Blocks that differ in a constant each need their own code.
_COMPILATIONS, _MORE_FOR_EACH_BLOCK = 32, 8


class Region:
    """What a module's call runs, in the place where `Module.compile` puts its own function.

    Nothing here holds a module strongly, so each is freed as soon as the program drops it.
    """

    def __init__(self, module: nn.Module, run: Runner, model: "CompiledModel") -> None:
        self._module, self._run, self.model = weakref.ref(module), run, model
        self._is_a_block = module in model.blocks
        self._is_lazy = any(map(nn.parameter.is_lazy, module.parameters()))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = cast(nn.Module, self._module())
        if not torch.compiler.is_dynamo_compiling():
            # `DataParallel` gives this object to its replicas too, which have other weights.
            caller = sys._getframe(1).f_locals.get("self")
            if caller is not module and region_of(caller) is self:
                module = cast(nn.Module, caller)
                _warn_of_replicas()
            elif self._compiles([*args, *kwargs.values()]):
                # A `Trainer` may set it at any time.
                if self._is_a_block and CompilingCheckpoint.ATTRIBUTE in vars(module):
                    CompilingCheckpoint.install(module, self._run)
                return self._run(pytorch.eager_call(module), *args, **kwargs)
        return pytorch.eager_call(module)(*args, **kwargs)

    def _compiles(self, arguments: list[object]) -> bool:
        if self._is_lazy:  # Dynamo may give its weights symbolic sizes.
            self._is_lazy = False
            return False
        first = next((x for x in arguments if isinstance(x, Tensor)), None)
        # Dynamo would refuse these, and then leave the code alone for good.
        if pytorch.is_transforming() or (first is not None and first.is_nested):
            return False
        if first is None or torch.is_grad_enabled() or not self.model.has_blocks:
            return True
        # One token with a cache keeps nothing, and several graphs would only cost it time.
        return not (first.ndim in (2, 3) and first.size(1) == 1 and any(map(_is_cache, arguments)))

    def __reduce__(self) -> tuple[Any, ...]:
        # `Module` leaves it out of a copy, but a subclass may copy all its attributes.
        return type(None), ()


class CompilingCheckpoint:
    """Stands in for the checkpoint function that Transformers stores on a block.

    A checkpoint switches Dynamo off. This switches it on again inside, in both of its runs.
    """

    ATTRIBUTE = "_gradient_checkpointing_func"

    def __init__(self, checkpoint: Callable[..., Any], run: Runner) -> None:
        self.checkpoint, self.run = checkpoint, run

    @classmethod
    def install(cls, block: nn.Module, run: Runner) -> None:
        found = vars(block)[cls.ATTRIBUTE]
        if found is not None and getattr(found, "run", None) is not run:
            original = found.checkpoint if isinstance(found, cls) else found
            vars(block)[cls.ATTRIBUTE] = cls(original, run)

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and not pytorch.is_transforming():
            function = functools.partial(self.run, function)
        return self.checkpoint(function, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.checkpoint], 0)  # A copy gets the original.


@functools.cache
def _warn_of_replicas() -> None:
    warnings.warn(
        "torch_postops: the replicas of nn.DataParallel run uncompiled. Hugging Face's Trainer "
        "uses it when one process sees several GPUs: launch with `torchrun`, or set "
        "CUDA_VISIBLE_DEVICES.",
        stacklevel=1,
    )


def _is_cache(argument: object) -> bool:
    return hasattr(argument, "__dict__") and not isinstance(argument, (Tensor, nn.Module))


def region_of(module: object) -> Region | None:
    region = pytorch.compiled_call(module)
    return region if isinstance(region, Region) else None


class CompiledModel:
    def __init__(self, structure: Structure, options: Options) -> None:
        self.blocks, self.has_blocks = weakref.WeakSet(structure.blocks), bool(structure.blocks)
        self._summary = _summary_of(structure, options)

    def follows(self, structure: Structure, options: Options) -> bool:
        return self._summary == _summary_of(structure, options)


def _summary_of(structure: Structure, options: Options) -> object:
    parts = structure.blocks, structure.others, structure.outer_in_eager, structure.outer_with_loss
    return options, structure.has_repeats, [list(map(weakref.ref, part)) for part in parts]


def install_regions(structure: Structure, options: Options) -> None:
    outer = weakref.WeakSet(structure.outer_in_eager + structure.outer_with_loss)
    is_wanted = functools.partial(_is_worth_tracing, outer)
    compiler = SelectiveCompiler(
        functools.partial(postops, options=vars(options)),
        is_wanted=is_wanted if structure.has_repeats else None,
        boundaries=weakref.WeakSet([*structure.blocks, *structure.outer_in_eager]),
        index_names=structure.index_names(),
        limit=_COMPILATIONS + _MORE_FOR_EACH_BLOCK * len(structure.blocks),
    )
    runs = dict.fromkeys(structure.outer_in_eager, selective.run_eagerly)
    runs |= {module: compiler.runner() for module in structure.outer_with_loss}
    for module in (*structure.others, *structure.blocks):
        # The module's own hooks run outside its graph, unless its `forward` is PyTorch's.
        forward = inspect.getattr_static(module, "forward")
        runs[module] = compiler.runner(traces_the_call=selective.is_never_traced_by_itself(forward))
    model = CompiledModel(structure, options)
    for module, run in runs.items():
        if pytorch.compiled_call(module) is None:  # The user may have chosen another backend.
            pytorch.set_compiled_call(module, Region(module, run, model))


def _is_worth_tracing(outer: Container[nn.Module], code: CodeType, first_argument: object) -> bool:
    """For a function that runs outside every graph: a region's own, or one after a break.

    What is left out would make many small graphs, as a detector's code for its boxes does.
    """
    module = first_argument
    if not isinstance(module, nn.Module) or not _is_method(code, module):
        return calls_cross_entropy(code)
    if module in outer:
        return computes_a_loss(module, code)
    is_forward = "forward" in code.co_name or code is code_of(module.forward)
    return is_forward and any(True for _ in module.parameters())


def _is_method(code: CodeType, module: nn.Module) -> bool:
    """A decorator's wrapper and a hook are not, though they get the module too."""
    methods = (vars(base).get(code.co_name) for base in type(module).__mro__)
    functions: list[Callable[..., object]] = [module.forward]
    functions += (x for x in methods if isinstance(x, FunctionType))
    return code.co_name == "forward" or any(code_of(x) is code for x in functions)
