"""Check small models of many families against eager, and print their memory as Markdown."""

import argparse
import sys
from importlib.metadata import version

from benchmarks import machine, tables
from benchmarks.agreement import exact_convolutions
from benchmarks.families.measure import FAMILIES, Comparison, compare, kept_groups

MODES = {"float32": "in float32", "autocast": "under bfloat16 autocast"}
COLUMNS = ["family", "kept: eager", "kept: ours", "less", "peak: eager", "peak: ours", "less"]
LIBRARIES = ("torchvision", "timm", "transformers", "peft")


def memory_cells(memory: Comparison) -> list[str]:
    cells = []
    for eager, ours in (memory.eager.kept, memory.ours.kept), (memory.eager.peak, memory.ours.peak):
        less = f"{1 - ours / eager:.1%}" + "!" * (ours > eager)
        cells += [_mebibytes(eager), _mebibytes(ours), less]
    return cells


def print_memory(families: list[str], mode: str, device: str) -> list[str]:
    """Returns the failures."""
    print(tables.heading(f"One step {MODES[mode]}: memory, MiB", COLUMNS), flush=True)
    failures = []
    for family in families:
        try:
            cells = memory_cells(compare(family, mode == "autocast", device))
        except Exception as error:  # One broken family should not cost the rest of the table.
            failures.append(_failure(family, mode, error))
            cells = ["", "FAILED", "", "", "", ""]
        print(tables.row([family, *cells]), flush=True)
    return failures


def print_kept(families: list[str], mode: str, count: int, device: str) -> list[str]:
    """Returns the failures."""
    columns = ["family", "MiB", "operators", "source", "reason"]
    print(tables.heading(f"The most that is kept {MODES[mode]}", columns), flush=True)
    failures = []
    for family in families:
        try:
            groups = kept_groups(family, mode == "autocast", device)
        except Exception as error:
            failures.append(_failure(family, mode, error))
            continue
        for (operators, source, reason), size in groups.most_common(count):
            cells = [family, _mebibytes(size), ", ".join(operators), source, reason]
            print(tables.row(cells), flush=True)
    return failures


def _mebibytes(size: int) -> str:
    return f"{size / tables.MIB:.2f}"


def _failure(family: str, mode: str, error: Exception) -> str:
    return f"FAILED, {family}, {mode}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--mode", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument(
        "--kept", type=int, default=0, metavar="N", help="list the N largest groups of kept tensors"
    )
    machine.add_device_options(parser, scales=False)
    args = parser.parse_args()
    if args.kept < 0:
        parser.error(f"--kept must be 0 or more, got {args.kept}")

    versions = {library: version(library) for library in LIBRARIES}
    device = machine.use(args.device)
    print(tables.machine_line(machine.describe(args.device) | versions))
    failures = []
    for mode in args.mode:
        with exact_convolutions():
            failures += print_memory(args.family, mode, device)
        if args.kept:
            failures += print_kept(args.family, mode, args.kept, device)
    for failure in failures:
        print(f"\n{failure}")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
