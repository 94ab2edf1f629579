"""Runs the parts of a model: compiled blocks, and hosts in eager PyTorch up to their loss."""

import functools
import operator
import sys
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, cast

import torch
from torch import Tensor, nn

from torch_postops._backend import postops
from torch_postops._backend.options import Options
from torch_postops._model import tails
from torch_postops._model.structure import Structure, calls_cross_entropy, code_of, computes_a_loss
from torch_postops._platform import pytorch
from torch_postops._platform.dynamo.selective import SelectiveCompiler, eagerly

# A function may be compiled this often. Blocks that differ in a constant each need their own code.
_COMPILATIONS, _MORE_FOR_EACH_BLOCK = 32, 8


class Region:
    """What a module's call runs, in the place where `Module.compile` puts its own function."""

    def __init__(self, module: nn.Module, run: Callable[..., Any], model: "CompiledModel") -> None:
        self._module, self._run, self.model = module, run, model
        self._is_a_part = bool(model.structure.blocks)
        self._is_lazy = any(map(nn.parameter.is_lazy, module.parameters()))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if not torch.compiler.is_dynamo_compiling():
            # `DataParallel` gives this object to its replicas too, which have other weights.
            caller = sys._getframe(1).f_locals.get("self")
            if caller is not module and region_of(caller) is self:
                module = cast(nn.Module, caller)
            elif self._compiles([*args, *kwargs.values()]):
                return self._run(*args, **kwargs)
        return pytorch.eager_call(module)(*args, **kwargs)

    def _compiles(self, arguments: list[object]) -> bool:
        if self._is_lazy:  # Dynamo may give its weights symbolic sizes.
            self._is_lazy = False
            return False
        first = next((x for x in arguments if isinstance(x, Tensor)), None)
        # Dynamo would refuse these, and then leave the code alone for good.
        if pytorch.is_transforming() or (first is not None and first.is_nested):
            return False
        if first is None or torch.is_grad_enabled() or not self._is_a_part:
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

    def __init__(self, checkpoint: Callable[..., Any], compiler: SelectiveCompiler) -> None:
        self.checkpoint, self.compiler = checkpoint, compiler

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and not pytorch.is_transforming():
            function = functools.partial(self.compiler.watch, function)
        return self.checkpoint(function, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.checkpoint], 0)  # A copy gets the original.


def _is_cache(argument: object) -> bool:
    return hasattr(argument, "__dict__") and not isinstance(argument, (Tensor, nn.Module))


def region_of(module: object) -> Region | None:
    region = pytorch.compiled_call(module)
    return region if isinstance(region, Region) else None


class CompiledModel:
    def __init__(self, structure: Structure, options: Options) -> None:
        self.structure, self.options = structure, options
        self._hosts = set(structure.hosts)
        self._compiler = SelectiveCompiler(
            functools.partial(postops, options=vars(options)),
            is_wanted=self._is_worth_tracing if structure.has_repeats else None,
            boundaries={*structure.blocks, *structure.eager_hosts},
            index_names=structure.index_names(),
            limit=_COMPILATIONS + _MORE_FOR_EACH_BLOCK * len(structure.blocks),
        )

    def install(self) -> None:
        structure, compiler = self.structure, self._compiler
        runs = {m: eagerly(pytorch.eager_call(m)) for m in structure.eager_hosts}
        runs |= {m: compiler.whole(m) for m in structure.others}
        runs |= {m: self._call_of_block(m) for m in structure.blocks}
        runs |= {m: self._call_of_loss_host(m) for m in structure.loss_hosts}
        for module, run in runs.items():
            pytorch.set_compiled_call(module, Region(module, run, self))

    def _is_worth_tracing(self, code: CodeType, first_argument: object) -> bool:
        """For a function that runs outside every graph: a region's own, or one after a break.

        What is left out would make many small graphs, as a detector's code for its boxes does.
        """
        module = first_argument
        if not isinstance(module, nn.Module) or not _is_method(code, module):
            return code.co_name == tails.TAIL or calls_cross_entropy(code)
        if module in self._hosts:
            return computes_a_loss(module, code)
        is_forward = "forward" in code.co_name or code is code_of(module.forward)
        return is_forward and any(True for _ in module.parameters())

    def _call_of_block(self, block: nn.Module) -> Callable[..., Any]:
        call, compiler = self._compiler.whole(block), self._compiler
        name = CompilingCheckpoint.ATTRIBUTE

        def run(*args: Any, **kwargs: Any) -> Any:
            # It may be set at any time, as by a `Trainer`.
            found = vars(block).get(name)
            if found is not None and getattr(found, "compiler", None) is not compiler:
                original = found.checkpoint if isinstance(found, CompilingCheckpoint) else found
                vars(block)[name] = CompilingCheckpoint(original, compiler)
            return call(*args, **kwargs)

        return run

    def _call_of_loss_host(self, host: nn.Module) -> Callable[..., Any]:
        traced, forward = self._compiler.watching(host), type(host).forward
        cut = tails.cut_after_loop(forward, self._names_of_blocks(host))
        if cut is None:
            return traced
        run_cut, run_tail = eagerly(cut), self._compiler.call

        def run(*args: Any, **kwargs: Any) -> Any:
            if pytorch.has_hooks(host) or getattr(host.forward, "__func__", None) is not forward:
                return traced(*args, **kwargs)
            return run_cut(host, *args, **kwargs, **{tails.RUN_TAIL: run_tail})

        return run

    def _names_of_blocks(self, host: nn.Module) -> set[str]:
        paths = (path for path, m in host.named_modules() if m in self.structure.blocks)
        return {name for path in paths for name in path.split(".")}


def _is_method(code: CodeType, module: nn.Module) -> bool:
    """A decorator's wrapper and a hook are not, though they get the module too."""
    methods = (vars(base).get(code.co_name) for base in type(module).__mro__)
    functions: list[Callable[..., object]] = [module.forward]
    functions += (x for x in methods if isinstance(x, FunctionType))
    return code.co_name == "forward" or any(code_of(x) is code for x in functions)
