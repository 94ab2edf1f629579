"""The models' results as Markdown tables."""

from collections.abc import Iterator, Sequence

from benchmarks.models.cases import FIRST_RESULT, Case, Table
from benchmarks.models.results import Result, Run
from benchmarks.tables import MIB, Score, heading, machine_line, row, time_cell

Rows = Sequence[tuple[Case, Result]]

TITLES: dict[Table, str] = {
    "training": "Training in float32",
    "others": "Training other architectures in float32",
    "pytorchs_products": "Training on PyTorch's products",
    "autocast": "Training under bfloat16 autocast",
    "inference": "Inference",
}
_NAMES = {
    "eager": "eager",
    "postops": "ours",
    "inductor": "Inductor",
    "onnxruntime": "ONNX Runtime",
}


def render(run: Run) -> str:
    lines, score = [machine_line(run.machine)], Score()
    for table, title in TITLES.items():
        if rows := run.rows(table):
            if table != "inference":
                lines += _memory_table(title, rows, score)
            lines += _speed_table(title, rows, score)
    lines += _first_result_table(run.rows(*TITLES), score)
    lines.append(score.summary())
    for key, result in run.results.items():
        for name, error in result.errors.items():
            lines += ["", f"FAILED, {key}, {name}: {' '.join(error.split())[:300]}"]
    return "\n".join(lines)


def _compilers(rows: Rows) -> list[str]:
    ran = {name for _, result in rows for name in (*result.seconds, *result.errors)}
    return [name for name in _NAMES if name in ran and name != "eager"]


def _memory_table(title: str, rows: Rows, score: Score) -> Iterator[str]:
    compilers = _compilers(rows)
    columns = ["model", "batch", "kept: eager"]
    columns += [column for name in compilers for column in (f"kept: {_NAMES[name]}", "less")]
    columns += [f"peak: {_NAMES[name]}" for name in ("eager", *compilers)]
    yield heading(f"{title}: memory, MiB", columns)
    for case, result in rows:
        kept = result.kept_bytes
        cells = [case.title, str(case.batch), _mebibytes(kept.get("eager"))]
        for name in compilers:
            if name in kept:
                goal = case.less_kept if name == "postops" else None
                less = score.cell(1 - kept[name] / kept["eager"], goal, ".1%")
                cells += [_mebibytes(kept[name]), less]
            else:
                cells += [_absent(result, name), ""]
        yield row(cells + [_mebibytes(result.peak_bytes.get(n)) for n in ("eager", *compilers)])


def _speed_table(title: str, rows: Rows, score: Score) -> Iterator[str]:
    compilers = _compilers(rows)
    columns = [column for name in compilers for column in (_NAMES[name], "x")]
    peers = [name for name in compilers[1:] if not rows[0][0].trains]
    columns += [f"ours x {_NAMES[name]}" for name in peers]
    yield heading(f"{title}: one step, ms", ["model", "batch", "eager", *columns])
    for case, result in rows:
        seconds = result.seconds
        cells = [case.title, str(case.batch), time_cell(seconds["eager"], 1e-3)]
        for name in compilers:
            if name in seconds:
                goal = case.speedup if name == "postops" else None
                ratio = score.speed_cell(seconds[name], seconds["eager"], goal)
                cells += [time_cell(seconds[name], 1e-3), ratio]
            else:
                cells += [_absent(result, name), ""]
        for name in peers:
            goal = case.against_peers[case.peers.index(name)]
            ran = {"postops", name} <= seconds.keys()
            cells.append(score.speed_cell(seconds["postops"], seconds[name], goal) if ran else "")
        yield row(cells)


def _first_result_table(rows: Rows, score: Score) -> Iterator[str]:
    columns = ["model", "table", "batch", "ours", "Inductor", "ours / Inductor"]
    yield heading("Time to the first result, s", columns)
    for case, result in rows:
        first, fraction = result.first_seconds, ""
        cells = [
            f"{first[name]:.1f}" if name in first else _absent(result, name)
            for name in ("postops", "inductor")
        ]
        if {"postops", "inductor"} <= first.keys():
            fraction = score.cell(first["postops"] / first["inductor"], FIRST_RESULT, at_most=True)
        yield row([case.title, case.table, str(case.batch), *cells, fraction])


def _mebibytes(size: int | None) -> str:
    return "" if size is None else f"{size / MIB:.0f}"


def _absent(result: Result, contender: str) -> str:
    return "FAILED" if contender in result.errors else ""
