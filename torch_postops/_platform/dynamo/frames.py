"""The frame that Dynamo is compiling for the backend, and how to have it traced again.

Dynamo has no hook for a backend while it traces. So some of its methods are replaced for the second
trace of one frame, while Dynamo holds its lock. No other frame, and no other backend, sees that.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NoReturn
from unittest import mock

import torch
from torch._dynamo import exc
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.symbolic_convert import InstructionTranslator, tls
from torch.fx import Graph, GraphModule
from torch.utils._device import DeviceContext

from torch_postops._platform.dynamo import custom_functions, reentrant_checkpoints
from torch_postops._platform.dynamo.subgraphs import OnRefusal


class Frame:
    def __init__(self, translator: Any) -> None:
        self._translator = translator

    @classmethod
    def being_compiled(cls) -> "Frame | None":
        translator = getattr(tls, "current_tx", None)
        return translator and cls(translator)

    @property
    def graphs(self) -> list[Graph]:
        """The whole graph, of which DDP may give the backend only a piece, and all its bodies."""
        output = self._translator.output
        bodies = [body for body in output.nn_modules.values() if isinstance(body, GraphModule)]
        return [output.graph, *(body.graph for body in bodies)]

    @property
    def is_retraced(self) -> bool:
        return hasattr(self._translator.speculation_log, "is_retraced")

    @property
    def calls_a_custom_function(self) -> bool:
        """A call that needs no gradient leaves no mark in the graph, as Dynamo inlines it."""
        inlined = set(self._translator.output.tracing_context.traced_code[1:])
        forwards = (cls.forward for cls in _subclasses(torch.autograd.Function))
        return any(getattr(forward, "__code__", None) in inlined for forward in forwards)

    @property
    def is_under_a_function_mode(self) -> bool:
        """The mode that sets a default device does no harm, however often it is applied."""
        modes = self._translator.output.torch_function_mode_stack
        return not all(isinstance(mode, DeviceContext) for mode in modes)

    @property
    def is_split_by_ddp(self) -> bool:
        return (splitter := self._ddp_splitter()) is not None and len(splitter.buckets) > 1

    def retrace(self, on_refusal: OnRefusal) -> NoReturn:
        """Starts again, with the real custom functions and reentrant checkpoints, in one piece."""
        if splitter := self._ddp_splitter():
            # It would run the pieces on fake tensors. Under eager autograd, DDP needs no pieces.
            splitter.first_bucket_cap = splitter.bucket_bytes_cap = sys.maxsize
        # This object is shared by the attempts at one frame. Its entries describe the first trace.
        attempts = self._translator.speculation_log
        attempts.clear()
        attempts.is_retraced = True
        _intercept_next_attempt(attempts, on_refusal)
        # No other kind of restart gets past Dynamo's call of the backend.
        raise exc.TensorifyScalarRestartAnalysis(restart_reason="torch_postops")

    def leave_to_eager(self) -> NoReturn:
        """For a retraced frame. The functions that it calls are still compiled."""
        raise _LeftToEager

    def _ddp_splitter(self) -> Any:
        owner = getattr(self._translator.output.compiler_fn, "__self__", None)
        return owner if isinstance(owner, DDPOptimizer) else None


class _LeftToEager(exc.SkipFrame):
    pass


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _intercept_next_attempt(attempts: Any, on_refusal: OnRefusal) -> None:
    def run(translator: Any) -> None:
        interception.close()
        if translator.speculation_log is not attempts:
            translator.run()
            return
        try:
            _trace(translator, on_refusal)
        except exc.RestartAnalysis:
            _intercept_next_attempt(attempts, on_refusal)
            raise

    interception = contextlib.ExitStack()
    interception.enter_context(mock.patch.object(InstructionTranslator, "run", run))


def _trace(translator: Any, on_refusal: OnRefusal) -> None:
    with (
        _replaced(custom_functions, translator, on_refusal),
        _replaced(reentrant_checkpoints, translator, on_refusal),
    ):
        try:
            translator.run()
        except (exc.SkipFrame, exc.Unsupported) as error:
            must_raise = translator.one_graph or translator.error_on_graph_break
            if must_raise and not isinstance(error, _LeftToEager):
                raise
            # Dynamo would skip this code for good, under every backend. So "compile" it to itself.
            translator.output.output_instructions = list(translator.instructions)


def _replaced(
    tracer: ModuleType, translator: Any, on_refusal: OnRefusal
) -> contextlib.AbstractContextManager[Any]:
    """Puts `tracer.trace` in the place of `tracer.METHOD`, for the calls that it takes on."""
    cls, name = tracer.METHOD
    original = getattr(cls, name)

    def method(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        is_ours = tx.output is translator.output
        result = tracer.trace(variable, tx, args, kwargs, on_refusal) if is_ours else None
        return original(variable, tx, args, kwargs) if result is None else result

    return mock.patch.object(cls, name, method)
