"""From labels and world coordinates to array positions: the work behind ``sel``."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from xarray.indexes import PandasIndex

from xvox.geometry.affines import VOXEL_DIMS, WORLD_AXES, Floats, column_norms, unit_columns
from xvox.model.labels import Labels

# In voxels: absorbs the rounding of float32 headers, and 3 * 0.1 not being 0.3.
_SLACK = 1e-3
_OFF_AXIS = 1e-9


def find_positions(
    labels: Mapping[str, Labels],
    voxel_to_world: Floats,
    wanted: Mapping[Any, Any],
    method: str | None,
    tolerance: Any,
) -> dict[Hashable, Any]:
    """The indexers for ``isel`` that pick what ``sel`` was asked for."""
    positions: dict[Hashable, Any] = {}
    for name, value in wanted.items():
        if name in WORLD_AXES:
            found = _along_world_axis(labels, voxel_to_world, name, value, method, tolerance)
        else:
            index = PandasIndex(_one_dimensional(labels, name), labels[name].dims[0])
            found = index.sel({name: value}, method, tolerance).dim_indexers
        if twice := positions.keys() & found.keys():
            raise ValueError(f"{list(wanted)} selects along {twice.pop()!r} twice; name it once.")
        positions |= found
    return positions


def _one_dimensional(labels: Mapping[str, Labels], name: str) -> Any:
    if len(labels[name].dims) != 1:
        raise ValueError(f"Cannot select along {name!r}: an earlier selection removed it.")
    return labels[name].values


def _along_world_axis(
    labels: Mapping[str, Labels],
    voxel_to_world: Floats,
    name: str,
    value: Any,
    method: str | None,
    tolerance: float | None,
) -> dict[Hashable, Any]:
    if voxel_to_world.ndim > 2:
        raise ValueError(f"{name} depends on the pose. Select one first, as in isel(pose=0).")
    row = WORLD_AXES.index(name)
    columns = np.flatnonzero(np.abs(unit_columns(voxel_to_world)[row]) > _OFF_AXIS)
    if len(columns) > 1:
        raise ValueError(f"{name} is oblique to the voxel axes here. Select by k, j and i.")
    dim, step = VOXEL_DIMS[columns[0]], voxel_to_world[row, columns[0]]
    world = _one_dimensional(labels, dim) * step + voxel_to_world[row, 3]
    slack = _SLACK * column_norms(voxel_to_world)[columns[0]]
    if isinstance(value, slice):
        return {labels[dim].dims[0]: _within(world, value, slack, step * labels[dim].sense)}
    if method not in (None, "nearest"):
        raise ValueError(f"World coordinates are selected exactly or by 'nearest', not {method!r}.")
    if tolerance is None:
        tolerance = 0.0 if method is None else np.inf
    half_voxel = abs(step * (labels[dim].step or 1)) / 2
    found = _nearest(world, np.asarray(value, float), min(tolerance, half_voxel) + slack, name)
    if isinstance(value, xr.DataArray | xr.Variable):
        return {labels[dim].dims[0]: value.copy(data=found)}
    return {labels[dim].dims[0]: found if found.ndim else int(found)}


def _within(world: Floats, span: slice, slack: float, heading: float) -> slice:
    """Both ends are included and follow storage order, as everywhere in xarray."""
    if not heading:
        raise ValueError("A world slice needs labels in order. Use sortby on the voxel axis.")
    sign = np.sign(heading)
    start = None if span.start is None else (sign * world).searchsorted(sign * span.start - slack)
    stop = None if span.stop is None else (sign * world).searchsorted(sign * span.stop + slack)
    if span.step is not None and span.step < 0:
        raise ValueError("A world slice cannot step backwards. Flip the result with isel.")
    return slice(start, stop, span.step)


def _nearest(world: Floats, points: Floats, reach: float, name: str) -> Any:
    order = np.argsort(world)
    ascending = world[order]
    found = order[((ascending[1:] + ascending[:-1]) / 2).searchsorted(points)]
    missed = ~(np.abs(world[found] - points) <= reach)
    if missed.any():
        raise KeyError(
            f"No voxel centre is within {reach:.3g} of {name}={points[missed].flat[0]:g}; they run "
            f"from {ascending[0]:g} to {ascending[-1]:g}. Between, method='nearest' rounds."
        )
    return np.asarray(found)
