"""The guards that Dynamo leaves out: on methods, the environment and the first global hook.

They run in C++ with Dynamo's own. A method costs one for each class, however many layers call it.
"""

import os
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GetItemSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase

from torch_postops._compat.dynamo.traces import Proceed, Trace, intercepts


class Method(NamedTuple):
    owner_class: type
    class_source: Any  # Dynamo's way from the frame to that class, if it has one
    name: str
    member: Any  # the function, or the property or compiled function that holds it
    depth: int  # the place in the class's `__mro__` of the class that has it


def find_method(function: Any, args: Sequence[Any]) -> Method | None:
    """For a call that is about to be traced, if it is of a method of its first argument."""
    inner = getattr(function, "fn", None)
    if inner is None or not args or not args[0].is_realized():
        return None
    if not isinstance(owner := args[0].realize(), variables.UserDefinedObjectVariable):
        return None
    cls = type(owner.value)
    for depth, base in enumerate(cls.__mro__):
        for name, member in vars(base).items():
            if member is inner or _function_inside(member) is inner:
                return Method(cls, owner.cls_source, name, member, depth)
    return None


def _function_inside(member: object) -> object:
    if type(member) is property:
        return member.fget
    is_function = type(member) is FunctionType
    return vars(member).get("_torchdynamo_inline") if is_function else None


@intercepts(InstructionTranslatorBase, "inline_user_function_return")
def _guard_on_method(
    trace: Trace, proceed: Proceed, tx: Any, function: Any, args: Any, *_: Any, **__: Any
) -> Any:
    method = find_method(function, args)
    if method and method.class_source and _is_new(trace, (method.owner_class, method.member)):
        sources = [method.class_source]
        if getattr(method.owner_class, method.name) is not method.member:  # It is `super()`'s.
            bases = AttrSource(method.class_source, "__mro__")
            sources = [GetItemSource(bases, depth) for depth in range(1, method.depth + 1)]
            having = (hasattr(base, method.name) for base in method.owner_class.__mro__[1:])
            sources = [source for source, has in zip(sources, having, strict=False) if has]
        for source in sources:
            install_guard(AttrSource(source, method.name).make_guard(GuardBuilder.CLOSURE_MATCH))
    return proceed()


@intercepts(InstructionTranslatorBase, "_load_attr")
def _guard_on_class_method(trace: Trace, proceed: Proceed, tx: Any, name: str) -> Any:
    """The arguments of a static or class method do not show where it was found."""
    owner = tx.stack[-1].realize()
    if isinstance(owner, variables.UserDefinedClassVariable):
        cls, source = owner.value, owner.source
    elif isinstance(owner, variables.UserDefinedObjectVariable):
        cls, source = type(owner.value), owner.cls_source
    else:
        return proceed()
    member = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    if source and type(member) in (staticmethod, classmethod) and _is_new(trace, (cls, name)):
        found = AttrSource(source, name)
        function = AttrSource(found, "__func__") if type(member) is classmethod else found
        install_guard(function.make_guard(GuardBuilder.CLOSURE_MATCH))
    return proceed()


@intercepts(InstructionTranslatorBase, "inline_user_function_return")
def _guard_on_environment(
    trace: Trace, proceed: Proceed, tx: Any, function: Any, args: Any, *_: Any, **__: Any
) -> Any:
    """Dynamo would not notice a variable that is set later, nor any change behind `os.getenv`."""
    if getattr(function, "fn", None) is type(os.environ).__getitem__:
        build, environment = variables.VariableTracker.build, vars(os.environ)["_data"]
        source = AttrSource(AttrSource(tx.import_source("os"), "environ"), "_data")
        key = build(tx, os.fsencode(args[1].as_python_constant()))
        for method in ("__contains__", "get"):
            build(tx, environment, source).call_method(tx, method, [key], {}).realize()
    return proceed()


@intercepts(variables.UnspecializedNNModuleVariable, "call_function")
def _guard_on_global_hooks(trace: Trace, proceed: Proceed, *_: Any) -> Any:
    if _is_new(trace, "global hooks"):
        module = trace.translator.import_source(nn.Module.__module__)
        for kind in ("forward", "forward_pre", "backward", "backward_pre"):
            hooks = AttrSource(module, f"_global_{kind}_hooks")
            install_guard(hooks.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    return proceed()


def _is_new(trace: Trace, key: object) -> bool:
    is_new = key not in trace.guarded
    trace.guarded.add(key)
    return is_new
