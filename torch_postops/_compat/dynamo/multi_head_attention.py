"""Traces into the function behind `nn.MultiheadAttention`, which Dynamo would keep as one node.

The graph then shows its projections and its attention, which is written out if it makes weights.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch._dynamo import exc, variables
from torch._dynamo.variables.tensor import SymNodeVariable

from torch_postops._compat.dynamo.traces import Proceed, Trace, intercepts

_FUNCTION: Any = F.multi_head_attention_forward
_SIGNATURE = inspect.signature(_FUNCTION)


@intercepts(variables.TorchInGraphFunctionVariable, "call_function")
def _trace_into_it(
    trace: Trace, proceed: Proceed, variable: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    # Dynamo cannot trace the function's check of a padding mask's shape.
    is_its_check = variable.value is torch._check_with and tx.f_globals is vars(F)
    if is_its_check and len(args) > 1 and _holds(args[1].realize(), tx):
        return variables.ConstantVariable.create(None)
    log = trace.translator.speculation_log
    is_wanted = variable.value is _FUNCTION and not hasattr(log, "keeps_attention_whole")
    if not (is_wanted and variable.source and _may_gain(args, kwargs)):
        return proceed()
    function = variables.UserFunctionVariable(_FUNCTION, source=variable.source)
    try:
        return function.call_function(tx, args, kwargs)
    except exc.Unsupported:
        # One node is better than a graph break, so Dynamo starts again.
        log.clear()
        log.keeps_attention_whole = True
        raise exc.SpeculationRestartAnalysis(restart_reason="torch_postops") from None


def _holds(condition: Any, tx: Any) -> bool:
    """A condition on sizes that vary gets a guard."""
    if isinstance(condition, SymNodeVariable):
        return bool(condition.evaluate_expr(tx.output))
    return bool(condition.is_python_constant()) and condition.as_python_constant() is True


def _may_gain(args: Any, kwargs: Any) -> bool:
    """Our kernel is the CPU's."""
    try:
        given = _SIGNATURE.bind(*args, **kwargs).arguments
    except TypeError:
        return False
    tensors = [x.realize() for x in given.values() if x.is_tensor()]
    return all(
        x.python_type() in (torch.Tensor, torch.nn.Parameter)
        and x.device.type == "cpu"
        and not x.is_nested
        for x in tensors
    )
