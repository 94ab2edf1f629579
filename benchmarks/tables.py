"""Markdown tables, and the one rule for which figures are fit to print."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from benchmarks.timing import spread

Samples = Sequence[float]

MAX_SPREAD = 0.15
WITHHELD = "too noisy"
MIB = 2**20


def is_steady(*timings: Samples) -> bool:
    return all(spread(samples) <= MAX_SPREAD for samples in timings)


def speedup(samples: Samples, baseline: Samples) -> float:
    return statistics.median(baseline) / statistics.median(samples)


def time_cell(samples: Samples, unit: float) -> str:
    if not is_steady(samples):
        return f"{WITHHELD}: ±{spread(samples):.0%}"
    value = statistics.median(samples) / unit
    digits = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:.{digits}f} ±{spread(samples):.0%}"


@dataclass
class Score:
    """Writes figures beside their targets, and counts the verdicts."""

    met: int = 0
    missed: int = 0
    withheld: int = 0

    def cell(
        self, value: float, goal: float | None, style: str = ".2f", at_most: bool = False
    ) -> str:
        if goal is None:
            return f"{value:{style}}"
        missed = value > goal if at_most else value < goal
        self.met += not missed
        self.missed += missed
        return f"{value:{style}} ({goal:{style}})" + "!" * missed

    def speed_cell(self, samples: Samples, baseline: Samples, goal: float | None = None) -> str:
        if is_steady(samples, baseline):
            return self.cell(speedup(samples, baseline), goal)
        return self.withhold(goal)

    def withhold(self, goal: float | None) -> str:
        self.withheld += goal is not None
        return WITHHELD

    def summary(self) -> str:
        return f"\nTargets: {self.met} met, {self.missed} missed, {self.withheld} {WITHHELD}."


def machine_line(facts: Mapping[str, str]) -> str:
    return "; ".join(f"{name}: {value}" for name, value in facts.items())


def heading(title: str, columns: Sequence[str]) -> str:
    return f"\n### {title}\n\n{row(columns)}\n{row(['-'] * len(columns))}"


def row(cells: Sequence[str]) -> str:
    return f"|{'|'.join(cells)}|"
