"""Ends a graph's `with` statements when an exception leaves them.

In Dynamo's graph, each is only a call at its start and another at its end. An exception between the
two would leave gradients off, or autocast on, for the rest of the program. A checkpoint raises one
on purpose, to stop its recomputation early.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch.fx import Graph, GraphModule, Node

from torch_postops._compat.dynamo.blocks import ENDS, SETTINGS, Restore, function_name


def _has_any(graph: Graph) -> bool:
    return any(name in ENDS or name in SETTINGS for name in map(function_name, graph.nodes))


def end_on_exceptions(module: GraphModule) -> None:
    """Runs the graph in an `ExitStack`, which holds the end of each context while that is open."""
    graph = module.graph
    if not _has_any(graph):
        return
    last_changes = {
        SETTINGS[name]: n for n in graph.nodes if (name := function_name(n)) in SETTINGS
    }
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        stack = graph.call_function(ExitStack)
        saved = {
            last: graph.call_function(_restore_on_exception(save), (stack,))
            for save, last in last_changes.items()
        }
    # What the last call sets is meant to outlast the graph.
    for last, pending in saved.items():
        with graph.inserting_after(last):
            graph.call_method("pop_all", (pending,))
    for start, end in list(_starts_and_ends(graph)):
        with graph.inserting_after(start):
            pending = graph.call_function(_call_on_exception(end), (stack, *end.args), end.kwargs)
        with graph.inserting_before(end):
            graph.call_method("pop_all", (pending,))
    graph.on_generate_code(lambda _: lambda body: _inside_with(stack.name, body))


def _starts_and_ends(graph: Graph) -> Iterator[tuple[Node, Node]]:
    open_contexts: dict[str, list[Node]] = {end: [] for end in ENDS.values()}
    for node in graph.nodes:
        name = function_name(node)
        if name in ENDS:
            open_contexts[ENDS[name]].append(node)
        elif open_contexts.get(name):
            yield open_contexts[name].pop(), node


def _restore_on_exception(save: Callable[[], Restore]) -> Callable[..., ExitStack]:
    def restore_on_exception(stack: ExitStack) -> ExitStack:
        return _pending(stack, save())

    return restore_on_exception


def _call_on_exception(end: Node) -> Callable[..., ExitStack]:
    function: Any = end.target

    def call_on_exception(stack: ExitStack, *args: Any, **kwargs: Any) -> ExitStack:
        return _pending(stack, lambda: function(*args, **kwargs))

    return call_on_exception


def _pending(stack: ExitStack, callback: Restore) -> ExitStack:
    """`pop_all` on the result cancels the callback."""
    pending = stack.enter_context(ExitStack())
    pending.callback(callback)
    return pending


def _inside_with(name: str, body: list[str]) -> list[str]:
    """Puts the generated code that follows the assignment to `name` under `with name:`."""
    lines = "".join(body).splitlines(keepends=True)
    start = 1 + next(i for i, line in enumerate(lines) if line.startswith(f"{name} = "))
    return [*lines[:start], f"with {name}:\n", *(f"    {line}" for line in lines[start:])]
