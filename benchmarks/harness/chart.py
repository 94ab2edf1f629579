"""The README's chart: each model's peak memory against its step time."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness.results import EAGER, OURS, Table
from benchmarks.harness.tables import WITHHELD, is_steady, machine_line

_STYLES = {
    OURS: {"label": "tp.compile", "color": "#0072b2", "marker": "o", "s": 150},
    "checkpointing, ours": {"label": "tp.compile with checkpointing", "color": "#56b4e9", "s": 150},
    EAGER: {"color": "#404040", "marker": "s", "s": 55},
    "checkpointing": {"color": "#009e73", "marker": "^", "s": 70},
    "checkpointing, chunked loss": {"color": "#cc79a7", "marker": "v", "s": 70},
    "Inductor, budget 0.5": {"color": "#d55e00", "marker": "D", "s": 50},
}


def draw(table: Table, path: Path) -> None:
    """Draws the table's first four rows."""
    figure = Figure(figsize=(10, 6.4), dpi=110, layout="constrained")
    legend = {}
    for axes, row in zip(figure.subplots(2, 2).flat, table.rows, strict=False):
        notes = [f"{name}: failed" for name in row.errors]
        for name, style in _STYLES.items():
            figures = row.figures.get(name, {})
            if "seconds" in figures and is_steady(row, name):
                point = axes.scatter(figures["seconds"], figures["peak"], **style)
                legend[style.get("label", name)] = point
            elif "seconds" in figures:
                notes.append(f"{name}: {WITHHELD}")
        axes.text(0.02, 0.02, "\n".join(notes), transform=axes.transAxes, va="bottom", fontsize=9)
        axes.set_title(row.work, loc="left", weight="bold")
        axes.set(xlabel="Step time, s", ylabel="Peak memory, MiB")
        axes.set(xlim=(0, 1.1 * axes.get_xlim()[1]), ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=3, frameon=False)
    machine = machine_line(table, ("CPU", "threads", "PyTorch", "torch_postops"))
    figure.supxlabel(f"Forward and backward; lower left is better\n{machine}", fontsize=10)
    figure.savefig(path)
