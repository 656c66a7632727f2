"""Project an array along an axis of the world, into a slab that is one voxel thick.

If a voxel axis runs along that axis, the array is reduced as it is. Otherwise it is first sampled
on an upright grid, which is so fine that no voxel is missed.
"""

from dataclasses import dataclass
from typing import Any

import dask.array
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.affines import WORLD_AXES, Floats, make_scaling
from xvox.geometry.grid import RectilinearGrid
from xvox.geometry.window import Padding
from xvox.model.assemble import assemble_like, make_regular_index
from xvox.model.meaning import PADDING, drop_marks, get_padding, is_labels
from xvox.model.properties import get_index
from xvox.model.vectors import find_component_dim
from xvox.multiscale.blockwise import Scalar, compute_if_eager, run_blockwise
from xvox.multiscale.chunks import Box, fit_block
from xvox.multiscale.dask_array import is_stored
from xvox.multiscale.downsample import as_dask
from xvox.multiscale.read_chunks import choose_chunks
from xvox.ops.interpolate import to_float_dtype
from xvox.ops.resample import as_rectilinear, warp_as_ras
from xvox.ops.sample import to_exact_floats
from xvox.ops.smooth import make_label_check
from xvox.ops.tally import find_voxel_edges
from xvox.ops.warp import Sampling

_EXTREMES = {"max": np.fmax, "min": np.fmin}
_METHODS = (*_EXTREMES, "mean", "sum")
_MAX_DRIFT = 0.01  # in voxels, from one end of a ray to the other: headers round directions
_MAX_AXIS_LENGTH = 2**20
_BLOCK_VOXELS = 2**21
_LABEL_REMEDY = "Use 'max', or project a mask such as da == 1."


def project(array: xr.DataArray, axis: str, method: str) -> xr.DataArray:
    if axis not in WORLD_AXES:
        raise ValueError(f"axis must be one of the world's z, y and x, not {axis!r}.")
    if method not in _METHODS:
        raise ValueError(f"method must be one of {list(_METHODS)}, not {method!r}.")
    array, grid = as_rectilinear(array)
    is_marked = is_labels(array)
    _check_values(array, method, is_marked)
    is_averaged = method not in _EXTREMES
    check = make_label_check(array, ("labels",), _LABEL_REMEDY) if is_averaged else None
    stays_labels = method == "max" and (is_marked or array.dtype == bool)
    index, row, padding = get_index(array), WORLD_AXES.index(axis), get_padding(array)
    along = _find_parallel_axis(grid, row)
    is_oblique = along is None
    if along is None:
        target, along = grid.make_upright(_choose_spacing(grid).tolist(), _MAX_AXIS_LENGTH), row
        weights = np.full(target.shape[row], target.to_world[row, row] / _measure_steps(grid)[row])
    else:
        target, weights = _close_gaps(grid, along), np.diff(find_voxel_edges(grid.positions[along]))

    data = array.data
    needs_nan = padding is not None or (is_oblique and data.dtype.kind not in "fc")
    if needs_nan and not stays_labels:
        data = run_blockwise(_FloatJob(data.shape, data.dtype, padding), data)
    if is_oblique or target.shape != grid.shape:
        fill = np.nan if data.dtype.kind in "fc" and not stays_labels else 0
        data = warp_as_ras(data, index.frame, grid, target, Sampling("nearest", False, fill))
        if is_stored(data):  # Its own blocks would grow with the fine grid.
            data = data.rechunk(fit_block(data.shape, _BLOCK_VOXELS))
    elif is_stored(data) or not isinstance(data, dask.array.Array):
        chunks = choose_chunks(data)
        data = as_dask(data, chunks).rechunk(chunks)
    data = _reduce(data, along - 3, method, weights, check)

    to_world = _flatten(target, along, row, grid.corners[:, row])
    slab = make_regular_index(data.shape[-3:], to_world, index.frame, index.spaces)
    result = assemble_like(array, compute_if_eager(data, array.data), slab)
    result.attrs.pop(PADDING, None)
    return drop_marks(result) if is_marked and not stays_labels else result


def _check_values(array: xr.DataArray, method: str, is_marked: bool) -> None:
    if array.dtype.kind not in "biufc":
        raise TypeError(f"Cannot project {array.dtype} voxels. Convert them to numbers.")
    if is_marked and array.dtype != bool and method != "max":
        raise ValueError(f"The {method} of labels means nothing. {_LABEL_REMEDY}")
    if method in _EXTREMES and (array.dtype.kind == "c" or find_component_dim(array) is not None):
        raise ValueError(
            f"Complex numbers, vectors and tensors have no {method}. Use 'mean' or 'sum', or "
            "project their magnitude or one component."
        )


