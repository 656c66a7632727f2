"""Resample an array onto another's grid, or to another spacing.
One regular volume from poses or uneven slices, for whatever needs such.
"""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import dask.array
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from xvox.errors import warn
from xvox.geometry.affines import (
    VOXEL_DIMS,
    Floats,
    as_affine,
    column_norms,
    scaling,
    transform_points,
)
from xvox.geometry.grid import Grid, RectilinearGrid
from xvox.model.assemble import assemble, canonical, drop_stale_measurement, on_index, regular_index
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.meaning import (
    choose_downsampling,
    drop_marks,
    is_intensities,
    is_labels,
    is_surely_measured,
    padding_of,
    settle_marks,
    spatial_data,
)
from xvox.model.poses import Sweep, consolidate_poses, merged_poses
from xvox.model.properties import grid_of, index_of, is_regular
from xvox.model.time import with_time_defaults
from xvox.model.validate import require_dataarray
from xvox.model.vectors import turn_directions
from xvox.multiscale.blockwise import like_inputs
from xvox.multiscale.chunks import BRICK
from xvox.multiscale.downsample import as_dask
from xvox.multiscale.sampling import decide_lazily, looks_like_labels
from xvox.ops.interpolate import REACH
from xvox.ops.warp import Rule, pull
from xvox.orientation.vocabulary import TERMS

Spacing = float | Sequence[float | None] | Mapping[str, float | None] | None

MAX_AXIS_LENGTH = 2**16
_WORLD_CODES = ("sform_code", "qform_code")  # NIfTI's names for a world, such as MNI
_MAX_SCANNED = 2**27  # voxels that may be read just to find the fill value

MAX_VOXELS = 2**30


def resample(
    array: xr.DataArray, spacing: Spacing, interpolation: str, smooth: bool
) -> xr.DataArray:
    rule, array = _choose_rule(canonical(array), interpolation, smooth, 0)
    array, lattice = as_lattice(array)
    target = lattice.respaced(_spacings(spacing, array), max(MAX_AXIS_LENGTH, *lattice.shape))
    old = index_of(array)
    data = pull(array.data, *_like_ras(old.frame, lattice, target), rule)
    index = regular_index(target.shape, target.to_world, old.frame, old.spaces)
    return on_index(array, like_inputs(data, array.data), index)


def resample_like(
    array: xr.DataArray,
    other: xr.DataArray,
    transform: ArrayLike | None,
    interpolation: str,
    fill_value: Any,
    smooth: bool,
) -> xr.DataArray:
    require_dataarray(other)
    rule, array = _choose_rule(canonical(array), interpolation, smooth, fill_value)
    array, lattice = as_lattice(array)
    frame, index = index_of(array).frame, index_of(_with_voxels(canonical(other)))
    index = index.replace(frame=index.frame.with_doubts_of(frame))
    moving_to_fixed = _moving_to_fixed(frame, index.frame, transform)
    source = replace(lattice, to_world=moving_to_fixed @ lattice.to_world)
    orders = [_ordering(index.labels[dim]) for dim in VOXEL_DIMS]
    ordered = index.isel(dict(zip(VOXEL_DIMS, orders, strict=True)))
    poses = [
        pull(array.data, *_like_ras(index.frame, source, target), rule)
        for target in (_lattice_of(ordered, one) for one in index.voxel_to_world.reshape(-1, 4, 4))
    ]
    data = poses[0] if index.voxel_to_world.ndim == 2 else dask.array.stack(poses, axis=-4)
    for axis, order in enumerate(orders, start=data.ndim - 3):
        if not isinstance(order, slice):
            data = data[(*(slice(None),) * axis, np.argsort(order))]
    result = on_index(array, like_inputs(data, array.data, other.data), index)
    unit_ratio = column_norms(frame_to_frame(frame, index.frame))[0]
    result = drop_stale_measurement(turn_directions(result, moving_to_fixed[:3, :3], unit_ratio))
    result.attrs = _with_codes_of(other, result.attrs)
    if {"time", "pose"} <= set(result.dims):
        result = canonical(with_time_defaults(result))
    return result.isel({dim: 0 for dim in VOXEL_DIMS if dim not in other.dims})


