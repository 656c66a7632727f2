"""The rows of the tables in docs/performance.md, and the checks of their targets.

`str(row)` is the row in Markdown, which never shows a target. `row.check()` returns the verdict
that run.py prints, or None if the row has no target.
"""

from dataclasses import dataclass
from typing import NamedTuple

TIMES = "\N{MULTIPLICATION SIGN}"
COLUMNS = ("Task", "Peer", "xvox", "Peer's figure", "Ratio")


class Verdict(NamedTuple):
    is_met: bool
    description: str


@dataclass(frozen=True)
class Row:
    """A figure of xvox and its peer's. ``target`` is the lowest acceptable ``theirs / ours``."""

    work: str
    peer: str
    ours: float
    theirs: float
    target: float | None = None
    unit: str = "s"

    columns = COLUMNS

    @property
    def ratio(self):
        return self.theirs / self.ours

    def check(self):
        if self.target is None:
            return None
        result = f"{self.ratio:.2f}{TIMES}, target at least {self.target:.2f}{TIMES}"
        return Verdict(self.ratio >= self.target, f"{self.work}, against {self.peer}: {result}")

    def __str__(self):
        figures = (_format_figure(value, self.unit) for value in (self.ours, self.theirs))
        return _format_row(self.work, self.peer, *figures, f"{self.ratio:.2f}{TIMES}")


@dataclass(frozen=True)
class SoloRow:
    """A figure that has no peer. ``limit`` is its highest acceptable value."""

    work: str
    value: float
    limit: float
    unit: str = "s"

    columns = COLUMNS

    def check(self):
        value, limit = (_format_figure(number, self.unit) for number in (self.value, self.limit))
        return Verdict(self.value <= self.limit, f"{self.work}: {value}, target at most {limit}")

    def __str__(self):
        return _format_row(self.work, "", _format_figure(self.value, self.unit), "", "")


@dataclass(frozen=True)
class GrowthRow:
    """The figures of xvox for a small and a large volume. There is no target."""

    work: str
    small: float
    large: float
    unit: str = "s"

    columns = ("Task", "512³", f"5120{TIMES}512{TIMES}512")

    def check(self):
        return None

    def __str__(self):
        figures = (_format_figure(value, self.unit) for value in (self.small, self.large))
        return _format_row(self.work, *figures)


def format_header(columns):
    return f"{_format_row(*columns)}\n{'|---' * len(columns)}|"


def format_table(rows):
    return "\n".join([format_header(rows[0].columns), *map(str, rows)])


def _format_row(*cells):
    return f"| {' | '.join(cells)} |"


def _format_figure(value, unit):
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    return f"{value:.0f} {unit}".strip() if value >= 100 else f"{value:.3g} {unit}".strip()
