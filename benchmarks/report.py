"""Results as Markdown tables and as JSON."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.inputs import size_name
from benchmarks.measure import Result
from benchmarks.memory import Saved
from benchmarks.targets import SAVED_FRACTION, target
from benchmarks.timing import spread

LEGEND = (
    "Times are medians in µs, ± half the interquartile range in percent. `x` is our speed over "
    "the peer's, then (the target), and `!` marks a miss."
)

_NOTES = {
    "compiled": "`compiled` is our chain inside `torch.compile`, and its `x` is against Inductor.",
    "copy": "`copy` is a device-to-device copy; its `x` compares bandwidths, ours counted on the "
    "fewest bytes that the work must move.",
    "add": "`add` is `torch.add(x, skip, out=o)`, which moves the same bytes.",
}
_ALLOCATOR_NOTE = (
    "Under the default allocator, fresh outputs page-fault always at 32M and, depending on the "
    "heap's history, at 1M. The warm allocator keeps freed memory, and shows the kernels alone."
)
_SHORT_DTYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def machine_line(facts: Mapping[str, str]) -> str:
    return "; ".join(f"{name}: {value}" for name, value in facts.items())


def header(facts: Mapping[str, str], peers: Iterable[str]) -> str:
    notes = [_NOTES[peer] for peer in peers if peer in _NOTES]
    if "GPU" not in facts:
        notes.append(_ALLOCATOR_NOTE)
    return f"{machine_line(facts)}\n\n{' '.join([LEGEND, *notes])}"


def speed_heading(title: str, peers: Sequence[str]) -> str:
    columns = ["work", "size", "dtype", "layout", "ours"]
    for peer in peers:
        columns += [peer, "x"]
    return heading(title, columns)


def speed_row(result: Result, peers: Sequence[str]) -> str:
    case = result.case
    cells = [case.work, size_name(case.size), _SHORT_DTYPES[case.dtype], case.layout]
    cells.append(_time(result, "ours"))
    for peer in peers:
        cells += [_time(result, peer), _ratio(result, peer)]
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


def summary(results: Sequence[Result]) -> str:
    verdicts = [
        ratio >= goal
        for result in results
        for peer in result.case.peers
        if (ratio := result.ratio(peer)) is not None
        and (goal := target(result.case, peer)) is not None
    ]
    lines = [f"\n{sum(verdicts)} of {len(verdicts)} speed targets met."]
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
    micros = result.median(contender) * 1e6
    digits = 0 if micros >= 100 else 1 if micros >= 10 else 2
    return f"{micros:.{digits}f} ±{spread(result.seconds[contender]) * 100:.0f}"


def _ratio(result: Result, peer: str) -> str:
    if (ratio := result.ratio(peer)) is None:
        return ""
    if (goal := target(result.case, peer)) is None:
        return f"{ratio:.2f}"
    return f"{ratio:.2f} ({goal})" + "!" * (ratio < goal)


def heading(title: str, columns: Sequence[str]) -> str:
    return f"\n### {title}\n\n{row(columns)}\n{row(['-'] * len(columns))}"


def row(cells: Sequence[str]) -> str:
    return f"|{'|'.join(cells)}|"
