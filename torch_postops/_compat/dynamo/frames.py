"""Takes over each trace that Dynamo makes for the backend.

Dynamo has no hook for a backend while it traces. So two of its functions are wrapped for good, and
pass every other backend's frames straight on. The rest are replaced only during our own traces.
"""

import contextlib
import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import config, convert_frame, exc
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.symbolic_convert import InstructionTranslator, tls
from torch._dynamo.types import ConvertFrameReturn

from torch_postops._compat import checkpoint_runs
from torch_postops._compat.dynamo import (  # noqa: F401 (They register their interceptors.)
    custom_functions,
    guards,
    multi_head_attention,
    reasons,
    reentrant_checkpoints,
    warning_once,
)
from torch_postops._compat.dynamo.traces import (
    LeftToEager,
    OnRefusal,
    Trace,
    is_a_failure,
    warn_of_failure,
)

# Dynamo would guard neither on a module's first hook, nor on a function's defaults.
_ALL_GUARDS = {"skip_nnmodule_hook_guards": False, "skip_guards_on_constant_func_defaults": False}


def take_over_traces(backend: Callable[..., Any], on_refusal: OnRefusal) -> None:
    translator_class: Any = InstructionTranslator
    original, is_ours = translator_class.run, functools.partial(_leads_to, backend)

    def run(translator: Any) -> None:
        is_claimed = hasattr(translator.speculation_log, "is_claimed")
        if is_claimed or is_ours(translator.output.compiler_fn):
            _run(Trace(translator, is_ours, on_refusal), original)
        else:
            original(translator)

    converter: Any = convert_frame
    compile_frame = converter._compile
    signature = inspect.signature(compile_frame)

    def compile(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if not is_ours(given["compiler_fn"]):
            return compile_frame(*args, **kwargs)
        return _compile(functools.partial(compile_frame, *args, **kwargs), given["one_graph"])

    translator_class.run, converter._compile = run, compile


def require_a_trusted_trace() -> Trace | None:
    """For the backend, when it gets a graph. It returns None if that does not come from Dynamo."""
    if trace := Trace.current():
        reasons.check_graph(trace)
    elif translator := getattr(tls, "current_tx", None):
        # The backend is called from another one, so it was not recognised. Dynamo starts again.
        translator.speculation_log.clear()
        translator.speculation_log.is_claimed = True
        # No other kind of restart gets past Dynamo's call of the backend.
        raise exc.TensorifyScalarRestartAnalysis(restart_reason="torch_postops")
    return trace


def _leads_to(backend: Callable[..., Any], compiler: Any) -> bool:
    compiler = innermost_backend(compiler)
    if splitter := _ddp_splitter(compiler):
        return _leads_to(backend, splitter.backend_compile_fn)
    # `torch.compile` wraps it in an object, and `tp.compile` in a partial.
    return getattr(compiler, "compiler_fn", getattr(compiler, "func", compiler)) is backend


def _ddp_splitter(compiler: object) -> Any:
    owner = getattr(compiler, "__self__", None)
    return owner if isinstance(owner, DDPOptimizer) else None


def _compile(compile_frame: Callable[[], Any], must_be_one_graph: bool) -> Any:
    with _leaving_nothing_behind(), config.patch(_ALL_GUARDS):
        try:
            return compile_frame()
        except Exception as error:
            if must_be_one_graph or not is_a_failure(error):
                raise
            warn_of_failure(error)  # It comes from outside the trace, as from making the guards.
            return ConvertFrameReturn()


@contextlib.contextmanager
def _leaving_nothing_behind() -> Iterator[None]:
    """Dynamo's objects hold a frame's arguments in cycles, and its parameters by weak references.

    The cycles would keep a step's autograd graph alive, and `swap_tensors` refuses a tensor with a
    weak reference. While the collector is off, new objects stay young, and so cheap to collect.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with config.patch(invalidate_compile_context_weakrefs=True, run_gc_after_compile=False):
            yield
    finally:
        gc.collect(0)
        if was_enabled:
            gc.enable()


def _run(trace: Trace, run: Callable[[Any], None]) -> None:
    translator = trace.translator
    if splitter := _ddp_splitter(translator.output.compiler_fn):
        # It would run the pieces on fake tensors. Under eager autograd, DDP needs no pieces.
        splitter.first_bucket_cap = splitter.bucket_bytes_cap = sys.maxsize
    # In a graph, a failed `assert` is another error. So the graph breaks there, where it may.
    keeps_asserts = config.rewrite_assert_with_torch_assert and trace.must_be_one_graph
    try:
        with (
            trace.leaving_failures_to_eager(),
            trace.intercepting(),
            config.patch(rewrite_assert_with_torch_assert=keeps_asserts),
        ):
            return run(translator)
    except LeftToEager:
        pass
    except (exc.SkipFrame, exc.Unsupported, exc.UserError):
        # Dynamo would skip this code for good: under other backends too, and in the second run of
        # checkpoints whose first run was compiled.
        if trace.must_be_one_graph or not (trace.is_altered or checkpoint_runs.current()):
            raise
    # The function is "compiled" to itself, under the guards that led here.
    translator.output.output_instructions = list(translator.instructions)
