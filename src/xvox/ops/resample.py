"""Resample an array to another spacing, onto another array's grid, or into one regular volume.

This module handles geometry, metadata and the choice of interpolation. `warp` computes the voxels.
"""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import dask.array
import numpy as np
import xarray as xr

from xvox.errors import warn
from xvox.geometry.affines import (
    VOXEL_DIMS,
    WORLD_AXES,
    Floats,
    column_norms,
    make_scaling,
    transform_points,
)
from xvox.geometry.grid import Grid, RectilinearGrid
from xvox.model.assemble import (
    assemble,
    assemble_like,
    drop_stale_measurement,
    make_regular_index,
    to_canonical,
)
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import AxisCoordinates
from xvox.model.meaning import (
    LABEL_ATTRIBUTE,
    choose_downsampling,
    drop_marks,
    get_padding,
    get_spatial_data,
    has_stated_meaning,
    may_always_blend,
    normalize_marks,
)
from xvox.model.poses import Sweep, consolidate_poses, drop_single_pose, merge_poses
from xvox.model.properties import get_grid, get_index, is_regular
from xvox.model.time import with_time_defaults
from xvox.model.validate import require_dataarray, require_voxels
from xvox.model.vectors import has_directions, transform_directions
from xvox.multiscale.blockwise import compute_if_eager
from xvox.multiscale.chunks import BRICK
from xvox.multiscale.downsample import as_dask
from xvox.multiscale.sampling import decide_lazily, looks_like_labels
from xvox.ops.displacement import Field, Step, join_matrices
from xvox.ops.interpolate import REACH
from xvox.ops.overlap import warn_if_apart
from xvox.ops.transforms import Transform, get_frames, join_chain, parse_transform
from xvox.ops.warp import Sampling, warp
from xvox.orientation.vocabulary import TERMS

Spacing = float | Sequence[float | None] | Mapping[str, float | None] | None

_WORLD_CODES = ("sform_code", "qform_code")  # NIfTI's names for a world, such as MNI
_MAX_AXIS_LENGTH = 2**16
_MAX_SCANNED_VOXELS = 2**27  # Above this, only the corners are read to find the fill value.
_MAX_MERGED_VOXELS = 2**30  # in the volume into which `as_one_volume` merges poses


def resample(
    array: xr.DataArray,
    spacing: Spacing,
    interpolation: str,
    smooth: bool,
    upright: bool = False,
    fill_value: Any = None,
) -> xr.DataArray:
    array = to_canonical(array)
    steps = _parse_spacing(spacing, WORLD_AXES if upright else VOXEL_DIMS, array.dims[:-3])
    # Only an upright grid reaches outside, and the default spacing never needs smoothing.
    fill_value = fill_value if upright else 0
    sampling, array = choose_sampling(array, interpolation, smooth and any(steps), fill_value)
    array, grid = as_rectilinear(array)
    make_target = grid.make_upright if upright else grid.respace
    target = make_target(steps, max(_MAX_AXIS_LENGTH, *grid.shape))
    old = get_index(array)
    data = warp_as_ras(array.data, old.frame, grid, target, sampling)
    index = make_regular_index(target.shape, target.to_world, old.frame, old.spaces)
    return assemble_like(array, compute_if_eager(data, array.data), index)


