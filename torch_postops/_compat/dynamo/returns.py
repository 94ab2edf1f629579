"""Tells what becomes of a graph's outputs, for the option "return_logits"."""

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any

from torch._dynamo import eval_frame
from torch._dynamo.resume_execution import ContinueExecutionCache
from torch._dynamo.utils import orig_code_map
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.base import VariableTracker
from torch.fx import GraphModule

from torch_postops._compat.dynamo.traces import Trace, changed_objects

_RESUMED_FUNCTIONS = ContinueExecutionCache.generated_code_metadata
_ENTRY_GLOBALS = vars(eval_frame)


def only_returned(trace: Trace, module: GraphModule) -> list[int]:
    """The places of the outputs that the function returns, and neither stores nor uses later."""
    if trace.translator.output.compile_subgraph_reason.graph_break:
        return []
    output = trace.translator.output
    stored: set[str] = set()
    seen: dict[int, Any] = {}

    def note(variable: Any) -> None:
        if isinstance(variable, TensorVariable):
            stored.add(variable.proxy.node.name)
        # Dynamo's own walk leaves out new attributes, and the keys of dictionaries and sets.
        items = vars(variable).get("items")
        keys = [getattr(key, "vt", None) for key in items] if isinstance(items, dict) else []
        attributes = output.side_effects.store_attr_mutations.get(variable)
        VariableTracker.visit(note, [keys, attributes], seen)

    VariableTracker.visit(note, [changed_objects(output), trace.translator.debug_locals], seen)
    results: Any = module.graph.output_node().args[0]
    return [place for place, node in enumerate(results) if node and node.name not in stored]


def a_compiled_caller_reads_logits(own_code: CodeType) -> bool:
    """Whether a function that is waiting for this one reads a variable, field or key `logits`.

    Only those count that run inside a compiled call, and that Dynamo has not traced into this one.
    """
    own_code, has_name = _as_written(own_code), False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is _ENTRY_GLOBALS and has_name:
            return True
        code = _as_written(frame.f_code)
        has_name |= code is not own_code and _loads(code, "logits")
        frame = frame.f_back
    return False


def _as_written(code: CodeType) -> CodeType:
    code = orig_code_map.get(code, code)
    resumed = _RESUMED_FUNCTIONS.get(code)
    return code if resumed is None else _as_written(resumed.code)


@functools.lru_cache(maxsize=1024)
def _loads(code: CodeType, name: str) -> bool:
    loaded = (x.argval for x in dis.get_instructions(code) if "LOAD" in x.opname)
    # From Python 3.13 on, one instruction may load two variables.
    names = (x for value in loaded for x in (value if type(value) is tuple else [value]))
    return any(type(x) is str and x == name for x in names)
