"""The function that Dynamo calls with each graph. Importing it imports Dynamo, which is slow."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from torch_postops._compat.dynamo import frames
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
        return FusedGraph(module, example_inputs, chosen, trace.code, is_all_of_it).run


frames.take_over_traces(postops, on_refusal=note_left_to_eager)
