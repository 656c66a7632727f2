"""Read the voxels under a plane's pixels, and only from the chunks that contain them.

Plots get all their values in this way. A view does so for the slices of a computed array without
stored levels, because even its coarsest brick would depend on every voxel.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cancellation import for_each
from xvox.geometry.affines import Floats, compose, transform_points
from xvox.geometry.camera import Camera, Projection
from xvox.geometry.grid import Grid
from xvox.multiscale.block_reader import BlockCache
from xvox.multiscale.dask_array import is_stored
from xvox.multiscale.pyramid import MAX_DERIVED_BYTES, BrickPyramid

_Indices = NDArray[np.int64]

_MAX_READERS = 16
_MAX_BYTES_IN_FLIGHT = 2**28
# Points move by this fraction of a voxel, so that every storage order breaks ties the same way.
_NUDGE = 1e-4 * np.sqrt([2, 3, 5])


@dataclass(frozen=True)
class SlicePlane:
    """The pixels of a view's slice. It can be a cache key."""

    camera: Camera
    size: tuple[int, int]
    handedness: int

    @property
    def grid(self) -> Grid:
        """A grid that is one voxel thick, with a voxel at each pixel."""
        view = Projection.from_camera(self.camera, self.size, self.handedness)
        shape = (1, *self.size[::-1])
        linear = np.stack([view.forward, -view.up, view.right], axis=1) * view.pixel
        return Grid(shape, compose(linear, view.eye - linear @ np.subtract(shape, 1) / 2))


def is_computed(data: Any) -> bool:
    """Return whether ``data`` is lazy, in several chunks, and has no stored levels to draw from."""
    return hasattr(data, "dask") and not is_stored(data) and math.prod(data.numblocks[-3:]) > 1


class PlanePyramid(BrickPyramid):
    """A volume's values at the pixels of one slice. They are NaN outside the volume."""

    def __init__(self, data: Any, grid: Grid, plane: SlicePlane, is_labels: bool) -> None:
        self.data, self.grid = data, grid
        pixels = plane.grid
        points = transform_points(
            pixels.index_to_world, np.moveaxis(np.indices(pixels.shape), 0, -1)
        )
        voxels, inverse, inside = find_voxels(grid, points)
        values = np.full(pixels.shape, np.nan)
        if is_labels:
            values[inside] = read_voxels(data, voxels)[inverse]
        else:
            at = transform_points(np.linalg.inv(grid.index_to_world), points[inside])
            values[inside] = _interpolate(data, at.clip(0, np.subtract(grid.shape, 1)).round(6))
        super().__init__([(values, pixels)], "mode" if is_labels else "mean", BlockCache(0))
        self.nbytes += values.nbytes


def _interpolate(data: Any, at: Floats) -> Floats:
    """Interpolate linearly at (n, 3) voxel indices, and leave NaN out as the renderer does."""
    sides = np.array(list(itertools.product((0, 1), repeat=3)))[:, np.newaxis]
    # A point on a voxel's centre needs no neighbour, which might lie in another chunk.
    corners = np.where(sides, np.ceil(at), np.floor(at)).astype(np.int64)
    weights = np.where(sides, at % 1, 1 - at % 1).prod(axis=-1)
    numbers = np.ravel_multi_index(tuple(np.moveaxis(corners, -1, 0)), data.shape)
    distinct, inverse = np.unique(numbers.ravel(), return_inverse=True)
    values = read_voxels(data, np.array(np.unravel_index(distinct, data.shape)))
    values = values[inverse].reshape(weights.shape).astype(np.float64)
    is_nan = np.isnan(values)
    with np.errstate(invalid="ignore"):
        means = np.where(is_nan | (weights == 0), 0, values * weights).sum(axis=0)
        means /= (weights * ~is_nan).sum(axis=0)
    return np.where(is_nan[weights.argmax(axis=0), np.arange(len(at))], np.nan, means)


def find_voxels(grid: Grid, points: Floats) -> tuple[_Indices, _Indices, NDArray[np.bool_]]:
    """Return ``(voxels, inverse, inside)``, where ``inside`` marks the points in the grid.

    ``voxels`` lists each voxel once, as (3, n). ``voxels[:, inverse]`` has one per point inside.
    """
    nudged = points + _NUDGE * grid.spacing.min()
    at = np.floor(transform_points(np.linalg.inv(grid.edge_to_world), nudged))
    inside = np.asarray(((at >= 0) & (at < grid.shape)).all(axis=-1))
    numbers = np.ravel_multi_index(tuple(at[inside].astype(np.int64).T), grid.shape)
    distinct, inverse = np.unique(numbers, return_inverse=True)
    return np.array(np.unravel_index(distinct, grid.shape)), inverse, inside


def read_voxels(data: Any, voxels: _Indices) -> NDArray[Any]:
    """Read the (3, n) ``voxels`` of a NumPy or dask array, and return them as (..., n)."""
    values = np.empty((*data.shape[:-3], voxels.shape[1]), data.dtype)
    if not values.size:
        return values
    if not hasattr(data, "dask"):
        return np.asarray(data)[(..., *voxels)]
    selection = data.selection if is_stored(data) else None
    lengths = selection.get_block_lengths(selection.source.chunks) if selection else data.chunks
    groups = _group_by_chunk(voxels, lengths[-3:])
    chunk_bytes = math.prod([*data.shape[:-3], *map(max, lengths[-3:]), data.dtype.itemsize])
    _check_read_size(min(len(groups) * chunk_bytes, data.nbytes))
    if selection is None:
        # One graph computes the chunks' shared inputs once. vindex puts the points first.
        found = data.vindex[(*(slice(None),) * (data.ndim - 3), *voxels)].compute()
        return np.moveaxis(np.asarray(found), 0, -1)

    def read(group: _Indices) -> None:
        low, high = voxels[:, group].min(axis=1), voxels[:, group].max(axis=1) + 1
        block = selection[(*(slice(None),) * (data.ndim - 3), *map(slice, low, high))]
        values[..., group] = block[(..., *(voxels[:, group] - low[:, np.newaxis]))]

    is_small = _MAX_READERS * chunk_bytes <= _MAX_BYTES_IN_FLIGHT
    for_each(read, groups, _MAX_READERS if is_small else 1)
    return values


def _group_by_chunk(voxels: _Indices, lengths: Sequence[Sequence[int]]) -> list[_Indices]:
    along = [np.cumsum(lengths[axis]).searchsorted(voxels[axis], "right") for axis in range(3)]
    chunks = np.ravel_multi_index(along, list(map(len, lengths)))
    order = np.argsort(chunks, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(chunks[order])) + 1)


def _check_read_size(size: int) -> None:
    if size > MAX_DERIVED_BYTES:
        raise ValueError(
            f"These planes lie in {size / 2**30:.0f} GiB of chunks, with no coarser level stored, "
            f"and slices read at most {MAX_DERIVED_BYTES // 2**30} GiB. Change values with "
            "da.vox.map_levels, which keeps stored levels; or write a pyramid with da.vox.save "
            "and open that; or crop it."
        )
