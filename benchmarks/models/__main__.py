"""Measure unmodified models through backend="postops", and print Markdown tables."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks import machine
from benchmarks.models import report
from benchmarks.models.cases import CASES, MODELS, Case
from benchmarks.models.isolation import in_fresh_process
from benchmarks.models.measure import measure
from benchmarks.models.results import Result, Run

ROUNDS = {"training": 15, "others": 15, "pytorchs_products": 21, "autocast": 9, "inference": 31}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--table", nargs="+", choices=report.TITLES, default=list(report.TITLES))
    parser.add_argument("--no-inductor", action="store_true", help="skip Inductor and ONNX Runtime")
    parser.add_argument("--rounds", type=int, help=f"samples of each step; by default {ROUNDS}")
    parser.add_argument(
        "--json",
        type=Path,
        metavar="PATH",
        help="save every sample here. Other rows that it has from this machine stay, and are shown",
    )
    parser.add_argument(
        "--missing", action="store_true", help="measure only the rows that the JSON file lacks"
    )
    machine.add_device_options(parser)
    return parser


def start_run(args: argparse.Namespace) -> Run:
    machine.use(args.device)
    facts = machine.describe(args.device) | machine.describe_scale(args.scale)
    facts |= {library: version(library) for library in ("torchvision", "timm", "transformers")}
    return Run.resume(args.json, facts)


def run_case(case: Case, args: argparse.Namespace) -> Result:
    # Ours goes first, so that it is the one to pay for starting Dynamo.
    peers = [] if args.no_inductor else case.peers
    peers = [peer for peer in peers if args.device == "cpu" or peer != "onnxruntime"]
    rounds = args.rounds or ROUNDS[case.table]
    return in_fresh_process(measure, case, ["postops", *peers], rounds, args.device, args.scale)


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    if args.rounds is not None and args.rounds < 2:
        parser.error(f"--rounds must be 2 or more to give a spread, got {args.rounds}")
    if not machine.can_warm_allocator():
        parser.error("the warm allocator needs glibc")
    cases = [case for case in CASES if case.model in args.model and case.table in args.table]
    cases = [case for case in cases if args.device == "cpu" or case.table != "pytorchs_products"]
    if not cases:
        parser.error("none of these tables has any of these models")

    run = start_run(args)
    if args.missing:
        cases = [case for case in cases if case.key not in run.results]
    for index, case in enumerate(cases, 1):
        print(f"Measuring {case.key}, {index} of {len(cases)}", file=sys.stderr, flush=True)
        run.results[case.key] = run_case(case, args)
        if args.json:  # After every row, so that an interrupted run keeps its figures.
            run.save(args.json)
    print(report.render(run))
    return int(any(result.errors for result in run.results.values()))


if __name__ == "__main__":
    sys.exit(main())
