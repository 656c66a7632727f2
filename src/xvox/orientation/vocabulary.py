"""The 24 anatomical terms of RFC-4. ``A-to-B`` grows from A towards B."""

from collections.abc import Mapping
from typing import TypeAlias

from xvox.geometry.affines import WORLD_AXES

# The terms of the world's z, y and x; None where unknown.
WorldTerms: TypeAlias = tuple[str | None, ...]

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


def ends(term: str) -> tuple[str, str]:
    start, _, end = term.partition("-to-")
    return start, end


def opposite(term: str) -> str:
    return "-to-".join(reversed(ends(term)))


def pair_of(term: str) -> frozenset[str]:
    return frozenset(ends(term))


_TERM_OF_LETTER = {LETTERS[ends(term)[1]]: term for term in TERMS if ends(term)[1] in LETTERS}


def parse_world_terms(orientation: str | Mapping[str, str | None] | None) -> WorldTerms:
    """Read a code that says where x, y and z point, or terms by axis name.

    >>> parse_world_terms("LPS")
    ('inferior-to-superior', 'anterior-to-posterior', 'right-to-left')
    >>> parse_world_terms({"z": "rostral-to-caudal"})
    ('rostral-to-caudal', None, None)
    """
    if orientation is None:
        return UNKNOWN
    by_axis = _parse_code(orientation) if isinstance(orientation, str) else orientation
    if strangers := [axis for axis in by_axis if axis not in WORLD_AXES]:
        raise ValueError(f"orientation describes the world axes z, y and x, not {strangers}.")
    known = [term for term in by_axis.values() if term is not None]
    for term in known:
        if term not in TERMS:
            raise ValueError(f"{term!r} is not an anatomical term. Use one of: {', '.join(TERMS)}.")
    if len({pair_of(term) for term in known}) < len(known):
        raise ValueError(f"orientation={orientation!r} gives two axes the same anatomical axis.")
    return tuple(by_axis.get(axis) for axis in WORLD_AXES)


def _parse_code(code: str) -> Mapping[str, str | None]:
    if len(code) != 3 or not set(code.upper()) <= set(_TERM_OF_LETTER):
        raise ValueError(
            f"{code!r} is not an orientation code. Give three of the letters L, R, A, P, S, I "
            "for where x, y and z point, such as 'RAS', or a dict of terms by axis."
        )
    return {axis: _TERM_OF_LETTER[letter] for axis, letter in zip("xyz", code.upper(), strict=True)}
