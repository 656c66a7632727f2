"""A measured figure beside its peer's and its target, as a row of the manual's tables."""

from dataclasses import dataclass

TIMES = "\N{MULTIPLICATION SIGN}"
HEADER = "| Work | Peer | xvox | Peer | Result | Target |\n|---|---|---|---|---|---|"


@dataclass(frozen=True)
class Row:
    """A target is ``faster`` times the peer's speed, or ``at_most`` times its figure."""

    work: str
    peer: str
    ours: float
    theirs: float
    faster: float | None = None
    at_most: float | None = None
    unit: str = "s"

    @property
    def met(self):
        if self.faster is not None:
            return self.theirs / self.ours >= self.faster
        return self.at_most is None or self.ours / self.theirs <= self.at_most

    def __str__(self):
        if self.faster is not None:
            result = f"{self.theirs / self.ours:.2f}{TIMES} as fast"
        else:
            result = f"{self.ours / self.theirs:.2f}{TIMES} the peer's"
        target = self.faster or self.at_most
        verdict = f"{target:g}{TIMES}{'' if self.met else ', **missed**'}" if target else ""
        figures = (self._figure(one) for one in (self.ours, self.theirs))
        return f"| {' | '.join([self.work, self.peer, *figures, result, verdict])} |"

    def _figure(self, value):
        value, unit = (value * 1000, "ms") if self.unit == "s" and value < 1 else (value, self.unit)
        return f"{value:.0f} {unit}".strip() if value >= 100 else f"{value:.3g} {unit}".strip()
