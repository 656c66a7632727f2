"""Sample the voxels of one rectilinear grid at the voxels of another, lazily and block by block.

This is the numerical part of `resample`. *Coordinates* here are a grid's own ``positions``, which
may be unevenly spaced. *Indices* are fractional positions in an array.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import SAME_PLACE, Floats, make_scaling
from xvox.geometry.grid import RectilinearGrid
from xvox.geometry.window import Padding, find_padding
from xvox.multiscale.blockwise import MAX_BLOCK, Scalar, choose_block_voxels, run_blockwise
from xvox.multiscale.chunks import Box, shrink_block, split_shape
from xvox.multiscale.dask_array import is_stored
from xvox.multiscale.downsample import halve
from xvox.multiscale.sampling import cannot_be_labels
from xvox.ops.displacement import (
    Chain,
    Field,
    Step,
    apply_rows,
    find_span,
    join_matrices,
    read_box,
    split_into_slabs,
    transform_span,
)
from xvox.ops.interpolate import REACH, Sampler, make_sampler, round_to_dtype, to_float_dtype

_EPSILON = 1e-6  # of a voxel: far more than rounding errors, and far less than matters
_MIN_SIGMA = 0.2  # below this, a neighbour's weight is under 4e-6
_MAX_SHRINKAGE = 8  # beyond this the source is halved first, so that the Gaussian stays narrow
_SIGMAS_IN_KERNEL = 4
_MAX_READ = 4 * MAX_BLOCK  # voxels of the source for one box
_MAX_MOVED = 2**20  # points that go through the fields at a time, at 24 bytes each
_THIN_PLANES = 24  # A block with no more planes than this is cut along its rows instead.


@dataclass(frozen=True, eq=False)
class Sampling:
    """Says how to sample. ``fill`` is the value outside the source, and may be a lazy scalar.

    ``is_labels`` is a lazy bool, for values that only a sample can tell from labels. If it turns
    out true, the nearest voxel is taken and ``label_fill`` replaces ``fill``.
    """

    interpolation: str
    smooth: bool
    fill: Any
    padding: Padding = None
    is_labels: Any = None
    label_fill: Any = 0


def warp(
    data: Any,
    source: RectilinearGrid,
    target: RectilinearGrid,
    rule: Sampling,
    steps: Sequence[Step] = (),
) -> Any:
    """Lazily sample ``data`` at the voxels of ``target``, after moving them through ``steps``.

    The grids and the steps share a world.
    """
    # The fields are taken to keep sizes, so the matrices alone decide on smoothing and blocks.
    start, target = target.to_world, target.transform(join_matrices(steps))
    far_edges = source.extent - 0.5
    sigmas: Floats = np.zeros(3)
    if rule.smooth and rule.interpolation != "nearest":
        # A Gaussian needs even spacing along each axis that it smooths.
        if ((_choose_sigmas(source, target) > 0) & ~np.array(source.even)).any():
            even = source.respace([None] * 3, MAX_BLOCK)
            data = warp(data, source, even, replace(rule, interpolation="linear", smooth=False))
            source, far_edges = even, even.extent - 0.5
        method = "mean" if rule.is_labels is None else np.where(rule.is_labels, "mode", "mean")
        while (factors := _choose_halving(source, target)).max() > 1:
            pairs = zip(source.positions, factors, strict=True)
            coords = tuple(line[: -(-len(line) // factor)] for line, factor in pairs)
            source = RectilinearGrid(
                coords, source.to_world @ make_scaling(factors, (factors - 1) / 2)
            )
            data = halve(data, factors.tolist(), method, rule.padding)
            far_edges = (far_edges + 0.5) / factors - 0.5
        sigmas = _choose_sigmas(source, target)
    to_source = _map_to_source(source, target)
    geometry = (source, target, to_source, far_edges, sigmas)
    job = _WarpJob(data.shape[:-3], data.dtype, *geometry, rule.interpolation, rule.padding)
    shift = compute_tie_shift(source.to_world)
    nearest = replace(job, tie_shift=tuple(shift), sigmas=np.zeros(3), interpolation="nearest")
    job = nearest if rule.interpolation == "nearest" else job
    sampler: _WarpJob | _WarpUnlessLabelsJob = job
    scalar = rule.fill
    if rule.is_labels is not None:
        sampler = _WarpUnlessLabelsJob(job, nearest, rule.fill, rule.label_fill)
        scalar = rule.is_labels
    if not any(isinstance(step, Field) for step in steps):
        return run_blockwise(sampler, data, scalar)
    chain = Chain([start, *steps, np.linalg.inv(source.to_world)], math.prod(job.other_sizes) > 1)
    is_computed = not (isinstance(data, np.ndarray) or is_stored(data))
    is_handed_over = is_computed and math.prod(source.shape) <= _MAX_READ / 2
    field_job = _FieldJob(job, sampler, chain, None if is_handed_over else data)
    return run_blockwise(field_job, data, scalar)


def _map_to_source(source: RectilinearGrid, target: RectilinearGrid) -> Floats:
    matrix = np.linalg.solve(source.to_world, target.to_world)
    # Remove rounding errors, so that a crop, a flip or a swap of axes keeps the exact values.
    return np.where(np.abs(matrix - np.rint(matrix)) < 1e-10, np.rint(matrix), matrix)


def _measure_shrinkage(source: RectilinearGrid, target: RectilinearGrid) -> Floats:
    """Return how many source voxels one target voxel spans, along each source axis."""
    steps = np.abs(_map_to_source(source, target)[:3, :3])
    # A target axis that visits each source plane skips nothing, however far a shear shifts them.
    is_only_step = steps.sum(axis=1, keepdims=True) - steps < SAME_PLACE
    visits_planes = (is_only_step & (steps > SAME_PLACE) & (steps < 1 + SAME_PLACE)).any(axis=0)
    spans = np.linalg.norm(steps[:, ~visits_planes], axis=1)
    return np.where(np.array(source.shape) > 1, spans, 1)


def _choose_sigmas(source: RectilinearGrid, target: RectilinearGrid) -> Floats:
    sigmas = (_measure_shrinkage(source, target) - 1) / 2
    return np.where(sigmas < _MIN_SIGMA, 0, sigmas)


def _choose_halving(source: RectilinearGrid, target: RectilinearGrid) -> NDArray[np.int64]:
    return np.where(_measure_shrinkage(source, target) > _MAX_SHRINKAGE + _EPSILON, 2, 1)


def compute_tie_shift(to_world: Floats) -> Floats:
    """Shift a point midway between voxels up the world's axis, whatever the storage order."""
    linear = to_world[:3, :3]
    return _EPSILON / 2 * np.sign(linear[np.abs(linear).argmax(axis=0), range(3)])


