"""The function that Dynamo calls with each graph. Importing it imports Dynamo, which is slow."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import CodeType
from typing import Any

from torch.fx import GraphModule

from torch_postops._compat import checkpoint_runs
from torch_postops._compat.dynamo import frames, returns
from torch_postops._compiler.options import Options
from torch_postops._compiler.pipeline import FusedGraph
from torch_postops._compiler.report import note_left_to_eager


def postops(
    module: GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    """The backend, which Dynamo finds by the `torch_dynamo_backends` entry point."""
    trace, chosen = frames.require_a_trusted_trace(), Options.read(mode, options or {})
    if trace is None:
        return FusedGraph(module, example_inputs, chosen, module, is_all_of_it=True).run
    with trace.leaving_failures_to_eager():
        is_all_of_it = trace.is_all_of_a_pure_function
        build = partial(FusedGraph, module, example_inputs, chosen, trace.code, is_all_of_it)
        graph = build([] if chosen.return_logits else returns.only_returned(trace, module))
        if omitted := graph.omitted_outputs:
            return partial(_run_without_logits, graph, build(), omitted, trace.code)
        return graph.run


def _run_without_logits(
    lean: FusedGraph, whole: FusedGraph, omitted: Sequence[int], code: CodeType, *inputs: Any
) -> Any:
    """A wrapper of the model is compiled apart from it, so no graph shows what that reads."""
    if returns.a_compiled_caller_reads_logits(code):
        return whole.run(*inputs)
    if checkpoint_runs.current() is None:
        return lean.run(*inputs)
    # A checkpoint's second run has other callers, and must save the same tensors.
    return tuple(None if place in omitted else x for place, x in enumerate(whole.run(*inputs)))


frames.take_over_traces(postops, on_refusal=note_left_to_eager)