def _find_parallel_axis(grid: RectilinearGrid, row: int) -> int | None:
    """Return the voxel axis that runs along the world's axis ``row``, if there is one."""
    ray = np.abs(np.linalg.inv(grid.to_world)[:3, row])
    axis = int(ray.argmax())
    drift = np.delete(ray, axis).max() / ray[axis] * grid.extent[axis]
    return axis if drift <= _MAX_DRIFT else None


def _measure_steps(grid: RectilinearGrid) -> Floats:
    """Return the distances along z, y and x that amount to a step of one voxel."""
    return np.asarray(1 / np.linalg.norm(np.linalg.inv(grid.to_world)[:3, :3], axis=0))


def _choose_spacing(grid: RectilinearGrid) -> Floats:
    """Return the size of an upright box that fits into a voxel, so that each voxel is sampled."""
    steps = _measure_steps(grid)
    spans = np.abs(np.linalg.inv(grid.to_world)[:3, :3]) * steps  # in voxels, of each step
    excess = spans.sum(axis=1, keepdims=True)
    return np.asarray(steps / np.where(spans > 1e-6, excess, 1).max(axis=0))


def _close_gaps(grid: RectilinearGrid, along: int) -> RectilinearGrid:
    """Return a grid with the same outer edges that is even, except along the axis ``along``."""
    counts = np.ceil(grid.extent - _MAX_DRIFT)
    steps = np.where(np.arange(3) == along, 1, grid.extent / counts)
    positions = [np.arange(count) for count in counts]
    positions[along] = grid.positions[along]
    return RectilinearGrid(tuple(positions), grid.to_world @ make_scaling(steps, (steps - 1) / 2))


def _flatten(grid: RectilinearGrid, along: int, row: int, heights: Floats) -> Floats:
    """Return the affine of a level slab whose one voxel spans ``heights`` along the axis."""
    to_world = grid.to_world.copy()
    sense = np.sign(to_world[row, along])
    to_world[:3, 3] += to_world[:3, along] * (grid.extent[along] - 1) / 2
    to_world[:3, along] = to_world[row] = 0
    to_world[row, along] = sense * np.ptp(heights)
    to_world[row, 3] = (heights.min() + heights.max()) / 2
    return to_world


@dataclass(frozen=True, eq=False)
class _FloatJob:
    """Converts to floats. After dask's ``astype``, a block could no longer read its own input."""

    shape: tuple[int, ...]
    stored_dtype: np.dtype[Any]
    padding: Padding

    @property
    def dtype(self) -> np.dtype[Any]:
        return to_float_dtype(self.stored_dtype)

    @property
    def block(self) -> tuple[int, ...]:
        return fit_block(self.shape, _BLOCK_VOXELS)

    def needs(self, box: Box) -> tuple[Box | None, bool]:
        return box, False

    def run(self, box: Box, source: Box | None, values: Any, scalar: Scalar) -> NDArray[Any]:
        return to_exact_floats(values, self.padding)


def _reduce(data: Any, axis: int, method: str, weights: Floats, check: Any) -> Any:
    """Reduce along ``axis`` without NaN. A ray that has no value at all gives NaN.

    ``check`` may be a lazy scalar, which is computed before any sum and may raise an error.
    """
    if method in _EXTREMES:
        extreme, dtype = _EXTREMES[method].reduce, data.dtype.newbyteorder("=")
        return dask.array.reduction(data, extreme, extreme, axis, keepdims=True, dtype=dtype)
    lengths = dask.array.from_array(weights, data.chunks[axis : axis + 1 or None])
    lengths = lengths.reshape(-1, *(1,) * (-1 - axis))
    chunks = list(data.chunks)
    chunks[axis] = (1,) * data.numblocks[axis]
    wide = np.result_type(data.dtype, np.float64)
    sums = dask.array.map_blocks(
        _add_up, data, lengths, axis, check, new_axis=0, chunks=(2, *chunks), dtype=wide
    ).sum(axis, keepdims=True)
    dtype = to_float_dtype(data.dtype)
    return sums.map_blocks(_finish, method, dtype, drop_axis=0, dtype=dtype)


@np.errstate(invalid="ignore")
def _finish(sums: NDArray[Any], method: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    total, length = sums[0], sums[1].real
    return np.where(length > 0, total / length if method == "mean" else total, np.nan).astype(dtype)


@np.errstate(invalid="ignore")
def _add_up(values: NDArray[Any], lengths: Floats, axis: int, _check: Any) -> NDArray[Any]:
    """Return the weighted sum along ``axis``, and the length over which there are values."""
    terms = values * lengths
    is_known = ~np.isnan(values)
    parts = (terms, np.broadcast_to(lengths, values.shape))
    return np.stack([part.sum(axis, keepdims=True, where=is_known) for part in parts])
