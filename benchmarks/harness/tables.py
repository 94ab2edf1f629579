"""Markdown tables, and the one rule for which figures are fit to print."""

import re
from collections.abc import Sequence

from benchmarks.harness.results import EAGER, Row, Table

MAX_SPREAD = 0.15
WITHHELD = "too noisy"

# Each figure's heading, in the groups that the full tables print together.
_GROUPS = (
    {"seconds": "Time, {unit}", "speed": "Speed"},
    {"kept": "Kept, MiB", "peak": "Peak, MiB"},
    {"kernels": "Kernels, {unit}", "launches": "Launches", "bytes": "Bytes an element"},
    {"first": "First step, s", "total": "Work, s", "wait": "Wait, s", "graphs": "Graphs"},
)
FIGURES = {figure: heading for group in _GROUPS for figure, heading in group.items()}
_UNITS = {"ms": 1e-3, "µs": 1e-6}


def is_steady(row: Row, *contenders: str) -> bool:
    return all(row.figures[name].get("spread", 0) <= MAX_SPREAD for name in contenders)


def full(table: Table, unit: str) -> str:
    """Every figure of every row. A figure that is not in FIGURES is its own heading."""
    found = (figure for row in table.rows for each in row.figures.values() for figure in each)
    others = [figure for figure in dict.fromkeys(found) if figure not in {*FIGURES, "spread"}]
    parts = [machine_line(table), *(render(table.rows, g, unit) for g in (*_GROUPS, others))]
    parts += [
        f"- **Failed:** {row.title}, {name}: {error}"
        for row in table.rows
        for name, error in row.errors.items()
    ]
    if skipped := [row.title for row in table.rows if not row.figures and not row.errors]:
        parts.append(f"Not measured: {', '.join(skipped)}.")
    return "\n\n".join(filter(None, parts))


def machine_line(table: Table, facts: Sequence[str] | None = None) -> str:
    shown = (name for name in table.machine if facts is None or name in facts)
    return "; ".join(f"{name}: {table.machine[name]}" for name in shown)


def render(
    rows: Sequence[Row],
    figures: Sequence[str],
    unit: str = "ms",
    only: str = "",
    merge: bool = False,
) -> str:
    """Has a column for each figure of each contender that matches `only`.

    With `merge`, the rows of one work become one line of ranges.
    """
    names = dict.fromkeys(name for row in rows for name in row.figures)
    contenders = [name for name in names if re.search(only, name)]
    columns = [
        (figure, name)
        for figure in figures
        for name in contenders
        if any(figure in row.figures.get(name, ()) for row in rows)
    ]
    if not columns:
        return ""
    lines: dict[str, list[Row]] = {}
    for row in rows:
        lines.setdefault(row.work if merge else row.title, []).append(row)
    headings = [
        FIGURES.get(figure, figure).format(unit=unit) + f": {name}" * (len(contenders) > 1)
        for figure, name in columns
    ]
    text = [f"| | {' | '.join(headings)} |", f"|---|{'--:|' * len(columns)}"]
    for title, merged in lines.items():
        cells = [_cell(merged, figure, name, unit) for figure, name in columns]
        if any(cells):
            text.append(f"| {title} | {' | '.join(cells)} |")
    return "\n".join(text)


def _cell(rows: Sequence[Row], figure: str, contender: str, unit: str) -> str:
    if any(contender in row.errors for row in rows):
        return "failed"
    rows = [row for row in rows if figure in row.figures.get(contender, ())]
    timed = {"seconds": [contender], "speed": [contender, EAGER]}.get(figure, [])
    steady = [row.figures[contender] for row in rows if is_steady(row, *timed)]
    if not steady:
        return WITHHELD if rows else ""
    values = sorted(figures[figure] for figures in steady)
    text = " to ".join(dict.fromkeys(_number(figure, x, unit) for x in (values[0], values[-1])))
    if figure == "seconds" and len(steady) == 1:
        text += f" ±{steady[0]['spread']:.0%}"
    return text


def _number(figure: str, value: float, unit: str) -> str:
    if figure == "speed" or figure not in FIGURES:
        return f"{value:.2f}" if value < 100 else f"{value:.0e}"
    if figure in ("first", "total", "wait"):
        return f"{value:.1f}"
    value /= _UNITS[unit] if figure in ("seconds", "kernels") else 1
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
