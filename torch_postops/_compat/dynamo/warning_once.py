"""Makes the call of Transformers' `logger.warning_once` after the graph, which then need not break.

GPT-2 makes one between its last linear layer and its loss.
"""

from typing import Any

from torch._dynamo import variables
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.misc import DebuggingVariable, LoggingLoggerVariable

from torch_postops._compat.dynamo.subgraphs import is_constant
from torch_postops._compat.dynamo.traces import Proceed, Trace, intercepts


@intercepts(LoggingLoggerVariable, "call_method")
def _log_after_the_graph(
    trace: Trace, proceed: Proceed, logger: Any, tx: Any, name: str, args: Any, kwargs: Any
) -> Any:
    method = getattr(logger.value, name, None)
    is_wanted = name == "warning_once" and method is not None and logger.source and not kwargs
    if not (is_wanted and all(map(is_constant, args)) and tx.next_instruction.opname == "POP_TOP"):
        return proceed()
    function = DebuggingVariable(method, source=AttrSource(logger.source, name))
    trace.translator.debug_locals.append((function, list(args)))
    return variables.ConstantVariable.create(None)
