"""Check and time training steps and single layers on a GPU, and print Markdown tables."""

import argparse
import dataclasses
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import machine, tables
from benchmarks.gpu.layers import LAYERS
from benchmarks.gpu.measure import GROUPS, Row, measure
from benchmarks.gpu.models import MODELS
from benchmarks.gpu.work import CONTENDERS

COLUMNS = ["work", "way", "ms", "x", "kernels, ms", "launches", "peak, MiB"]


def print_table(title: str, rows: Sequence[Row]) -> None:
    print(tables.heading(title, COLUMNS))
    for row in rows:
        timed = {name: figures for name, figures in row.figures.items() if figures.seconds}
        for name, figures in timed.items():
            launches = [seconds for each in figures.kernels.values() for seconds in each]
            cells = [row.title if name == "eager" else "", CONTENDERS[name]]
            cells.append(tables.time_cell(figures.seconds, 1e-3))
            cells.append(tables.Score().speed_cell(figures.seconds, timed["eager"].seconds))
            cells += [f"{sum(launches) * 1e3:.3g}", str(len(launches))]
            print(tables.row([*cells, f"{figures.peak_bytes / tables.MIB:.0f}"]))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    peers = list(CONTENDERS)[2:]
    parser.add_argument("--beside", nargs="*", choices=peers, default=peers)
    parser.add_argument("--json", type=Path, metavar="PATH", help="save every sample and kernel")
    parser.add_argument(
        "--device",
        choices=machine.DEVICES,
        default="cuda",
        help="any other is a dry run at tiny sizes, whose times mean nothing",
    )
    args = parser.parse_args()
    machine.use(args.device)
    print(tables.machine_line(machine.describe(args.device)), flush=True)
    groups, rows, start = {}, [], time.monotonic()
    for name, group in measure(args.only, ["eager", "postops", *args.beside], args.device):
        print(f"Measured {name} after {time.monotonic() - start:.0f} s", file=sys.stderr)
        groups[name], rows = group, rows + group
        if args.json:  # After every group, so that an interrupted run keeps its figures.
            args.json.write_text(json.dumps([dataclasses.asdict(row) for row in rows]))
    for title, names in [("Training steps", MODELS), ("Layers, forward and backward", LAYERS)]:
        if chosen := [row for name in names for row in groups.get(name, ())]:
            print_table(title, chosen)
    for row in rows:
        for error in row.errors:
            print(f"\nFAILED, {row.title}: {error}", file=sys.stderr)
    return int(any(row.errors for row in rows))


if __name__ == "__main__":
    sys.exit(main())
