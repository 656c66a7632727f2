"""The ``multiscales`` entry that is written for an array."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.microscopy.ome_zarr.multiscale import TRANSFORMS
from xvox.formats.microscopy.ome_zarr.provenance import (
    CHANNEL_AXIS,
    DEFAULT_SYSTEM,
    TIME_AXIS,
    as_object,
)
from xvox.formats.microscopy.ome_zarr.systems import PREFIX
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, scaling, unit_columns
from xvox.geometry.grid import Grid
from xvox.geometry.units import spelled_name
from xvox.model.frame import WorldFrame
from xvox.model.properties import grid_of, index_of, uniform_step
from xvox.model.time import DURATION, UNKNOWN_UNITS
from xvox.orientation.rules import check_alignment
from xvox.orientation.vocabulary import derive_anatomy, nearest_world_axes

_WORLD = "world"
_ROUNDING = 1e-13


@dataclass(frozen=True, eq=False)
class StoreLayout:
    """How tools see the image that know only its axes, positive scales and translations.

    ``plain`` places k, j and i along the stored axes, and ``to_world`` leads on from there.
    ``rows`` has the world axis that each follows. ``space`` lacks k for a 2-D image.
    """

    plain: Grid
    to_world: Floats
    rows: tuple[int, ...]
    others: list[dict[str, Any]]
    space: list[dict[str, Any]]

    @classmethod
    def of(
        cls, array: xr.DataArray, kept: dict[str, Any], plain: Grid | None = None
    ) -> "StoreLayout":
        """``array`` has its dimensions in stored order. ``kept`` has an earlier store's axes."""
        grid, frame = grid_of(array), index_of(array).frame
        rows = nearest_world_axes(unit_columns(grid.index_to_world))
        plain = plain or _axis_aligned(grid, rows)
        to_world = grid.index_to_world @ np.linalg.inv(plain.index_to_world)
        others = [_other_axis(array, dim, as_object(kept.get(str(dim)))) for dim in array.dims[:-3]]
        space = _space_axes(grid.index_to_world, frame)
        inherited = [as_object(kept.get(WORLD_AXES[row])) for row in rows]
        # An axis that follows another world axis is named after that, unless a term tells.
        if any(inherited) or any("orientation" not in space[n] for n in range(3) if rows[n] != n):
            for axis, row, earlier in zip(space, rows, inherited, strict=True):
                axis |= {"name": WORLD_AXES[row]} | earlier | {"type": "space"}
        was_plane = not inherited[0] and all(inherited[1:])
        if was_plane and grid.shape[0] == 1 and not plain.index_to_world[0, 3]:
            space = space[1:]
        if len({str(axis["name"]) for axis in others + space}) < len(others + space):
            return cls.of(array, {}, plain)
        return cls(plain, to_world, rows, others, space)

    @property
    def names(self) -> list[str]:
        return [str(axis["name"]) for axis in self.others + self.space]

    @property
    def axes_by_world(self) -> dict[str, Any]:
        """The axes of space, as a label image inherits them."""
        rows = self.rows[-len(self.space) :]
        pairs = zip(rows, self.space, strict=True)
        return {WORLD_AXES[row]: {"name": axis["name"]} for row, axis in pairs}

    @property
    def unnamed_flips(self) -> list[str]:
        """The axes that run against their world axis, and have no term to say so."""
        columns = range(3 - len(self.space), 3)
        return [
            VOXEL_DIMS[column]
            for column, axis in zip(columns, self.space, strict=True)
            if self.to_world[self.rows[column], column] < 0
            and self.plain.shape[column] > 1
            and "orientation" not in axis
        ]


def multiscale_entry(
    array: xr.DataArray,
    layout: StoreLayout,
    halvings: Sequence[tuple[int, ...]],
    version: str,
    system: str,
) -> dict[str, Any]:
    """Return the keys that place the levels. ``system`` names their coordinate system in 0.6."""
    steps, starts = _other_transform(array, layout)
    levels, first = [layout.plain], 3 - len(layout.space)
    for factors in halvings:
        levels.append(levels[-1].coarsened(factors))
    system = DEFAULT_SYSTEM if system == _WORLD and not _is_world(layout) else system
    datasets = []
    for number, level in enumerate(levels):
        translation = [*starts, *level.index_to_world[first:3, 3].tolist()]
        transforms: list[dict[str, Any]] = [
            {"type": "scale", "scale": [*steps, *level.spacing[first:].tolist()]},
            {"type": "translation", "translation": translation},
        ]
        if version == "0.6":
            ends = {"input": {"path": str(number)}, "output": {"name": system}}
            transforms = [{"type": "sequence", **ends, "transformations": transforms}]
        datasets.append({"path": str(number), TRANSFORMS: transforms})
    if version == "0.6":
        return {"datasets": datasets} | _systems(array, layout, system)
    entry = {"datasets": datasets, "axes": layout.others + layout.space}
    return entry | ({"version": version} if version == "0.4" else {})


