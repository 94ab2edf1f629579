"""The one format of results: each row gives each contender some named numbers."""

import contextlib
import dataclasses
import json
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

EAGER, OURS = "eager", "ours"
MIB = 2**20


@dataclass
class Row:
    work: str
    size: str = ""
    # By contender, and then by the names in `tables.FIGURES`.
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # by contender, or by stage

    @property
    def title(self) -> str:
        return f"{self.work}, {self.size}" if self.size else self.work

    def add(self, contender: str, **figures: float) -> None:
        rounded = {name: float(f"{value:.6g}") for name, value in figures.items()}
        self.figures.setdefault(contender, {}).update(rounded)

    @contextlib.contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Records an error, so that one broken contender does not cost the rest of the table."""
        try:
            yield
        except Exception as error:
            print(f"FAILED, {self.title}, {name}: {traceback.format_exc()}", file=sys.stderr)
            self.errors[name] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            self.figures.pop(name, None)


@dataclass
class Table:
    subject: str
    machine: dict[str, str]
    is_whole: bool = False  # whether it has every row at its real size, and so may be published
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        """Writes one row on each line, so that two runs can be compared with `diff`."""
        fields = dataclasses.asdict(self)
        rows = ",\n".join(map(json.dumps, fields.pop("rows")))
        path.write_text(f'{json.dumps(fields)[:-1]}, "rows": [\n{rows}\n]}}\n')

    @staticmethod
    def load(path: Path) -> "Table":
        fields = json.loads(path.read_text())
        return Table(**fields | {"rows": [Row(**row) for row in fields["rows"]]})
