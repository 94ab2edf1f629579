"""`torch.compile` with a say in which frames it traces, and in where their graphs end.

Dynamo's settings and methods are replaced only while it compiles one of our frames, under its lock.
"""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator
from types import CodeType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import nn
from torch._dynamo import config, convert_frame, exc, trace_rules, variables
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.types import ConvertFrameReturn

from torch_postops._compat import checkpoint_runs, pytorch
from torch_postops._compat.dynamo import recompile_limits

# Takes a function and its arguments.
Runner = Callable[..., Any]

# Dynamo may remember it only for our own functions. Otherwise every backend would skip the code.
_DECLINED = ConvertFrameReturn(apply_to_code=bool(pytorch.isolated_recompiles()))
_DECLINED_THIS_TIME = ConvertFrameReturn(apply_to_code=False)


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _call_untraced(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


skip_code(_call_untraced.__code__)

_disable: Callable[[Runner], Runner] = torch.compiler.disable
run_eagerly = _disable(_call_untraced)


class SelectiveCompiler:
    """Its runners share their compiled code with each other, and with nobody else.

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
        boundaries: Container[nn.Module],
        index_names: Collection[str],
        limit: int,
    ) -> None:
        self._is_wanted, self._limit = is_wanted, limit
        self._boundaries, self._index_names = boundaries, index_names
        self._compilations: Counter[CodeType] = Counter()
        optimize: Any = torch._dynamo.optimize
        with pytorch.leaving_the_process_unpatched():
            self._context = optimize(backend, **pytorch.isolated_recompiles())
        self._convert = getattr(self._context, "callback", None)  # It has none if it is disabled.

    def runner(self, traces_the_call: bool = False) -> Runner:
        """It compiles the wanted frames on the way, or else traces any function as a whole.

        A size or number becomes a symbol once it has changed between two calls of one runner.
        That it differs between two runners makes none.
        """
        if self._convert:
            # Dynamo keeps every backend for good, so the model must not be reachable from that.
            callback = functools.partial(self._on_frame, pytorch.history_of_sizes())
            vars(callback)["_torchdynamo_orig_backend"] = self._convert
            self._context.callback = callback
        runner: Runner = self._context(_call if traces_the_call else _call_untraced)
        vars(self._context).pop("callback", None)
        return runner

    def _on_frame(self, history: Any, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        code = frame.f_code
        if self._is_wanted and not _always_converts(code):
            first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
            if not self._is_wanted(code, first):
                return _DECLINED
        if self._is_used_up(code):
            return _DECLINED_THIS_TIME  # What has been compiled stays in use.
        assert self._convert is not None
        with convert_frame.compile_lock, history(), _settings(frame_state), self._changes():
            result = self._convert(frame, cache_entry, frame_state)
        self._compilations[code] += result.guarded_code is not None
        return result

    def _is_used_up(self, code: CodeType) -> bool:
        """The second run of a checkpoint has to be compiled if the first one was."""
        run = checkpoint_runs.current()
        return self._compilations[code] >= self._limit and not (
            run and run.notes and not run.is_first
        )

    @contextlib.contextmanager
    def _changes(self) -> Iterator[None]:
        call_module = variables.UnspecializedNNModuleVariable.call_function
        call_any, end_graph = InstructionTranslatorBase.call_function, OutputGraph.compile_subgraph

        def break_at_boundary(variable: Any, tx: Any, *args: Any) -> Any:
            if variable.value in self._boundaries and _can_resume(tx):
                _break("at a module that is compiled by itself")
            return call_module(variable, tx, *args)

        def break_at_index(tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
            has_index = any(map(self._is_index, [*args, *kwargs.values()]))
            if has_index and _is_method_of_plain_object(function) and _can_resume(tx):
                _break("where a block passes on its index")
            return call_any(tx, function, args, kwargs)

        def end_without_reading_indices(output: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
            # An index that nothing has looked at needs no guard. It is loaded again at each call.
            for place, x in enumerate(tx.stack):
                if self._is_index(x) and not x.is_realized():
                    tx.stack[place] = variables.UnknownVariable(source=x.source)
            return end_graph(output, tx, *args, **kwargs)

        module_variable = variables.UnspecializedNNModuleVariable
        with (
            mock.patch.object(module_variable, "call_function", break_at_boundary),
            mock.patch.object(InstructionTranslatorBase, "call_function", break_at_index),
            mock.patch.object(OutputGraph, "compile_subgraph", end_without_reading_indices),
        ):
            yield

    def _is_index(self, variable: Any) -> bool:
        source = getattr(variable, "source", None)
        while source is not None and not isinstance(source, AttrSource):
            source = getattr(source, "base", None)
        return source is not None and source.member in self._index_names


@contextlib.contextmanager
def _settings(frame_state: Any) -> Iterator[None]:
    with (
        recompile_limits.not_counting(frame_state),
        # The profiler's marks would be paid for in each block, and cost more than its guards.
        config.patch(record_runtime_overhead=False),
        warnings.catch_warnings(),
    ):
        # Dynamo only hides this warning, so it would fail where warnings are errors.
        warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
        yield


def is_never_traced_by_itself(function: object) -> bool:
    """As the `forward` of one of PyTorch's own modules."""
    code = getattr(function, "__code__", None)
    return code is not None and bool(trace_rules.check(code))


@functools.lru_cache(maxsize=4096)
def _always_converts(code: CodeType) -> bool:
    """Our own entry, the rest of a frame after a break, and code that Dynamo never traces."""
    is_resumed = code.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)
    return code is _call.__code__ or is_resumed or bool(trace_rules.check(code))


def _is_method_of_plain_object(function: Any) -> bool:
    field = "im_self" if hasattr(function, "im_self") else "obj"  # PyTorch 2.16 has the first.
    owner = getattr(function, field, None)
    is_object = isinstance(owner, variables.UserDefinedObjectVariable)
    return is_object and not isinstance(getattr(owner, "value", None), nn.Module)


def _can_resume(tx: Any) -> bool:
    """Inside a loop or a `try`, a break would leave the whole frame to eager PyTorch."""
    root = tx.output.root_tx
    return bool(root.should_compile_partial_graph() and not root.maybe_has_backedge())


def _break(where: str) -> NoReturn:
    exc.unimplemented(gb_type=f"{pytorch.OUR_BREAK} {where}", context="", explanation="", hints=[])