def _is_world(layout: StoreLayout) -> bool:
    """Return whether the stored axes are the world's, taken by name or else by position."""
    names = [WORLD_AXES[row] for row in layout.rows[-len(layout.space) :]]
    is_by_name = [str(axis["name"]).lower() for axis in layout.space] == names
    expected = np.eye(4)[:, [*layout.rows, 3]] if is_by_name else np.eye(4)
    return np.allclose(layout.to_world, expected, rtol=0, atol=_ROUNDING)


def _systems(array: xr.DataArray, layout: StoreLayout, own: str) -> dict[str, Any]:
    index, count = index_of(array), len(layout.others)
    targets = {} if _is_world(layout) else {_WORLD: (layout.to_world, index.frame)}
    for key, space in index.spaces.items():
        name = key.removeprefix(PREFIX)
        while name in ("", own, *targets):
            name += "_"
        targets[name] = space.matrix @ layout.to_world, space.frame
    systems, transforms = [{"name": own, "axes": layout.others + layout.space}], []
    for name, (spatial, frame) in targets.items():
        spatial, axes = spatial[:3, 3 - len(layout.space) :], _space_axes(np.eye(4), frame)
        if len(layout.space) == 2 and not spatial[0].any():
            spatial, axes = spatial[1:], axes[1:]
        # A name may be taken by time or channel, if an earlier store chose those freely.
        others = [
            axis | {"name": f"{axis['name']}_"} if axis["name"] in WORLD_AXES else axis
            for axis in layout.others
        ]
        systems.append({"name": name, "axes": others + axes})
        matrix = np.eye(count + len(spatial), count + spatial.shape[1])
        matrix[count:, count:] = spatial
        ends = {"input": {"name": own}, "output": {"name": name}}
        transforms.append({"type": "affine", **ends, "affine": matrix.tolist()})
    return {"coordinateSystems": systems} | ({TRANSFORMS: transforms} if transforms else {})


def _other_axis(array: xr.DataArray, dim: Hashable, kept: dict[str, Any]) -> dict[str, Any]:
    if dim != "time":
        axis = dict(kept if "name" in kept else CHANNEL_AXIS)
        unit = array[dim].attrs.get("units") if _custom_step(array, dim, axis) else None
        return axis | _unit_key(unit and str(unit))
    unit = array.coords["time"].attrs["units"]
    return TIME_AXIS | kept | _unit_key(None if unit == UNKNOWN_UNITS else unit)


def _custom_step(array: xr.DataArray, dim: Hashable, axis: dict[str, Any]) -> float | None:
    """Return the step of an axis of an earlier store's own type, such as one of wavelengths."""
    if axis.get("type") in ("time", "channel") or array[dim].dtype.kind not in "iuf":
        return None
    step = uniform_step(array[dim].values.astype(float), 1e-6) if array.sizes[dim] > 1 else 1.0
    return step if step and step > 0 else None


def _unit_key(unit: str | None) -> dict[str, str]:
    return {} if unit is None else {"unit": spelled_name(unit)}


def _space_axes(to_world: Floats, frame: WorldFrame) -> list[dict[str, Any]]:
    """RFC-4 allows a term only where the axis is roughly aligned with it."""
    anatomy = derive_anatomy(unit_columns(to_world), frame.terms, WORLD_AXES)
    oblique = {found.axis for found in check_alignment(anatomy)}
    axes: list[dict[str, Any]] = []
    for name in WORLD_AXES:
        axes.append({"name": name, "type": "space", **_unit_key(frame.units)})
        if name in anatomy and name not in oblique:
            axes[-1]["orientation"] = {"type": "anatomical", "value": anatomy[name].term}
    return axes


def _axis_aligned(grid: Grid, rows: tuple[int, ...]) -> Grid:
    """The nearest grid with positive scales, each axis measured along its own term."""
    signs = np.copysign(1, grid.index_to_world[rows, range(3)])
    return Grid(grid.shape, scaling(grid.spacing, grid.index_to_world[rows, 3] * signs + 0.0))


def _other_transform(array: xr.DataArray, layout: StoreLayout) -> tuple[list[float], list[float]]:
    steps, starts = [1.0] * (array.ndim - 3), [0.0] * (array.ndim - 3)
    for position, (dim, axis) in enumerate(zip(array.dims, layout.others, strict=False)):
        if step := _custom_step(array, dim, axis):
            steps[position], starts[position] = step, float(array[dim][0])
    if "time" in array.dims:
        time = array.coords["time"]
        step = uniform_step(time.values) if time.size > 1 else time.attrs[DURATION]
        if step is None:
            step = np.ptp(time.values) / (time.size - 1)
            warn(
                f"These times are uneven. xvox keeps them; other tools will see steps of {step:g}."
            )
        steps[0], starts[0] = float(step), float(time[0])
    return steps, starts