@dataclass(frozen=True, eq=False)
class _WarpJob:
    other_sizes: tuple[int, ...]
    dtype: np.dtype[Any]
    source: RectilinearGrid
    target: RectilinearGrid
    to_source: Floats
    far_edges: Floats
    sigmas: Floats
    interpolation: str
    padding: Padding
    tie_shift: tuple[float, ...] = (0, 0, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.other_sizes, *self.target.shape)

    @cached_property
    def _margins(self) -> NDArray[np.int64]:
        blur = np.ceil(self.sigmas * _SIGMAS_IN_KERNEL)
        return np.array(blur + REACH[self.interpolation], dtype=np.int64)

    @cached_property
    def _is_even(self) -> list[bool]:
        return self.source.even

    @cached_property
    def block(self) -> tuple[int, ...]:
        budget = choose_block_voxels(self.shape)

        def cost(block: list[int]) -> float:
            read = self.count_read(block, self.to_source, self.source.shape)
            return max(math.prod(block) / budget, read / _MAX_READ)

        block = shrink_block(self.target.shape, lambda block: cost(block) <= 1)
        volumes = shrink_block(
            self.other_sizes, lambda counts: math.prod(counts) * cost(block) <= 1
        )
        return (*volumes, *block)

    def count_read(self, block: Sequence[int], to_grid: Floats, shape: Sequence[int]) -> float:
        """Return about how many voxels of a grid lie under a block of the target."""
        strides = self.target.extent / self.target.shape
        spans = np.abs(to_grid[:3, :3]) @ ((np.array(block) - 1) * strides)
        return float(np.minimum(spans + 2 * self._margins, shape).prod())

    def _to_indices(self, axis: int, coords: Floats) -> Floats:
        line = self.source.positions[axis]
        if self._is_even[axis]:
            return coords.clip(0, len(line) - 1)
        return np.interp(coords, line, np.arange(len(line)))

    def get_coords(self, box: Box) -> list[Floats]:
        return [line[cut] for line, cut in zip(self.target.positions, box[-3:], strict=True)]

    def _find_span(self, coords: list[Floats]) -> Floats:
        """Return the lowest and highest source coordinates under a target box, as (2, 3)."""
        return transform_span(self.to_source, np.array([(line[0], line[-1]) for line in coords]).T)

    def needs(self, box: Box) -> tuple[Box | None, bool]:
        return self.find_source(box, self._find_span(self.get_coords(box)))

    def find_source(self, box: Box, span: Floats) -> tuple[Box | None, bool]:
        """Return what `needs` does, for samples whose source coordinates lie within ``span``."""
        before, beyond = span < -0.5 - _EPSILON, span > self.far_edges + _EPSILON
        if before[1].any() or beyond[0].any():
            return None, True
        cuts = []
        for axis, (margin, size) in enumerate(zip(self._margins, self.source.shape, strict=True)):
            low, high = self._to_indices(axis, span[:, axis] + [-_EPSILON, _EPSILON]).tolist()
            cuts.append(slice(max(int(low) + 1 - margin, 0), min(int(high) + 1 + margin, size)))
        return (*box[:-3], *cuts), bool(before.any() or beyond.any())

    def run(
        self, box: Box, source: Box | None, values: Any, scalar: Scalar, moved: Floats | None = None
    ) -> NDArray[Any]:
        """``moved`` has the source coordinates of the box's voxels, unless they are affine."""
        fill: Any = None if scalar is None else scalar()
        result = np.empty([cut.stop - cut.start for cut in box], self.dtype)
        if source is None:
            result[...] = fill
            return result
        volumes = values.reshape(-1, *values.shape[-3:])
        samplers = [self._make_sampler(volume) for volume in volumes]
        results = result.reshape(-1, *result.shape[-3:])
        coords = self.get_coords(box)
        for cuts in split_into_slabs(result.shape[-3:]):
            if moved is None:
                lines = [line[cut] for line, cut in zip(coords, cuts, strict=True)]
                points, span = apply_rows(self.to_source, np.ix_(*lines)), self._find_span(lines)
            else:
                points = [along[cuts].copy() for along in moved]
                span = np.array([[end(along) for along in points] for end in (np.min, np.max)])
            indices, outside = self._locate(points, span, source[-3:], fill is not None)
            for sample, volume in zip(samplers, results, strict=True):
                if not np.all(outside):
                    volume[cuts] = round_to_dtype(sample(indices), self.dtype)
                if np.any(outside):
                    np.copyto(volume[cuts], fill, where=outside, casting="unsafe")
        return result

    def _make_sampler(self, volume: NDArray[Any]) -> Sampler:
        """Padding is not blended into the image: a sample is either padding or free of it."""
        is_padding = None if self.interpolation == "nearest" else find_padding(volume, self.padding)
        if is_padding is None:
            return make_sampler(self._smooth(volume), self.interpolation)
        image, weight = (
            make_sampler(self._smooth(part), self.interpolation)
            for part in (np.where(is_padding, 0, volume), ~is_padding)
        )
        padding_value = volume.flat[is_padding.argmax()]

        def sample(at: Sequence[Floats]) -> NDArray[Any]:
            share = weight(at)
            return np.asarray(np.where(share >= 0.5, image(at) / share.clip(0.5), padding_value))

        return sample

    def _smooth(self, volume: NDArray[Any]) -> NDArray[Any]:
        if not self.sigmas.any():
            return volume
        from scipy.ndimage import gaussian_filter

        work = volume.astype(to_float_dtype(volume.dtype), copy=False)
        smoothed: NDArray[Any] = gaussian_filter(work, self.sigmas, truncate=_SIGMAS_IN_KERNEL)
        return smoothed

    def _locate(
        self, points: list[Floats], span: Floats, source: Box, fills: bool
    ) -> tuple[list[Floats], Any]:
        """Return a slab's indices within ``source`` and, if ``fills``, a mask of those outside."""
        indices = []
        outside: Any = False
        for axis, (at, cut) in enumerate(zip(points, source, strict=True)):
            low, high = span[:, axis]
            last = len(self.source.positions[axis]) - 1
            if np.isnan(low):  # A field with NaN leads nowhere.
                outside = outside | (is_lost := np.isnan(at))
                at[is_lost] = self.source.positions[axis][cut.start]
            if not (self._is_even[axis] and _EPSILON < low <= high < last - _EPSILON):
                if fills:
                    far_edge = self.far_edges[axis] + _EPSILON
                    outside = outside | (at < -0.5 - _EPSILON) | (at > far_edge)
                at = self._to_indices(axis, at)
            at -= cut.start - self.tie_shift[axis]
            indices.append(at)
        return indices, outside


