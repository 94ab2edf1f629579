"""Measures everything again, and writes it into the performance page and the README's chart."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "performance.md"

# Each runs in a process of its own, since a warm allocator cannot be undone.
PARTS = {
    "chains": ["benchmarks"],
    "scaling": ["benchmarks.scaling"],
    "sweep": ["benchmarks.sweep"],
    "products": ["benchmarks.products"],
    "models": ["benchmarks.models"],
    "chart": ["benchmarks.chart", str(DOCS / "speed.png")],
}


def publish(part: str, tables: str) -> None:
    """Replaces what stands between the part's two markers."""
    start, end = f"<!-- {part} -->", f"<!-- /{part} -->"
    block = f"{start}\n\n{tables.strip()}\n\n{end}"
    text, count = re.subn(f"(?s){start}.*{end}", lambda _: block, PAGE.read_text())
    if count != 1:
        raise ValueError(f"{PAGE} must have {start} and then {end}")
    PAGE.write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.figures", description=__doc__)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS))
    for part in parser.parse_args().part:
        print(f"Measuring {part}", flush=True)
        command = [sys.executable, "-m", *PARTS[part]]
        tables = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        if part != "chart":
            publish(part, tables)


if __name__ == "__main__":
    main()
