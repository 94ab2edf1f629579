"""Time torch_postops against eager PyTorch and Inductor, and print Markdown tables."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import cases, machine, report
from benchmarks.cases import Case
from benchmarks.inputs import DTYPES, LAYOUTS, parse_size
from benchmarks.measure import Result, measure
from benchmarks.memory import measure_saved
from benchmarks.tables import Score
from benchmarks.works import WORKS

FILTERS = ("work", "mode", "size", "dtype", "layout", "allocator")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--no-inductor", action="store_true", help="skip torch.compile")
    parser.add_argument("--json", type=Path, metavar="PATH", help="save every sample here")
    parser.add_argument(
        "--grid",
        action="store_true",
        help="run every combination that the filters allow, at any size, not only the table's rows",
    )
    filters = parser.add_argument_group("filters", "Each takes one or more values.")
    filters.add_argument("--work", nargs="+", choices=WORKS)
    filters.add_argument("--mode", nargs="+", choices=sorted({w.mode for w in WORKS.values()}))
    filters.add_argument("--size", nargs="+", type=parse_size, help="elements, as in 64K or 32M")
    filters.add_argument("--dtype", nargs="+", choices=DTYPES)
    filters.add_argument("--layout", nargs="+", choices=sum(LAYOUTS.values(), ()))
    filters.add_argument("--allocator", nargs="+", choices=("default", "warm"))
    return parser


def select(args: argparse.Namespace) -> Iterator[Case]:
    sizes = args.size or cases.SIZES[args.device]
    wanted = {name: values for name in FILTERS if (values := getattr(args, name))}
    for case in cases.grid(args.device, sizes) if args.grid else cases.table(args.device):
        if case.allocator == "warm" and not machine.can_warm_allocator():
            continue
        if all(getattr(case, name) in values for name, values in wanted.items()):
            yield case.without(*cases.NEED_INDUCTOR) if args.no_inductor else case


def section_of(case: Case) -> str:
    title = "The limit, with `out=`" if "add" in case.peers else "Speed"
    return f"{title}, {case.allocator} allocator" if case.device == "cpu" else title


def peers_of(rows: Sequence[Case]) -> list[str]:
    return list(dict.fromkeys(peer for case in rows for peer in case.peers))


def run_tables(rows: Sequence[Case], score: Score) -> Iterator[Result]:
    """Measure each row, and print it as soon as it is known."""
    for title in dict.fromkeys(map(section_of, rows)):
        section = [case for case in rows if section_of(case) == title]
        if section[0].allocator == "warm":
            machine.warm_allocator()
        peers = peers_of(section)
        print(report.speed_heading(title, peers), flush=True)
        for case in section:
            result = measure(case)
            print(report.speed_row(result, peers, score), flush=True)
            yield result


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and PyTorch sees none")
    rows = list(select(args))
    if not rows:
        parser.error("no row matches these filters; --grid has more rows than the table")

    facts = machine.describe(args.device)
    print(report.header(facts, peers_of(rows)), flush=True)
    results, score = [], Score()
    for result in run_tables(rows, score):
        results.append(result)
        if args.json:  # After every row, so that an interrupted run keeps its figures.
            report.write_json(args.json, facts, results, [])
    print(report.summary(results, score), flush=True)

    works = dict.fromkeys(case.work for case in rows if WORKS[case.work].mode == "forward")
    saved = [measure_saved(work, args.device) for work in works]
    if saved:
        print(report.saved_heading(), *map(report.saved_row, saved), sep="\n")
    if args.json:
        report.write_json(args.json, facts, results, saved)
    return int(any(result.errors for result in results))


if __name__ == "__main__":
    sys.exit(main())
