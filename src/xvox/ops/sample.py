"""Read an array at points of the world, from only the chunks that those points touch.

The voxels around the points are gathered chunk by chunk, and then blended. A chunk is thus read
once, even if points on all sides of it need its outermost voxels.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.base import is_dask_collection, tokenize
from dask.task_spec import Task, TaskRef
from numpy.typing import NDArray

from xvox._compat.dask import build_array
from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.grid import RectilinearGrid
from xvox.geometry.window import Padding, find_padding
from xvox.model.frame import ATTRIBUTE
from xvox.model.meaning import LABEL_ATTRIBUTE, PADDING, get_padding
from xvox.model.points import (
    DOUBTS,
    describe_frame,
    free_names,
    get_other_coords,
    parse_positions,
    select_components,
)
from xvox.model.properties import get_index
from xvox.model.vectors import express_in_world
from xvox.multiscale.chunks import get_chunk_box, to_edges
from xvox.multiscale.dask_array import is_stored
from xvox.multiscale.read_chunks import get_read_chunks
from xvox.multiscale.sampling import is_whole
from xvox.multiscale.source import Selection
from xvox.ops.interpolate import to_float_dtype
from xvox.ops.resample import as_rectilinear, choose_sampling, make_ras_flips
from xvox.ops.warp import compute_tie_shift

_METHODS = ("auto", "nearest", "linear")
_EPSILON = 1e-6  # of a voxel
_VOXELS_PER_TASK = 2**22
_CORNERS = np.array(list(itertools.product((False, True), repeat=3)))


def sample(array: xr.DataArray, positions: Any, interpolation: str) -> xr.DataArray:
    if interpolation not in _METHODS:
        raise ValueError(f"interpolation must be one of {list(_METHODS)}, not {interpolation!r}.")
    array, grid = as_rectilinear(array)
    frame = get_index(array).frame
    points = np.atleast_2d(parse_positions(positions, frame))
    if points.ndim > 2:
        raise ValueError(f"positions must be of shape (n, 3), not {points.shape}. Reshape them.")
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
    # Between two voxels, take the one that `resample_like` takes.
    tie_shift = compute_tie_shift(make_ras_flips(frame) @ grid.to_world)
    nearest = np.floor(indices + 0.5 + tie_shift).astype(np.intp)
    nearest = nearest.clip(0, np.array(grid.shape) - 1)
    weights: Floats
    if method == "nearest":
        voxels, weights = nearest[np.newaxis], np.ones((1, len(nearest)))
    else:
        voxels, weights = _find_neighbours(indices, nearest)
    may_be_labels = rule.is_labels if interpolation == "auto" else None
    dtype = array.dtype if is_labels else to_float_dtype(array.dtype)
    blend = _Blend(weights, inside, dtype, get_padding(array), is_labels, may_be_labels)
    data = _gather(array.data, voxels.reshape(-1, 3), blend)

    described = describe_frame(frame)
    coords = get_other_coords(array) | {"inside": xr.Variable("point", inside)}
    coords |= {axis: xr.Variable("point", points[:, n], described) for n, axis in enumerate("zyx")}
    coords = _get_point_coords(positions) | coords
    attrs = {key: value for key, value in array.attrs.items() if key not in (ATTRIBUTE, PADDING)}
    stated = (own.get(DOUBTS, "") for own in (described, getattr(positions, "attrs", {})))
    if doubts := sorted({code for codes in stated for code in codes.split()}):
        attrs[DOUBTS] = " ".join(doubts)
    result = xr.DataArray(data, coords, (*array.dims[:-3], "point"), attrs=attrs)
    result.name = array.name
    return result


def _get_point_coords(positions: Any) -> dict[Hashable, xr.Variable]:
    """Keep what names the points, such as the labels of centroids."""
    if isinstance(positions, pd.DataFrame):
        return {"point": xr.Variable("point", positions.index.to_numpy())}
    if not isinstance(positions, xr.DataArray) or positions.ndim != 2:
        return {}
    along = select_components(positions)[0].dims[:1]
    return {
        name: xr.Variable("point", coordinate.values, coordinate.attrs)
        for name, coordinate in positions.coords.variables.items()
        if coordinate.dims == along and name not in ("time", "component")
    }


def _locate(points: Floats, grid: RectilinearGrid) -> tuple[Floats, NDArray[np.bool_]]:
    """Return the array positions of the points that are inside, and which those are."""
    with np.errstate(invalid="ignore"):
        at = transform_points(np.linalg.inv(grid.to_world), points)
    inside = ((at >= -0.5 - _EPSILON) & (at <= grid.extent - 0.5 + _EPSILON)).all(axis=1)
    pairs = zip(at[inside].T, grid.positions, strict=True)
    indices = np.stack([np.interp(own, line, np.arange(len(line))) for own, line in pairs], -1)
    return indices, np.asarray(inside)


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
    is_wide = values.dtype.kind in "iu" and values.dtype.itemsize == 8
    if is_wide and np.abs(values, dtype=float).max(initial=0) >= 2**53:
        raise ValueError(
            "These integers are too large to be held as floats. If they are labels, say so with "
            "da.vox.as_labels(), and otherwise use da.astype(float)."
        )
    floats = values.astype(to_float_dtype(values.dtype))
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
    is_labels: bool
    may_be_labels: Any

    @cached_property
    def _looks_like_labels(self) -> bool:
        return bool(self.may_be_labels.compute(scheduler="synchronous"))

    def run(self, gathered: NDArray[Any]) -> NDArray[Any]:
        others = gathered.shape[:-1]
        around = gathered.reshape(*others, *self.weights.shape)
        result = np.full((*others, len(self.inside)), 0 if self.is_labels else np.nan, self.dtype)
        result[..., self.inside] = around[..., 0, :] if self.is_labels else self._blend(around)
        return result

    @np.errstate(invalid="ignore")
    def _blend(self, around: NDArray[Any]) -> NDArray[Any]:
        floats = to_exact_floats(around, self.padding)
        nearest = floats[..., :1, :]
        # A sample of the whole array is read only if the answer depends on it.
        if np.array_equal(floats, np.broadcast_to(nearest, floats.shape), equal_nan=True):
            return nearest[..., 0, :]
        if self.may_be_labels is not None and is_whole(around) and self._looks_like_labels:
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
    if not is_dask_collection(data):
        return blend.run(data[..., *voxels.T])
    name = f"xvox-sample-{tokenize(data, voxels, blend)}"
    chunks = get_read_chunks(data)[-3:]
    edges = to_edges(chunks)
    k, j, i = (np.searchsorted(edges[n], voxels[:, n], "right") - 1 for n in range(3))
    # A task takes one chunk of a computed array, or several along k of a stored one.
    depth = max(_VOXELS_PER_TASK // math.prod(map(max, chunks)), 1) if is_stored(data) else 1
    shape = [len(edges[1]), len(edges[2]), len(edges[0])]
    order = np.argsort(np.ravel_multi_index((j, i, k), shape), kind="stable")
    owners = np.ravel_multi_index((j, i, k // depth), shape)[order]
    groups = np.split(order, np.flatnonzero(np.diff(owners)) + 1) if len(order) else []
    tasks: dict[Any, Task] = {}
    for frame in np.ndindex(data.numblocks[:-3]):
        frames = get_chunk_box(frame, to_edges(data.chunks[:-3]))
        pieces = []
        for group in groups:
            key = f"{name}-piece", len(tasks)
            if is_stored(data):
                stacks = np.split(voxels[group], np.flatnonzero(np.diff(k[group]) > 1) + 1)
                selection = data.selection.narrow((*frames, *[slice(None)] * 3))
                tasks[key] = Task(key, _read_stacks, selection, tuple(stacks))
            else:
                chunk = [int(numbers[group[0]]) for numbers in (k, j, i)]
                within = voxels[group] - [edges[n][chunk[n]] for n in range(3)]
                tasks[key] = Task(key, _take_voxels, TaskRef((data.name, *frame, *chunk)), within)
            pieces.append(TaskRef(key))
        empty = np.empty([*(cut.stop - cut.start for cut in frames), 0], data.dtype)
        tasks[name, *frame, 0] = Task((name, *frame, 0), _finish, blend, order, empty, *pieces)
    return build_array(name, tasks, (*data.chunks[:-3], (len(blend.inside),)), blend.dtype, [data])


def _take_voxels(block: Any, voxels: NDArray[np.intp]) -> NDArray[Any]:
    return np.asarray(block)[..., *voxels.T]


def _read_stacks(selection: Selection, stacks: Sequence[NDArray[np.intp]]) -> NDArray[Any]:
    """Read the voxels of each stack of adjacent chunks with one box.

    A volume is finished before the next, since going back in a gzipped file is slow.
    """
    result = np.empty((*selection.shape[:-3], sum(map(len, stacks))), selection.dtype)
    boxes = [(voxels.min(axis=0), voxels.max(axis=0) + 1) for voxels in stacks]
    edges = to_edges(selection.get_block_lengths(selection.source.chunks)[:-3])
    for number in np.ndindex(*(len(along) - 1 for along in edges)):
        frames = get_chunk_box(number, edges)
        parts = [
            _take_voxels(selection[(*frames, *map(slice, low, high))], voxels - low)
            for voxels, (low, high) in zip(stacks, boxes, strict=True)
        ]
        result[frames] = np.concatenate(parts, axis=-1)
    return result


def _finish(blend: _Blend, order: NDArray[np.intp], *pieces: NDArray[Any]) -> NDArray[Any]:
    by_chunk = np.concatenate(pieces, axis=-1)
    gathered = np.empty_like(by_chunk)
    gathered[..., order] = by_chunk
    return blend.run(gathered)