def _with_codes_of(other: xr.DataArray, attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    kept = {name: value for name, value in attrs.items() if name not in _WORLD_CODES}
    return kept | {name: other.attrs[name] for name in _WORLD_CODES if name in other.attrs}


def _like_ras(
    frame: WorldFrame, source: RectilinearGrid, target: RectilinearGrid
) -> tuple[RectilinearGrid, RectilinearGrid]:
    """With each pair of terms running one way, so that ties fall alike in LPS and in RAS."""
    flips = np.diag([*(-1 if term in TERMS[1::2] else 1 for term in frame.terms), 1])
    source, target = (replace(one, to_world=flips @ one.to_world) for one in (source, target))
    return source, target


def as_lattice(array: xr.DataArray) -> tuple[xr.DataArray, RectilinearGrid]:
    """The array as one stack of planes in order, and where those are."""
    array = _with_voxels(canonical(array))
    if array.sizes.get("pose") == 1:
        array = array.isel(pose=0)
    array = array.isel({dim: _ordering(index_of(array).labels[dim]) for dim in VOXEL_DIMS})
    index = index_of(array)
    if index.voxel_to_world.ndim == 2:
        return array, _lattice_of(index, index.voxel_to_world)
    sweep = Sweep.of(index)
    own_way = index.voxel_to_world[0, :3, sweep.axis] * index.labels[sweep.dim].sense
    sweep = sweep if sweep.to_world[:3, sweep.axis] @ own_way > 0 else sweep.reversed()
    steps, even = np.diff(sweep.distances), sweep.evenly_spaced()
    if np.abs(even.distances - sweep.distances).max() <= 0.01 * steps.min():
        # Headers round positions, and that must not cost an even stack its own slices.
        sweep, steps = even, np.diff(even.distances)
    sweep.report_moved_slices(index)
    places: list[Any] = [index.labels[dim].values for dim in VOXEL_DIMS]
    widths: list[float] = [index.labels[dim].pitch for dim in VOXEL_DIMS]
    places[sweep.axis], widths[sweep.axis] = sweep.distances, steps.min()
    lattice = RectilinearGrid.of(places, widths, sweep.to_world)
    # Only the lattice places these slices; the index carries the frame and the spaces.
    carrier = regular_index(lattice.shape, lattice.to_world, index.frame, sweep.spaces(index))
    return merged_poses(with_time_defaults(array), sweep, carrier), lattice


def _with_voxels(array: xr.DataArray) -> xr.DataArray:
    if not array.size:
        raise ValueError(f"This array has no voxels: {dict(array.sizes)}. Widen the selection.")
    return array


def _ordering(labels: AxisCoordinates) -> Any:
    if labels.sense:
        return slice(None)
    if not labels.pandas_index.is_unique:
        raise ValueError(f"Some {labels.dims[0]} labels repeat. Use drop_duplicates first.")
    return np.argsort(labels.values)


def _lattice_of(index: VoxelToWorldIndex, affine: Floats) -> RectilinearGrid:
    along = [index.labels[dim] for dim in VOXEL_DIMS]
    return RectilinearGrid.of([one.values for one in along], [one.pitch for one in along], affine)


def _spacings(spacing: Spacing, array: xr.DataArray) -> list[float | None]:
    try:
        if isinstance(spacing, Mapping):
            listed = [{**dict.fromkeys(VOXEL_DIMS), **spacing}[dim] for dim in VOXEL_DIMS]
            listed += [np.nan for dim in spacing if dim not in array.dims]
        else:
            listed = np.broadcast_to(np.array(spacing, dtype=object), 3).tolist()
        if all(one is None or 0 < one < np.inf for one in listed):
            return listed
    except (TypeError, ValueError):
        pass
    raise ValueError(f"spacing must be a positive number, or one for each of k, j, i: {spacing!r}.")


def _choose_rule(
    array: xr.DataArray, interpolation: str, smooth: bool, fill_value: Any
) -> tuple[Rule, xr.DataArray]:
    """Return how to sample these values, and the array with the marks that its result gets."""
    if interpolation not in ("auto", *REACH):
        raise ValueError(f"interpolation must be one of {['auto', *REACH]}, not {interpolation!r}.")
    if array.dtype.kind not in "biufc":
        raise TypeError(f"Cannot resample {array.dtype} voxels. Convert them to numbers.")
    data, is_auto = spatial_data(_with_voxels(array)), interpolation == "auto"
    given = None if fill_value is None else _check_fill(fill_value, array.dtype)
    label_fill = 0 if given is None else given
    keeps_values = interpolation in ("auto", "nearest")
    if array.dtype == bool or is_labels(array):
        rule = Rule("nearest" if is_auto else interpolation, smooth, label_fill)
        return rule, settle_marks(array) if keeps_values else drop_marks(array)
    array = settle_marks(array)
    may_blend = is_surely_measured(array)
    if array.dtype.kind in "iu":
        may_blend = may_blend or (is_intensities(array) and not looks_like_labels(data))
        # Integers may be labels that no sample shows as such, so they are not blended by default.
        method = ("linear" if may_blend else "nearest") if is_auto else interpolation
        fill = _integer_fill(data, may_blend) if given is None else given
        return Rule(method, smooth, fill, padding_of(array)), array
    fill = np.nan if given is None else given
    rule = Rule("linear" if is_auto else interpolation, smooth, fill, padding_of(array))
    if may_blend or not keeps_values or array.dtype.kind == "c":
        return rule, array
    verdict = decide_lazily(looks_like_labels, data, bool)
    if isinstance(verdict, bool):
        return Rule("nearest", smooth, label_fill) if verdict else rule, array
    return replace(rule, verdict=verdict, label_fill=label_fill), array


def _moving_to_fixed(moving: WorldFrame, fixed: WorldFrame, transform: ArrayLike | None) -> Floats:
    conversion = frame_to_frame(moving, fixed)
    if transform is None:
        return conversion
    matrix = as_affine(transform, "transform")
    if matrix.ndim != 2:
        raise ValueError(f"transform must be one (4, 4) matrix, not of shape {matrix.shape}.")
    if _distance_from_identity(conversion @ matrix) < _distance_from_identity(matrix) / 2:
        warn(
            "transform seems to convert between the two arrays' units or anatomical frames. xvox "
            "does that itself, so give the transform in the reference's units and frame."
        )
    return np.linalg.solve(matrix, conversion)


def _distance_from_identity(matrix: Floats) -> float:
    scales = column_norms(matrix)
    return float(np.abs(matrix[:3, :3] / scales - np.eye(3)).max() + np.abs(np.log(scales)).max())


def _check_fill(given: Any, dtype: np.dtype[Any]) -> Any:
    with np.errstate(invalid="ignore"):
        held = np.asarray(given).astype(dtype)
    if held.ndim or (dtype.kind in "biu" and held != given):
        raise ValueError(f"{dtype} cannot hold fill_value={given!r}. Use astype first.")
    return held


def _integer_fill(data: Any, may_blend: bool) -> Any:
    """Integers have no NaN, so they get their minimum, or 0 if they look like labels.

    The scalar is lazy: only a box that reaches outside waits for it.
    """
    parts = [data]
    if data.size > _MAX_SCANNED:
        corners = itertools.product((slice(BRICK), slice(-BRICK, None)), repeat=3)
        parts = [data[(*(0,) * (data.ndim - 3), *corner)] for corner in corners]
    lowest = dask.array.stack([as_dask(part).min() for part in parts]).min()
    highest = dask.array.stack([as_dask(part).max() for part in parts]).max()
    # A mask that is cropped to its object has no background to take.
    is_zero = lowest == highest
    if not may_blend:
        is_zero = is_zero | decide_lazily(looks_like_labels, as_dask(data), bool)
    return dask.array.where(is_zero, data.dtype.type(0), lowest)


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
