"""How a body lies in a world: its handedness, and the way to each of its sides."""

from dataclasses import dataclass

import numpy as np

from xvox.geometry.affines import Floats
from xvox.orientation.vocabulary import WorldTerms, ends, opposite

UP, FRONT, RIGHT = range(3)

# Where a term may point on the body, as (axis, sign), likeliest first. A quadruped's head is in
# front and its back is up; beside human terms that take those places, they turn upright.
_PLACES = {
    "left-to-right": [(RIGHT, 1)],
    "posterior-to-anterior": [(FRONT, 1)],
    "inferior-to-superior": [(UP, 1)],
    "caudal-to-rostral": [(FRONT, 1), (UP, 1)],
    "caudal-to-cranial": [(FRONT, 1), (UP, 1)],
    "ventral-to-dorsal": [(UP, 1), (FRONT, -1)],
}


@dataclass(frozen=True, eq=False)
class Body:
    """Rows of ``axes`` are the world directions (z, y, x) of up, front and right.

    Rows missing from ``known`` are filled in as near to RAS as a right-handed world allows.
    """

    axes: Floats
    known: frozenset[int]

    @classmethod
    def of(cls, terms: WorldTerms) -> "Body":
        axes = np.zeros((3, 3))
        ways: dict[str, Floats] = {}
        for term, way in zip(terms, np.eye(3), strict=True):
            if term is not None:
                ways |= {term: way, opposite(term): -way}
        for term, places in _PLACES.items():
            free = [(axis, sign) for axis, sign in places if not axes[axis].any()]
            if term in ways and free:
                axis, sign = free[0]
                axes[axis] = sign * ways[term]
        known = frozenset(axis for axis in range(3) if axes[axis].any())
        return cls(_completed(axes), known)

    @property
    def handedness(self) -> int:
        """+1 where the world's (x, y, z) is right-handed, -1 where it is a mirror image."""
        return 1 if np.linalg.det(self.axes) > 0 else -1


def named_sides(terms: WorldTerms) -> list[tuple[str, Floats]]:
    """Each side that the terms name, with the world direction that leads to it."""
    return [
        (side, sign * np.eye(3)[axis])
        for axis, term in enumerate(terms)
        if term is not None
        for side, sign in zip(ends(term), (-1, 1), strict=True)
    ]


def _completed(axes: Floats) -> Floats:
    missing = [axis for axis in range(3) if not axes[axis].any()]
    unused = [axis for axis in range(3) if not axes[:, axis].any()]
    axes[missing, unused] = 1
    if missing and np.linalg.det(axes) < 0:
        axes[missing[-1]] *= -1
    return axes
