"""What the backend did with a model, for `explain` and for the log."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path

from torch.fx import Node

from torch_postops._backend.graph.replacements import PYTORCH_FOLDER

_log = logging.getLogger("torch_postops")

_NOT_THE_USERS = (PYTORCH_FOLDER, str(Path(__file__).parents[1]) + os.sep)
_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)
_GRAPH_BREAKS = "Code that Dynamo could not trace is not listed: see TORCH_LOGS=graph_breaks."


@dataclass(frozen=True)
class Entry:
    """One chain that was fused, or one candidate that was not."""

    operators: tuple[str, ...]
    source: str  # "path:line", or empty where all of the code is PyTorch's
    reason: str | None = None


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `explain`. Its entries are in the order in which their graphs ran."""

    fused: list[Entry]
    left: list[Entry]
    _breaks_graph: bool = False

    def __repr__(self) -> str:
        lines = [*_table("Fused", self.fused), *_table("Left alone", self.left)]
        return "\n".join(lines + [_GRAPH_BREAKS] * self._breaks_graph)


open_report: ContextVar[Report | None] = ContextVar("open_report", default=None)


def note_left_to_eager(name: str, stack_trace: str, reason: str) -> None:
    """For code that gets no graph. Dynamo meets it again in each function that leads to it."""
    entry = Entry((name,), _users_line(stack_trace), reason)
    _log.debug("left %s at %s: %s", name, entry.source, reason)
    if (report := open_report.get()) is not None and entry not in report.left:
        report.left.append(entry)


def source_line(node: Node) -> str:
    """The innermost line outside PyTorch that led to the node."""
    return _users_line(node.stack_trace or "")


def _users_line(stack_trace: str) -> str:
    frames = _FRAME.findall(stack_trace)
    lines = [f"{path}:{line}" for path, line in frames if not path.startswith(_NOT_THE_USERS)]
    return lines[-1] if lines else ""


def rows(entries: Iterable[Entry]) -> list[tuple[str, str, str, str]]:
    """The count, operators, source and reason. Repeated layers share a row."""
    counts = Counter(replace(entry, source=os.path.basename(entry.source)) for entry in entries)
    return [
        (f"{count} x", ", ".join(entry.operators), entry.source, entry.reason or "")
        for entry, count in counts.most_common()
    ]


def _table(title: str, entries: list[Entry]) -> Iterator[str]:
    yield f"{title}: {len(entries)}"
    cells = rows(entries)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for count, operators, source, reason in cells:
        line = f"  {count:>{widths[0]}} {operators:{widths[1]}}  {source:{widths[2]}}  {reason}"
        yield line.rstrip()
