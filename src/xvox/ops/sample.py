"""Read an array at points of the world, from only the chunks that those points touch.

The voxels around the points are gathered chunk by chunk, and then blended. A chunk is thus read
once, even if points on all sides of it need its outermost voxels.
"""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array
import numpy as np
import xarray as xr
from dask.base import tokenize
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from xvox._compat.dask import build_array
from xvox.geometry.affines import WORLD_AXES, Floats, transform_points
from xvox.geometry.grid import RectilinearGrid
from xvox.geometry.window import Padding, find_padding
from xvox.model.frame import ATTRIBUTE, WorldFrame
from xvox.model.meaning import LABEL_ATTRIBUTE, PADDING, get_padding
from xvox.model.points import DOUBTS, describe_frame, free_names, get_other_coords, parse_positions
from xvox.model.properties import get_index
from xvox.model.vectors import express_in_world
from xvox.multiscale.chunks import Box, get_chunk_box, to_edges
from xvox.multiscale.dask_array import is_stored
from xvox.multiscale.read_chunks import get_read_chunks
from xvox.multiscale.sampling import is_whole
from xvox.ops.resample import _as_rectilinear as as_rectilinear
from xvox.ops.resample import _choose_sampling as choose_sampling
from xvox.ops.warp import _compute_tie_shift as compute_tie_shift
from xvox.orientation.vocabulary import TERMS

_METHODS = ("auto", "nearest", "linear")
_EPSILON = 1e-6  # of a voxel
_CORNERS = np.array(list(itertools.product((False, True), repeat=3)))


def sample(array: xr.DataArray, positions: Any, interpolation: str) -> xr.DataArray:
    if interpolation not in _METHODS:
        raise ValueError(f"interpolation must be one of {list(_METHODS)}, not {interpolation!r}.")
    array, grid = as_rectilinear(array)
    frame = get_index(array).frame
    points = parse_positions(positions, frame)
    rule, array = choose_sampling(array, "auto", False, 0)
    is_labels = array.dtype == bool or LABEL_ATTRIBUTE in array.attrs
    if is_labels and interpolation == "linear":
        raise ValueError(
            "Labels are never interpolated. For the share of one label around each point, sample "
            "(da == label).astype('float32')."
        )
    array = free_names(express_in_world(array), ("point", "inside"))
    method = rule.interpolation if interpolation == "auto" else interpolation
    indices, inside = _locate(points, grid)
    nearest = np.floor(indices + 0.5 + _choose_tie_shift(grid, frame)).astype(np.intp)
    nearest = nearest.clip(0, np.array(grid.shape) - 1)
    if method == "nearest":
        voxels, weights = nearest[np.newaxis], np.ones((1, len(nearest)))
    else:
        voxels, weights = _find_neighbours(indices, nearest)
    may_be_labels = rule.is_labels if interpolation == "auto" else None
    dtype = array.dtype if is_labels else np.result_type(array.dtype, np.float32)
    padding = None if is_labels else get_padding(array)
    blend = _Blend(weights, inside, dtype, padding, may_be_labels)
    data = _gather(array.data, voxels.reshape(-1, 3), blend)

    described = describe_frame(frame)
    coords = get_other_coords(array) | {"inside": xr.Variable("point", inside)}
    coords |= {axis: xr.Variable("point", points[:, n], described) for n, axis in enumerate("zyx")}
    coords = _get_point_coords(positions, len(points)) | coords
    attrs = {key: value for key, value in array.attrs.items() if key not in (ATTRIBUTE, PADDING)}
    attrs |= {DOUBTS: described[DOUBTS]} if DOUBTS in described else {}
    result = xr.DataArray(data, coords, (*array.dims[:-3], "point"), attrs=attrs)
    result.name = array.name
    return result


def _get_point_coords(positions: Any, count: int) -> dict[Hashable, xr.Variable]:
    """Keep what names the points, such as the labels of centroids."""
    if not isinstance(positions, xr.DataArray) or positions.ndim != 2:
        return {}
    dims = [dim for dim in positions.dims if set(positions[dim].values.tolist()) != {*WORLD_AXES}]
    return {
        name: xr.Variable("point", coordinate.values, coordinate.attrs)
        for name, coordinate in positions.coords.variables.items()
        if coordinate.dims == (dims[0],) and name not in ("time", "component")
    }


def _locate(points: Floats, grid: RectilinearGrid) -> tuple[Floats, NDArray[np.bool_]]:
    """Return the array positions of the points that are inside, and which those are."""
    with np.errstate(invalid="ignore"):
        at = transform_points(np.linalg.inv(grid.to_world), points)
    inside = ((at >= -0.5 - _EPSILON) & (at <= grid.extent - 0.5 + _EPSILON)).all(axis=1)
    pairs = zip(at[inside].T, grid.positions, strict=True)
    indices = np.stack([np.interp(own, line, np.arange(len(line))) for own, line in pairs], -1)
    return indices, inside


def _choose_tie_shift(grid: RectilinearGrid, frame: WorldFrame) -> Floats:
    """Between two voxels, take the one that `resample_like` takes."""
    flips = np.diag([*(-1 if term in TERMS[1::2] else 1 for term in frame.terms), 1])
    return compute_tie_shift(flips @ grid.to_world)


