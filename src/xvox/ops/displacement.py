"""Move points through displacement fields, reading only the parts of them that the points visit.

*Points* here are three arrays, one for each axis, that broadcast together. Those of an aligned grid
stay thin, which lets a field be sampled one axis at a time.
"""

import itertools
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats, transform_points
from xvox.geometry.grid import Grid
from xvox.multiscale.chunks import Box, shrink_block, split_shape
from xvox.multiscale.dask_array import is_stored
from xvox.ops.interpolate import SLAB_VOXELS, make_sampler, to_float_dtype

_ROUNDING = 1e-4  # of a voxel: float32 headers of one grid differ by less
_MAX_KEPT_BYTES = 2**28
_CELL = 128  # Scattered points are moved in groups, each in a cube of this many voxels a side.


@dataclass(frozen=True, eq=False)
class Field:
    """Moves a point by the vector at its place. As in ITK, a point outside the grid stays.

    ``data`` is (component, k, j, i), and may be lazy. ``to_world`` turns its components into a
    (z, y, x) in the world of ``grid``.
    """

    data: Any
    grid: Grid
    to_world: Floats

    def transform(self, matrix: Floats) -> "Field":
        """Return the same motion in another world."""
        return Field(self.data, self.grid.transform(matrix), matrix[:3, :3] @ self.to_world)

    def move(self, points: Floats) -> Floats:
        """Move scattered points of shape (n, 3)."""
        chain, moved = Chain([self]), np.full(points.shape, np.nan)
        cells = transform_points(np.linalg.inv(self.grid.index_to_world), points) // _CELL
        known = np.flatnonzero(np.isfinite(cells).all(axis=1))
        cells = cells[known].clip(0, np.array(self.grid.shape) // _CELL)
        numbers = np.unique(cells, axis=0, return_inverse=True)[1].ravel()
        order = numbers.argsort()
        for group in np.split(known[order], np.flatnonzero(np.diff(numbers[order])) + 1):
            if len(group):
                moved[group] = chain.move(list(points[group].T)).T
        return moved


Step = Floats | Field


def join_matrices(steps: Sequence[Step]) -> Floats:
    """Return the affine of all steps but the fields."""
    joined: Floats = np.eye(4)
    for step in steps:
        joined = joined if isinstance(step, Field) else step @ joined
    return joined


def read_box(data: Any, box: Box) -> NDArray[Any]:
    """Read from within a task. A stored array is read directly, without starting a scheduler."""
    return np.asarray((data.selection if is_stored(data) else data)[box])


class Chain:
    """Steps that a point passes through in order, of which at least one is a field.

    With ``keeps``, a small field is read only once, which pays if it is applied to many volumes.
    """

    def __init__(self, steps: Sequence[Step], keeps: bool = False) -> None:
        self._steps, self._keeps = tuple(steps), keeps
        self._kept: dict[Field, NDArray[Any]] = {}
        self._lock = threading.Lock()
        places = [n for n, step in enumerate(steps) if isinstance(step, Field)]
        self.fields = [step for step in steps if isinstance(step, Field)]
        # For each field, the affine from the start to its indices, if no field moved anything.
        self.to_fields = [
            np.linalg.solve(field.grid.index_to_world, join_matrices(steps[:n]))
            for n, field in zip(places, self.fields, strict=True)
        ]
        # The affines before, between and after the fields
        ends = itertools.pairwise([-1, *places, len(steps)])
        self._links = [join_matrices(steps[start + 1 : stop]) for start, stop in ends]

    def __reduce__(self) -> Any:
        return type(self), (self._steps, self._keeps)

    def move(self, points: Sequence[Floats]) -> Floats:
        """Return the moved points as (3, ...). Where a field has NaN, they are NaN."""
        before = self._links[0]
        for field, after in zip(self.fields, self._links[1:], strict=True):
            moved = self._pass(points, before, field, after)
            points, before = list(moved), np.eye(4)
        return moved

    def _pass(
        self, points: Sequence[Floats], before: Floats, field: Field, after: Floats
    ) -> Floats:
        span = find_span(points)
        to_field = _snap(np.linalg.solve(field.grid.index_to_world, before), np.abs(span).max(0))
        low, high = transform_span(to_field, span)
        sizes = np.array(field.grid.shape)
        first, last = np.floor(low).clip(0, sizes - 1), np.ceil(high).clip(0, sizes - 1)
        box = tuple(slice(int(a), int(b) + 1) for a, b in zip(first, last, strict=True))
        values = self._read(field, (slice(None), *box))
        is_grid = all(
            line.ndim == 3 and line.size == line.shape[n] for n, line in enumerate(points)
        )
        is_aligned = is_grid and (np.count_nonzero(to_field[:3, :3], axis=1) == 1).all()
        samplers = [] if is_aligned else [make_sampler(part, "linear") for part in values]
        mix = after[:3, :3] @ field.to_world
        moved = np.empty((3, *np.broadcast_shapes(*map(np.shape, points))))
        for cuts in split_into_slabs(moved.shape[1:]):
            slab = [_cut(line, cuts) for line in points]
            at = apply_rows(to_field, slab)
            outside: Any = False
            for axis in range(3):
                if not -0.5 <= low[axis] <= high[axis] <= sizes[axis] - 0.5:
                    reach = sizes[axis] / 2 + _ROUNDING
                    outside = outside | (np.abs(at[axis] - (sizes[axis] - 1) / 2) > reach)
                # Unlike clip, these also replace the NaN that an earlier field left.
                at[axis] = np.fmin(np.fmax(at[axis], first[axis]), last[axis]) - first[axis]
            if is_aligned:
                shifts = _sample_aligned(values, at, np.abs(to_field[:3, :3]).argmax(axis=0))
            else:
                shifts = np.array([sample(at) for sample in samplers])
            if np.any(outside):
                shifts = np.where(outside, 0, shifts)
            for axis, place in enumerate(apply_rows(after @ before, slab)):
                for n in np.flatnonzero(mix[axis]):
                    place = place + mix[axis, n] * shifts[n]
                moved[axis][cuts] = place
        return moved

    def _read(self, field: Field, box: Box) -> NDArray[Any]:
        if not self._keeps or field.data.nbytes > _MAX_KEPT_BYTES:
            return read_box(field.data, box)
        with self._lock:
            if field not in self._kept:
                self._kept[field] = read_box(field.data, (slice(None),) * 4)
        return self._kept[field][box]


def split_into_slabs(shape: Sequence[int]) -> list[Box]:
    return split_shape(shape, shrink_block(shape, lambda slab: math.prod(slab) <= SLAB_VOXELS))


def apply_rows(affine: Floats, points: Sequence[Floats]) -> list[Floats]:
    # Skip zero terms to keep the arrays thin. Add k last, as NumPy is slow on short rows.
    return [
        sum((row[n] * points[n] for n in (2, 1, 0) if row[n]), row[3:].copy()) for row in affine[:3]
    ]


def find_span(points: Sequence[Floats] | Floats) -> Floats:
    """Return the lowest and the highest coordinates, as (2, 3), leaving out NaN."""
    ends = [[end.reduce(line, None) for line in points] for end in (np.fmin, np.fmax)]
    span: Floats = np.nan_to_num(ends, nan=-1)
    return span


def transform_span(affine: Floats, span: Floats) -> Floats:
    terms = affine[:3, :3, np.newaxis] * span.T
    return np.array([end(terms, 2).sum(1) + affine[:3, 3] for end in (np.min, np.max)])


def _snap(to_field: Floats, farthest: Floats) -> Floats:
    """Remove rounding errors, so that a field on the target's own grid needs no interpolation."""
    errors = np.abs(to_field - np.rint(to_field)) * np.append(np.maximum(farthest, 1), 1)
    return np.where(errors < _ROUNDING, np.rint(to_field), to_field)


def _cut(line: Floats, cuts: Box) -> Floats:
    pairs = zip(cuts, line.shape, strict=True)
    return line[tuple(cut if size > 1 else slice(None) for cut, size in pairs)]


def _sample_aligned(values: NDArray[Any], at: Sequence[Floats], order: Any) -> NDArray[Any]:
    """Interpolate along one axis after another. ``order`` has the axis that each point axis is."""
    lines = [line.ravel() for line in at]
    values = values[(slice(None), *(slice(int(n.min()), math.ceil(n.max()) + 1) for n in lines))]
    values = values.astype(to_float_dtype(values.dtype), copy=False)
    for axis in (3, 2, 1):
        line = lines[axis - 1] - int(lines[axis - 1].min())
        if not np.array_equal(line, np.arange(values.shape[axis])):
            low, high = (
                values.take(end(line).astype(np.intp), axis) for end in (np.floor, np.ceil)
            )
            values = low + (high - low) * (line % 1).astype(low.dtype).reshape(
                -1, *[1] * (3 - axis)
            )
    return values.transpose(0, *(order + 1))
