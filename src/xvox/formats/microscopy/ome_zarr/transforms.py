"""The axes of one coordinate system, and how they map onto xvox's.
Coordinate transformations as homogeneous matrices, in the order of the axes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.formats.extension import MAX_NUMBER
from xvox.formats.microscopy.ome_zarr.group import Group
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats
from xvox.geometry.units import length_ratio, short_name
from xvox.orientation.rules import DeclaredAxes
from xvox.orientation.vocabulary import UNKNOWN, WorldTerms

_TYPE_OF_NAME = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}

_MAX_NUMBERS = 2**10

# The names of the input's axes and of the output's, where they are known.
Names = Sequence[Sequence[Any]]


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


class NotLinearError(ValueError):
    pass


def end_of(transform: dict[str, Any], side: str) -> str | None:
    """The coordinate system at the ``input`` or ``output``. Drafts of 0.6 have a bare name."""
    end = transform.get(side)
    if isinstance(end, dict):
        path = [part for part in str(end.get("path") or "").split("/") if part not in ("", ".")]
        end = "/".join([*path, str(end["name"])] if end.get("name") else path)
    return str(end) if end else None


def is_label_link(transform: dict[str, Any]) -> bool:
    return any(str(end_of(transform, side)).startswith("labels/") for side in ("input", "output"))


def chained(transforms: list[dict[str, Any]], ndim: int, group: Group, names: Names = ()) -> Floats:
    matrix = np.eye(ndim + 1)
    for transform in transforms:
        matrix = matrix_of(transform, len(matrix) - 1, group, names) @ matrix
    return matrix


def invert(matrix: Floats) -> Floats:
    """If the two ends differ in their number of axes, what only one of them has becomes 0."""
    linear = matrix[:-1, :-1]
    back = np.linalg.inv(linear) if len(matrix) == len(matrix.T) else np.linalg.pinv(linear)
    return np.block([[back, -back @ matrix[:-1, -1:]], [np.zeros((1, len(linear))), 1]])


def matrix_of(transform: dict[str, Any], ndim: int, group: Group, names: Names = ()) -> Floats:
    """Return the matrix for points of ``ndim`` axes, or raise NotLinearError."""
    kind, matrix = transform.get("type"), np.eye(ndim + 1)
    if kind == "sequence":
        return chained(objects(transform, "transformations"), ndim, group, names)
    if kind == "inverseOf":
        return invert(matrix_of(_member(transform, "transformation"), ndim, group, names[::-1]))
    if kind == "bijection":
        try:
            return matrix_of(_member(transform, "forward"), ndim, group, names)
        except NotLinearError:
            return invert(matrix_of(_member(transform, "inverse"), ndim, group, names[::-1]))
    if kind == "byDimension":
        return _by_dimension(objects(transform, "transformations"), ndim, group, names)
    if kind == "projectAxis":
        return _projection(transform, ndim)
    if kind == "scale":
        matrix[range(ndim), range(ndim)] = _numbers(transform, (ndim,), group)
    elif kind == "translation":
        matrix[:-1, -1] = _numbers(transform, (ndim,), group)
    elif kind == "rotation":
        matrix[:-1, :-1] = _numbers(transform, (ndim, ndim), group)
    elif kind == "affine":
        return np.vstack([_numbers(transform, (None, ndim + 1), group), matrix[-1]])
    elif kind == "mapAxis":
        return matrix[[*_axis_order(transform.get(kind), ndim, names), ndim]]
    elif kind != "identity":
        raise NotLinearError(f"it has a transform of type {kind!r}")
    return matrix


def _member(transform: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(member := transform.get(key), dict):
        raise ValueError(f"a transform of it lacks its {key!r}. Correct the metadata.")
    return member


def _axis_order(listed: Any, ndim: int, names: Names) -> list[int]:
    if isinstance(listed, dict) and names:
        listed = [listed.get(name) for name in names[1]]
    if len(order := _positions(listed, ndim, names[:1])) != ndim:
        raise ValueError(f"its mapAxis is {listed}, not each axis once. Correct it.")
    return order


def _positions(listed: Any, count: int, names: Names = ()) -> list[int]:
    """Return distinct positions among ``count`` axes. Drafts of 0.6 give the axes' names."""
    known = list(names[0][:count]) if names else []
    entries: list[Any] = listed if isinstance(listed, list) else [None]
    positions = [known.index(entry) if entry in known else entry for entry in entries]
    valid = {position for position in positions if position in range(count)}
    if len(valid) < len(positions):
        raise ValueError(f"it lists the axes {listed!r}, not distinct ones of {count}. Correct it.")
    return list(map(int, positions))


def _by_dimension(parts: list[dict[str, Any]], ndim: int, group: Group, names: Names) -> Floats:
    def listed(part: dict[str, Any], side: str) -> Any:
        return part.get(f"{side}Axes", part.get(f"{side}_axes"))

    outputs = [listed(part, "output") for part in parts]
    every = [axis for axes in outputs for axis in (axes if isinstance(axes, list) else [None])]
    _positions(every, len(every), names[1:])
    matrix = np.zeros((len(every) + 1, ndim + 1))
    matrix[-1, -1] = 1
    for part, output in zip(parts, outputs, strict=True):
        rows = _positions(output, len(every), names[1:])
        columns = _positions(listed(part, "input"), ndim, names[:1])
        # In drafts of 0.6, a part is itself the transform.
        member = part if "type" in part else _member(part, "transformation")
        inner = matrix_of(member, len(columns), group)[:-1]
        if len(inner) != len(rows):
            raise ValueError(f"a part of its byDimension does not give the axes {output}. Fix it.")
        matrix[np.ix_(rows, [*columns, ndim])] = inner
    return matrix


def _projection(transform: dict[str, Any], ndim: int) -> Floats:
    dropped = _positions(transform.get("droppedInputs") or [], ndim)
    created = transform.get("createdOutputs") or []
    count = ndim - len(dropped) + (len(created) if isinstance(created, list) else 0)
    matrix = np.zeros((count + 1, ndim + 1))
    rows = np.delete(np.arange(count + 1), _positions(created, count))
    matrix[rows, np.delete(np.arange(ndim + 1), dropped)] = 1
    return matrix


def _numbers(transform: dict[str, Any], shape: tuple[int | None, ...], group: Group) -> Floats:
    kind = transform["type"]
    given = transform.get(kind)
    if given is None and isinstance(transform.get("path"), str):
        from xvox.containers.zarr.source import ZarrSource

        source = ZarrSource(group.location.child(transform["path"]), group.zarr_format)
        if math.prod(source.shape) <= _MAX_NUMBERS:
            given = source.read((slice(None),) * len(source.shape)).tolist()
    numbers = np.array(given, dtype=object)
    if (
        numbers.ndim != len(shape)
        or any(size not in (None, found) for size, found in zip(shape, numbers.shape, strict=True))
        or not all(isinstance(one, int | float) and abs(one) < MAX_NUMBER for one in numbers.flat)
    ):
        wanted = f"one number for each of {shape[0]} axes" if len(shape) == 1 else "its matrix"
        raise ValueError(f"its {kind} is {given!r}, not {wanted}. Correct the metadata.")
    return numbers.astype(np.float64)