def _find_neighbours(indices: Floats, nearest: NDArray[np.intp]) -> tuple[NDArray[np.intp], Floats]:
    """Return the voxels around each point, as (8, n, 3), and their weights. The nearest is first.

    Where a weight is 0, the voxel is one that is needed anyway, so no NaN or chunk is added by it.
    """
    offsets = np.where(np.abs(indices - nearest) < _EPSILON, 0, indices - nearest)
    is_far = _CORNERS[:, np.newaxis]
    weights = np.where(is_far, np.abs(offsets), 1 - np.abs(offsets)).prod(axis=-1)
    return nearest + is_far * np.sign(offsets).astype(np.intp), weights


def to_exact_floats(values: NDArray[Any], padding: Padding) -> NDArray[Any]:
    """Return the values in a type that has NaN, and with NaN for padding."""
    if values.dtype.kind in "iu" and np.abs(values, dtype=float).max(initial=0) >= 2**53:
        raise ValueError(
            "These integers are too large to be held as floats. If they are labels, say so with "
            "da.vox.as_labels(), and otherwise use da.astype(float)."
        )
    floats = values.astype(np.result_type(values.dtype, np.float32))
    if (is_padding := find_padding(values, padding)) is not None:
        floats[is_padding] = np.nan
    return floats


@dataclass(frozen=True, eq=False)
class _Blend:
    """Turns the gathered voxels into a value for each point.

    ``may_be_labels`` is a lazy bool for floats that only a sample can tell from labels.
    """

    weights: Floats
    inside: NDArray[np.bool_]
    dtype: np.dtype[Any]
    padding: Padding
    may_be_labels: Any

    @cached_property
    def _is_labels(self) -> bool:
        return bool(self.may_be_labels.compute(scheduler="synchronous"))

    def run(self, gathered: NDArray[Any]) -> NDArray[Any]:
        others = gathered.shape[:-1]
        around = gathered.reshape(*others, *self.weights.shape)
        has_nan = self.dtype.kind in "fc"
        result = np.full((*others, len(self.inside)), np.nan if has_nan else 0, self.dtype)
        result[..., self.inside] = self._blend(around) if has_nan else around[..., 0, :]
        return result

    @np.errstate(invalid="ignore")
    def _blend(self, around: NDArray[Any]) -> NDArray[Any]:
        floats = to_exact_floats(around, self.padding)
        nearest = floats[..., :1, :]
        # The sample of the array is read only if the answer depends on it.
        is_open = self.may_be_labels is not None and is_whole(around)
        if np.array_equal(floats, np.broadcast_to(nearest, floats.shape), equal_nan=True) or (
            is_open and self._is_labels
        ):
            return nearest[..., 0, :]
        is_used = self.weights > 0
        if (is_padding := find_padding(around, self.padding)) is not None:
            is_used = is_used & ~is_padding
        # As in resampling, padding is not blended in: a point is either padding or free of it.
        share = (self.weights * is_used).sum(axis=-2)
        total = (np.where(is_used, floats, 0) * self.weights).sum(axis=-2)
        return np.where(share >= 0.5, total / share, np.nan)


def _gather(data: Any, voxels: NDArray[np.intp], blend: _Blend) -> Any:
    """Return ``blend`` of the values at ``voxels``. It is lazy if ``data`` is."""
    if not isinstance(data, dask.array.Array):
        return blend.run(data[..., *voxels.T])
    name = f"xvox-sample-{tokenize(data, voxels, blend)}"
    edges = to_edges(get_read_chunks(data)[-3:])
    numbers = [np.searchsorted(edges[n], voxels[:, n], "right") - 1 for n in range(3)]
    flat = np.ravel_multi_index(numbers, [len(along) for along in edges])
    order = np.argsort(flat, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(flat[order])) + 1) if len(order) else []
    tasks = {}
    for frame in np.ndindex(data.numblocks[:-3]):
        frames = get_chunk_box(frame, to_edges(data.chunks[:-3]))
        pieces = []
        for group in groups:
            key, chunk = (f"{name}-piece", len(tasks)), [int(axis[group[0]]) for axis in numbers]
            if is_stored(data):
                tasks[key] = Task(key, _read_voxels, data.selection, frames, voxels[group])
            else:
                within = voxels[group] - [edges[n][chunk[n]] for n in range(3)]
                tasks[key] = Task(key, _take_voxels, TaskRef((data.name, *frame, *chunk)), within)
            pieces.append(TaskRef(key))
        empty = np.empty([*(cut.stop - cut.start for cut in frames), 0], data.dtype)
        tasks[name, *frame, 0] = Task((name, *frame, 0), _finish, blend, order, empty, *pieces)
    return build_array(name, tasks, (*data.chunks[:-3], (len(blend.inside),)), blend.dtype, [data])


def _take_voxels(block: Any, voxels: NDArray[np.intp]) -> NDArray[Any]:
    return np.asarray(block)[..., *voxels.T]


def _read_voxels(selection: Any, frames: Box, voxels: NDArray[np.intp]) -> NDArray[Any]:
    low, high = voxels.min(axis=0), voxels.max(axis=0) + 1
    return _take_voxels(selection[(*frames, *map(slice, low, high))], voxels - low)


def _finish(blend: _Blend, order: NDArray[np.intp], *pieces: NDArray[Any]) -> NDArray[Any]:
    by_chunk = np.concatenate(pieces, axis=-1)
    gathered = np.empty_like(by_chunk)
    gathered[..., order] = by_chunk
    return blend.run(gathered)
