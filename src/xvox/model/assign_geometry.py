"""Give geometry to an array that has lost it, or never had it."""

import itertools
import warnings

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from xvox.geometry.affines import (
    SAME_PLACE,
    VOXEL_DIMS,
    WORLD_AXES,
    Floats,
    as_affine,
    make_scaling,
)
from xvox.model.affine_ops import with_units
from xvox.model.assemble import (
    drop_geometry,
    get_geometry,
    merge_attr_spaces,
    to_canonical,
    with_index,
)
from xvox.model.coordinates import GRID_AXIS
from xvox.model.frame import WorldFrame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.properties import find_geometry_fault
from xvox.model.validate import require_dataarray


def make_affine_index(
    array: xr.DataArray, matrix: ArrayLike, units: str | None
) -> VoxelToWorldIndex:
    affines = as_affine(matrix, "voxel_to_world")
    expected = (array.sizes["pose"], 4, 4) if "pose" in array.dims else (4, 4)
    if affines.shape != expected:
        raise ValueError(f"voxel_to_world has shape {affines.shape}, but this needs {expected}.")
    if find_geometry_fault(array) is None and get_geometry(array).voxel_to_world.shape == expected:
        index = get_geometry(array).replace(affines)
    else:
        dims = ("pose", *VOXEL_DIMS) if "pose" in array.dims else VOXEL_DIMS
        labels = {dim: _get_integer_labels(array, dim) for dim in dims}
        index = merge_attr_spaces(array.attrs, VoxelToWorldIndex(affines, labels, WorldFrame("mm")))
    return index if units is None else with_units(index, units)


def _get_integer_labels(array: xr.DataArray, dim: str) -> AxisCoordinates:
    if dim not in array.dims and dim not in array.coords:
        raise ValueError(f"This array has no {dim}. Add it with expand_dims({dim!r}).")
    given = array[dim]
    if given.dtype.kind not in "iu" or given.dims not in ((), (dim,)):
        raise TypeError(f"{dim} labels must be integers along {dim}. Try vox.restore_geometry.")
    return AxisCoordinates(given.dims, given.values.astype(np.int64))


def restore_geometry(array: xr.DataArray, like: xr.DataArray) -> xr.DataArray:
    require_dataarray(like)
    index = get_geometry(like)
    for coordinate in array.coords.variables.values():
        if former := coordinate.encoding.get(GRID_AXIS):
            index = index.replace(frame=index.frame.add_uncertainty(former.frame))
    leftover = [axis for axis in WORLD_AXES if axis in array.coords and axis not in array.xindexes]
    _require_same_world(array, leftover, index)
    array = _unstack(array.drop_vars(leftover), index)
    array = _collapse_times(array, like)
    if index.voxel_to_world.ndim == 3:
        poses = _get_labels(array, "pose", index.labels["pose"])
        rows = index.labels["pose"].pandas_index.get_indexer(pd.Index(poses.ravel()))
        if (rows < 0).any():
            raise ValueError(f"The reference has no pose {poses.ravel()[rows < 0][0]:g}.")
        index = index.isel({"pose": rows if poses.ndim else int(rows[0])})
    labels = dict(index.labels)
    steps, starts = np.ones(3), np.zeros(3)
    for axis, dim in enumerate(VOXEL_DIMS):
        values = _get_labels(array, dim, index.labels[dim])
        if _has_new_repeats(values, index.labels[dim]):
            raise ValueError(
                f"Some {dim} labels repeat, as pad leaves them in modes such as 'edge', so they "
                f"do not tell where the voxels are. Give new ones with assign_coords({dim}=...)."
            )
        if not (values == np.rint(values)).all():
            step, start = _fit_line(values, dim, index.labels[dim].pitch)
            values = np.arange(values.size, dtype=np.float64).reshape(values.shape)
            if step.is_integer() and start.is_integer():
                values = start + step * values
            else:
                steps[axis], starts[axis] = step, start
        labels[dim] = AxisCoordinates((dim,) if values.ndim else (), values.astype(np.int64))
    index = index.replace(index.voxel_to_world @ make_scaling(steps, starts), labels)
    return to_canonical(with_index(drop_geometry(array), index))


