"""What a file in `subjects` defines, and the settings under which it runs."""

import abc
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from benchmarks.harness.results import EAGER, OURS, Row


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"  # or "cuda", or "simulated"
    quick: bool = False
    scale: int = 1  # multiplies each model's batch
    without: tuple[str, ...] = ()  # parts of the names of peers

    @property
    def tensor_device(self) -> str:
        return "cuda" if self.device == "cuda" else "cpu"

    @property
    def shrink(self) -> int:
        """The factor by which a case divides its sizes."""
        return 16 if self.quick else 1

    def wants(self, contender: str) -> bool:
        is_excluded = any(part.lower() in contender.lower() for part in self.without)
        return contender in (EAGER, OURS) or not is_excluded


@dataclass(frozen=True)
class Case(abc.ABC):
    """What one row measures. A summary may merge the rows of one `work` into ranges."""

    work: str
    size: str = ""

    @property
    def title(self) -> str:
        return Row(self.work, self.size).title

    @abc.abstractmethod
    def measure(self, settings: Settings, row: Row) -> None:
        """Checks the results, and adds the figures to the row."""


@dataclass(frozen=True)
class Subject:
    description: str  # It stands above the tables in results.md.
    cases: Callable[[Settings], Iterable[Case]]
    devices: tuple[str, ...] = ("cpu", "cuda")
    default_on: str | None = "cpu"  # the device on which it runs when no subject is named
    unit: str = "ms"
    side_by_side: bool = False  # whether its cases compile in several processes at once


def shape_name(*sizes: int) -> str:
    return " x ".join(f"{size:,}" for size in sizes)
