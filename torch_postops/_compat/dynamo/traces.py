"""One of Dynamo's traces for the backend, and the ways to leave some of it to eager PyTorch."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NoReturn
from unittest import mock

from torch._dynamo import exc
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.variables import UnspecializedNNModuleVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

# Takes the name of what is left to eager PyTorch, the stack of its call as text, and the reason.
OnRefusal = Callable[[str, str, str], None]

# Runs Dynamo's own method, with the arguments that it was called with.
Proceed = Callable[[], Any]
# Takes the trace, that function, and those arguments.
Interceptor = Callable[..., Any]

_INTERCEPTORS: list[tuple[type, str, Interceptor]] = []


def intercepts(cls: type, name: str) -> Callable[[Interceptor], Interceptor]:
    """The function runs in the place of this method of Dynamo's, during each of our traces."""
    getattr(cls, name)

    def register(interceptor: Interceptor) -> Interceptor:
        _INTERCEPTORS.append((cls, name, interceptor))
        return interceptor

    return register


class LeftToEager(exc.SkipFrame):
    pass


class Trace:
    """One attempt at a frame. Dynamo makes another after it has found where the graph breaks."""

    def __init__(
        self, translator: Any, is_ours: Callable[[object], bool], on_refusal: OnRefusal
    ) -> None:
        self.translator, self.is_ours, self._on_refusal = translator, is_ours, on_refusal
        self.guarded: set[object] = set()  # Dynamo would keep each repeat of a guard.
        # The instruction during which the program first asked whether it is being compiled.
        self.first_question: object = None
        self.questions = 0  # how often it has asked
        self.has_found_a_maker = False  # of attention masks, which this attempt has traced
        translator.postops_trace = self

    @staticmethod
    def current() -> "Trace | None":
        return getattr(getattr(tls, "current_tx", None), "postops_trace", None)

    @property
    def code(self) -> CodeType:
        code: CodeType = self.translator.f_code
        return code

    @property
    def nodes(self) -> list[Node]:
        """Those of the graph and of all its bodies."""
        output = self.translator.output
        bodies = [body for body in output.nn_modules.values() if isinstance(body, GraphModule)]
        return [node for owner in (output, *bodies) for node in owner.graph.nodes]

    @property
    def must_be_one_graph(self) -> bool:
        return bool(self.translator.one_graph or self.translator.error_on_graph_break)

    @property
    def is_all_of_a_pure_function(self) -> bool:
        """Whether the finished graph ends where its function does, and no Python object changes."""
        output, keywords = self.translator.output, inspect.getargs(self.code).varkw
        # Each call has its own dictionary of keywords.
        return not output.compile_subgraph_reason.graph_break and all(
            (keywords and getattr(changed.source, "local_name", None) == keywords)
            or _is_restored(changed, output)
            for changed in changed_objects(output)
        )

    @property
    def is_altered(self) -> bool:
        """Whether some attempt at this frame has gone another way than Dynamo's own would."""
        return hasattr(self.translator.speculation_log, "is_altered")

    def note_altered(self) -> None:
        self.translator.speculation_log.is_altered = True

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        """Dynamo holds its lock meanwhile, so no other thread traces."""
        with contextlib.ExitStack() as stack:
            for cls, name, interceptor in _INTERCEPTORS:
                method = self._in_place_of(getattr(cls, name), interceptor)
                stack.enter_context(mock.patch.object(cls, name, method))
            yield

    def _in_place_of(self, original: Callable[..., Any], interceptor: Interceptor) -> Any:
        def method(*args: Any, **kwargs: Any) -> Any:
            proceed = functools.partial(original, *args, **kwargs)
            is_this_trace = getattr(tls, "current_tx", None) is self.translator
            return interceptor(self, proceed, *args, **kwargs) if is_this_trace else proceed()

        return method

    def note(self, name: str, reason: str, stack_trace: str | None = None) -> None:
        """Records that something is left to eager PyTorch."""
        self.note_altered()
        if stack_trace is None:
            stack_trace = "".join(TracingContext.extract_stack().format())
        self._on_refusal(name, stack_trace, reason)

    def break_graph(self, name: str, reason: str) -> NoReturn:
        """Eager PyTorch makes the call that is being traced. With `fullgraph`, it is an error."""
        self.note(name, reason)
        exc.unimplemented(
            gb_type="torch_postops leaves a call to eager PyTorch",
            context=name,
            explanation=f"{name} runs outside the graph, because {reason}.",
            hints=[],
        )

    def leave_call(self, name: str, reason: str) -> NoReturn:
        """Likewise, but where the graph may not break, the whole function is left."""
        if self.must_be_one_graph:
            self.leave_function(name, reason)
        self.break_graph(name, reason)

    def leave_function(self, name: str, reason: str, stack_trace: str | None = None) -> NoReturn:
        """The function that is being traced runs in eager PyTorch. What it calls is compiled."""
        if self.translator.output.current_tx is not self.translator and not self.must_be_one_graph:
            self.break_graph(name, reason)  # Dynamo will then meet the function by itself.
        self.note(name, reason, stack_trace)
        raise LeftToEager

    @contextlib.contextmanager
    def leaving_failures_to_eager(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.must_be_one_graph or not is_a_failure(error):
                raise
            code = self.code
            stack_trace = f'  File "{code.co_filename}", line {code.co_firstlineno}'
            self.note(code.co_name, warn_of_failure(error), stack_trace)
            raise LeftToEager from None


def changed_objects(output: Any) -> list[Any]:
    """The variables of the Python objects that existed before the trace, and that it changes."""
    changed = output.side_effects._get_modified_vars()
    are_new = AttributeMutationNew, ValueMutationNew
    return [variable for variable in changed if not isinstance(variable.mutation_type, are_new)]


def _is_restored(changed: Any, output: Any) -> bool:
    """Whether only its attributes were set, and they end as the constants that they were."""
    attributes = output.side_effects.store_attr_mutations.get(changed)
    return (
        type(changed) in (UserDefinedObjectVariable, UnspecializedNNModuleVariable)
        and bool(attributes)
        and all(
            new.is_python_constant()
            and new.as_python_constant() is inspect.getattr_static(changed.value, name, changed)
            for name, new in attributes.items()
        )
    )


def is_a_failure(error: Exception) -> bool:
    """The backend lets only the user's own errors out, such as a bad option."""
    ordinary_ends = exc.SkipFrame, exc.Unsupported, exc.UserError, exc.RestartAnalysis
    for_the_user = exc.BackendCompilerFailed, exc.FailOnRecompileLimitHit, exc.RecompileError
    return not isinstance(error, (*ordinary_ends, *for_the_user))


def warn_of_failure(error: Exception) -> str:
    """Returns the reason. Callers meet the same error again in each function that leads to it."""
    lines = [line.strip() for line in str(error).splitlines()[:2]]
    reason = f"it could not be compiled ({type(error).__name__}: {' '.join(lines).strip()[:300]})"
    _warn_once(reason)
    return reason


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"torch_postops: a function runs in eager PyTorch, because {reason}", stacklevel=1
    )
