"""Writes the saved results into results.md, the manual's tables and the README's chart.

A page asks for a table with `<!-- table {"of": "steps.cpu", ...} -->` and `<!-- /table -->`.
The keys are the arguments of `_summary`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import subjects
from benchmarks.harness import tables
from benchmarks.harness.results import Table

ROOT = Path(__file__).parents[2]
RESULTS = "benchmarks/results"

_MARKED = re.compile(r"(?s)(<!-- table (\{.*?\}) -->\n).*?(<!-- /table -->)")
_MAIN_FACTS = ("GPU", "CPU", "threads", "PyTorch", "torch_postops", "batches")
_PREFACE = """# Benchmark results

`python -m benchmarks --publish` writes this page from the files in [results](results).
[The performance page](../docs/performance.md#method) has the method, and defines the figures."""


def publish(table: Table, name: str, root: Path = ROOT) -> None:
    """Saves the table under a name such as `steps.cpu`, and rewrites all that shows it."""
    table.save(root / RESULTS / f"{name}.json")
    for path, text in pages(root).items():
        path.write_text(text)
    if name == "steps.cpu":
        from benchmarks.harness.chart import draw

        draw(table, root / "docs" / "steps.png")


def pages(root: Path = ROOT) -> dict[Path, str]:
    """The text that each page with generated tables should have."""
    saved = {path.stem: Table.load(path) for path in sorted((root / RESULTS).glob("*.json"))}
    parts = [_PREFACE]
    for name in subjects.NAMES:
        subject = subjects.load(name)
        if found := [tables.full(t, subject.unit) for t in saved.values() if t.subject == name]:
            parts += [f"## {name}", subject.description.strip(), *found]
    texts = {root / "benchmarks" / "results.md": "\n\n".join(parts) + "\n"}

    def filled(match: re.Match[str]) -> str:
        return f"{match[1]}{_summary(saved, **json.loads(match[2]))}{match[3]}"

    for path in (root / "README.md", *sorted((root / "docs").glob("*.md"))):
        text, count = _MARKED.subn(filled, path.read_text())
        if count:
            texts[path] = text
    return texts


def _summary(
    saved: Mapping[str, Table],
    of: str | Sequence[str],
    figures: Sequence[str],
    rows: str = "",
    contenders: str = "",
    merge: bool = False,
) -> str:
    """`of` names the files. `rows` and `contenders` are patterns that choose by name."""
    chosen = [saved[name] for name in ([of] if isinstance(of, str) else of)]
    shown = [row for table in chosen for row in table.rows if re.search(rows, row.title)]
    machines = dict.fromkeys(tables.machine_line(table, _MAIN_FACTS) for table in chosen)
    text = tables.render(shown, figures, only=contenders, merge=merge)
    return f"{text}\n\n<sub>{'<br>'.join(machines)}</sub>"
