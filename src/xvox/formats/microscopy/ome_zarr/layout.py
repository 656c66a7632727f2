"""Describe the axes, levels and coordinate systems of an OME-Zarr image that is to be written."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.microscopy.ome_zarr import provenance
from xvox.formats.microscopy.ome_zarr.group import as_object
from xvox.formats.microscopy.ome_zarr.systems import PREFIX
from xvox.formats.microscopy.ome_zarr.transforms import TRANSFORMS
from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, make_scaling, unit_columns
from xvox.geometry.grid import Grid
from xvox.geometry.units import to_long_name
from xvox.model.frame import WorldFrame
from xvox.model.properties import find_uniform_step, get_grid, get_index
from xvox.model.time import DURATION, UNKNOWN_UNITS
from xvox.orientation.rules import check_alignment
from xvox.orientation.vocabulary import derive_anatomy, nearest_world_axes

_WORLD = "world"
_ROUNDING = 1e-13


@dataclass(frozen=True, eq=False)
class Layout:
    """The image as seen by tools that know only axes, positive scales and translations.

    ``plain`` places k, j and i along the stored axes, and ``to_world`` maps those to the world.
    ``rows`` has the world axis nearest to each. ``space`` lacks k for a 2-D image.
    """

    plain: Grid
    to_world: Floats
    rows: tuple[int, ...]
    others: list[dict[str, Any]]
    space: list[dict[str, Any]]

    @classmethod
    def from_array(
        cls, array: xr.DataArray, foreign: dict[str, Any], plain: Grid | None = None
    ) -> "Layout":
        """Lay out an array in stored order. ``foreign`` has the axes of its earlier store."""
        grid, frame = get_grid(array), get_index(array).frame
        rows = nearest_world_axes(unit_columns(grid.index_to_world))
        plain = plain or _align_to_axes(grid, rows)
        to_world = grid.index_to_world @ np.linalg.inv(plain.index_to_world)
        others = [_describe_axis(array, dim, foreign) for dim in array.dims[:-3]]
        space = _describe_space_axes(grid.index_to_world, frame)
        inherited = [as_object(foreign.get(WORLD_AXES[row])) for row in rows]
        # Name permuted axes after their world axes, unless their terms already identify them.
        if any(inherited) or any("orientation" not in space[n] for n in range(3) if rows[n] != n):
            for axis, row, earlier in zip(space, rows, inherited, strict=True):
                axis |= {"name": WORLD_AXES[row]} | earlier | {"type": "space"}
        was_plane = not inherited[0] and all(inherited[1:])
        if was_plane and grid.shape[0] == 1 and not plain.index_to_world[0, 3]:
            space = space[1:]
        if len({str(axis["name"]) for axis in others + space}) < len(others + space):
            return cls.from_array(array, {}, plain)
        return cls(plain, to_world, rows, others, space)

    @property
    def names(self) -> list[str]:
        return [str(axis["name"]) for axis in self.others + self.space]

    @property
    def axes_by_world(self) -> dict[str, Any]:
        """The spatial axes by world axis, as a label image inherits them."""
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


def _align_to_axes(grid: Grid, rows: tuple[int, ...]) -> Grid:
    """Return the nearest grid with positive scales, measuring each axis in its own direction."""
    signs = np.copysign(1, grid.index_to_world[rows, range(3)])
    return Grid(grid.shape, make_scaling(grid.spacing, grid.index_to_world[rows, 3] * signs + 0.0))


def _describe_axis(array: xr.DataArray, dim: Hashable, foreign: dict[str, Any]) -> dict[str, Any]:
    """Describe a time, channel or custom axis."""
    inherited = as_object(foreign.get(str(dim)))
    if dim != "time":
        axis = dict(inherited if "name" in inherited else provenance.CHANNEL_AXIS)
        unit = array[dim].attrs.get("units") if _find_custom_step(array, dim, axis) else None
        return axis | _describe_unit(unit and str(unit))
    unit = array.coords["time"].attrs["units"]
    axis = provenance.TIME_AXIS | inherited
    return axis if unit == UNKNOWN_UNITS else axis | _describe_unit(unit)


def _find_custom_step(array: xr.DataArray, dim: Hashable, axis: dict[str, Any]) -> float | None:
    """Return the step of an inherited custom axis, such as wavelength, if it is regular."""
    if axis.get("type") in ("time", "channel") or array[dim].dtype.kind not in "iuf":
        return None
    step = find_uniform_step(array[dim].values.astype(float), 1e-6) if array.sizes[dim] > 1 else 1.0
    return step if step and step > 0 else None


def _describe_unit(unit: str | None) -> dict[str, str]:
    return {} if unit is None else {"unit": to_long_name(unit)}


def _describe_space_axes(to_world: Floats, frame: WorldFrame) -> list[dict[str, Any]]:
    """Describe the spatial axes. RFC-4 allows a term only on an axis roughly aligned with it."""
    anatomy = derive_anatomy(unit_columns(to_world), frame.terms, WORLD_AXES)
    oblique = {found.axis for found in check_alignment(anatomy)}
    axes: list[dict[str, Any]] = []
    for name in WORLD_AXES:
        axes.append({"name": name, "type": "space", **_describe_unit(frame.units)})
        if name in anatomy and name not in oblique:
            axes[-1]["orientation"] = {"type": "anatomical", "value": anatomy[name].term}
    return axes


def describe_levels(
    array: xr.DataArray,
    layout: Layout,
    halvings: Sequence[tuple[int, ...]],
    version: str,
    system: str,
) -> dict[str, Any]:
    """Return the keys that place the levels. ``system`` names their coordinate system in 0.6."""
    steps, starts = _place_other_axes(array, layout)
    first = 3 - len(layout.space)
    levels = [layout.plain]
    for factors in halvings:
        levels.append(levels[-1].coarsen(factors))
    system = provenance.DEFAULT_SYSTEM if system == _WORLD and not _is_world(layout) else system
    datasets = []
    for number, level in enumerate(levels):
        translation = [*starts, *level.index_to_world[first:3, 3].tolist()]
        transforms: list[dict[str, Any]] = [
            {"type": "scale", "scale": [*steps, *np.diag(level.index_to_world)[first:3].tolist()]},
            {"type": "translation", "translation": translation},
        ]
        if version == "0.6":
            ends = {"input": {"path": str(number)}, "output": {"name": system}}
            transforms = [{"type": "sequence", **ends, "transformations": transforms}]
        datasets.append({"path": str(number), TRANSFORMS: transforms})
    if version == "0.6":
        return {"datasets": datasets} | _describe_systems(array, layout, system)
    entry = {"datasets": datasets, "axes": layout.others + layout.space}
    return entry | ({"version": version} if version == "0.4" else {})


def _place_other_axes(array: xr.DataArray, layout: Layout) -> tuple[list[float], list[float]]:
    steps, starts = [1.0] * (array.ndim - 3), [0.0] * (array.ndim - 3)
    for position, (dim, axis) in enumerate(zip(array.dims, layout.others, strict=False)):
        if step := _find_custom_step(array, dim, axis):
            steps[position], starts[position] = step, float(array[dim][0])
    if "time" in array.dims:
        time = array.coords["time"]
        step = find_uniform_step(time.values) if time.size > 1 else time.attrs[DURATION]
        if step is None:
            step = np.ptp(time.values) / (time.size - 1)
            warn(
                f"These times are uneven. xvox keeps them; other tools will see steps of {step:g}."
            )
        steps[0], starts[0] = float(step), float(time[0])
    return steps, starts


def _is_world(layout: Layout) -> bool:
    """Return whether the stored axes are the world's, taken by name or else by position."""
    names = [WORLD_AXES[row] for row in layout.rows[-len(layout.space) :]]
    is_by_name = [str(axis["name"]).lower() for axis in layout.space] == names
    expected = np.eye(4)[:, [*layout.rows, 3]] if is_by_name else np.eye(4)
    return np.allclose(layout.to_world, expected, rtol=0, atol=_ROUNDING)


def _describe_systems(array: xr.DataArray, layout: Layout, own: str) -> dict[str, Any]:
    index = get_index(array)
    count = len(layout.others)
    targets = {} if _is_world(layout) else {_WORLD: (layout.to_world, index.frame)}
    for key, space in index.spaces.items():
        name = key.removeprefix(PREFIX)
        while name in ("", own, *targets):
            name += "_"
        targets[name] = space.matrix @ layout.to_world, space.frame
    systems = [{"name": own, "axes": layout.others + layout.space}]
    transforms = []
    for name, (spatial, frame) in targets.items():
        spatial = spatial[:3, 3 - len(layout.space) :]
        axes = _describe_space_axes(np.eye(4), frame)
        if len(layout.space) == 2 and not spatial[0].any():
            spatial, axes = spatial[1:], axes[1:]
        # An inherited time or channel axis may be named x, y or z.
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
