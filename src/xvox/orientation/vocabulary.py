"""The 24 anatomical terms of RFC-4, and the directions of voxel axes and the body in a world.

The term ``A-to-B`` describes an axis whose coordinate increases from side A towards side B.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from xvox.geometry.affines import WORLD_AXES, Floats

WorldTerms: TypeAlias = tuple[str | None, ...]  # for the world's z, y and x; None where unknown

_PAIRS = (
    ("left", "right"),
    ("posterior", "anterior"),
    ("inferior", "superior"),
    ("ventral", "dorsal"),
    ("caudal", "rostral"),
    ("caudal", "cranial"),
    ("palmar", "dorsal"),
    ("plantar", "dorsal"),
    ("proximal", "distal"),
    ("superficial", "deep"),
    ("basal", "apical"),
    ("base", "apex"),
)
TERMS = tuple(f"{a}-to-{b}" for pair in _PAIRS for a, b in (pair, pair[::-1]))
LETTERS = {side: side[0].upper() for pair in _PAIRS[:3] for side in pair}
UNKNOWN: WorldTerms = (None, None, None)
RAS: WorldTerms = ("inferior-to-superior", "posterior-to-anterior", "left-to-right")

UP, FRONT, RIGHT = range(3)

# The body directions that a term can mean, as (axis, sign), with the likeliest first. A quadruped's
# head is in front and its back is up, but it stands upright if human terms take those directions.
_BODY_DIRECTIONS = {
    "left-to-right": [(RIGHT, 1)],
    "posterior-to-anterior": [(FRONT, 1)],
    "inferior-to-superior": [(UP, 1)],
    "caudal-to-rostral": [(FRONT, 1), (UP, 1)],
    "caudal-to-cranial": [(FRONT, 1), (UP, 1)],
    "ventral-to-dorsal": [(UP, 1), (FRONT, -1)],
}


def split_term(term: str) -> tuple[str, str]:
    start, _, end = term.partition("-to-")
    return start, end


def opposite(term: str) -> str:
    return "-to-".join(reversed(split_term(term)))


def abbreviate(directions: Sequence[str | None]) -> str:
    """Return a code such as ``LAS`` for where i, j and k point, given the terms of k, j and i."""
    sides = [(term or "?").rpartition("-to-")[2] for term in reversed(directions)]
    marks = [LETTERS.get(side, side) for side in sides]
    return ("" if max(map(len, marks)) == 1 else ",").join(marks)


def to_pair(term: str) -> frozenset[str]:
    return frozenset(split_term(term))


_TERM_OF_LETTER = {
    LETTERS[split_term(term)[1]]: term for term in TERMS if split_term(term)[1] in LETTERS
}


def parse_world_terms(orientation: str | Mapping[str, str | None] | None) -> WorldTerms:
    """Parse a code that says where x, y and z point, or terms by axis name.

    >>> parse_world_terms("LPS")
    ('inferior-to-superior', 'anterior-to-posterior', 'right-to-left')
    >>> parse_world_terms({"z": "rostral-to-caudal"})
    ('rostral-to-caudal', None, None)
    """
    if orientation is None:
        return UNKNOWN
    by_axis = _parse_code(orientation) if isinstance(orientation, str) else orientation
    if unknown_axes := [axis for axis in by_axis if axis not in WORLD_AXES]:
        raise ValueError(f"orientation describes the world axes z, y and x, not {unknown_axes}.")
    known = [term for term in by_axis.values() if term is not None]
    for term in known:
        if term not in TERMS:
            raise ValueError(f"{term!r} is not an anatomical term. Use one of: {', '.join(TERMS)}.")
    if len({to_pair(term) for term in known}) < len(known):
        raise ValueError(f"orientation={orientation!r} gives two axes the same anatomical axis.")
    return tuple(by_axis.get(axis) for axis in WORLD_AXES)


def _parse_code(code: str) -> Mapping[str, str | None]:
    if len(code) != 3 or not set(code.upper()) <= set(_TERM_OF_LETTER):
        raise ValueError(
            f"{code!r} is not an orientation code. Give three of the letters L, R, A, P, S, I "
            "for where x, y and z point, such as 'RAS', or a dict of terms by axis."
        )
    return {axis: _TERM_OF_LETTER[letter] for axis, letter in zip("xyz", code.upper(), strict=True)}


class AxisAnatomy(NamedTuple):
    term: str
    degrees_off: float


def nearest_world_axes(direction: Floats) -> tuple[int, ...]:
    """Return the nearest world axis for each unit column, without using any axis twice."""
    return max(
        itertools.permutations(range(3)),
        key=lambda rows: float((direction[rows, range(3)] ** 2).sum()),
    )


def derive_anatomy(
    direction: Floats, world_terms: WorldTerms, names: Sequence[str]
) -> dict[str, AxisAnatomy]:
    """Return the term of each unit column of ``direction`` whose nearest world axis has one."""
    anatomy = {}
    for column, row in enumerate(nearest_world_axes(direction)):
        term, cosine = world_terms[row], direction[row, column]
        if term is not None:
            degrees = float(np.degrees(np.arccos(min(abs(cosine), 1.0))))
            anatomy[names[column]] = AxisAnatomy(term if cosine > 0 else opposite(term), degrees)
    return anatomy


@dataclass(frozen=True, eq=False)
class Body:
    """How a body lies in a world. The rows of ``axes`` point up, front and right, as (z, y, x).

    Rows that are not in ``known`` are guessed, as close to RAS as a right-handed world allows.
    """

    axes: Floats
    known: frozenset[int]

    @classmethod
    def from_terms(cls, terms: WorldTerms) -> "Body":
        axes = np.zeros((3, 3))
        directions: dict[str, Floats] = {}
        for term, direction in zip(terms, np.eye(3), strict=True):
            if term is not None:
                directions |= {term: direction, opposite(term): -direction}
        for term, candidates in _BODY_DIRECTIONS.items():
            free = [(axis, sign) for axis, sign in candidates if not axes[axis].any()]
            if term in directions and free:
                axis, sign = free[0]
                axes[axis] = sign * directions[term]
        known = frozenset(axis for axis in range(3) if axes[axis].any())
        return cls(_fill_unknown_axes(axes), known)

    @property
    def handedness(self) -> int:
        """The sign +1 if the world's (x, y, z) is right-handed, or -1 if it is a mirror image."""
        return 1 if np.linalg.det(self.axes) > 0 else -1


def list_sides(terms: WorldTerms) -> list[tuple[str, Floats]]:
    """List each side that the terms name, with the world direction that leads to it."""
    return [
        (side, sign * np.eye(3)[axis])
        for axis, term in enumerate(terms)
        if term is not None
        for side, sign in zip(split_term(term), (-1, 1), strict=True)
    ]


def _fill_unknown_axes(axes: Floats) -> Floats:
    missing = [axis for axis in range(3) if not axes[axis].any()]
    unused = [axis for axis in range(3) if not axes[:, axis].any()]
    axes[missing, unused] = 1
    if missing and np.linalg.det(axes) < 0:
        axes[missing[-1]] *= -1
    return axes
