"""One regular volume from poses or uneven slices, for whatever needs such."""

import contextlib
import functools
import warnings
from typing import Any

import dask.array
import numpy as np
import xarray as xr

from xvox.geometry.affines import VOXEL_DIMS, scaling, transform_points
from xvox.geometry.grid import Grid
from xvox.model.attach import assemble, regular_index
from xvox.model.meaning import choose_downsampling
from xvox.model.placement import grid_of, index_of, is_regular
from xvox.model.poses import consolidate_poses
from xvox.ops.resample import resample, resample_like

MAX_VOXELS = 2**30


def as_one_volume(array: xr.DataArray, labels: bool = False) -> xr.DataArray:
    """Slices are interpolated across. Between slabs there is NaN, or for labels 0."""
    if array.sizes.get("pose") == 1:
        array = array.isel(pose=0)
    if is_regular(array):
        return array
    labels = labels or choose_downsampling(array) != "mean"
    method = "nearest" if labels else "linear"
    if "pose" not in array.dims:
        return resample(array, None, method, False)
    # What these warn of, such as the timing of slices, is no concern of a picture.
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        if array.sizes["k"] == 1:
            return resample(array, None, method, False)
        return consolidate_poses(array)
    poses = [as_one_volume(array.isel(pose=n), labels) for n in range(array.sizes["pose"])]
    around = _blank_around(poses)
    fill: Any = 0 if labels else np.nan
    parts = [
        resample_like(
            pose if labels else pose.astype(np.float32), around, None, method, fill, False
        )
        for pose in poses
    ]
    merge = _first_label if labels else np.fmax
    return parts[0].copy(data=functools.reduce(merge, (part.data for part in parts)))


def _first_label(one: Any, other: Any) -> Any:
    return np.where((one > 0) | (one < 0), one, other)  # NaN is no label


def _blank_around(poses: list[xr.DataArray]) -> xr.DataArray:
    """On the first pose's grid, made coarser if it would have too many voxels."""
    first = grid_of(poses[0])
    corners = np.concatenate([grid_of(pose).corners for pose in poses])
    edges = transform_points(np.linalg.inv(first.edge_to_world), corners)
    low, high = np.floor(edges.min(axis=0) + 1e-6), np.ceil(edges.max(axis=0) - 1e-6)
    grid = Grid(
        tuple((high - low).astype(int).tolist()), first.index_to_world @ scaling((1, 1, 1), low)
    )
    while np.prod(grid.shape, dtype=float) > MAX_VOXELS:
        grid = grid.coarsened(grid.halving_factors(1) or (2, 2, 2))
    index = regular_index(grid.shape, grid.index_to_world, index_of(poses[0]).frame)
    return assemble(xr.Variable(VOXEL_DIMS, dask.array.empty(grid.shape, dtype=bool)), index, {})
