"""Puts the real `apply` of a custom autograd function in the graph.

Dynamo would trace `backward` once, with grad mode off and every gradient present. Here it traces
only `forward`, to learn what comes out and to guard on what is read. That trace never runs.
"""

import inspect
from collections.abc import (
    Callable,
    Iterable,
    MutableMapping,
    MutableSequence,
    MutableSet,
    Sequence,
)
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch import Tensor
from torch._dynamo import variables
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.source import AttrSource
from torch.autograd import Function

from torch_postops._compat.dynamo import subgraphs
from torch_postops._compat.dynamo.subgraphs import Refusal
from torch_postops._compat.dynamo.traces import Trace, changed_objects, intercepts

# With these, code can read an attribute or a global that it does not name.
_REFLECTION = frozenset(
    ("getattr", "hasattr", "vars", "globals", "attrgetter", "__dict__", "__getattr__")
)


@dataclass(eq=False)
class Apply:
    """A node's target. Its first argument is the trace of `forward`, for analysis only."""

    function: Any
    constants: dict[int, object]  # by their places among the arguments

    __name__ = "apply_custom_function"  # for the graph's code

    def __call__(self, _: object, *args: Any) -> tuple[Tensor, ...]:
        result = self.function.apply(*(self.constants.get(i, arg) for i, arg in enumerate(args)))
        results = result if isinstance(result, tuple) else (result,)
        return tuple(item for item in results if isinstance(item, Tensor))


@intercepts(variables.AutogradFunctionVariable, "call_apply")
def _apply(trace: Trace, _: object, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    function = variable.fn_cls
    with subgraphs.breaking_on_refusal(trace, f"{function.__name__}.apply"):
        if inspect.getattr_static(function, "apply") is not vars(Function)["apply"]:
            if code := getattr(function.apply, "__code__", None):
                skip_code(code)  # Dynamo would go on to compile it, and crash at `super().apply`.
            raise Refusal("its class overrides `apply`")
        args = [arg.realize() for arg in args]
        if kwargs or not all(map(_can_be_passed, args)):
            raise Refusal("it takes keywords, or something other than tensors and constants")
        forward, dirty, non_differentiable = _trace_forward(variable, tx, args)
        examples = subgraphs.examples_with_history(
            tx, forward.result, args, dirty, non_differentiable
        )
        if any(x.requires_grad for x in examples) and not all(x.requires_grad for x in dirty):
            raise Refusal("it makes one of its arguments need a gradient")
    constants = {
        place: arg.as_python_constant()
        for place, arg in enumerate(args)
        if subgraphs.is_constant(arg)
    }
    proxies = [None if place in constants else arg.as_proxy() for place, arg in enumerate(args)]
    target, arguments = Apply(function, constants), (forward.installed(tx), *proxies)
    proxy = tx.output.create_proxy("call_function", target, arguments, {})
    return subgraphs.add_call(tx, proxy, forward.result, examples)


def _can_be_passed(argument: Any) -> bool:
    """A list would arrive as a copy, and any other object as the one that was traced."""
    if subgraphs.is_tuple(argument) or type(argument) is variables.lists.SizeVariable:
        return all(_can_be_passed(item.realize()) for item in argument.items)
    is_number = type(argument) is variables.tensor.SymNodeVariable
    return is_number or subgraphs.is_tensor(argument) or subgraphs.is_constant(argument)


def _trace_forward(
    variable: Any, tx: Any, args: Sequence[Any]
) -> tuple[subgraphs.Subgraph, list[Any], list[Any]]:
    """With the tensors that it marks as dirty, and those that it marks as non-differentiable."""
    build, function = variables.VariableTracker.build, variable.fn_cls
    marks: list[list[Any]] = []

    def method(name: str) -> Any:
        source = variable.source and AttrSource(variable.source, name)
        return build(tx, getattr(function, name), source)

    def call() -> Any:
        has_setup = function.setup_context != Function.setup_context
        setup = method("setup_context") if has_setup else build(tx, None)
        needs_grad = tuple(subgraphs.is_tensor(arg) and arg.requires_grad for arg in args)
        arguments = [method("forward"), setup, build(tx, needs_grad), *args]
        traced = build(tx, _call_forward).call_function(tx, arguments, {})
        result, *marked = subgraphs.items_of(traced)
        marks.extend(map(subgraphs.items_of, marked))
        return result

    traced_code = tx.output.tracing_context.traced_code
    traced_before = len(traced_code)
    forward = subgraphs.trace_apart(tx, call, grad_enabled=False)
    if _may_read_a_pending_change(tx.output, traced_code[traced_before:]):
        raise Refusal("it may read a Python object that the code before it changes")
    return forward, marks[0], marks[1]


def _may_read_a_pending_change(output: Any, traced_code: Iterable[CodeType]) -> bool:
    """Dynamo makes a frame's changes to Python objects only after the whole graph has run."""
    names: set[str] = set()
    for code in traced_code:
        names.update(code.co_names, ["cell_contents"] if code.co_freevars else [])
    for changed in changed_objects(output):
        attributes = output.side_effects.store_attr_mutations.get(changed)
        is_container = isinstance(changed, variables.UserDefinedObjectVariable) and isinstance(
            changed.value, (MutableMapping, MutableSequence, MutableSet)
        )
        if not attributes or is_container or not names.isdisjoint({*attributes, *_REFLECTION}):
            return True
    return False


# Dynamo traces the rest of this file, and nothing runs it.


def _call_forward(
    forward: Callable[..., Any],
    setup_context: Callable[..., None] | None,
    needs_input_grad: tuple[bool, ...],
    *args: Any,
) -> Any:
    ctx = _Context(needs_input_grad)
    if setup_context is None:
        result = forward(ctx, *args)
    else:
        result = forward(*args)
        setup_context(ctx, args, result)
    return result, ctx.dirty_tensors, ctx.non_differentiable


class _Context:
    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.dirty_tensors: tuple[Tensor, ...] = ()
        self.non_differentiable: tuple[Tensor, ...] = ()

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def save_for_backward(self, *tensors: Tensor) -> None:
        pass

    def save_for_forward(self, *tensors: Tensor) -> None:
        pass

    def set_materialize_grads(self, value: bool) -> None:
        pass
