"""`explain`: what the backend does with a model."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from torch_postops._compat import pytorch

if TYPE_CHECKING:
    from torch_postops._compiler.report import Report


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Report":
    """Calls `model(*args, **kwargs)` once through `backend="postops"`, and says what that did.

    It is a real call, in the present grad mode: a batch norm in training updates its statistics.
    Functions that are already compiled stay as they were. After `compile(model)`, the report is of
    the model as that compiled it.

    Returns:
        A report that prints as a table. Its lists `fused` and `left` have an entry for each chain
        and for each candidate that stayed, with `operators`, `source` and `reason`. Its lists
        `kept` and `recomputed` have one for each tensor that backward needs, with `nbytes` too.
    """
    if not callable(model):
        raise TypeError(f"explain: model must be callable, got {type(model).__name__}")
    # The backend imports SymPy, which is slow.
    from torch_postops._compiler.accounting import accounting
    from torch_postops._compiler.backend import postops
    from torch_postops._compiler.regions.running import region_of
    from torch_postops._compiler.report import reporting

    module, is_in_parts = pytorch.uncompiled(model), region_of(model) is not None
    breaks_before = pytorch.graph_break_count()
    # Called from a function of ours, a `forward` that is compiled already is traced anew.
    apart = pytorch.compiled_apart(lambda: module(*args, **kwargs), postops)
    with (
        nullcontext(partial(model, *args, **kwargs)) if is_in_parts else apart as compiled,
        reporting() as report,
        accounting((args, kwargs)) as ledger,
    ):
        outputs = compiled()
    if is_in_parts and isinstance(model, nn.Module):
        ledger.note_outside_graphs(outputs, (args, kwargs), [*model.parameters(), *model.buffers()])
    report = replace(report, kept=ledger.kept, recomputed=ledger.recomputed)
    del outputs  # They had to keep the autograd graph alive until here.
    # A model made only of PyTorch's layers has no line of the user's but this call.
    caller = inspect.stack(0)[1]
    line = f"{caller.filename}:{caller.lineno}"
    for entries in (report.fused, report.left, report.kept, report.recomputed, report._products):
        entries[:] = [replace(entry, source=entry.source or line) for entry in entries]
    return replace(report, _breaks_graph=pytorch.graph_break_count() > breaks_before)
