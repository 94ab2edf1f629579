"""Draws each model's kept memory and step time in training, from the model benchmark's JSON."""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from benchmarks.models.report import Rows
from benchmarks.models.results import Result, Run
from benchmarks.tables import MIB, WITHHELD, is_steady

Bar = tuple[float, str]  # Its length as a fraction of eager's, and its label.

CONTENDERS = {
    "eager": ("eager PyTorch", "#b4b4b4"),
    "postops": ('backend="postops"', "#0072b2"),
    "inductor": ("Inductor", "#e69f00"),
}


def memory_bar(result: Result, contender: str) -> Bar:
    kept = result.kept_bytes
    return kept[contender] / kept["eager"], f"{kept[contender] / MIB:.0f} MiB"


def time_bar(result: Result, contender: str) -> Bar:
    samples, eager = result.seconds[contender], result.seconds["eager"]
    if not is_steady(samples, eager):
        return 0, WITHHELD
    seconds = statistics.median(samples)
    return seconds / statistics.median(eager), f"{seconds * 1e3:.0f} ms"


def draw_panel(axes: Axes, title: str, rows: Rows, bar: Callable[[Result, str], Bar]) -> None:
    height = 0.82 / len(CONTENDERS)
    for place, (_, result) in enumerate(rows):
        for offset, (contender, (_, color)) in enumerate(CONTENDERS.items(), -1):
            if contender in result.seconds:
                length, label = bar(result, contender)
                drawn = axes.barh(place + offset * height, length, height, color=color)
                weight = "bold" if contender == "postops" else "normal"
                axes.bar_label(drawn, [label], padding=3, fontsize=8, weight=weight)
    axes.set_title(title, loc="left")
    axes.set_xlabel("Share of eager's; shorter is better")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.margins(x=0.14, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def draw(rows: Rows, path: Path) -> None:
    size = (10, 1.3 + 0.52 * len(rows))
    figure, (memory, time) = pyplot.subplots(1, 2, figsize=size, sharey=True, layout="constrained")
    draw_panel(memory, "Memory kept for backward", rows, memory_bar)
    draw_panel(time, "Time for forward and backward", rows, time_bar)
    memory.set_yticks(range(len(rows)), [f"{case.title}\nbatch {case.batch}" for case, _ in rows])
    memory.invert_yaxis()
    keys = [Patch(label=label, color=color) for label, color in CONTENDERS.values()]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models.chart", description=__doc__)
    parser.add_argument("json", type=Path, help="from `python -m benchmarks.models --json`")
    parser.add_argument("image", type=Path, help="the image to write")
    args = parser.parse_args()
    if not args.json.exists() or not (rows := Run.load(args.json).rows("training")):
        parser.error(f"{args.json} has no training results; run the model benchmark first")
    draw(rows, args.image)


if __name__ == "__main__":
    main()
