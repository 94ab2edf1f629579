"""Time unmodified models through backend="postops", and print Markdown tables."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks import machine
from benchmarks.models import report
from benchmarks.models.measure import Result, measure
from benchmarks.models.networks import NETWORKS

INFERENCE_ROUNDS = 15
TRAINING_ROUNDS = 9


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--model", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument(
        "--allocator",
        nargs="+",
        choices=("default", "warm"),
        help="if not given: both for inference, and the default one for training",
    )
    parser.add_argument("--no-inductor", action="store_true", help="skip Inductor")
    parser.add_argument(
        "--no-first-result", action="store_true", help="skip the time to the first result"
    )
    parser.add_argument(
        "--rounds",
        type=int,
        help=f"samples for each contender; if not given, {INFERENCE_ROUNDS} for inference "
        f"and {TRAINING_ROUNDS} for training",
    )
    parser.add_argument("--json", type=Path, metavar="PATH", help="save every sample here")
    return parser


def run(name: str, args: argparse.Namespace) -> Result:
    trains = NETWORKS[name].trains
    contenders = ["postops", "control"]
    if not (trains or args.no_inductor):
        contenders.append("inductor")
    both = machine.can_warm_allocator() and not trains
    wanted = args.allocator or (("default", "warm") if both else ("default",))
    # A warm allocator cannot be undone, so it comes last.
    allocators = [allocator for allocator in ("default", "warm") if allocator in wanted]
    rounds = args.rounds or (TRAINING_ROUNDS if trains else INFERENCE_ROUNDS)
    return measure(name, contenders, allocators, rounds, first=not (trains or args.no_first_result))


def main() -> int:
    parser = make_parser()
    args = parser.parse_args()
    if args.rounds is not None and args.rounds < 2:
        parser.error(f"--rounds must be 2 or more to give a spread, got {args.rounds}")
    if "warm" in (args.allocator or ()) and not machine.can_warm_allocator():
        parser.error("--allocator warm needs glibc")

    facts = machine.describe("cpu")
    facts |= {library: version(library) for library in ("torchvision", "transformers")}
    results = []
    for name in args.model:
        print(f"Measuring {name}", file=sys.stderr, flush=True)
        results.append(run(name, args))
        if args.json:  # After every model, so that an interrupted run keeps its figures.
            report.write_json(args.json, facts, results)
    print(report.render(facts, results))
    return int(any(result.errors for result in results))


if __name__ == "__main__":
    sys.exit(main())
