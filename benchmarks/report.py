"""The chains' results as Markdown tables and as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.inputs import size_name
from benchmarks.measure import Result, compared
from benchmarks.memory import Saved
from benchmarks.tables import Score, heading, is_steady, machine_line, row, time_cell
from benchmarks.targets import SAVED_FRACTION, target

LEGEND = (
    "Times are medians in µs, ± half the interquartile range. `x` is our speed over "
    "the peer's, then (the target), and `!` marks a miss."
)

_NOTES = {
    "compiled": "`compiled` is our chain inside `torch.compile`, and its `x` is against Inductor.",
    "copy": "`copy` is a device-to-device copy; its `x` compares bandwidths, ours counted on the "
    "fewest bytes that the work must move.",
    "add": "`add` is `torch.add(x, skip, out=o)`, which moves the same bytes.",
}
_SHORT_DTYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def header(facts: Mapping[str, str], peers: Iterable[str]) -> str:
    notes = [_NOTES[peer] for peer in peers if peer in _NOTES]
    return f"{machine_line(facts)}\n\n{' '.join([LEGEND, *notes])}"


def speed_heading(title: str, peers: Sequence[str]) -> str:
    columns = ["work", "size", "dtype", "layout", "ours"]
    for peer in peers:
        columns += [peer, "x"]
    return heading(title, columns)


def speed_row(result: Result, peers: Sequence[str], score: Score) -> str:
    case = result.case
    cells = [case.work, size_name(case.size), _SHORT_DTYPES[case.dtype], case.layout]
    cells.append(_time(result, "ours"))
    for peer in peers:
        cells += [_time(result, peer), _ratio(result, peer, score)]
    return row(cells)


def saved_heading() -> str:
    title = "Bytes saved for backward, 1M float32 elements"
    return heading(title, ["work", "ours", "eager", "ours / input"])


def saved_row(saved: Saved) -> str:
    fraction = saved.ours / saved.input_bytes
    cell = f"{fraction:.4f}"
    if (goal := SAVED_FRACTION.get(saved.work)) is not None:
        cell += f" ({goal:.4f})" + "!" * (fraction > goal)
    return row([saved.work, f"{saved.ours:,}", f"{saved.eager:,}", cell])


def summary(results: Sequence[Result], score: Score) -> str:
    lines = [score.summary()]
    # The same fault tends to repeat on many rows, and the table already marks them.
    errors = {(name, error[:200]) for result in results for name, error in result.errors.items()}
    lines += [f"- FAILED, {name}: {' '.join(error.split())}" for name, error in sorted(errors)]
    return "\n".join(lines)


def write_json(
    path: Path, facts: Mapping[str, str], results: Sequence[Result], saved: Sequence[Saved]
) -> None:
    rows = [
        asdict(result)
        | {
            "ratios": {peer: result.ratio(peer) for peer in result.case.peers},
            "targets": {peer: target(result.case, peer) for peer in result.case.peers},
        }
        for result in results
    ]
    figures = {"machine": facts, "speed": rows, "saved": list(map(asdict, saved))}
    path.write_text(json.dumps(figures) + "\n")


def _time(result: Result, contender: str) -> str:
    if contender not in result.seconds:
        return "FAILED" if contender in result.errors else ""
    return time_cell(result.seconds[contender], 1e-6)


def _ratio(result: Result, peer: str, score: Score) -> str:
    if (ratio := result.ratio(peer)) is None:
        return ""
    goal = target(result.case, peer)
    steady = is_steady(*(result.seconds[name] for name in compared(peer)))
    return score.cell(ratio, goal) if steady else score.withhold(goal)
