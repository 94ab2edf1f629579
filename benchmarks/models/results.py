"""What was measured on each model, and its JSON file."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.models.cases import CASES, Case, Table


@dataclass
class Result:
    """Each field is by contender."""

    seconds: dict[str, list[float]] = field(default_factory=dict)
    first_seconds: dict[str, float] = field(default_factory=dict)
    kept_bytes: dict[str, int] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # Raised, or gave a wrong result.


@dataclass
class Run:
    machine: dict[str, str]
    results: dict[str, Result] = field(default_factory=dict)  # By `Case.key`.

    def rows(self, *tables: Table) -> list[tuple[Case, Result]]:
        measured = (case for case in CASES if case.key in self.results)
        return [(case, self.results[case.key]) for case in measured if case.table in tables]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)) + "\n")

    @classmethod
    def resume(cls, path: Path | None, machine: dict[str, str]) -> "Run":
        """With the rows that the file has, if those are from this machine."""
        if path and path.exists():
            if (run := cls.load(path)).machine == machine:
                return run
            print(f"{path} is from another machine or set-up, so it starts anew", file=sys.stderr)
        return cls(machine)

    @classmethod
    def load(cls, path: Path) -> "Run":
        saved = json.loads(path.read_text())
        return cls(saved["machine"], {key: Result(**r) for key, r in saved["results"].items()})
