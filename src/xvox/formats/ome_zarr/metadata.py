"""The ``multiscales`` entry that is written for an array."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.formats.ome_zarr.multiscale import TRANSFORMS
from xvox.formats.ome_zarr.systems import PREFIX
from xvox.geometry.affines import WORLD_AXES, Floats, scaling, unit_columns
from xvox.geometry.grid import Grid
from xvox.geometry.units import spelled_name
from xvox.model.frame import WorldFrame
from xvox.model.placement import grid_of, index_of, uniform_step
from xvox.model.timing import DURATION, UNKNOWN_UNITS
from xvox.orientation.derive import derive_anatomy, nearest_world_axes
from xvox.orientation.rules import check_alignment

_OWN, _WORLD = "intrinsic", "world"


def multiscale_entry(
    array: xr.DataArray, halvings: Sequence[tuple[int, ...]], method: str, version: str
) -> dict[str, Any]:
    """``array`` has its dimensions in stored order."""
    grid, others = grid_of(array), array.dims[:-3]
    other_axes = [_other_axis(array, dim) for dim in others]
    axes = other_axes + _space_axes(grid.index_to_world, index_of(array).frame)
    steps, starts = _other_transform(array)
    levels = [_axis_aligned(grid)]
    for factors in halvings:
        levels.append(levels[-1].coarsened(factors))
    datasets = []
    for number, level in enumerate(levels):
        translation = [*starts, *level.index_to_world[:3, 3].tolist()]
        transforms: list[dict[str, Any]] = [
            {"type": "scale", "scale": [*steps, *level.spacing.tolist()]},
            {"type": "translation", "translation": translation},
        ]
        if version == "0.6":
            ends = {"input": {"path": str(number)}, "output": {"name": _OWN}}
            transforms = [{"type": "sequence", **ends, "transformations": transforms}]
        datasets.append({"path": str(number), TRANSFORMS: transforms})
    entry = {"name": str(array.name or "image"), "type": method, "datasets": datasets}
    if version == "0.6":
        to_world = grid.index_to_world @ np.linalg.inv(levels[0].index_to_world)
        return entry | _systems(array, axes, to_world)
    return entry | {"axes": axes} | ({"version": version} if version == "0.4" else {})


def _systems(array: xr.DataArray, axes: list[dict[str, Any]], to_world: Floats) -> dict[str, Any]:
    index, others = index_of(array), axes[:-3]
    targets = {}
    # Without a tilt or a flip, the world is the arrays' own system.
    if not np.allclose(to_world, np.eye(4), rtol=0, atol=1e-13):
        targets[_WORLD] = to_world, index.frame
    for key, space in index.spaces.items():
        name = key.removeprefix(PREFIX)
        while name in ("", _OWN, *targets):
            name += "_"
        targets[name] = space.matrix @ to_world, space.frame
    systems, transforms = [{"name": _OWN, "axes": axes}], []
    for name, (spatial, frame) in targets.items():
        systems.append({"name": name, "axes": others + _space_axes(np.eye(4), frame)})
        matrix = np.eye(len(axes), len(axes) + 1)
        matrix[-3:, -4:] = spatial[:3]
        ends = {"input": {"name": _OWN}, "output": {"name": name}}
        transforms.append({"type": "affine", **ends, "affine": matrix.tolist()})
    return {"coordinateSystems": systems} | ({TRANSFORMS: transforms} if transforms else {})


def _other_axis(array: xr.DataArray, dim: Hashable) -> dict[str, Any]:
    if dim != "time":
        return {"name": "c", "type": "channel"}
    unit = array.coords["time"].attrs["units"]
    return {"name": "t", "type": "time"} | _unit_key(None if unit == UNKNOWN_UNITS else unit)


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


def _axis_aligned(grid: Grid) -> Grid:
    """The nearest grid with positive scales, each axis measured along its own term."""
    direction = unit_columns(grid.index_to_world)
    rows = nearest_world_axes(direction)
    starts = grid.index_to_world[rows, 3] * np.copysign(1, direction[rows, range(3)])
    return Grid(grid.shape, scaling(grid.spacing, starts + 0.0))


def _other_transform(array: xr.DataArray) -> tuple[list[float], list[float]]:
    steps, starts = [1.0] * (array.ndim - 3), [0.0] * (array.ndim - 3)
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
