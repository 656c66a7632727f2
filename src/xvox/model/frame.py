"""What a world's coordinates mean."""

from dataclasses import dataclass, field

from xvox.orientation.report import Evidence
from xvox.orientation.vocabulary import UNKNOWN, WorldTerms


@dataclass(frozen=True)
class WorldFrame:
    """The unit and the anatomy of z, y and x. None stands for unknown."""

    units: str | None = None
    terms: WorldTerms = UNKNOWN
    evidence: Evidence = field(default_factory=Evidence, compare=False)
