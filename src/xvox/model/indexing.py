"""Hold the labels of an axis, and find the array positions for ``sel`` and ``crop``."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from xvox._compat.xarray import holds_index, make_variable, wrap_pandas_index
from xvox.geometry.affines import SAME_PLACE, VOXEL_DIMS, WORLD_AXES, Floats, column_norms
from xvox.geometry.grid import find_label_ranges
from xvox.model.coordinates import GRID_AXIS, GridAxis, LabelVariable

# The coordinates that a VoxelToWorldIndex may own.
GEOMETRY_NAMES = ("pose", *VOXEL_DIMS, *WORLD_AXES)

_MIN_AXIS_COMPONENT = 1e-9
_TIE_BREAK = 5e-7  # In voxels. It must exceed rounding errors.


@dataclass(frozen=True, eq=False)
class AxisCoordinates:
    """The labels of k, j, i or pose: 1-D, 0-D after a scalar selection, or N-D for points."""

    dims: tuple[Hashable, ...]
    values: NDArray[Any]

    @classmethod
    def along(cls, dim: Hashable, values: Any) -> "AxisCoordinates":
        return cls((dim,), np.array(values, dtype=np.int64).reshape(-1))

    def isel(self, indexers: Mapping[Any, Any]) -> "AxisCoordinates":
        mine = {dim: indexers[dim] for dim in self.dims if dim in indexers}
        if not mine:
            return self
        if len(self.dims) == 1 and isinstance(cut := mine[self.dims[0]], slice | int):
            if isinstance(cut, int):
                return AxisCoordinates((), self.values[cut, ...])
            part = AxisCoordinates(self.dims, self.values[cut])
            # Slicing a pandas index takes a fifth of the time of making one.
            part.__dict__["pandas_index"] = self.pandas_index[cut]
            return part
        picked = xr.Variable(self.dims, self.values).isel(mine)
        return AxisCoordinates(picked.dims, picked.values)

    def roll(self, shifts: Mapping[Any, int]) -> "AxisCoordinates":
        values = self.values
        for axis, dim in enumerate(self.dims):
            values = np.roll(values, shifts.get(dim, 0), axis)
        return AxisCoordinates(self.dims, values)

    def spread_over(self, dims: Sequence[Hashable]) -> NDArray[Any]:
        """Return the values with an axis for each of ``dims``, of length 1 where they lack it."""
        order = [self.dims.index(dim) for dim in dims if dim in self.dims]
        new_axes = tuple(slice(None) if dim in self.dims else np.newaxis for dim in dims)
        return self.values.transpose(order)[(*new_axes, ...)]

    def equals(self, other: "AxisCoordinates") -> bool:
        if self is other:
            return True
        return self.dims == other.dims and np.array_equal(self.values, other.values)

    def _copy_read_only(self) -> NDArray[Any]:
        # Writing into a coordinate must not change the index.
        values = self.values.copy()
        values.flags.writeable = False
        return values

    @cached_property
    def pandas_index(self) -> "pd.Index[int]":
        index: pd.Index[int] = pd.Index(self._copy_read_only(), name=self.dims[0], copy=False)
        return index

    def to_variable(self, old: xr.Variable | None, axis: GridAxis) -> xr.Variable:
        """Return a variable with the attributes of ``old``, or ``old`` if nothing changed."""
        attrs = None if old is None else old.attrs
        if len(self.dims) != 1:
            return make_variable(xr.Variable, self.dims, self._copy_read_only(), attrs)
        if isinstance(old, LabelVariable) and holds_index(old, self.pandas_index):
            known = old.encoding.get(GRID_AXIS)
            if known and known.affines is axis.affines and known.frame is axis.frame:
                return old
        return make_variable(LabelVariable, self.dims, self.pandas_index, attrs, {GRID_AXIS: axis})

    @property
    def step(self) -> int | None:
        """The constant difference between labels, or None. A single label has step 1."""
        if self.values.size < 2:
            return 1
        steps = np.diff(self.values.ravel())
        return int(steps[0]) if steps[0] and (steps == steps[0]).all() else None

    @property
    def pitch(self) -> int:
        """The width of a voxel in labels: the greatest common divisor of the steps."""
        return int(np.gcd.reduce(np.diff(self.values.ravel()))) or 1

    @cached_property
    def sense(self) -> int:
        """+1 if the labels ascend, -1 if they descend, 0 if they do neither."""
        steps = np.diff(self.values.ravel())
        return 1 if (steps > 0).all() else -1 if (steps < 0).all() else 0


def find_positions(
    labels: Mapping[str, AxisCoordinates],
    voxel_to_world: Floats,
    wanted: Mapping[Any, Any],
    method: str | None,
    tolerance: Any,
) -> dict[Hashable, Any]:
    """Translate the arguments of ``sel`` into indexers for ``isel``."""
    world = {name: value for name, value in wanted.items() if name in WORLD_AXES}
    found = _select_in_world(labels, voxel_to_world, world, method, tolerance) if world else []
    for name in wanted.keys() - world.keys():
        if len(labels[name].dims) != 1:
            raise ValueError(f"Cannot select along {name!r}: an earlier selection removed it.")
        index = wrap_pandas_index(labels[name].pandas_index, labels[name].dims[0])
        found.append(index.sel({name: wanted[name]}, method, tolerance).dim_indexers)
    positions: dict[Hashable, Any] = {}
    for part in found:
        if twice := positions.keys() & part.keys():
            raise ValueError(f"{list(wanted)} selects along {twice.pop()!r} twice; name it once.")
        positions |= part
    return positions


def _select_in_world(
    labels: Mapping[str, AxisCoordinates],
    affine: Floats,
    wanted: Mapping[str, Any],
    method: str | None,
    tolerance: float | None,
) -> list[dict[Hashable, Any]]:
    if affine.ndim > 2:
        raise ValueError(
            f"{', '.join(wanted)} depends on the pose. Select one first, as in isel(pose=0), "
            "or take a box across poses with da.vox.crop."
        )
    if any(axis.dims not in ((), (name,)) for name, axis in labels.items()):
        raise ValueError("These are scattered points, not a grid. Use where(da.x > ...).")
    if method not in (None, "nearest"):
        raise ValueError(f"World coordinates are selected exactly or by 'nearest', not {method!r}.")
    sizes = np.abs(affine[:3, :3])
    moves = (sizes > _MIN_AXIS_COMPONENT * sizes.max(axis=0)).tolist()
    found = []
    oblique = {}
    for name, value in wanted.items():
        row = WORLD_AXES.index(name)
        if sum(moves[row]) > 1:
            oblique[name] = value
        elif isinstance(value, slice):
            found.append(_slice_aligned_axis(labels, affine, row, moves[row].index(True), value))
    points = {name: value for name, value in wanted.items() if not isinstance(value, slice)}
    if oblique and oblique.keys() <= points.keys():
        return [*found, _select_points(labels, affine, moves, points, method, tolerance)]
    if oblique:
        if oblique.keys() & points.keys():
            raise ValueError(f"{list(oblique)} are oblique here: give all numbers or all slices.")
        # A slice of an aligned axis narrows the others too, so the box takes them all.
        spans = {name: value for name, value in wanted.items() if name not in points}
        found = [_slice_oblique_axes(labels, affine, spans)]
    for name, value in points.items():
        exact = 0.0 if method is None and tolerance is None else tolerance
        found.append(_select_points(labels, affine, moves, {name: value}, method, exact))
    return found


def _slice_aligned_axis(
    labels: Mapping[str, AxisCoordinates], affine: Floats, row: int, column: int, span: slice
) -> dict[Hashable, Any]:
    """Select the same region in any storage order. Both ends are included."""
    dim = VOXEL_DIMS[column]
    step, shift = affine.item(row, column), affine.item(row, 3)
    along = labels[dim]
    if not along.dims:
        raise ValueError(f"Cannot select along {dim!r}: an earlier selection removed it.")
    if not along.sense:
        raise ValueError("A world slice needs labels in order. Use sortby on the voxel axis.")
    if span.step is not None and span.step < 0:
        raise ValueError("A world slice cannot step backwards. Flip the result with isel.")
    low, high = parse_world_box({WORLD_AXES[row]: span})[:, row]
    world = along.values * step + shift
    tolerance = SAME_PLACE * abs(step)
    inside = np.flatnonzero((low - tolerance <= world) & (world <= high + tolerance))
    if not inside.size:
        return {dim: slice(0)}
    first, last = int(inside[0]), int(inside[-1])
    if span.step and along.sense * step < 0:
        first += (last - first) % span.step  # A stride starts at the lowest world coordinate.
    return {dim: slice(first, last + 1, span.step)}


def _slice_oblique_axes(
    labels: Mapping[str, AxisCoordinates], affine: Floats, spans: Mapping[str, slice]
) -> dict[Hashable, Any]:
    if any(span.step is not None for span in spans.values()):
        raise ValueError("A slice of an oblique axis cannot have a step. Stride with isel.")
    found = find_enclosing_block(labels, affine, parse_world_box(spans))
    if found is None:
        return {dim: slice(0) for dim in VOXEL_DIMS if labels[dim].dims}
    return {dim: cut for dim, cut in found.items() if not _selects_all(cut, labels[str(dim)])}


def _selects_all(cut: Any, labels: AxisCoordinates) -> bool:
    return len(labels.values[cut]) == len(labels.values)


def parse_world_box(spans: Mapping[str, Any]) -> Floats:
    """Return (low, high) by (z, y, x). The ends come in either order, and None leaves one open."""
    box = np.array([[-np.inf] * 3, [np.inf] * 3])
    for name, span in spans.items():
        try:
            low, high = (span.start, span.stop) if isinstance(span, slice) else span
            ends = [-np.inf if low is None else float(low), np.inf if high is None else float(high)]
        except (TypeError, ValueError):
            ends = [np.nan]
        if np.isnan(ends).any():
            raise ValueError(f"{name} must be two numbers, (low, high), not {span!r}.")
        box[:, WORLD_AXES.index(name)] = sorted(ends)
    return box


def find_enclosing_block(
    labels: Mapping[str, AxisCoordinates], affines: Floats, box: Floats
) -> dict[Hashable, Any] | None:
    """Index the smallest block around the voxel centres in ``box``, omitting poses with none."""
    ascending = [np.sort(labels[dim].values, None) for dim in VOXEL_DIMS]
    ranges = [find_label_ranges(affine, ascending, box) for affine in affines.reshape(-1, 4, 4)]
    if not (hit := [ends for ends in ranges if ends is not None]):
        return None
    lows, highs = np.min(hit, axis=(0, 1)), np.max(hit, axis=(0, 1))
    kept = {
        dim: (low <= labels[dim].values) & (labels[dim].values <= high)
        for dim, low, high in zip(VOXEL_DIMS, lows, highs, strict=True)
        if labels[dim].dims
    }
    if affines.ndim == 3:
        kept["pose"] = np.array([ends is not None for ends in ranges])
    return {dim: _to_slice_if_contiguous(np.flatnonzero(mask)) for dim, mask in kept.items()}


def _to_slice_if_contiguous(positions: Any) -> Any:
    first, last = int(positions[0]), int(positions[-1])
    return slice(first, last + 1) if last - first + 1 == len(positions) else positions


def _select_points(
    labels: Mapping[str, AxisCoordinates],
    affine: Floats,
    moves: list[list[bool]],
    wanted: Mapping[str, Any],
    method: str | None,
    tolerance: float | None,
) -> dict[Hashable, Any]:
    """Index the voxels at the points. ``moves[row][column]`` marks the affine's nonzero entries."""
    rows = [WORLD_AXES.index(name) for name in wanted]
    columns = [column for column in range(3) if any(moves[row][column] for row in rows)]
    if len(columns) > len(rows):
        raise ValueError(
            f"{', '.join(wanted)} is oblique to the voxel axes here, so it picks no plane of "
            "voxels. Give z, y and x for a point, or slices for a box."
        )
    points, like = _stack_points(wanted)
    linear, shift = affine[rows][:, columns], affine[rows, 3]
    exact = (points - shift) @ np.linalg.inv(linear).T
    found = {}
    centres = np.empty_like(exact)
    for n, column in enumerate(columns):
        dim = VOXEL_DIMS[column]
        along = labels[dim]
        rises = linear[np.abs(linear[:, n]).argmax(), n] > 0
        found[dim], held = _find_nearest(along, exact[..., n], rises, across_gaps=bool(method))
        if not held.all():
            raise KeyError(_describe_miss(wanted, points[~held][0], along, dim, linear, shift))
        centres[..., n] = along.values.ravel()[found[dim]]
    if tolerance is not None:
        reach = tolerance + SAME_PLACE * column_norms(affine)[columns].min()
        if (missed := np.linalg.norm((centres - exact) @ linear.T, axis=-1) > reach).any():
            point = _format_point(wanted, points[missed][0])
            raise KeyError(
                f"No voxel centre is within {reach:.3g} of {point}. "
                "Without a tolerance, method='nearest' takes the voxel that holds the point."
            )
    return {dim: _to_indexer(like, found[dim]) for dim in found if labels[dim].dims}


