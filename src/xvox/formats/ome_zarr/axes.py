"""The axes of one coordinate system, and how they map onto xvox's."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats
from xvox.geometry.units import length_ratio, short_name
from xvox.orientation.rules import DeclaredAxes
from xvox.orientation.vocabulary import UNKNOWN, WorldTerms

_TYPE_OF_NAME = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}


@dataclass(frozen=True)
class Axis:
    position: int
    name: str
    type: str | None
    unit: str | None


def objects(holder: Any, key: str) -> list[dict[str, Any]]:
    entries = holder.get(key) if isinstance(holder, dict) else None
    if not (isinstance(entries, list) and entries and all(isinstance(e, dict) for e in entries)):
        raise ValueError(f"its multiscales has no list of objects under {key!r}. Correct it.")
    return entries


@dataclass(frozen=True)
class Axes:
    others: tuple[Axis, ...]
    space: tuple[Axis, ...]

    @classmethod
    def of(cls, listed: list[dict[str, Any]]) -> "Axes":
        axes = [_axis(position, entry) for position, entry in enumerate(listed)]
        space = tuple(axis for axis in axes if axis.type == "space")
        if len(space) not in (2, 3):
            raise ValueError(
                f"its axes are {[(axis.name, axis.type) for axis in axes]}, but an image needs "
                "two or three of type 'space'. Correct the metadata."
            )
        if len({axis.name for axis in axes}) < len(axes):
            raise ValueError(f"its axes {[axis.name for axis in axes]} repeat a name. Rename one.")
        return cls(tuple(axis for axis in axes if axis.type != "space"), space)

    def __len__(self) -> int:
        return len(self.others) + len(self.space)

    @property
    def spatial(self) -> list[int]:
        return [axis.position for axis in self.space]

    @property
    def names(self) -> tuple[str, ...]:
        """The store's own for k, j and i. A plane has "" for k."""
        return ("",) * (3 - len(self.space)) + tuple(axis.name for axis in self.space)

    @property
    def order(self) -> tuple[int | None, ...]:
        """The stored axis of each of ``dims``. A plane has none for k."""
        missing = (None,) * (3 - len(self.space))
        return (*(axis.position for axis in self.others), *missing, *self.spatial)

    @property
    def dims(self) -> tuple[str, ...]:
        names: list[str] = []
        for axis in self.others:
            name = axis.type if axis.type in ("time", "channel") else axis.name
            taken = (*names, *VOXEL_DIMS, *WORLD_AXES, "pose", "color")
            names.append(f"dim{len(names)}" if name in taken else name)
        return (*names, *VOXEL_DIMS)

    @property
    def world_rows(self) -> tuple[int, ...]:
        """The world axis of k, j and i: by the names x, y, z, and else by position."""
        names = [name.lower() for name in self.names]
        named = [name if names.count(name) == 1 else "" for name in names]
        free = iter(axis for axis in WORLD_AXES if axis not in named)
        return tuple(WORLD_AXES.index(n if n in WORLD_AXES else next(free)) for n in named)

    @property
    def units(self) -> str | None:
        return self.space[-1].unit if all(axis.unit for axis in self.space) else None

    @property
    def to_world(self) -> Floats:
        """From these axes' three coordinates, in stored order, to z, y, x in one unit."""
        factors = [1.0] * (3 - len(self.space)) + [
            length_ratio(str(axis.unit), self.units) if self.units else 1.0 for axis in self.space
        ]
        matrix = np.diag([0, 0, 0, 1.0])
        matrix[self.world_rows, range(3)] = factors
        return matrix

    def terms(self, declared: DeclaredAxes) -> WorldTerms:
        if declared.violations:
            return UNKNOWN
        rows = zip(self.world_rows[::-1], self.space[::-1], strict=False)
        by_row = {row: declared.terms.get(axis.name) for row, axis in rows}
        return tuple(map(by_row.get, range(3)))


def _axis(position: int, entry: dict[str, Any]) -> Axis:
    name, unit = str(entry.get("name", "")), entry.get("unit")
    kind = entry.get("type") or _TYPE_OF_NAME.get(name.lower())
    return Axis(position, name, kind and str(kind), short_name(str(unit)) if unit else None)
