"""`torch.compile` with a say in which frames it traces, and in where their graphs end.

Dynamo's settings and methods are replaced only while it compiles one of our frames, under its lock.
"""

import contextlib
import functools
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from types import CodeType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn
from torch._dynamo import config, convert_frame, exc, trace_rules
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables import UnspecializedNNModuleVariable, UserDefinedObjectVariable

from torch_postops._platform import pytorch

# Dynamo may remember it only for our own functions. Otherwise every backend would skip the code.
_DECLINED = ConvertFrameReturn(apply_to_code=bool(pytorch.isolated_recompiles()))


eagerly: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable


class SelectiveCompiler:
    """Its functions share their compiled code with each other, and with nobody else.

    Args:
        is_wanted: Gets a frame's code and first argument. Without it, every frame is traced.
        boundaries: A graph ends at a call of one of these modules, if Dynamo can go on after it.
        index_names: It also ends where such an attribute goes to a method of a plain object, as in
            `cache.update(keys, values, self.layer_idx)`. Dynamo would compile once for each value.
        limit: How often one function may be compiled.
    """

    def __init__(
        self,
        backend: Callable[..., Any],
        is_wanted: Callable[[CodeType, object], bool] | None,
        boundaries: Collection[nn.Module],
        index_names: Collection[str],
        limit: int,
    ) -> None:
        self._is_wanted, self._limit = is_wanted, limit
        self._boundaries, self._index_names = boundaries, index_names
        self._compilations: Counter[CodeType] = Counter()
        optimize: Any = torch._dynamo.optimize
        self._context = optimize(backend, **pytorch.isolated_recompiles())
        # Dynamo keeps every backend for good, so the model must not be reachable from that.
        if convert := getattr(self._context, "callback", None):  # It has none if it is disabled.
            self._context.callback = functools.partial(self._on_frame, convert)
            vars(self._context.callback)["_torchdynamo_orig_backend"] = convert
        # call(function, *args, **kwargs) traces any function.
        self.call: Callable[..., Any] = self._context(_call)
        # The same, for a function whose frames are compiled only if they are wanted.
        self.watch: Callable[..., Any] = self._context(_call_untraced)

    def watching(self, module: nn.Module) -> Callable[..., Any]:
        """Calls the module, and compiles the wanted frames on the way."""
        call: Callable[..., Any] = self._context(pytorch.eager_call(module))
        return call

    def whole(self, module: nn.Module) -> Callable[..., Any]:
        """The module's own hooks run outside its graph, unless its `forward` is PyTorch's."""
        if _is_skipped(inspect.getattr_static(module, "forward")):
            return functools.partial(self.call, pytorch.eager_call(module))
        return self.watching(module)

    def _on_frame(self, convert: Any, frame: Any, *args: Any) -> Any:
        code = frame.f_code
        if self._is_wanted and not _always_converts(code):
            first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if not self._is_wanted(code, first):
                return _DECLINED
        with convert_frame.compile_lock, self._settings(code), self._breaks():
            result = convert(frame, *args)
        self._compilations[code] += result.guarded_code is not None
        return result

    @contextlib.contextmanager
    def _settings(self, code: CodeType) -> Iterator[None]:
        # The profiler's marks would be paid for in each block, and cost more than its guards.
        settings: dict[str, object] = {
            "skip_nnmodule_hook_guards": False,
            "record_runtime_overhead": False,
        }
        if self._compilations[code] < self._limit:
            settings |= dict.fromkeys(["recompile_limit", "accumulated_recompile_limit"], 2**30)
        # As a symbol, an index gets a guard only where its value is used.
        sources = [rf".*\.{name}$" for name in self._index_names if name.isidentifier()]
        compiler_config: Any = torch.compiler.config
        dynamic = ",".join(filter(None, [compiler_config.dynamic_sources, *sources]))
        with (
            config.patch(settings),
            compiler_config.patch(dynamic_sources=dynamic),
            warnings.catch_warnings(),
        ):
            # Dynamo only hides this warning, so it would fail where warnings are errors.
            warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
            yield

    @contextlib.contextmanager
    def _breaks(self) -> Iterator[None]:
        call_module = UnspecializedNNModuleVariable.call_function
        call_any = InstructionTranslatorBase.call_function
        # Once for each graph: Dynamo would keep every repeat, and compare each with all before.
        guard_on_global_hooks = functools.cache(_guard_on_global_hooks)

        def break_at_boundary(variable: Any, tx: Any, *args: Any) -> Any:
            if variable.value in self._boundaries and _can_resume(tx):
                _break("at a module that is compiled by itself")
            guard_on_global_hooks(tx.output.root_tx)
            return call_module(variable, tx, *args)

        def break_at_index(tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
            has_index = any(map(self._is_index, [*args, *kwargs.values()]))
            if has_index and _is_method_of_plain_object(function) and _can_resume(tx):
                _break("where a block passes on its index")
            return call_any(tx, function, args, kwargs)

        with (
            mock.patch.object(UnspecializedNNModuleVariable, "call_function", break_at_boundary),
            mock.patch.object(InstructionTranslatorBase, "call_function", break_at_index),
        ):
            yield

    def _is_index(self, variable: Any) -> bool:
        source = getattr(variable, "source", None)
        while source is not None and not isinstance(source, AttrSource):
            source = getattr(source, "base", None)
        return source is not None and source.member in self._index_names


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _call_untraced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Not `_call`, since `_always_converts` knows that one by its code."""
    return function(*args, **kwargs)


def _is_skipped(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and bool(trace_rules.check(code))


@functools.lru_cache(maxsize=4096)
def _always_converts(code: CodeType) -> bool:
    """Our own entry, the rest of a frame after a break, and code that Dynamo never traces."""
    is_resumed = code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)
    return code is _call.__code__ or is_resumed or bool(trace_rules.check(code))


def _guard_on_global_hooks(tx: Any) -> None:
    """Dynamo would not notice the first one."""
    module = tx.import_source(nn.Module.__module__)
    for kind in ("forward", "forward_pre", "backward", "backward_pre"):
        hooks = AttrSource(module, f"_global_{kind}_hooks")
        install_guard(hooks.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def _is_method_of_plain_object(function: Any) -> bool:
    field = "im_self" if hasattr(function, "im_self") else "obj"  # PyTorch 2.16 has the first.
    owner = getattr(function, field, None)
    return isinstance(owner, UserDefinedObjectVariable) and not isinstance(owner.value, nn.Module)


def _can_resume(tx: Any) -> bool:
    """Inside a loop or a `try`, a break would leave the whole frame to eager PyTorch."""
    root = tx.output.root_tx
    return bool(root.should_compile_partial_graph() and not root.maybe_has_backedge())


def _break(where: str) -> NoReturn:
    exc.unimplemented(gb_type=f"{pytorch.OUR_BREAK} {where}", context="", explanation="", hints=[])
