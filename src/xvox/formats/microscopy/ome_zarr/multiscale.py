"""Parse the axes and levels of a ``multiscales`` entry, in any version of OME-Zarr.

The ``xvox`` attribute refines this geometry, but only while the entry is as xvox wrote it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xvox.formats.extension import KEY, Extension, frame_from_json, parse_affine
from xvox.formats.microscopy.ome_zarr.group import Group, as_object, get_objects
from xvox.formats.microscopy.ome_zarr.transforms import (
    TRANSFORMS,
    NotLinearError,
    compose,
    is_label_link,
    list_transforms,
    name_end,
    to_matrix,
)
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, make_scaling
from xvox.geometry.units import length_ratio, to_short_name
from xvox.orientation.report import Finding
from xvox.orientation.rules import DeclaredAxes
from xvox.orientation.vocabulary import UNKNOWN, WorldTerms

_MAX_LEVELS = 64

_TYPE_OF_NAME = {"t": "time", "c": "channel", "z": "space", "y": "space", "x": "space"}
_PARSE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Axis:
    position: int
    name: str
    type: str | None
    unit: str | None


@dataclass(frozen=True)
class Axes:
    """The axes of one coordinate system, and how they map onto xvox's dimensions."""

    others: tuple[Axis, ...]
    space: tuple[Axis, ...]

    @classmethod
    def from_json(cls, listed: list[dict[str, Any]]) -> "Axes":
        axes = [_parse_axis(position, entry) for position, entry in enumerate(listed)]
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
        """The stored names of k, j and i. A 2-D image has "" for k."""
        return ("",) * (3 - len(self.space)) + tuple(axis.name for axis in self.space)

    @property
    def order(self) -> tuple[int | None, ...]:
        """The stored position of each of ``dims``. A 2-D image has None for k."""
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
        """The world axis of k, j and i. It goes by the names x, y and z, and else by position."""
        names = [name.lower() for name in self.names]
        named = [name if names.count(name) == 1 else "" for name in names]
        free = iter(axis for axis in WORLD_AXES if axis not in named)
        return tuple(WORLD_AXES.index(n if n in WORLD_AXES else next(free)) for n in named)

    @property
    def units(self) -> str | None:
        return self.space[-1].unit if all(axis.unit for axis in self.space) else None

    @property
    def to_world(self) -> Floats:
        """The matrix from the spatial coordinates, in stored order, to (z, y, x) in one unit."""
        factors = [1.0] * (3 - len(self.space)) + [
            length_ratio(str(axis.unit), self.units) if self.units else 1.0 for axis in self.space
        ]
        matrix = np.diag([0, 0, 0, 1.0])
        matrix[self.world_rows, range(3)] = factors
        return matrix

    def to_world_terms(self, declared: DeclaredAxes) -> WorldTerms:
        if declared.violations:
            return UNKNOWN
        rows = zip(self.world_rows[::-1], self.space[::-1], strict=False)
        by_row = {row: declared.terms.get(axis.name) for row, axis in rows}
        return tuple(map(by_row.get, range(3)))


def _parse_axis(position: int, entry: dict[str, Any]) -> Axis:
    name = str(entry.get("name", ""))
    unit = entry.get("unit")
    kind = entry.get("type") or _TYPE_OF_NAME.get(name.lower())
    return Axis(position, name, kind and str(kind), to_short_name(str(unit)) if unit else None)


def has_systems(entry: Any) -> bool:
    return "coordinateSystems" in as_object(entry)


def get_systems(entry: Any) -> dict[str, list[dict[str, Any]]]:
    """Return the axes of each coordinate system of 0.6, with the arrays' own system first."""
    systems = {
        str(system.get("name")): get_objects(system, "axes")
        for system in get_objects(entry, "coordinateSystems")
    }
    own = name_end(get_objects(get_objects(entry, "datasets")[0], TRANSFORMS)[-1], "output")
    own = own or next(iter(systems))
    if own not in systems:
        raise ValueError(f"its levels map to {own!r}, an undefined coordinate system. Correct it.")
    return {own: systems[own]} | systems


def list_axes(entry: Any, version: int) -> list[dict[str, Any]]:
    if has_systems(entry):
        return next(iter(get_systems(entry).values()))
    if version < 4 and isinstance(entry, dict):
        names = entry.get("axes", list("tczyx"))
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return [{"name": name} for name in names]
    return get_objects(entry, "axes")


def read_axes(group: Group) -> Axes:
    return Axes.from_json(list_axes(group.entry, group.minor_version))


def list_level_paths(entry: Any) -> list[str]:
    datasets = get_objects(entry, "datasets")
    if not all("path" in dataset for dataset in datasets):
        raise ValueError("one of its datasets has no path. Correct the metadata.")
    if len(datasets) > _MAX_LEVELS:
        raise ValueError(f"it has {len(datasets)} levels; the limit is {_MAX_LEVELS}. Correct it.")
    return [str(dataset["path"]).strip("/") for dataset in datasets]


def joins_systems(transform: dict[str, Any]) -> bool:
    """Return True if an entry's transform joins two systems. If not, it applies to every level."""
    return name_end(transform, "input") != name_end(transform, "output")


def has_transforms(group: Group) -> bool:
    return group.minor_version >= 4 or any(TRANSFORMS in level for level in group.entry["datasets"])


@dataclass(frozen=True, eq=False)
class Placement:
    """A level's transform along each stored axis, including the transforms of the whole entry."""

    scale: Floats
    translation: Floats


