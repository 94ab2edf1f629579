"""Traces the function of a reentrant checkpoint in both of the grad modes in which it runs.

Dynamo would trace it with gradients only, and not tell its arguments from what it closes over.
"""

from typing import Any, NoReturn

import torch
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable

from torch_postops._compat.dynamo import subgraphs
from torch_postops._compat.dynamo.subgraphs import Refusal, Subgraph
from torch_postops._compat.dynamo.traces import Proceed, Trace, intercepts


def reentrant_checkpoint(*args: Any, **options: Any) -> NoReturn:
    """A node's target, which the backend replaces.

    Its arguments are the checkpoint's tensors, then forward's body and its inputs, and then the
    recomputation's body and its inputs, if there can be a recomputation.
    """
    raise NotImplementedError


@intercepts(CheckpointHigherOrderVariable, "call_function")
def _checkpoint(trace: Trace, proceed: Proceed, _: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    options = {name: value.realize() for name, value in kwargs.items()}
    mode = options.get("use_reentrant")
    is_reentrant = mode is None or mode.as_python_constant() in (None, True)
    if not args or not is_reentrant:
        return proceed()
    function, *args = (arg.realize() for arg in args)
    with subgraphs.breaking_on_refusal(trace, "checkpoint"):
        if not all(map(subgraphs.is_constant, options.values())):
            raise Refusal("one of its options is not a constant")
        if any(arg.is_tensor() and not subgraphs.is_tensor(arg) for arg in args):
            raise Refusal("it takes a tensor subclass")
        tensors = list(filter(subgraphs.is_tensor, args))
        is_trained = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        traces = [
            subgraphs.trace_apart(tx, lambda: function.call_function(tx, args, {}), grad_enabled)
            for grad_enabled in ((False, True) if is_trained else (False,))
        ]
        if _places_of_tensors(traces[0]) != _places_of_tensors(traces[-1]):
            raise Refusal("what it returns depends on the grad mode")
        examples = subgraphs.examples_with_history(tx, traces[0].result, tensors)
    bodies = [part for traced in traces for part in (traced.installed(tx), traced.inputs)]
    arguments = (tuple(tensor.as_proxy() for tensor in tensors), *bodies)
    keywords = {name: value.as_python_constant() for name, value in options.items()}
    proxy = tx.output.create_proxy("call_function", reentrant_checkpoint, arguments, keywords)
    return subgraphs.add_call(tx, proxy, traces[0].result, examples)


def _places_of_tensors(traced: Subgraph) -> list[bool]:
    return list(map(subgraphs.is_tensor, subgraphs.items_of(traced.result)))
