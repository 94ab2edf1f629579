"""Draws speed against size, beside eager PyTorch, Inductor and the memory's limit."""

import argparse
import math
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes

from benchmarks import machine
from benchmarks.cases import Case
from benchmarks.inputs import K, size_name
from benchmarks.measure import measure

SIZES = [K * 4**power for power in range(8)]
PANELS = {
    "residual": ("Bias, leaky ReLU, add, PReLU: forward", ("eager", "inductor", "add")),
    "train": ("Bias, leaky ReLU, add: forward and backward", ("eager", "inductor")),
}
LINES = {
    "ours": {"label": "torch_postops", "color": "#0072b2", "marker": "o", "linewidth": 2.5},
    "eager": {"label": "eager PyTorch", "color": "#d55e00", "marker": "s"},
    "inductor": {"label": "torch.compile (Inductor)", "color": "#009e73", "marker": "^"},
    "add": {"label": "memory limit: one torch.add(out=)", "color": "gray", "linestyle": "--"},
}


def draw_panel(axes: Axes, work: str) -> None:
    title, peers = PANELS[work]
    results = [measure(Case("cpu", work, size, "float32", "nchw", "warm", peers)) for size in SIZES]
    if errors := [result.errors for result in results if result.errors]:
        raise RuntimeError(f"{work} gave a wrong result or none: {errors}")
    for contender in ("ours", *peers):
        speeds = [math.prod(result.shape) / result.median(contender) / 1e9 for result in results]
        axes.plot(SIZES, speeds, markersize=4, **LINES[contender])
    axes.set_xscale("log", base=2)
    axes.set_xticks(SIZES, map(size_name, SIZES))
    axes.set(title=title, xlabel="float32 elements", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def draw(path: Path) -> None:
    machine.warm_allocator()
    figure, panels = pyplot.subplots(1, len(PANELS), figsize=(10, 3.9), layout="constrained")
    for axes, work in zip(panels, PANELS, strict=True):
        draw_panel(axes, work)
    panels[0].set_ylabel("billion elements a second")
    lines, labels = panels[0].get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside lower center", ncols=len(lines), frameon=False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("path", type=Path, help="the image to write")
    draw(parser.parse_args().path)
