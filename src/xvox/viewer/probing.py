"""The voxels under points of the world, read from one level and only the chunks that hold them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.bricks.pyramid import MAX_DERIVED_BYTES
from xvox.flow.errand import for_each
from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.grid import Grid
from xvox.model.stored import is_stored

_READERS = 16
_BYTES_AT_ONCE = 2**28
# Of a voxel. A point midway between two takes the same one, however the array is stored.
_NUDGE = 1e-4 * np.sqrt([2, 3, 5])


def level_for(levels: Sequence[tuple[Any, Grid]], pixel: float) -> int:
    """The coarsest that loses nothing which pixels of this size could show."""
    fine_enough = np.maximum(levels[0][1].spacing, pixel) * 1.01
    return max(n for n, (_, grid) in enumerate(levels) if (grid.spacing <= fine_enough).all())


def probe(data: Any, grid: Grid, points: Floats) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Which ``points`` are inside, after the nearest voxel of each of those, as (..., point)."""
    voxels, repeats, inside = find_voxels(grid, points)
    return gather(data, voxels)[..., repeats], inside


def find_voxels(
    grid: Grid, points: Floats
) -> tuple[NDArray[np.int64], NDArray[np.intp], NDArray[np.bool_]]:
    """Return the distinct voxels as (3, n), which of them each point inside has, and those."""
    nudged = points + _NUDGE * grid.spacing.min()
    at = np.floor(transform_points(np.linalg.inv(grid.edge_to_world), nudged))
    inside = np.asarray(((at >= 0) & (at < grid.shape)).all(axis=-1))
    numbers = np.ravel_multi_index(tuple(at[inside].astype(np.int64).T), grid.shape)
    distinct, repeats = np.unique(numbers, return_inverse=True)
    return np.array(np.unravel_index(distinct, grid.shape)), repeats, inside


def gather(data: Any, voxels: NDArray[np.int64]) -> NDArray[Any]:
    values = np.empty((*data.shape[:-3], voxels.shape[1]), data.dtype)
    if not values.size:
        return values
    if not hasattr(data, "dask"):
        return np.asarray(data)[(..., *voxels)]
    selection = data.selection if is_stored(data) else None
    lengths = selection.block_lengths(selection.source.chunks) if selection else data.chunks
    groups = _by_chunk(voxels, lengths[-3:])
    chunk_bytes = math.prod([*data.shape[:-3], *map(max, lengths[-3:]), data.dtype.itemsize])
    _require_affordable(min(len(groups) * chunk_bytes, data.nbytes))
    if selection is None:
        # One graph, so that what several chunks depend on is computed once. Points come first.
        found = data.vindex[(*(slice(None),) * (data.ndim - 3), *voxels)].compute()
        return np.moveaxis(np.asarray(found), 0, -1)

    def read(group: NDArray[np.int64]) -> None:
        low, high = voxels[:, group].min(axis=1), voxels[:, group].max(axis=1) + 1
        block = selection[(*(slice(None),) * (data.ndim - 3), *map(slice, low, high))]
        values[..., group] = block[(..., *(voxels[:, group] - low[:, np.newaxis]))]

    for_each(read, groups, _READERS if _READERS * chunk_bytes <= _BYTES_AT_ONCE else 1)
    return values


def _by_chunk(
    voxels: NDArray[np.int64], lengths: Sequence[Sequence[int]]
) -> list[NDArray[np.int64]]:
    along = [
        np.cumsum(one).searchsorted(at, "right") for one, at in zip(lengths, voxels, strict=True)
    ]
    chunks = np.ravel_multi_index(along, list(map(len, lengths)))
    order = np.argsort(chunks, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(chunks[order])) + 1)


def _require_affordable(size: int) -> None:
    if size > MAX_DERIVED_BYTES:
        raise ValueError(
            f"These planes lie in {size / 2**30:.0f} GiB of chunks, with no coarser level stored, "
            f"and a plot reads at most {MAX_DERIVED_BYTES // 2**30} GiB. Change values with "
            "da.vox.map_levels, which keeps stored levels; or write a pyramid with da.vox.save "
            "and open that; or crop it."
        )
