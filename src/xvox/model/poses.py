"""Stack arrays as poses, and merge poses that step along one line into a single volume."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from xvox.errors import warn
from xvox.geometry.affines import VOXEL_DIMS, Floats, column_norms, make_scaling, unit_columns
from xvox.geometry.units import LENGTHS, length_ratio
from xvox.model.assemble import assemble, drop_geometry, to_canonical, with_index
from xvox.model.frame import Space, is_same_affine
from xvox.model.index import VoxelToWorldIndex
from xvox.model.indexing import GEOMETRY_NAMES, AxisCoordinates
from xvox.model.meaning import get_marks
from xvox.model.properties import MAKE_REGULAR, get_index
from xvox.model.time import TIME_ATTRS, make_sweep_time, with_time_defaults
from xvox.model.validate import ensure_voxeldata, require_dataarray

_MAX_SILENT_SHIFT_VOXELS = 0.1
_GAP_TOLERANCE_MM = 0.005


@dataclass(frozen=True, eq=False)
class Sweep:
    """Poses that step along one line, seen as one stack of slices along ``dim``.

    Slice n is position ``slices[n]`` of the pose ``poses[n]``, and lies at ``distances[n]``.
    ``to_world`` takes a distance along ``dim``, and labels along the other two axes.
    """

    dim: str
    poses: NDArray[np.int64]
    slices: NDArray[np.int64]
    distances: Floats
    to_world: Floats

    @classmethod
    def from_index(cls, index: VoxelToWorldIndex) -> "Sweep":
        affines = index.voxel_to_world
        linear, shifts = affines[0, :3, :3], affines[:, :3, 3]
        if (np.abs(affines[:, :3, :3] - linear) > 1e-6 * column_norms(linear)).any():
            raise ValueError(
                "These poses are rotated against each other, so they do not form one stack. "
                "Select a pose, as in isel(pose=0), and resample each onto a common grid."
            )
        if np.ptp(shifts, axis=0).max() <= index.tolerance:
            raise ValueError(
                "A sweep needs poses in two places or more. Select one with isel(pose=0), or "
                "first apply the space in which they differ, with affine.apply."
            )
        axis = int(np.abs(_fit_direction(shifts) @ unit_columns(linear)).argmax())
        labels = index.labels[VOXEL_DIMS[axis]].values
        points = (shifts[:, np.newaxis] + np.outer(labels, linear[:, axis])).reshape(-1, 3)
        direction = _fit_direction(points)
        order = np.argsort(points @ direction, kind="stable")
        to_world = affines[0].copy()
        to_world[:3, axis] = direction
        to_world[:3, 3] = points[order[0]]
        distances = (points[order] - points[order[0]]) @ direction
        if np.diff(distances).min() <= index.tolerance:
            raise ValueError("Some slices of these poses are in the same place. Leave one out.")
        return cls(VOXEL_DIMS[axis], *np.divmod(order, len(labels)), distances, to_world)

    @property
    def axis(self) -> int:
        return VOXEL_DIMS.index(self.dim)

    def reverse(self) -> "Sweep":
        to_world = self.to_world.copy()
        to_world[:3, self.axis] *= -1
        return Sweep(self.dim, self.poses[::-1], self.slices[::-1], -self.distances[::-1], to_world)

    def space_evenly(self) -> "Sweep":
        first, last = self.distances[[0, -1]].tolist()
        return replace(self, distances=np.linspace(first, last, len(self.distances)))

    def _locate_corners(self, index: VoxelToWorldIndex) -> tuple[Floats, Floats]:
        """Return three points per slice as (slice, 4, 3), placed by its pose and by the sweep."""
        given = np.zeros((len(self.poses), 4, 3))
        given[:, 3] = 1
        for column, axis in enumerate(n for n in range(3) if n != self.axis):
            given[:, axis, column] = 1
        placed = given.copy()
        given[:, self.axis] = index.labels[self.dim].values[self.slices, np.newaxis]
        placed[:, self.axis] = self.distances[:, np.newaxis]
        return index.voxel_to_world[self.poses] @ given, self.to_world @ placed

    def report_moved_slices(self, index: VoxelToWorldIndex) -> None:
        given, placed = self._locate_corners(index)
        moved = np.linalg.norm(given - placed, axis=1).max()
        if moved > _MAX_SILENT_SHIFT_VOXELS * column_norms(index.voxel_to_world).min():
            warn(
                "These poses do not step evenly along one straight line. Stacking them moves "
                f"slices by up to {moved:.3g} {index.frame.units or 'units'}."
            )

    def merge_spaces(self, index: VoxelToWorldIndex) -> dict[str, Space]:
        """Keep each space whose matrices per pose can be replaced by a single matrix."""
        kept = {}
        for name, space in index.spaces.items():
            if (matrix := self._fit_single_matrix(space.matrix, index)) is None:
                warn(f"The space {name!r} moves each pose differently, so it is left out.")
            else:
                kept[name] = Space(matrix, space.frame)
        return kept

    def _fit_single_matrix(self, stack: Floats, index: VoxelToWorldIndex) -> Floats | None:
        if stack.ndim == 2:
            return stack
        if is_same_affine(stack, stack[0]):
            return np.array(stack[0])
        given, _ = self._locate_corners(index)
        before = np.concatenate(given, axis=1)
        after = np.concatenate(stack[self.poses] @ given, axis=1)
        fitted = np.eye(4)
        fitted[:3] = np.linalg.lstsq(before.T, after[:3].T)[0].T
        error = np.abs(fitted @ before - after).max()
        return fitted if error <= index.tolerance * column_norms(fitted).min() else None

    def gather(self, variable: xr.Variable) -> xr.Variable:
        """Return the variable with its poses merged into ``dim``. Lazy values stay lazy."""
        if "pose" not in variable.dims or self.dim not in variable.dims:
            picks = {"pose": self.poses, self.dim: self.slices}
            indexers = {dim: xr.Variable(self.dim, rows) for dim, rows in picks.items()}
            return variable.isel(indexers, missing_dims="ignore")
        others = tuple(dim for dim in variable.dims if dim != "pose")
        if variable.sizes[self.dim] == 1:
            planes = variable.isel({self.dim: 0}).isel(pose=_to_slice_if_even(self.poses))
            dims = [self.dim if dim == "pose" else dim for dim in planes.dims]
            return xr.Variable(dims, planes.data, variable.attrs).transpose(*others)
        breaks = [0, *(np.flatnonzero(np.diff(self.poses)) + 1), len(self.poses)]
        runs = [
            variable.isel(
                {"pose": self.poses[start], self.dim: _to_slice_if_even(self.slices[start:stop])}
            )
            for start, stop in itertools.pairwise(breaks)
        ]
        joined: xr.Variable = xr.Variable.concat(runs, self.dim)
        return joined


def _fit_direction(points: Floats) -> Floats:
    direction: Floats = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)[2][0]
    direction = np.where(np.abs(direction) < 1e-12, 0, direction)
    return direction * float(np.sign(direction[np.abs(direction).argmax()])) + 0.0


def _to_slice_if_even(positions: NDArray[np.int64]) -> Any:
    steps = set(np.diff(positions).tolist()) or {1}
    if len(steps) > 1:
        return positions
    step, stop = steps.pop(), int(positions[-1])
    return slice(int(positions[0]), stop + step if stop + step >= 0 else None, step)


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
    arrays = [ensure_voxeldata(array, allow_pose=False) for array in poses]
    if not arrays:
        raise ValueError("stack_poses needs at least one array.")
    labels = np.arange(len(arrays)) if pose is None else np.asarray(pose)
    if labels.dtype.kind not in "iu" or labels.shape != (len(arrays),):
        raise ValueError(f"pose must be {len(arrays)} integers, one for each array, not {pose!r}.")
    for array in arrays[1:]:
        _require_alike(arrays[0], array)
    first = get_index(arrays[0])
    indexes = [
        _to_pose_index(get_index(array), label, first)
        for array, label in zip(arrays, labels.tolist(), strict=True)
    ]
    bare = [drop_geometry(array) for array in arrays]
    bare = [array.drop_indexes("time") if "time" in array.xindexes else array for array in bare]
    stacked = xr.concat(bare, "pose", coords="different", compat="equals", join="exact")
    return ensure_voxeldata(with_index(stacked, VoxelToWorldIndex.concat(indexes, "pose")))


def _require_alike(first: xr.DataArray, other: xr.DataArray) -> None:
    if first.sizes != other.sizes:
        raise ValueError(f"Poses need one shape, not {dict(first.sizes)} and {dict(other.sizes)}.")
    mine, theirs = (
        [array.time.attrs.get(key) for key in TIME_ATTRS] if "time" in array.coords else None
        for array in (first, other)
    )
    if mine != theirs and not (mine and theirs and all(map(_is_alike, mine, theirs))):
        raise ValueError(f"Poses need the same {', '.join(TIME_ATTRS)}, not {mine} and {theirs}.")


def _is_alike(first: Any, second: Any) -> bool:
    """Durations may differ by rounding, as those found from timestamps or in float32 do."""
    if isinstance(first, Real) and isinstance(second, Real):
        return math.isclose(first, second, rel_tol=1e-6)
    return bool(first == second)


def _to_pose_index(
    index: VoxelToWorldIndex, label: int, first: VoxelToWorldIndex
) -> VoxelToWorldIndex:
    """Return the index as the pose ``label``, with the same positions but ``first``'s labels."""
    steps, shifts = [], []
    for dim in VOXEL_DIMS:
        mine, theirs = index.labels[dim].values, first.labels[dim].values
        step = (mine[-1] - mine[0]) / (theirs[-1] - theirs[0]) if len(mine) > 1 else 1
        if not np.allclose(mine - mine[0], step * (theirs - theirs[0]), rtol=0, atol=1e-6):
            raise ValueError(f"These poses have different gaps in {dim}. {MAKE_REGULAR}")
        steps.append(step)
        shifts.append(mine[0] - step * theirs[0])
    labels = {"pose": AxisCoordinates((), np.array(label))}
    labels |= {dim: first.labels[dim] for dim in VOXEL_DIMS}
    return index.replace(index.voxel_to_world @ make_scaling(steps, shifts), labels)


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
    da = to_canonical(with_time_defaults(da))
    index = get_index(da)
    found = Sweep.from_index(index)
    sweep = found.space_evenly()
    gap = float(sweep.distances[1])
    gaps = np.diff(found.distances)
    if atol is None:
        known = index.frame.units in LENGTHS
        default = _GAP_TOLERANCE_MM * length_ratio("mm", str(index.frame.units)) if known else 0
        atol = min(default, gap / 20)
    if np.abs(gaps - gap).max() > atol + rtol * gap:
        raise ValueError(
            f"The slices of these poses are from {gaps.min():g} to {gaps.max():g} apart, so they "
            f"form no regular grid. {MAKE_REGULAR}"
        )
    sweep.report_moved_slices(index)
    return merge_poses(da, sweep, _make_even_index(index, sweep, gap))


