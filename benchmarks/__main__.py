"""Checks and measures each subject, and prints its tables.

It needs requirements/bench.txt, and times OpenVINO if that is installed too. Each subject is one
file in benchmarks/subjects, and benchmarks/results.md describes its rows.

With no subject, it measures every published CPU table, in about 30 minutes on two Zen 5 cores. With
`--device cuda` it measures gpu_models and gpu_layers, which need liger-kernel unless you pass
`--without liger`. They hold all their models at once, so choose some with `--only` on a GPU with
less than 80 GB. Most other subjects run there too, if you name them.

The subject `architectures` takes about an hour. It compares one step of each architecture of
torchvision, timm and Transformers with eager's: its gradients, its peak and its wait.
"""

import argparse
import gc
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import subjects
from benchmarks.harness import machine, processes, publish, tables
from benchmarks.harness.results import Row, Table
from benchmarks.harness.subject import Case, Settings


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("subjects", nargs="*", metavar="SUBJECT", help=f"any of {', '.join(subjects.NAMES)}")
    add(
        "--device",
        choices=("cpu", "cuda", "simulated"),
        default="cpu",
        help="simulated is --quick with a GPU's decisions",
    )
    add("--only", type=re.compile, default="", metavar="PATTERN", help="of the rows' titles")
    add("--without", nargs="+", default=(), metavar="PEER", help="such as inductor or liger")
    add("--quick", action="store_true", help="tiny sizes, to see that all works on any device")
    add("--scale", type=int, default=1, help="multiplies each model's batch, for many cores")
    add("--out", type=Path, metavar="FOLDER", help="save the results there, row by row")
    add("--publish", action="store_true", help="write each finished subject into the manual")
    add("--publish-from", type=Path, metavar="FOLDER", help="only publish what --out saved there")
    return parser


def select(names: Sequence[str], only: re.Pattern, settings: Settings) -> dict[str, list[Case]]:
    """Raises ValueError if the arguments ask for something that cannot run."""
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and PyTorch sees none")
    kind = "cpu" if settings.device == "cpu" else "cuda"
    chosen = {}
    for name in names or [x for x in subjects.NAMES if subjects.load(x).default_on == kind]:
        subject = subjects.load(name)
        if kind not in subject.devices and not (subject.side_by_side and settings.quick):
            raise ValueError(f"{name} runs only with --device {subject.devices[0]}")
        if cases := [case for case in subject.cases(settings) if only.search(case.title)]:
            chosen[name] = cases
    if not chosen:
        raise ValueError(f"no row's title matches {only.pattern!r}")
    return chosen


def measure(chosen: dict[str, list[Case]], settings: Settings) -> Iterator[tuple[str, Row]]:
    """Gives each row, with its subject's name, as soon as it is known."""
    together = [name for name in chosen if subjects.load(name).side_by_side]
    if together:
        yield from processes.side_by_side([(x, c) for x in together for c in chosen[x]], settings)
    machine.warm_allocator()
    for name, case in [(x, case) for x in chosen if x not in together for case in chosen[x]]:
        row = Row(case.work, case.size)
        with machine.using(settings.device), row.attempt("measurement"):
            case.measure(settings, row)
        gc.collect()
        yield name, row


def run(chosen: dict[str, list[Case]], settings: Settings, args: argparse.Namespace) -> bool:
    """Returns whether every result was right."""
    results = {name: Table(name, machine.describe(settings)) for name in chosen}
    start = time.monotonic()
    for name, row in measure(chosen, settings):
        print(f"{time.monotonic() - start:4.0f} s  {name}: {row.title}", file=sys.stderr)
        table, titles = results[name], [case.title for case in chosen[name]]
        table.rows = sorted([*table.rows, row], key=lambda row: titles.index(row.title))
        is_done = len(table.rows) == len(titles)
        table.is_whole = is_done and not settings.quick and not args.only.pattern
        if args.out:
            args.out.mkdir(parents=True, exist_ok=True)
            table.save(args.out / f"{name}.{settings.device}.json")
        if is_done:
            print(f"\n## {name}\n\n{tables.full(table, subjects.load(name).unit)}\n", flush=True)
        if is_done and args.publish:
            publish.publish(table, f"{name}.{settings.device}")
    return not any(row.errors for table in results.values() for row in table.rows)


def publish_from(folder: Path) -> None:
    saved = {path.stem: Table.load(path) for path in sorted(folder.glob("*.json"))}
    if not saved:
        raise ValueError(f"{folder} has no results")
    if partial := [name for name, table in saved.items() if not table.is_whole]:
        raise ValueError(f"{', '.join(partial)}: rows are missing, or ran at tiny sizes")
    for name, table in saved.items():
        publish.publish(table, name)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(arguments)
    # The simulated grid is far too slow for real sizes.
    quick = args.quick or args.device == "simulated"
    settings = Settings(args.device, quick, args.scale, tuple(args.without))
    try:
        if args.publish_from:
            publish_from(args.publish_from)
            return 0
        if args.publish and (quick or args.only.pattern):
            raise ValueError("--publish needs every row at its real size")
        chosen = select(args.subjects, args.only, settings)
    except ValueError as error:
        parser.error(str(error))
    return int(not run(chosen, settings, args))


if __name__ == "__main__":
    # With an earlier run's cache, Inductor's first step would seem short.
    with tempfile.TemporaryDirectory(prefix="postops-", ignore_cleanup_errors=True) as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        sys.exit(main())