def place_levels(group: Group, shapes: Sequence[tuple[int, ...]]) -> list[Placement]:
    """Place the first ``len(shapes)`` levels. The shapes have the stored axes."""
    if has_transforms(group):
        return _read_placements(group, len(shapes[0]))[: len(shapes)]
    return _place_by_shape(shapes)


def _read_placements(group: Group, ndim: int) -> list[Placement]:
    shared = list_transforms(group.entry)
    if has_systems(group.entry):
        shared = [transform for transform in shared if not joins_systems(transform)]
    return [
        _parse_placement([*get_objects(dataset, TRANSFORMS), *shared], ndim, group)
        for dataset in group.entry["datasets"]
    ]


def _parse_placement(transforms: list[dict[str, Any]], ndim: int, group: Group) -> Placement:
    try:
        matrix = compose(transforms, ndim, group)
        scale = np.diagonal(matrix)[:-1]
        if matrix.shape != (ndim + 1,) * 2 or (matrix[:-1, :-1] != np.diag(scale)).any():
            raise NotLinearError("it has a transform that turns or shears its levels")
    except NotLinearError as error:
        raise ValueError(
            f"{error}, where OME-Zarr allows only scale and translation. Ignoring it would "
            "misplace the image. Correct the metadata."
        ) from None
    return Placement(scale, matrix[:-1, -1])


def _place_by_shape(shapes: Sequence[tuple[int, ...]]) -> list[Placement]:
    """Assume that levels share their first corner, since versions before 0.4 have no transforms."""
    placements = []
    for shape in shapes:
        ratios = np.divide(shapes[0], shape)
        factors = 2 ** np.rint(np.log2(ratios))
        scale = np.where(np.abs(np.divide(shapes[0], factors) - shape) < 1, factors, ratios)
        placements.append(Placement(scale, (scale - 1) / 2))
    return placements


def to_affine(axes: Axes, level: Placement, finest: Placement) -> Floats:
    scale, shift = level.scale[axes.spatial], level.translation[axes.spatial]
    if not scale.all():
        raise ValueError("one of its levels has a spatial scale of 0. Correct it.")
    if len(axes.space) == 2:
        # A 2-D image states no thickness, so it gets the shorter edge of a pixel of level 0.
        pixel = finest.scale[axes.spatial] * axes.to_world[axes.world_rows[1:], (1, 2)]
        scale, shift = np.r_[np.abs(pixel).min(), scale], np.r_[0, shift]
    return parse_affine(
        axes.to_world @ make_scaling(scale, shift) + 0.0, "the transform of a level"
    )


def read_finest_affine(group: Group) -> Floats:
    """Return the affine of level 0, for a store that has transforms."""
    axes = read_axes(group)
    finest = _read_placements(group, len(axes))[0]
    return to_affine(axes, finest, finest)


def describe_geometry(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the geometry that the ``xvox`` attribute is tied to, in one form for all versions."""
    first = entry["datasets"][0][TRANSFORMS]
    steps = first[0].get("transformations", first)
    # A tool that adds a label image may link it, which does not move the image.
    further = [link for link in entry.get(TRANSFORMS) or [] if not is_label_link(link)]
    return {"axes": list_axes(entry, 4), TRANSFORMS: [*steps, *further]}


def read_extension(group: Group, quietly: bool = False) -> Extension | None:
    """Parse the ``xvox`` attribute. If the geometry was edited since, warn and return None."""
    if (stored := group.attributes.get(KEY)) is None:
        return None
    if _is_unchanged(group, with_terms=True):
        return Extension.from_json(stored, stored["written_with"], group.location)
    unmatched = object()  # It equals no stored geometry, so parsing warns and returns None.
    return None if quietly else Extension.from_json(stored, unmatched, group.location)


def read_extension_ignoring_terms(group: Group) -> Extension | None:
    """Return the ``xvox`` attribute if the geometry is unchanged, apart from axis orientations."""
    if not _is_unchanged(group, with_terms=False):
        return None
    stored = group.attributes[KEY]
    return Extension.from_json(stored, stored["written_with"], group.location)


def _is_unchanged(group: Group, with_terms: bool) -> bool:
    def get_axes(geometry: dict[str, Any]) -> object:
        ignored = {} if with_terms else {"orientation": None}
        return [axis | ignored for axis in geometry["axes"]]

    def evaluate(geometry: dict[str, Any]) -> object:
        """A tool that copies a store may name a transform, or move its matrix into an array."""
        ndim = len(geometry["axes"])
        return [
            (
                name_end(step, "input"),
                name_end(step, "output"),
                to_matrix(step, ndim, group).tolist(),
            )
            for step in geometry[TRANSFORMS]
        ]

    try:
        written = group.attributes[KEY]["written_with"]
        current = describe_geometry(group.entry)
        return get_axes(current) == get_axes(written) and (
            current[TRANSFORMS] == written[TRANSFORMS] or evaluate(current) == evaluate(written)
        )
    except _PARSE_ERRORS:
        return False


def read_uncertainty(group: Group, space: str | None = None) -> tuple[Finding, ...]:
    """Return the attribute's ``doubts``. They concern the terms, so they outlive its affine."""
    try:
        stored = group.attributes[KEY]
        frame = frame_from_json(stored if space is None else stored["spaces"][space])
        return frame.evidence.doubts
    except _PARSE_ERRORS:
        return ()