def resample_like(
    array: xr.DataArray,
    other: xr.DataArray,
    transform: Any,
    interpolation: str,
    fill_value: Any,
    smooth: bool,
) -> xr.DataArray:
    require_dataarray(other)
    sampling, array = choose_sampling(to_canonical(array), interpolation, smooth, fill_value)
    array, grid = as_rectilinear(array)
    frame = get_index(array).frame
    index = get_index(require_voxels(to_canonical(other)))
    links = [] if transform is None else parse_transform(transform)
    doubts = [frame, *get_frames(links)]
    index = index.replace(frame=functools.reduce(WorldFrame.add_uncertainty, doubts, index.frame))
    conversion = frame_to_frame(frame, index.frame)
    _warn_if_converting(links, conversion)
    steps = join_chain(links, index.frame, frame).express_in(index.frame)
    fields = [step.data for step in steps if isinstance(step, Field)]
    if fields and has_directions(array):
        raise ValueError(
            "A displacement field would turn this array's vectors or gradient directions "
            "differently in each voxel. Resample a scalar map, such as FA, or drop the "
            "coordinates that describe the directions with drop_vars."
        )
    source = grid.transform(conversion)
    orders = [_choose_order(index.labels[dim]) for dim in VOXEL_DIMS]
    ordered = index.isel(dict(zip(VOXEL_DIMS, orders, strict=True)))
    targets = [
        make_rectilinear_grid(ordered, affine) for affine in index.voxel_to_world.reshape(-1, 4, 4)
    ]
    warn_if_apart(source, targets, (frame, index.frame), steps)
    poses = [
        warp_as_ras(array.data, index.frame, source, target, sampling, steps) for target in targets
    ]
    data = poses[0] if index.voxel_to_world.ndim == 2 else dask.array.stack(poses, axis=-4)
    for axis, order in enumerate(orders, start=data.ndim - 3):
        if not isinstance(order, slice):
            data = data[(*(slice(None),) * axis, np.argsort(order))]
    result = assemble_like(array, compute_if_eager(data, array.data, other.data, *fields), index)
    moving_to_fixed = np.linalg.solve(join_matrices(steps), conversion)
    unit_ratio = column_norms(conversion)[0]
    result = drop_stale_measurement(
        transform_directions(result, moving_to_fixed[:3, :3], unit_ratio)
    )
    kept = {name: value for name, value in result.attrs.items() if name not in _WORLD_CODES}
    result.attrs = kept | {name: other.attrs[name] for name in _WORLD_CODES if name in other.attrs}
    if {"time", "pose"} <= set(result.dims):
        result = to_canonical(with_time_defaults(result))
    return result.isel({dim: 0 for dim in VOXEL_DIMS if dim not in other.dims})


def warp_as_ras(
    data: Any,
    frame: WorldFrame,
    source: RectilinearGrid,
    target: RectilinearGrid,
    sampling: Sampling,
    steps: Sequence[Step] = (),
) -> Any:
    flips = make_ras_flips(frame)
    return warp(data, source.transform(flips), target, sampling, [*steps, flips])


def make_ras_flips(frame: WorldFrame) -> Floats:
    """Flip the world's axes to run as in RAS, so that ties break alike in LPS and in RAS."""
    return np.diag([*(-1.0 if term in TERMS[1::2] else 1.0 for term in frame.terms), 1.0])


def as_rectilinear(array: xr.DataArray) -> tuple[xr.DataArray, RectilinearGrid]:
    """Return the array as one ordered stack of slices, and the grid that locates them."""
    array = require_voxels(to_canonical(array))
    array = drop_single_pose(array)
    array = array.isel({dim: _choose_order(get_index(array).labels[dim]) for dim in VOXEL_DIMS})
    index = get_index(array)
    if index.voxel_to_world.ndim == 2:
        return array, make_rectilinear_grid(index, index.voxel_to_world)
    sweep = Sweep.from_index(index)
    direction = index.voxel_to_world[0, :3, sweep.axis] * index.labels[sweep.dim].sense
    sweep = sweep if sweep.to_world[:3, sweep.axis] @ direction > 0 else sweep.reverse()
    even = sweep.space_evenly()
    # Headers round positions. Treat a nearly even stack as even, so that it keeps its slices.
    if np.abs(even.distances - sweep.distances).max() <= 0.01 * np.diff(sweep.distances).min():
        sweep = even
    sweep.report_moved_slices(index)
    positions: list[Any] = [index.labels[dim].values for dim in VOXEL_DIMS]
    widths: list[float] = [index.labels[dim].pitch for dim in VOXEL_DIMS]
    positions[sweep.axis], widths[sweep.axis] = sweep.distances, np.diff(sweep.distances).min()
    grid = RectilinearGrid.from_positions(positions, widths, sweep.to_world)
    # The slices may be uneven, so use ``grid`` for positions, and this index only for frame and
    # spaces.
    merged = make_regular_index(grid.shape, grid.to_world, index.frame, sweep.merge_spaces(index))
    return merge_poses(with_time_defaults(array), sweep, merged), grid


