"""`torch.compile(model, backend="postops")`: runs a model's chains on the fused kernels.

Dynamo's graph stays in Python and under eager autograd, so nothing is compiled, weights are read at
each call, and double backward works.

    graphs         takes one graph through all of the below
    options        what the user can set
    retracing      has Dynamo trace again, where its graph does not mean what the program meant
    bodies         finds the graphs inside a graph
    checkpoints    runs checkpoints as the program would
    blocks         ends `with` blocks when an exception leaves them
    calls          reads a node as a call, however it is spelled
    strides        corrects examples whose strides are known to be wrong
    replacements   notices functions that are no longer PyTorch's own
    patterns       the table of what can become steps
    links          a piece of a graph that can become part of a chain
    matching       finds the table's rows in a graph
    written_rms    finds RMS norms that are written out by hand
    effects        what each node may write, and who can reach a tensor
    safety         the rules that keep a program's meaning
    whole_numbers  the values whose last bit matters
    lifetimes      the rule that keeps the peak of memory
    buffers        the rules for what may be overwritten, and kept for backward
    chains         grows the longest chains that the rules allow
    rewriting      puts one call in the place of each
    runtime        that call, which checks what only real tensors can tell
    recomputation  which results backward computes again, and who saves their recipes
    ingredients    what one call's recipe may hold
    products       puts our CPU kernels in the place of PyTorch's products
    report         what was done, and why not
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from torch_postops._backend.graphs import FusedGraph
from torch_postops._backend.options import Options
from torch_postops._backend.retracing import require_a_faithful_trace


def postops(
    module: GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    """The backend, which Dynamo finds by the `torch_dynamo_backends` entry point."""
    require_a_faithful_trace()
    return FusedGraph(module, example_inputs, Options.read(mode, options or {})).run
