"""`torch.compile(model, backend="postops")`: runs a model's chains on the fused kernels.

Dynamo's graph stays in Python and under eager autograd, so nothing is compiled, weights are read at
each call, and double backward works.

    pipeline   takes one graph through the stages below
    graph/     reads Dynamo's graph, and says what each operator does
    tracing/   gives back the meaning that a program loses when Dynamo traces it
    match/     finds the pieces that can become steps or a head
    analysis/  effects, lifetimes, and where a last bit matters
    plan/      what to fuse, what to keep for backward, and the rules for both
    emit       puts a prepared call in the place of each fusion
    prepared   describes one such call to C++
    loss_call  does both for a loss
    lean_calls finds the operators that have a form which keeps less
    accounting measures what is kept, for `explain`
    options    what the user can set
    report     what was done, and why not
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from torch_postops._backend.options import Options
from torch_postops._backend.pipeline import FusedGraph
from torch_postops._backend.report import note_left_to_eager
from torch_postops._platform.dynamo import frames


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
