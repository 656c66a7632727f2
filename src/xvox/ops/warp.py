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
from xvox.multiscale.downsample import halve
from xvox.multiscale.sampling import cannot_be_labels
from xvox.ops.interpolate import REACH, Sampler, make_sampler, round_to_dtype, to_float_dtype

_EPSILON = 1e-6  # of a voxel: far more than rounding errors, and far less than matters
_SLAB_VOXELS = 2**16  # voxels whose temporaries stay in the processor's cache
_MIN_SIGMA = 0.2  # below this, a neighbour's weight is under 4e-6
_MAX_SHRINKAGE = 8  # beyond this the source is halved first, so that the Gaussian stays narrow
_SIGMAS_IN_KERNEL = 4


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


def warp(data: Any, source: RectilinearGrid, target: RectilinearGrid, rule: Sampling) -> Any:
    """Lazily sample ``data`` at the voxels of ``target``. The two grids share a world."""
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
    shifted = make_scaling((1, 1, 1), _compute_tie_shift(source.to_world)) @ to_source
    nearest = replace(job, to_source=shifted, sigmas=np.zeros(3), interpolation="nearest")
    job = nearest if rule.interpolation == "nearest" else job
    if rule.is_labels is None:
        return run_blockwise(job, data, rule.fill)
    either = _WarpUnlessLabelsJob(job, nearest, rule.fill, rule.label_fill)
    return run_blockwise(either, data, rule.is_labels)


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


def _compute_tie_shift(to_world: Floats) -> Floats:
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
        strides = self.target.extent / self.target.shape

        def cost(block: list[int]) -> float:
            spans = np.abs(self.to_source[:3, :3]) @ ((np.array(block) - 1) * strides)
            read = np.minimum(spans + 2 * self._margins, self.source.shape).prod()
            return max(math.prod(block) / budget, float(read) / (4 * MAX_BLOCK))

        block = shrink_block(self.target.shape, lambda block: cost(block) <= 1)
        volumes = shrink_block(
            self.other_sizes, lambda counts: math.prod(counts) * cost(block) <= 1
        )
        return (*volumes, *block)

    def _to_indices(self, axis: int, coords: Floats) -> Floats:
        line = self.source.positions[axis]
        if self._is_even[axis]:
            return coords.clip(0, len(line) - 1)
        return np.interp(coords, line, np.arange(len(line)))

    def _get_coords(self, box: Box) -> list[Floats]:
        return [line[cut] for line, cut in zip(self.target.positions, box[-3:], strict=True)]

    def _find_span(self, coords: list[Floats]) -> Floats:
        """Return the lowest and highest source coordinates under a target box, as (2, 3)."""
        ends = np.array([(line[0], line[-1]) for line in coords])
        terms = self.to_source[:3, :3, np.newaxis] * ends
        return np.array([end(terms, 2).sum(1) + self.to_source[:3, 3] for end in (np.min, np.max)])

    def needs(self, box: Box) -> tuple[Box | None, bool]:
        span = self._find_span(self._get_coords(box))
        before, beyond = span < -0.5 - _EPSILON, span > self.far_edges + _EPSILON
        if before[1].any() or beyond[0].any():
            return None, True
        cuts = []
        for axis, (margin, size) in enumerate(zip(self._margins, self.source.shape, strict=True)):
            low, high = self._to_indices(axis, span[:, axis] + [-_EPSILON, _EPSILON]).tolist()
            cuts.append(slice(max(int(low) + 1 - margin, 0), min(int(high) + 1 + margin, size)))
        return (*box[:-3], *cuts), bool(before.any() or beyond.any())

    def run(self, box: Box, source: Box | None, values: Any, scalar: Scalar) -> NDArray[Any]:
        fill: Any = None if scalar is None else scalar()
        result = np.empty([cut.stop - cut.start for cut in box], self.dtype)
        if source is None:
            result[...] = fill
            return result
        volumes = values.reshape(-1, *values.shape[-3:])
        samplers = [self._make_sampler(volume) for volume in volumes]
        results = result.reshape(-1, *result.shape[-3:])
        coords = self._get_coords(box)
        slab = shrink_block(result.shape[-3:], lambda block: math.prod(block) <= _SLAB_VOXELS)
        for cuts in split_shape(result.shape[-3:], slab):
            slab_coords = [line[cut] for line, cut in zip(coords, cuts, strict=True)]
            indices, outside = self._locate(slab_coords, source[-3:], fill is not None)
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

    def _locate(self, coords: list[Floats], source: Box, fills: bool) -> tuple[list[Floats], Any]:
        """Return a slab's indices within ``source`` and, if ``fills``, a mask of those outside."""
        lines, span = np.ix_(*coords), self._find_span(coords)
        indices = []
        outside: Any = False
        for axis, (row, cut) in enumerate(zip(self.to_source, source, strict=False)):
            # Skip zero terms to keep the array thin. Add k last, as NumPy is slow on short rows.
            at = sum((row[n] * lines[n] for n in (2, 1, 0) if row[n]), row[3:].copy())
            low, high = span[:, axis]
            last = len(self.source.positions[axis]) - 1
            if not (self._is_even[axis] and _EPSILON < low <= high < last - _EPSILON):
                if fills:
                    far_edge = self.far_edges[axis] + _EPSILON
                    outside = outside | (at < -0.5 - _EPSILON) | (at > far_edge)
                at = self._to_indices(axis, at)
            at -= cut.start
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

    def run(self, box: Box, source: Box | None, values: Any, scalar: Scalar) -> NDArray[Any]:
        assert scalar is not None
        # Most boxes show by themselves that they are not labels, so the scalar is not computed.
        if (values is None or not cannot_be_labels(values)) and scalar():
            return self._nearest.run(box, source, values, lambda: self._label_fill)
        return self._usual.run(box, source, values, lambda: self._fill)
