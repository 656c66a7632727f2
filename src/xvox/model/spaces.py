"""Reference spaces: other worlds that one matrix leads to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.geometry.affines import Floats
from xvox.model.frame import WorldFrame

ATTRIBUTE = "affines"


@dataclass(frozen=True, eq=False)
class Space:
    """``matrix`` maps the world to the space: (4, 4), or one per pose.

    xarray copies attrs as they are, so after a selection of poses they still show an earlier
    matrix. ``earlier`` tells such a one from a new entry by the user.
    """

    matrix: Floats
    frame: WorldFrame
    earlier: tuple[Floats, ...] = ()

    def was(self, entry: Any) -> bool:
        return any(np.array_equal(entry, known) for known in (self.matrix, *self.earlier))

    def selected(self, rows: Any) -> "Space":
        if self.matrix.ndim == 2:
            return self
        return Space(self.matrix[rows], self.frame, (self.matrix, *self.earlier))

    def agrees_with(self, other: "Space") -> bool:
        return self is other or same_matrices(self.matrix, other.matrix)


def same_matrices(first: Floats, second: Floats) -> bool:
    """Equal but for the rounding of float32 headers, at any magnitude."""
    ends = np.stack(np.broadcast_arrays(first, second))[..., :3, :]
    linear, shift = np.abs(ends[..., :3]).max(initial=0), np.abs(ends[..., 3]).max(initial=0)
    slack = 1e-5 * np.array([linear, linear, linear, shift + linear])
    return bool((np.abs(ends[0] - ends[1]) <= slack).all())


def stacked_spaces(parts: Iterable[tuple[Mapping[str, Space], int]]) -> dict[str, Space]:
    """The spaces of poses put end to end; each part comes with its number of poses."""
    parts = list(parts)
    stacked = {}
    for name in {name: None for spaces, _ in parts for name in spaces}:
        found = [(spaces[name], count) for spaces, count in parts if name in spaces]
        first = found[0][0]
        earlier = (first.matrix, *first.earlier)
        if all(one.matrix.ndim == 2 and one.agrees_with(first) for one, _ in found):
            stacked[name] = first
        elif len(found) == len(parts):
            stacks = [np.broadcast_to(one.matrix, (count, 4, 4)) for one, count in found]
            stacked[name] = Space(np.concatenate(stacks), first.frame, earlier)
        else:
            raise ValueError(
                f"Only some of these poses have the reference space {name!r}, and it differs "
                f"between them. Give it to the others too, in attrs[{ATTRIBUTE!r}]."
            )
    return stacked


class ShownSpaces(dict[str, Floats]):
    """A plain dict of arrays cannot be compared, which xarray does with attrs."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._as_shown = {name: np.array(matrix) for name, matrix in self.items()}

    def is_untouched(self, name: str) -> bool:
        return name in self._as_shown and np.array_equal(self[name], self._as_shown[name])

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Mapping)
            and self.keys() == other.keys()
            and all(np.array_equal(matrix, other[name]) for name, matrix in self.items())
        )

    def __ne__(self, other: object) -> bool:
        return not self == other