def _has_new_repeats(values: Floats, own: AxisCoordinates) -> bool:
    known = values[np.isfinite(values)]
    return len(np.unique(known)) < known.size and not np.array_equal(values, own.values)


def _require_same_world(array: xr.DataArray, leftover: list[str], index: VoxelToWorldIndex) -> None:
    """Check the reference against any z, y and x that outlived the array's index."""
    if index.voxel_to_world.ndim == 3 or not all(dim in array.coords for dim in VOXEL_DIMS):
        return
    for axis in leftover:
        variables = [array.coords.variables[name] for name in (axis, *VOXEL_DIMS)]
        dims = variables[0].dims
        if not array.size or any(set(variable.dims) - set(dims) for variable in variables):
            continue
        for corner in itertools.product((0, -1), repeat=len(dims)):
            at = dict(zip(dims, corner, strict=True))
            found, *labels = (float(v.isel(at, missing_dims="ignore").values) for v in variables)
            expected = index.voxel_to_world[WORLD_AXES.index(axis)] @ [*labels, 1]
            if abs(found - expected) > index.tolerance:
                raise ValueError(
                    f"This array has {axis}={found:g} where the reference has {expected:g}. Give "
                    "the array that it came from, or drop its z, y and x if they are stale."
                )


def _collapse_times(array: xr.DataArray, like: xr.DataArray) -> xr.DataArray:
    """Remove the extra dimensions that unstacking gave to the time coordinates."""
    for name in {"time", "slice_time"} & set(array.coords) & set(like.coords):
        variable = array.coords.variables[name]
        if spread := [dim for dim in variable.dims if dim not in like[name].dims]:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                array = array.assign_coords({name: variable.max(spread, keep_attrs=True)})
    return array


def _unstack(array: xr.DataArray, index: VoxelToWorldIndex) -> xr.DataArray:
    """Voxels that were left out of the stack become NaN."""
    stacked = {
        name: coordinate.dims[0]
        for name, coordinate in array.coords.variables.items()
        if name in index.labels and coordinate.dims not in ((), (name,))
    }
    if not stacked:
        return array
    if not all(dim in array.xindexes for dim in stacked.values()):
        raise ValueError(
            f"These are scattered points. If none repeats, use set_index({{dim: {list(stacked)}}})."
        )
    spread = array.unstack(list(set(stacked.values())))
    return spread.reindex({name: index.labels[str(name)].values for name in stacked})


def _get_labels(array: xr.DataArray, dim: str, own: AxisCoordinates) -> Floats:
    if dim in array.coords:
        return np.array(array.coords[dim], dtype=np.float64)
    if array.sizes.get(dim) == (len(own.values) if own.dims else None):
        return own.values.astype(np.float64)
    if dim in array.dims:
        raise ValueError(f"{dim} has no labels, and not the reference's length. Give it labels.")
    raise ValueError(
        f"This array has no {dim}, so its plane is unknown. Choose one, as in "
        f"expand_dims({dim}=[0])."
    )


def _fit_line(values: Floats, dim: str, pitch: int) -> tuple[float, float]:
    """Fit a step and start to labels that coarsen or interp made fractional, or pad made NaN."""
    flat = values.ravel()
    known = np.flatnonzero(np.isfinite(flat))
    if len(known):
        first, last = known[0], known[-1]
        step = (flat[last] - flat[first]) / (last - first) if last > first else pitch
        start = flat[first] - step * first
        if step and (np.abs(start + step * known - flat[known]) <= SAME_PLACE * abs(step)).all():
            return float(step), float(start)
    raise ValueError(
        f"The {dim} labels are neither whole nor evenly spaced, so they form no grid. Make this "
        "array from the original with vox.resample or vox.resample_like instead."
    )
