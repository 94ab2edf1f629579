"""Count the launches and bytes of a GPU's training step, ours and eager's, without a GPU."""

import argparse
from collections.abc import Iterable

import torch

from benchmarks import tables
from benchmarks.gpu_counts.blocks import BLOCKS, FUSIONS, Block
from benchmarks.gpu_counts.measure import count
from simulated_cuda import counting

COLUMNS = ["launches: eager", "ours", "ratio", "bytes: eager", "ours", "ratio", "less kept"]


def print_table(title: str, blocks: Iterable[Block], score: tables.Score, detail: bool) -> None:
    print(tables.heading(title, ["work", *COLUMNS]), flush=True)
    for block in blocks:
        eager, ours, elements = count(block)
        launches = eager.counts.launches, ours.counts.launches
        moved = eager.counts.bytes / elements, ours.counts.bytes / elements
        cells = [block.title, *map(str, launches)]
        cells.append(score.cell(launches[1] / launches[0], block.launches, at_most=True))
        cells += [f"{size:.0f}" for size in moved]
        # Statistics and parameters may move the last digits.
        cells.append(score.cell(round(moved[1] / moved[0], 2), block.bytes, at_most=True))
        print(tables.row([*cells, f"{1 - ours.kept_bytes / eager.kept_bytes:.0%}"]), flush=True)
        for name, counted in [("eager", eager), ("ours", ours)] if detail else []:
            for kernel, (times, size) in counted.counts.by_kernel.items():
                print(f"    {name:5} {times:3} x {kernel}: {size / elements:.1f} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_counts",
        description=f"{__doc__}\n\n{counting.__doc__}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--block", nargs="*", choices=BLOCKS, default=list(BLOCKS))
    parser.add_argument("--no-fusions", action="store_true", help="leave out the second table")
    parser.add_argument("--detail", action="store_true", help="list the kernels of each row")
    args = parser.parse_args()
    print(f"Counts, and not timings. PyTorch: {torch.__version__}\n\n{counting.__doc__}")
    print("Bytes are for each element of the input.")
    score = tables.Score()
    blocks = [BLOCKS[name] for name in args.block]
    print_table("Blocks under bfloat16 autocast, forward and backward", blocks, score, args.detail)
    if not args.no_fusions:
        print_table("Single fusions in float32, forward and backward", FUSIONS, score, args.detail)
    print(score.summary())


if __name__ == "__main__":
    main()
