"""Describe a world by its unit and anatomy, and the reference spaces that it maps to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from xvox.geometry.affines import Floats, compose
from xvox.geometry.units import length_ratio
from xvox.orientation.report import Evidence
from xvox.orientation.vocabulary import UNKNOWN, WorldTerms, opposite, to_pair

UNCERTAINTY_LOST = (
    "One of these arrays has an assumed or conflicting orientation, and xarray would give the "
    "result a certain one. Resolve it with da.vox.set_orientation, or mark both as uncertain "
    "with a, b = xr.align(a, b) while they still have their geometry."
)
ATTRIBUTE = "affines"  # The attribute that shows an array's reference spaces.


@dataclass(frozen=True)
class WorldFrame:
    """The unit and the anatomy of z, y and x. None stands for unknown."""

    units: str | None = None
    terms: WorldTerms = UNKNOWN
    evidence: Evidence = field(default_factory=Evidence, compare=False)

    def find_conflict(self, other: "WorldFrame") -> str | None:
        """Return why equal coordinates mean different places, ignoring what is unknown."""
        if self == other:
            return None
        if self.units and other.units and self.units != other.units:
            return f"their units are {self.units!r} and {other.units!r}"
        terms = {pair for frame in (self, other) for pair in enumerate(frame.terms) if pair[1]}
        # Each axis may have only one term, and each anatomical axis only one world axis.
        if not len(terms) == len(dict(terms)) == len({to_pair(str(term)) for _, term in terms}):
            return f"their z, y, x run {self.terms} and {other.terms}"
        return None

    def fill_from(self, other: "WorldFrame") -> "WorldFrame":
        """Add the uncertainty of ``other``, and fill unknowns from it unless the two conflict."""
        if self == other or self.find_conflict(other):
            return self.add_uncertainty(other)
        terms = tuple(mine or theirs for mine, theirs in zip(self.terms, other.terms, strict=True))
        evidence = self.evidence if any(self.terms) else other.evidence
        completed = WorldFrame(self.units or other.units, terms, evidence)
        return completed.add_uncertainty(self).add_uncertainty(other)

    def add_uncertainty(self, other: "WorldFrame") -> "WorldFrame":
        """Return this frame with an orientation that is uncertain wherever that of ``other`` is."""
        evidence = self.evidence.with_doubts(other.evidence.doubts)
        return self if evidence is self.evidence else replace(self, evidence=evidence)

    def is_as_uncertain(self, other: "WorldFrame") -> bool:
        return self.add_uncertainty(other) is self


def frame_to_frame(source: WorldFrame, target: WorldFrame) -> Floats:
    """Return the affine between two frames. An unknown unit or term is taken to be the other's."""
    ratio = length_ratio(source.units, target.units) if source.units and target.units else 1.0
    linear = np.zeros((3, 3))
    for column, term in enumerate(source.terms):
        if term and term in target.terms:
            linear[target.terms.index(term), column] = ratio
        elif term and opposite(term) in target.terms:
            linear[target.terms.index(opposite(term)), column] = -ratio
        elif not (term and target.terms[column]):
            linear[column, column] = ratio
    # A known axis may have taken the row of one that neither knows, as in a NIfTI file.
    crowded, empty = (np.flatnonzero(np.count_nonzero(linear, axis=1) == n) for n in (2, 0))
    if len(crowded) == len(empty) == 1 and not (source.terms[crowded[0]] or target.terms[empty[0]]):
        linear[crowded, crowded], linear[empty, crowded] = 0, ratio
    if not linear.any(axis=1).all():
        raise ValueError(
            f"Cannot relate a world whose z, y, x run {source.terms} to one where they run "
            f"{target.terms}. Describe both in the same terms with da.vox.set_orientation."
        )
    return compose(linear, 0)


@dataclass(frozen=True, eq=False)
class Space:
    """``matrix`` maps the world to the space: (4, 4), or one per pose.

    xarray copies attrs as they are, so after a selection of poses they still show an earlier
    matrix. ``earlier`` keeps those matrices, to tell them from a new entry by the user.
    """

    matrix: Floats
    frame: WorldFrame
    earlier: tuple[Floats, ...] = ()

    def has_had(self, entry: Any) -> bool:
        return any(np.array_equal(entry, known) for known in (self.matrix, *self.earlier))

    def select(self, rows: Any) -> "Space":
        if self.matrix.ndim == 2:
            return self
        return Space(self.matrix[rows], self.frame, (self.matrix, *self.earlier))

    def agrees_with(self, other: "Space") -> bool:
        return self is other or is_same_affine(self.matrix, other.matrix)


def is_same_affine(first: Floats, second: Floats) -> bool:
    """Return whether the affines agree within the rounding of float32 headers, at any scale."""
    ends = np.stack(np.broadcast_arrays(first, second))[..., :3, :]
    linear, shift = np.abs(ends[..., :3]).max(initial=0), np.abs(ends[..., 3]).max(initial=0)
    tolerance = 1e-5 * np.array([linear, linear, linear, shift + linear])
    return bool((np.abs(ends[0] - ends[1]) <= tolerance).all())


def stack_spaces(parts: Iterable[tuple[Mapping[str, Space], int]]) -> dict[str, Space]:
    """Concatenate spaces along the poses. Each part comes with its number of poses."""
    parts = list(parts)
    stacked = {}
    for name in {name: None for spaces, _ in parts for name in spaces}:
        found = [(spaces[name], count) for spaces, count in parts if name in spaces]
        first = found[0][0]
        earlier = (first.matrix, *first.earlier)
        if all(space.matrix.ndim == 2 and space.agrees_with(first) for space, _ in found):
            stacked[name] = first
        elif len(found) == len(parts):
            stacks = [np.broadcast_to(space.matrix, (count, 4, 4)) for space, count in found]
            stacked[name] = Space(np.concatenate(stacks), first.frame, earlier)
        else:
            raise ValueError(
                f"Only some of these poses have the reference space {name!r}, and it differs "
                f"between them. Give it to the others too, in attrs[{ATTRIBUTE!r}]."
            )
    return stacked


class SpaceMatrices(dict[str, Floats]):
    """The value of ``attrs["affines"]``. xarray compares attrs, which fails for a plain dict."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._original = {name: np.array(matrix) for name, matrix in self.items()}

    def is_untouched(self, name: str) -> bool:
        return name in self._original and np.array_equal(self[name], self._original[name])

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Mapping)
            and self.keys() == other.keys()
            and all(np.array_equal(matrix, other[name]) for name, matrix in self.items())
        )

    def __ne__(self, other: object) -> bool:
        return not self == other