def _choose_order(labels: AxisCoordinates) -> Any:
    if labels.sense:
        return slice(None)
    if not labels.pandas_index.is_unique:
        raise ValueError(f"Some {labels.dims[0]} labels repeat. Use drop_duplicates first.")
    return np.argsort(labels.values)


def make_rectilinear_grid(index: VoxelToWorldIndex, affine: Floats) -> RectilinearGrid:
    positions = [index.labels[dim].values for dim in VOXEL_DIMS]
    return RectilinearGrid.from_positions(
        positions, [index.labels[dim].pitch for dim in VOXEL_DIMS], affine
    )


def _parse_spacing(
    spacing: Spacing, axes: Sequence[str], others: Iterable[Hashable]
) -> list[float | None]:
    try:
        if isinstance(spacing, Mapping):
            listed = [spacing.get(axis) for axis in axes]
            listed += [np.nan for axis in spacing if axis not in (*axes, *others)]
        else:
            listed = np.broadcast_to(np.array(spacing, dtype=object), 3).tolist()
        if all(step is None or 0 < step < np.inf for step in listed):
            return listed
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"spacing must be a positive number, or one for each of {', '.join(axes)}: {spacing!r}."
    )


def choose_sampling(
    array: xr.DataArray, interpolation: str, smooth: bool, fill_value: Any
) -> tuple[Sampling, xr.DataArray]:
    """Return how to sample these values, and the array with the marks that its result gets."""
    if interpolation not in ("auto", *REACH):
        raise ValueError(f"interpolation must be one of {['auto', *REACH]}, not {interpolation!r}.")
    if array.dtype.kind not in "biufc":
        raise TypeError(f"Cannot resample {array.dtype} voxels. Convert them to numbers.")
    data = get_spatial_data(require_voxels(array))
    is_auto = interpolation == "auto"
    given = None if fill_value is None else _check_fill(fill_value, array.dtype)
    label_fill = 0 if given is None else given
    keeps_values = interpolation in ("auto", "nearest")
    # This checks the marks against the voxels. Below they are trusted, to avoid sampling again.
    array = normalize_marks(array)
    if array.dtype == bool or LABEL_ATTRIBUTE in array.attrs:
        sampling = Sampling("nearest" if is_auto else interpolation, smooth, label_fill)
        return sampling, array if keeps_values else drop_marks(array)
    is_intensities = has_stated_meaning(array)
    # normalize_marks has already unmarked in-memory intensities that look like labels.
    may_blend = (is_intensities and isinstance(data, np.ndarray)) or may_always_blend(array)
    if array.dtype.kind in "iu":
        may_blend = may_blend or (is_intensities and not looks_like_labels(data))
        # Integers may be undetected labels, so only known intensities are blended by default.
        method = ("linear" if may_blend else "nearest") if is_auto else interpolation
        fill = _choose_integer_fill(data, may_blend) if given is None else given
        return Sampling(method, smooth, fill, get_padding(array)), array
    fill = np.nan if given is None else given
    sampling = Sampling("linear" if is_auto else interpolation, smooth, fill, get_padding(array))
    if may_blend or not keeps_values or array.dtype.kind == "c":
        return sampling, array
    is_labels = decide_lazily(looks_like_labels, data, bool)
    if isinstance(is_labels, bool):
        return Sampling("nearest", smooth, label_fill) if is_labels else sampling, array
    return replace(sampling, is_labels=is_labels, label_fill=label_fill), array


def _warn_if_converting(links: Sequence[Transform | Floats], conversion: Floats) -> None:
    if any(
        _measure_from_identity(conversion @ link) < _measure_from_identity(link) / 2
        for link in links
        if not isinstance(link, Transform)
    ):
        warn(
            "transform seems to convert between the two arrays' units or anatomical frames. xvox "
            "does that itself, so give the transform in the target array's units and frame."
        )


