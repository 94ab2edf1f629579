"""Runs the parts of a model: compiled blocks, and hosts in eager PyTorch up to their loss."""

import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from torch_postops._backend import postops
from torch_postops._backend.options import Options
from torch_postops._model import tails
from torch_postops._model.structure import Structure, calls_cross_entropy, computes_a_loss
from torch_postops._platform import pytorch
from torch_postops._platform.dynamo.selective import SelectiveCompiler, eagerly

# A function may be compiled this often. Blocks that differ in a constant each need their own code.
_COMPILATIONS, _MORE_FOR_EACH_BLOCK = 32, 8


class Region:
    """What a module's call runs, in the place where `Module.compile` puts its own function."""

    def __init__(self, module: nn.Module, run: Callable[..., Any], model: "CompiledModel") -> None:
        self._run_eagerly, self._run, self.model = pytorch.eager_call(module), run, model
        self._is_a_part = bool(model.structure.blocks)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or (
            self._is_a_part and not torch.is_grad_enabled() and _decodes(*args, *kwargs.values())
        ):
            return self._run_eagerly(*args, **kwargs)
        return self._run(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # `Module` leaves it out of a copy, but a subclass may copy all its attributes.
        return type(None), ()


def _decodes(*arguments: object) -> bool:
    """Whether a call is for one token with a cache, as in `generate`.

    It keeps nothing, and a block's several graphs would cost it more time than they save.
    """
    for tensor in arguments:
        if isinstance(tensor, Tensor):
            return tensor.ndim in (2, 3) and tensor.size(1) == 1 and any(map(_is_cache, arguments))
    return False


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
        runs |= {m: compiler.whole(m) for m in [*structure.others, *structure.blocks]}
        runs |= {m: self._call_of_loss_host(m) for m in structure.loss_hosts}
        for module, run in runs.items():
            pytorch.set_compiled_call(module, Region(module, run, self))

    def _is_worth_tracing(self, code: CodeType, first_argument: object) -> bool:
        """For a function that runs outside every graph: a region's own, or one after a break.

        What is left out would make many small graphs, as a detector's code for its boxes does.
        """
        module = first_argument
        if not isinstance(module, nn.Module) or not _is_method(code, type(module)):
            return calls_cross_entropy(code)
        if module in self._hosts:
            return computes_a_loss(module, code)
        return "forward" in code.co_name and any(True for _ in module.parameters())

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


def _is_method(code: CodeType, cls: type) -> bool:
    """A decorator's wrapper and a hook are not, though they get the module too."""
    methods = (vars(base).get(code.co_name) for base in cls.__mro__)
    functions = (inspect.unwrap(x) for x in methods if isinstance(x, FunctionType))
    return any(getattr(function, "__code__", None) is code for function in functions)
