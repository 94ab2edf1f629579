"""`torch.compile(model, backend="postops")`: runs a model's chains on the fused kernels.

Dynamo's graph stays in Python and under eager autograd, so nothing is compiled, weights are read at
each call, and double backward works.

    graphs         takes one graph through all of the below
    higher_order   gives checkpoints and custom functions their eager meaning back
    calls          reads a node as a call, however it is spelled
    replacements   notices functions that are no longer PyTorch's own
    patterns       the table of what can become steps
    matching       finds the table's rows in a graph
    effects        what each node may write, and who can reach a tensor
    safety         the rules that keep a program's meaning
    whole_numbers  the values whose last bit matters
    lifetimes      the rule that keeps the peak of memory
    buffers        the rules for what may be overwritten, and kept for backward
    chains         grows the longest chains that the rules allow
    rewriting      puts one call in the place of each
    runtime        that call, which checks what only real tensors can tell
    report         what was done, and why not
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from torch_postops._backend.graphs import FusedGraph


def postops(
    module: GraphModule,
    example_inputs: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Callable[..., Any]:
    """The backend, which Dynamo finds by the `torch_dynamo_backends` entry point."""
    if mode is not None:
        _warn_of_ignored(f"mode={mode!r}")
    for name in options or ():
        _warn_of_ignored(f"the option {name!r}")
    return FusedGraph(module, example_inputs).run


def _warn_of_ignored(setting: str) -> None:
    warnings.warn(f"torch_postops: the backend ignores {setting}", stacklevel=1)
