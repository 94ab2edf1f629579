"""What the backend did with a model, for `explain` and for the log."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from torch.fx import Node

from torch_postops._compat.pytorch import NOT_THE_PROGRAM

_log = logging.getLogger("torch_postops")

_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)
_MOST_ROWS = 10  # of each list of tensors
_NO_LOSS = "No loss on logits was found. One that is computed inside the model takes less memory."
_GRAPH_BREAKS = "Code that Dynamo could not trace is not listed: see TORCH_LOGS=graph_breaks."


@dataclass(frozen=True)
class Entry:
    """A chain that was fused, a candidate that was not, or a tensor for backward."""

    operators: tuple[str, ...]
    source: str  # "path:line", or empty where all of the code is PyTorch's
    reason: str | None = None
    nbytes: int = 0  # of a tensor
    _is_loss: bool = field(default=False, repr=False, compare=False)


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `explain`. Its entries are in the order in which their graphs ran."""

    fused: list[Entry] = field(default_factory=list)
    left: list[Entry] = field(default_factory=list)
    kept: list[Entry] = field(default_factory=list)
    recomputed: list[Entry] = field(default_factory=list)
    _products: list[Entry] = field(default_factory=list)
    _breaks_graph: bool = False

    def __repr__(self) -> str:
        kept, recomputed = (_mib(entries) for entries in (self.kept, self.recomputed))
        lines = [f"Kept for backward: {kept}. Recomputed in backward: {recomputed}."]
        for title, entries in [("Kept", self.kept), ("Recomputed", self.recomputed)]:
            lines += _largest(title, entries) if entries else []
        lines += [f"Fused: {len(self.fused)}", *_aligned(rows(self.fused))]
        lines += [
            f"Products on our kernels: {len(self._products)}",
            *_aligned(rows(self._products)),
        ]
        lines += [f"Left alone: {len(self.left)}", *_aligned(rows(self.left))]
        return "\n".join(lines + self._notes_on_losses() + [_GRAPH_BREAKS] * self._breaks_graph)

    def _notes_on_losses(self) -> list[str]:
        if left := rows(entry for entry in self.left if entry._is_loss):
            return [f"The loss at {source} is left alone: {reason}." for *_, source, reason in left]
        return [_NO_LOSS] * bool(self.kept and not any(entry._is_loss for entry in self.fused))


open_report: ContextVar[Report | None] = ContextVar("open_report", default=None)


@contextmanager
def reporting() -> Iterator[Report]:
    """Each graph that runs in this context adds its entries."""
    report = Report()
    token = open_report.set(report)
    try:
        yield report
    finally:
        open_report.reset(token)


def note_left_to_eager(name: str, stack_trace: str, reason: str) -> None:
    """For code that gets no graph. Dynamo meets it again in each function that leads to it."""
    entry = Entry((name,), _users_line(stack_trace), reason)
    _log.debug("left %s at %s: %s", name, entry.source, reason)
    if (report := open_report.get()) is not None and entry not in report.left:
        report.left.append(entry)


def entry_at(node: Node, operators: Iterable[str], reason: str | None = None) -> Entry:
    """Its source is the innermost line outside PyTorch that led to the node."""
    return Entry(tuple(operators), _users_line(node.stack_trace or ""), reason)


def _users_line(stack_trace: str) -> str:
    frames = _FRAME.findall(stack_trace)
    lines = [f"{path}:{line}" for path, line in frames if not path.startswith(NOT_THE_PROGRAM)]
    return lines[-1] if lines else ""


def rows(entries: Iterable[Entry]) -> list[tuple[str, str, str, str]]:
    """The count, operators, source and reason. Repeated layers share a row."""
    counts = Counter(replace(entry, source=os.path.basename(entry.source)) for entry in entries)
    return [
        (f"{count} x", ", ".join(entry.operators), entry.source, entry.reason or "")
        for entry, count in counts.most_common()
    ]


def _mib(entries: Iterable[Entry]) -> str:
    return f"{sum(entry.nbytes for entry in entries) / 2**20:.1f} MiB"


def _largest(title: str, entries: list[Entry]) -> list[str]:
    groups: dict[Entry, list[Entry]] = defaultdict(list)
    for entry in entries:
        groups[replace(entry, nbytes=0)].append(entry)
    ordered = sorted(groups.items(), key=lambda item: -sum(entry.nbytes for entry in item[1]))
    cells = [(f"{_mib(all):>10}", *rows([key] * len(all))[0]) for key, all in ordered[:_MOST_ROWS]]
    rest = [entry for _, group in ordered[_MOST_ROWS:] for entry in group]
    cells += [(f"{_mib(rest):>10}", f"{len(rest)} x", "others", "", "")] * bool(rest)
    return [f"{title}: {len(entries)} tensors", *_aligned(cells)]


def _aligned(cells: Sequence[Sequence[str]]) -> Iterator[str]:
    """Each row ends with a count, operators, a source and a reason."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)][-4:]
    for *size, count, operators, source, reason in cells:
        line = f"  {count:>{widths[0]}} {operators:{widths[1]}}  {source:{widths[2]}}  {reason}"
        yield ("".join(size) + line).rstrip()
