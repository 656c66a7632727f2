"""Stack arrays as poses, and merge poses into one volume."""

from collections.abc import Iterable

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox.geometry.affines import VOXEL_DIMS, scaling
from xvox.geometry.units import LENGTHS, length_ratio
from xvox.model import meeting
from xvox.model.attach import assemble, canonical, with_index, without_geometry
from xvox.model.index import VoxelToWorldIndex
from xvox.model.labels import GEOMETRY_NAMES, AxisCoordinates
from xvox.model.meaning import marks_of
from xvox.model.placement import MAKE_REGULAR, index_of
from xvox.model.sweep import Sweep
from xvox.model.time_checks import with_time_defaults
from xvox.model.timing import TIME_ATTRS, volume_time
from xvox.model.validate import ensure_voxeldata, require_dataarray

_GAP_SLACK_MM = 0.005


def stack_poses(poses: Iterable[xr.DataArray], pose: ArrayLike | None = None) -> xr.DataArray:
    """Stack arrays of one shape along a new ``pose`` dimension, each in its own place.

    Parameters
    ----------
    poses : VoxelData arrays
        With the same unit, anatomy and voxel sizes, and no ``pose`` dimension.
    pose : increasing integers, optional
        Their labels, 0 to n - 1 by default.

    Returns
    -------
    xarray.DataArray
        Its ``time``, if it has one, has the dimensions (time, pose).
    """
    arrays = [ensure_voxeldata(one, allow_pose=False) for one in poses]
    if not arrays:
        raise ValueError("stack_poses needs at least one array.")
    labels = np.arange(len(arrays)) if pose is None else np.asarray(pose)
    if labels.dtype.kind not in "iu" or labels.shape != (len(arrays),):
        raise ValueError(f"pose must be {len(arrays)} integers, one for each array, not {pose!r}.")
    for one in arrays[1:]:
        _require_alike(arrays[0], one)
    first = index_of(arrays[0])
    indexes = [
        _as_pose(index_of(one), n, first) for one, n in zip(arrays, labels.tolist(), strict=True)
    ]
    bare = [without_geometry(one) for one in arrays]
    bare = [one.drop_indexes("time") if "time" in one.xindexes else one for one in bare]
    stacked = xr.concat(bare, "pose", coords="different", compat="equals", join="exact")
    return ensure_voxeldata(with_index(stacked, meeting.concatenate(indexes, "pose")))


def _require_alike(first: xr.DataArray, other: xr.DataArray) -> None:
    if first.sizes != other.sizes:
        raise ValueError(f"Poses need one shape, not {dict(first.sizes)} and {dict(other.sizes)}.")
    mine, theirs = (
        [one.time.attrs.get(key) for key in TIME_ATTRS] if "time" in one.coords else None
        for one in (first, other)
    )
    if mine != theirs:
        raise ValueError(f"Poses need the same {', '.join(TIME_ATTRS)}, not {mine} and {theirs}.")


def _as_pose(index: VoxelToWorldIndex, label: int, first: VoxelToWorldIndex) -> VoxelToWorldIndex:
    """The same places under the labels of ``first``."""
    steps, shifts = [], []
    for dim in VOXEL_DIMS:
        mine, theirs = index.labels[dim].values, first.labels[dim].values
        step = (mine[-1] - mine[0]) / (theirs[-1] - theirs[0]) if len(mine) > 1 else 1
        if not np.allclose(mine - mine[0], step * (theirs - theirs[0]), rtol=0, atol=1e-6):
            raise ValueError(f"These poses have different gaps in {dim}. {MAKE_REGULAR}")
        steps.append(step)
        shifts.append(mine[0] - step * theirs[0])
    labels = {"pose": AxisCoordinates((), np.array(label))} | {
        dim: first.labels[dim] for dim in VOXEL_DIMS
    }
    return index.replace(index.voxel_to_world @ scaling(steps, shifts), labels)


def consolidate_poses(
    da: xr.DataArray, rtol: float = 0.01, atol: float | None = None
) -> xr.DataArray:
    """Merge evenly stepped poses into the voxel dimension that they step along.

    Slices are sorted by position. With (time, pose) timing, ``time`` then describes each whole
    sweep, and ``slice_time`` keeps each slice's own timestamp.

    Parameters
    ----------
    rtol, atol : float
        Each gap between slices must be within ``atol + rtol * mean`` of the mean gap. ``atol``
        is in the array's unit; by default 0.005 mm, or a twentieth of a gap if that is less.
    """
    require_dataarray(da)
    if "pose" not in da.dims:
        raise ValueError("This array has no pose dimension. Build one with stack_poses.")
    da = canonical(with_time_defaults(da))
    index = index_of(da)
    found = Sweep.of(index)
    sweep = found.evenly_spaced()
    gap, gaps = float(sweep.distances[1]), np.diff(found.distances)
    if atol is None:
        known = index.frame.units in LENGTHS
        slack = _GAP_SLACK_MM * length_ratio("mm", str(index.frame.units)) if known else 0
        atol = min(slack, gap / 20)
    if np.abs(gaps - gap).max() > atol + rtol * gap:
        raise ValueError(
            f"The slices of these poses are from {gaps.min():g} to {gaps.max():g} apart, so they "
            f"form no regular grid. {MAKE_REGULAR}"
        )
    sweep.report_moved_slices(index)
    return merged_poses(da, sweep, _even_index(index, sweep, gap))


def _even_index(index: VoxelToWorldIndex, sweep: Sweep, gap: float) -> VoxelToWorldIndex:
    labels, steps, starts = {}, [], []
    for dim in VOXEL_DIMS:
        old = index.labels[dim]
        step, start = (gap, 0) if dim == sweep.dim else (old.step or 1, old.values[0])
        values = range(len(sweep.poses)) if dim == sweep.dim else (old.values - start) // step
        labels[dim] = AxisCoordinates.along(dim, values)
        steps.append(step)
        starts.append(start)
    affine = sweep.to_world @ scaling(steps, starts) + 0.0
    return index.replace(affine, labels, spaces=sweep.spaces(index))


def merged_poses(array: xr.DataArray, sweep: Sweep, index: VoxelToWorldIndex) -> xr.DataArray:
    given = array.coords.variables
    coords = {
        name: sweep.gather(coordinate.to_base_variable())
        for name, coordinate in given.items()
        if name not in GEOMETRY_NAMES
    }
    if "time" in given and "pose" in given["time"].dims:
        coords.setdefault("slice_time", coords["time"])
        coords["time"] = volume_time(given["time"])
    merged = sweep.gather(array.variable)
    merged.encoding = marks_of(array)
    return assemble(merged, index, coords, array.name, array.attrs)