def _measure_from_identity(matrix: Floats) -> float:
    scales = column_norms(matrix)
    return float(np.abs(matrix[:3, :3] / scales - np.eye(3)).max() + np.abs(np.log(scales)).max())


def _check_fill(given: Any, dtype: np.dtype[Any]) -> Any:
    with np.errstate(invalid="ignore"):
        held = np.asarray(given).astype(dtype)
    if held.ndim or (dtype.kind in "biu" and held != given):
        raise ValueError(f"{dtype} cannot hold fill_value={given!r}. Use astype first.")
    return held


def _choose_integer_fill(data: Any, may_blend: bool) -> Any:
    """Return the minimum (of the corners, if large), or 0 for labels or constant values. Integers
    have no NaN.

    The result is lazy, so only a box that reaches outside the source waits for it.
    """
    parts = [data]
    if data.size > _MAX_SCANNED_VOXELS:
        corners = itertools.product((slice(BRICK), slice(-BRICK, None)), repeat=3)
        parts = [data[(*(0,) * (data.ndim - 3), *corner)] for corner in corners]
    lowest = dask.array.stack([as_dask(part).min() for part in parts]).min()
    highest = dask.array.stack([as_dask(part).max() for part in parts]).max()
    # If all values are equal, as in a mask cropped to its object, fill with 0.
    is_zero = lowest == highest
    if not may_blend:
        is_zero = is_zero | decide_lazily(looks_like_labels, as_dask(data), bool)
    return dask.array.where(is_zero, data.dtype.type(0), lowest)


def as_one_volume(array: xr.DataArray, labels: bool = False) -> xr.DataArray:
    """Return a regular volume for display. Gaps between unstacked poses are NaN, or label 0."""
    array = drop_single_pose(array)
    if is_regular(array):
        return array
    labels = labels or choose_downsampling(array) != "mean"
    method = "nearest" if labels else "linear"
    if "pose" not in array.dims:
        return resample(array, None, method, False)
    # Warnings from merging poses, such as those about slice timing, do not matter for display.
    with contextlib.suppress(ValueError), warnings.catch_warnings(action="ignore"):
        if array.sizes["k"] == 1:
            return resample(array, None, method, False)
        return consolidate_poses(array)
    poses = [as_one_volume(array.isel(pose=n), labels) for n in range(array.sizes["pose"])]
    around = _make_enclosing_array(poses)
    fill: Any = 0 if labels else np.nan
    poses = poses if labels else [pose.astype(np.float32) for pose in poses]
    parts = [resample_like(pose, around, None, method, fill, False) for pose in poses]
    merge = _merge_labels if labels else np.fmax
    return parts[0].copy(data=functools.reduce(merge, (part.data for part in parts)))


def _merge_labels(first: Any, second: Any) -> Any:
    return np.where((first > 0) | (first < 0), first, second)  # neither 0 nor NaN is a label


def _make_enclosing_array(poses: list[xr.DataArray]) -> xr.DataArray:
    """Extend the first pose's grid over all poses, and coarsen it if it has too many voxels."""
    first = get_grid(poses[0])
    corners = np.concatenate([get_grid(pose).corners for pose in poses])
    edges = transform_points(np.linalg.inv(first.edge_to_world), corners)
    low, high = np.floor(edges.min(axis=0) + 1e-6), np.ceil(edges.max(axis=0) - 1e-6)
    shape = tuple((high - low).astype(int).tolist())
    grid = Grid(shape, first.index_to_world @ make_scaling((1, 1, 1), low))
    while np.prod(grid.shape, dtype=float) > _MAX_MERGED_VOXELS:
        grid = grid.coarsen(grid.choose_halving_factors(1) or (2, 2, 2))
    index = make_regular_index(grid.shape, grid.index_to_world, get_index(poses[0]).frame)
    return assemble(xr.Variable(VOXEL_DIMS, dask.array.empty(grid.shape, dtype=bool)), index, {})
