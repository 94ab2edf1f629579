"""`torch.compile(model, backend="postops")`: runs a model's chains on the fused kernels.

Dynamo's graph stays in Python and under eager autograd, so nothing is compiled, weights are read at
each call, and double backward works.

    calls        reads a node as a call, however it is spelled
    patterns     the table of what can become steps
    matching     finds the table's rows in a graph
    effects      what each node may write, and who can reach a tensor
    safety       the rules that keep a program's meaning
    buffers      the rules for what may be overwritten, and kept for backward
    chains       grows the longest chains that the rules allow
    rewriting    puts `fused_postops` in their place
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule
from torch.nn import Parameter

from torch_postops._backend.chains import find_chains
from torch_postops._backend.rewriting import rewrite, thread_writes

_log = logging.getLogger("torch_postops")

# Other higher-order operators differentiate their bodies by rules of their own.
_CHECKPOINTS = ("tag_activation_checkpoint", "wrap_activation_checkpoint")


def postops(module: GraphModule, example_inputs: Sequence[object]) -> Callable[..., Any]:
    """The backend, which Dynamo finds by the `torch_dynamo_backends` entry point."""
    subclasses = {type(x) for x in example_inputs if isinstance(x, Tensor)} - {Tensor, Parameter}
    if subclasses:
        _log.debug("left a graph alone: its inputs %s may redefine any operator", subclasses)
    else:
        _fuse(module)
    return module.forward


def _fuse(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if getattr(node.target, "__name__", None) in _CHECKPOINTS:
            _fuse(getattr(module, node.args[0].target))
    thread_writes(module.graph)
    for fusion in find_chains(module.graph):
        _log.info("fused %s", fusion)
        rewrite(fusion)
    module.recompile()