class _WarpUnlessLabelsJob:
    """Takes the nearest voxels if the shared scalar says that the values are labels."""

    def __init__(self, usual: _WarpJob, nearest: _WarpJob, fill: Any, label_fill: Any) -> None:
        self._usual, self._nearest = usual, nearest
        self._fill, self._label_fill = fill, label_fill
        self.shape, self.dtype, self.block = usual.shape, usual.dtype, usual.block

    def needs(self, box: Box) -> tuple[Box | None, bool]:
        return self._usual.needs(box)[0], True

    def run(
        self, box: Box, source: Box | None, values: Any, scalar: Scalar, moved: Floats | None = None
    ) -> NDArray[Any]:
        assert scalar is not None
        # Most boxes show by themselves that they are not labels, so the scalar is not computed.
        if (values is None or not cannot_be_labels(values)) and scalar():
            return self._nearest.run(box, source, values, lambda: self._label_fill, moved)
        return self._usual.run(box, source, values, lambda: self._fill, moved)


@dataclass(frozen=True, eq=False)
class _FieldJob:
    """Samples through displacement fields. Only their values show what a box needs of the source.

    So the job reads from ``data`` by itself. If that is None, it is handed whole volumes instead,
    which lets dask compute each of their chunks only once.
    """

    affine: _WarpJob
    sampler: _WarpJob | _WarpUnlessLabelsJob
    chain: Chain
    data: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.affine.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.affine.dtype

    @cached_property
    def block(self) -> tuple[int, ...]:
        job, budget = self.affine, choose_block_voxels(self.shape)
        space = self._shrink(job.target.shape, budget)
        read = job.count_read(space, job.to_source, job.source.shape)
        read = math.prod(job.source.shape) if self.data is None else read
        count = max(min(MAX_BLOCK / math.prod(space), _MAX_READ / 2 / read), 1)
        return (*shrink_block(job.other_sizes, lambda sizes: math.prod(sizes) <= count), *space)

    def _shrink(self, shape: Sequence[int], voxels: int) -> list[int]:
        """Keep planes whole if possible, since a compressed field is read plane by plane."""
        grids = list(zip(self.chain.to_fields, self.chain.fields, strict=True))

        def fits(block: list[int]) -> bool:
            reads = (self.affine.count_read(block, to, field.grid.shape) for to, field in grids)
            return math.prod(block) <= voxels and max(reads) <= MAX_BLOCK

        return shrink_block(shrink_block(shape, fits, (_THIN_PLANES, *shape[1:])), fits)

    def needs(self, box: Box) -> tuple[Box | None, bool]:
        whole = tuple(slice(0, size) for size in self.affine.source.shape)
        return (*box[:-3], *whole) if self.data is None else None, True

    def run(self, box: Box, source: Box | None, values: Any, scalar: Scalar) -> NDArray[Any]:
        result = np.empty([cut.stop - cut.start for cut in box], self.dtype)
        self._fill(result, box, values, scalar, _MAX_MOVED)
        return result

    def _fill(self, result: NDArray[Any], box: Box, values: Any, scalar: Scalar, most: int) -> None:
        """Compute ``box`` in parts of at most ``most`` points."""
        shape = result.shape[-3:]
        for cuts in split_shape(shape, self._shrink(shape, most)):
            part, place = (
                (*box[:-3], *_offset(cuts, box[-3:])),
                result[..., cuts[0], cuts[1], cuts[2]],
            )
            if (sampled := self._sample(part, values, scalar)) is not None:
                place[...] = sampled
            else:
                self._fill(place, part, values, scalar, math.prod(place.shape[-3:]) // 2)

    def _sample(self, box: Box, values: Any, scalar: Scalar) -> NDArray[Any] | None:
        """Return None if the fields spread the points too far to read all that lies between."""
        moved = self.chain.move(np.ix_(*self.affine.get_coords(box)))
        source, fills = self.affine.find_source(box, find_span(moved))
        if source is not None:
            if math.prod(cut.stop - cut.start for cut in source) > _MAX_READ and moved[0].size > 1:
                return None
            values = (
                values[(..., *source[-3:])] if self.data is None else read_box(self.data, source)
            )
        # The fill value may take a pass over the source, so it is computed only if it is used.
        is_used = fills or self.sampler is not self.affine or np.isnan(moved.sum())
        return self.sampler.run(box, source, values, scalar if is_used else None, moved)


def _offset(inner: Box, outer: Box) -> Box:
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(cut.start + by.start, cut.stop + by.start) for cut, by in pairs)
