"""Read a coarse copy of an array's first volume, the same however the array is stored."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.affines import VOXEL_DIMS, Floats, compose, unit_columns
from xvox.geometry.grid import Grid
from xvox.geometry.window import is_measured
from xvox.model.assemble import to_canonical
from xvox.model.meaning import get_padding
from xvox.model.poses import drop_single_pose
from xvox.model.properties import find_geometry_fault, is_regular
from xvox.multiscale.downsample import halve
from xvox.multiscale.pyramid import MAX_DERIVED_BYTES
from xvox.ops.levels import list_stored_levels
from xvox.ops.preview import with_preview_levels
from xvox.ops.resample import resample
from xvox.orientation.arrangement import find_arrangement, permute_grid, to_matrix

_MAX_VOXELS = 2**22
_STRAY_AREA = 0.1  # of the largest section; less may be noise or padding


class End(NamedTuple):
    """Where the body ends along a voxel axis: the outward direction in the world, and the area.

    ``area`` is a share of the largest parallel section. It is large if the view cuts the body off.
    """

    normal: Floats
    area: float


class Volume(NamedTuple):
    """``values`` run from 0 to 1, and are NaN where nothing was measured."""

    values: NDArray[np.float32]
    grid: Grid

    @property
    def centred_to_world(self) -> Floats:
        """The affine of positions that are measured from the middle of the array."""
        return self.grid.index_to_world @ compose(np.eye(3), (np.array(self.grid.shape) - 1) / 2)

    def list_ends(self) -> list[End]:
        is_body = self.values > np.nanmean(self.values)
        normals = unit_columns(np.linalg.inv(self.grid.index_to_world).T).T
        ends = []
        for axis, normal in enumerate(normals):
            areas = np.moveaxis(is_body, axis, 0).sum(axis=(1, 2))
            shares = areas[areas > _STRAY_AREA * areas.max()] / areas.max()
            ends += [End(-normal, shares[0]), End(normal, shares[-1])]
        return ends


def select_volume(array: xr.DataArray, role: str) -> xr.DataArray:
    """Return the first volume, lazily and on a regular grid."""
    if fault := find_geometry_fault(array):
        raise ValueError(f"The {role} is not a VoxelData array. {fault}")
    array = drop_single_pose(to_canonical(array))
    if not array.size:
        raise ValueError(f"The {role} has no voxels to compare. Widen the selection.")
    array = array.isel({dim: 0 for dim in array.dims if dim not in (*VOXEL_DIMS, "pose")})
    return array if is_regular(array) else resample(array, None, "auto", False)


def read_volume(array: xr.DataArray, role: str) -> Volume:
    """Read what `select_volume` returned."""
    levels = list_stored_levels(with_preview_levels(array))
    data, grid = next((level for level in levels if level[0].size <= _MAX_VOXELS), levels[-1])
    if data.nbytes > MAX_DERIVED_BYTES:
        raise ValueError(
            f"The {role} has no stored level smaller than {data.nbytes / 2**30:.0f} GiB, and at "
            f"most {MAX_DERIVED_BYTES // 2**30} GiB are read to compare voxels. Write a pyramid "
            "with da.vox.save, and open that."
        )
    data, grid = _follow_world_axes(abs(data) if data.dtype.kind == "c" else data, grid)
    padding = get_padding(array)
    while data.size > _MAX_VOXELS and (factors := grid.choose_halving_factors(1)):
        data, grid = halve(data, factors, "mean", padding), grid.coarsen(factors)
    values = np.asarray(data)
    return Volume(_normalize(values, is_measured(values, padding)), grid)


def _follow_world_axes(data: Any, grid: Grid) -> tuple[Any, Grid]:
    arrangement = find_arrangement(grid.index_to_world)
    data = data[tuple(slice(None, None, sign) for _, sign in arrangement)]
    data = data.transpose(np.argsort([axis for axis, _ in arrangement]).tolist())
    return data, permute_grid(grid.index_to_world, to_matrix(arrangement).T, data.shape)


def _normalize(values: NDArray[Any], measured: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Scale values to 0 to 1, and clip the few that would outweigh every edge."""
    values = np.where(measured, values.astype(np.float64), np.nan)
    known = values[measured] if measured.any() else np.zeros(1)
    low, high = np.quantile(known, (0.001, 0.999))
    if low == high:
        low, high = known.min(), known.max()
    return np.ascontiguousarray((values.clip(low, high) - low) / (high - low or 1), np.float32)
