"""Draws each model's peak memory against its step time, from the step benchmark's JSON."""

import argparse
import itertools
import statistics
from pathlib import Path

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

from benchmarks.models.results import Result, Run
from benchmarks.steps.language_models import MODELS
from benchmarks.steps.measure import CONTENDERS
from benchmarks.tables import MIB, WITHHELD, is_steady

OURS = {"color": "#0072b2", "weight": "bold", "fontsize": 12}
OTHERS = {"color": "#505050", "fontsize": 10}
GAP = 7  # Between a point and its label, in points.
# Where a label may stand beside its point, best first: a direction, and the text's alignment.
PLACES = [
    ((1, 0), "left", "center"),
    ((-1, 0), "right", "center"),
    ((0, 1), "center", "bottom"),
    ((0, -1), "center", "top"),
    ((0.5, 0.7), "left", "bottom"),
    ((0.5, -0.7), "left", "top"),
    ((-0.5, 0.7), "right", "bottom"),
    ((-0.5, -0.7), "right", "top"),
]


def draw_panel(axes: Axes, title: str, result: Result) -> list[Annotation]:
    """Returns the points' labels, which can be placed only once the figure is laid out."""
    labels, notes = [], []
    for contender, name in CONTENDERS.items():
        samples = result.seconds.get(contender)
        if samples and is_steady(samples):
            is_ours = contender == "postops"
            style = OURS if is_ours else OTHERS
            point = statistics.median(samples), result.peak_bytes[contender] / MIB
            axes.scatter(*point, s=110 if is_ours else 36, color=style["color"])
            labels.append(axes.annotate(name, point, (0, 0), textcoords="offset points", **style))
            labels[-1].set_in_layout(False)
        elif samples or contender in result.errors:
            notes.append(f"{name}: {WITHHELD if samples else 'failed'}")
    axes.text(0.02, 0.02, "\n".join(notes), transform=axes.transAxes, va="bottom", fontsize=9)
    axes.set_title(title, loc="left", weight="bold")
    axes.set(xlabel="Step time, s", ylabel="Peak memory, MiB")
    axes.margins(x=0.45)
    axes.set_ylim(0, 1.15 * max(result.peak_bytes.values()) / MIB)
    axes.spines[["top", "right"]].set_visible(False)
    return labels


def place_labels(axes: Axes, labels: list[Annotation]) -> None:
    """Gives each the place where it covers the least of the others and stays inside the panel."""
    radius = 0.7 * GAP * axes.figure.dpi / 72
    centres = (axes.transData.transform(label.xy) for label in labels)
    points = [Bbox([centre - radius, centre + radius]) for centre in centres]
    # Twice, so that the first labels can make way for the last.
    for label in itertools.chain(labels, labels):
        taken = points + [other.get_window_extent() for other in labels if other is not label]
        costs = []
        for place in PLACES:
            box = _move(label, *place).padded(1)
            outside = _overlap(box, box) - _overlap(box, axes.bbox)
            costs.append(outside + sum(_overlap(box, other) for other in taken))
        _move(label, *PLACES[costs.index(min(costs))])


def _move(label: Annotation, direction: tuple[float, float], across: str, up: str) -> Bbox:
    label.set(position=(GAP * direction[0], GAP * direction[1]), ha=across, va=up)
    return label.get_window_extent()


def _overlap(first: Bbox, second: Bbox) -> int:
    shared = Bbox.intersection(first, second)
    return 0 if shared is None else round(shared.width * shared.height)


def draw(run: Run, path: Path) -> None:
    figure, grid = pyplot.subplots(2, 2, figsize=(10, 6.4), dpi=110, layout="constrained")
    labels = {
        axes: draw_panel(axes, model.title, run.results[name])
        for axes, (name, model) in zip(grid.flat, MODELS.items(), strict=True)
    }
    processor = f"{run.machine['CPU']}, {run.machine['threads']} threads"
    figure.supxlabel(f"Forward and backward; lower left is better. {processor}", fontsize=10)
    figure.draw_without_rendering()
    for axes in grid.flat:
        place_labels(axes, labels[axes])
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps.chart", description=__doc__)
    parser.add_argument("json", type=Path, help="from `python -m benchmarks.steps --json`")
    parser.add_argument("image", type=Path, help="the image to write")
    args = parser.parse_args()
    if not args.json.exists():
        parser.error(f"{args.json} does not exist; run the step benchmark first")
    run = Run.load(args.json)
    if untimed := [name for name in MODELS if not run.results.get(name, Result()).seconds]:
        parser.error(f"{args.json} has no times for {', '.join(untimed)}")
    draw(run, args.image)


if __name__ == "__main__":
    main()