def _stack_points(wanted: Mapping[str, Any]) -> tuple[Floats, xr.DataArray | None]:
    """Return the points as (..., axis), and an array with their dimensions if these are named."""
    plain = [arg for arg in wanted.values() if not isinstance(arg, xr.DataArray | xr.Variable)]
    if len(wanted) > 1 and any(map(np.ndim, plain)):
        raise TypeError(
            f"Lists of {', '.join(wanted)} make no block on an oblique grid. For a value per "
            "point, pass each as xr.DataArray(values, dims='point')."
        )
    if len(plain) == len(wanted):
        return np.stack([np.asarray(value, dtype=np.float64) for value in plain], axis=-1), None
    arrays = (xr.DataArray(v).drop_vars(GEOMETRY_NAMES, errors="ignore") for v in wanted.values())
    spread = xr.broadcast(*xr.align(*arrays, join="exact"))
    return np.stack([array.values for array in spread], axis=-1).astype(np.float64), spread[0]


def _to_indexer(like: xr.DataArray | None, positions: Any) -> Any:
    if like is not None:
        return like.copy(data=positions)
    return positions if positions.ndim else int(positions)


def _find_nearest(
    labels: AxisCoordinates, exact: Floats, rises: bool, across_gaps: bool
) -> tuple[Any, Any]:
    """Return the position of the nearest label, and whether the point is inside the volume.

    A tie goes to the voxel further along the world, so it does not depend on the storage order.
    ``rises`` says whether that is the one with the higher label.
    """
    values = labels.values.ravel()
    if not values.size:
        return np.zeros(exact.shape, int), np.zeros(exact.shape, bool)
    order = np.argsort(values)
    ascending = values[order]
    reach = labels.pitch / 2 + SAME_PLACE
    midpoints = (ascending[1:] + ascending[:-1]) / 2
    found = order[midpoints.searchsorted(exact + (_TIE_BREAK if rises else -_TIE_BREAK))]
    if across_gaps:
        return found, (ascending[0] - reach <= exact) & (exact <= ascending[-1] + reach)
    return found, np.abs(values[found] - exact) <= reach


def _format_point(wanted: Mapping[str, Any], point: Floats) -> str:
    return ", ".join(f"{name}={value:g}" for name, value in zip(wanted, point, strict=True))


def _describe_miss(
    wanted: Mapping[str, Any],
    point: Floats,
    along: AxisCoordinates,
    dim: str,
    linear: Floats,
    shift: Floats,
) -> str:
    message = f"No voxel holds {_format_point(wanted, point)}"
    if len(wanted) > 1 or not along.values.size:
        return f"{message}: it misses the array along {dim}. See da.vox.affine.bounding_box."
    world = along.values * linear[0, 0] + shift[0]
    if world.min() < point[0] < world.max():
        return f"{message}: it is in a gap between slices. method='nearest' takes the closest."
    return f"{message}: their centres run from {world.min():g} to {world.max():g}."