def _make_even_index(index: VoxelToWorldIndex, sweep: Sweep, gap: float) -> VoxelToWorldIndex:
    labels = {}
    steps, starts = [], []
    for dim in VOXEL_DIMS:
        old = index.labels[dim]
        step, start = (gap, 0) if dim == sweep.dim else (old.step or 1, old.values[0])
        values = range(len(sweep.poses)) if dim == sweep.dim else (old.values - start) // step
        labels[dim] = AxisCoordinates.along(dim, values)
        steps.append(step)
        starts.append(start)
    affine = sweep.to_world @ make_scaling(steps, starts) + 0.0
    return index.replace(affine, labels, spaces=sweep.merge_spaces(index))


def merge_poses(array: xr.DataArray, sweep: Sweep, index: VoxelToWorldIndex) -> xr.DataArray:
    given = array.coords.variables
    coords = {
        name: sweep.gather(coordinate.to_base_variable())
        for name, coordinate in given.items()
        if name not in GEOMETRY_NAMES
    }
    if "time" in given and "pose" in given["time"].dims:
        coords.setdefault("slice_time", coords["time"])
        coords["time"] = make_sweep_time(given["time"])
    merged = sweep.gather(array.variable)
    merged.encoding = get_marks(array)
    return assemble(merged, index, coords, array.name, array.attrs)


def drop_single_pose(array: xr.DataArray) -> xr.DataArray:
    return array.isel(pose=0) if array.sizes.get("pose") == 1 else array
