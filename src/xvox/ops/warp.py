"""Pull the voxels of one lattice onto another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.affines import Floats, scaling
from xvox.geometry.grid import RectilinearGrid
from xvox.geometry.window import Padding, find_padding
from xvox.multiscale.blockwise import MAX_BLOCK, Box, Scalar, block_budget, boxwise, fitted_block
from xvox.multiscale.downsample import halve
from xvox.multiscale.sampling import cannot_be_labels
from xvox.ops.interpolate import REACH, Sampler, fractional_dtype, in_dtype, sampler

_EPSILON = 1e-6  # of a voxel: far more than rounding errors, and far less than matters
_SLAB = 2**16  # voxels whose temporaries stay in the processor's cache
_MIN_SIGMA = 0.2  # below this, a neighbour's weight is under 4e-6
_HALVED_FROM = 8  # so that the Gaussian stays a few voxels wide, however much is shrunk
_SIGMAS_IN_KERNEL = 4


@dataclass(frozen=True, eq=False)
class Rule:
    """How values are sampled. ``fill`` is for points outside, and may be a lazy scalar.

    ``verdict`` is a lazy bool, for values that only a sample can tell from labels. If it turns
    out true, the nearest voxel is taken and ``label_fill`` lies outside.
    """

    interpolation: str
    smooth: bool
    fill: Any
    padding: Padding = None
    verdict: Any = None
    label_fill: Any = 0


def pull(data: Any, source: RectilinearGrid, target: RectilinearGrid, rule: Rule) -> Any:
    """Lazily sample ``data`` at the voxels of ``target``. The two lattices share a world."""
    interpolation, verdict = rule.interpolation, rule.verdict
    far_edges = source.extent - 0.5
    sigmas: Floats = np.zeros(3)
    if rule.smooth and interpolation != "nearest":
        if ((_sigmas(source, target) > 0) & ~np.array(source.even)).any():
            even = source.respaced([None] * 3, MAX_BLOCK)
            data, source = (
                pull(data, source, even, replace(rule, interpolation="linear", smooth=False)),
                even,
            )
            far_edges = source.extent - 0.5
        method = "mean" if verdict is None else np.where(verdict, "mode", "mean")
        while (factors := _halving(source, target)).max() > 1:
            marks = [m[: -(-len(m) // f)] for m, f in zip(source.positions, factors, strict=True)]
            source = RectilinearGrid(
                tuple(marks), source.to_world @ scaling(factors, (factors - 1) / 2)
            )
            data, far_edges = (
                halve(data, factors.tolist(), method, rule.padding),
                (far_edges + 0.5) / factors - 0.5,
            )
        sigmas = _sigmas(source, target)
    to_source = _target_to_source(source, target)
    others, dtype = data.shape[:-3], data.dtype
    job = _Pull(
        others, dtype, source, target, to_source, far_edges, sigmas, interpolation, rule.padding
    )
    untied = scaling((1, 1, 1), _tie_breaker(source.to_world)) @ to_source
    nearest = replace(job, to_source=untied, sigmas=np.zeros(3), interpolation="nearest")
    job = nearest if interpolation == "nearest" else job
    if verdict is None:
        return boxwise(job, data, rule.fill)
    return boxwise(_PullUnlessLabels(job, nearest, rule.fill, rule.label_fill), data, verdict)


def _target_to_source(source: RectilinearGrid, target: RectilinearGrid) -> Floats:
    matrix = np.linalg.solve(source.to_world, target.to_world)
    # So that a crop, a flip or a swap of axes gives the very same values.
    return np.where(np.abs(matrix - np.rint(matrix)) < 1e-10, np.rint(matrix), matrix)


def _shrinkage(source: RectilinearGrid, target: RectilinearGrid) -> Floats:
    """How many of its voxels one target voxel spans, for each source axis."""
    spans = np.linalg.norm(_target_to_source(source, target)[:3, :3], axis=1)
    return np.where(np.array(source.shape) > 1, spans, 1)


def _sigmas(source: RectilinearGrid, target: RectilinearGrid) -> Floats:
    sigmas = (_shrinkage(source, target) - 1) / 2
    return np.where(sigmas < _MIN_SIGMA, 0, sigmas)


def _halving(source: RectilinearGrid, target: RectilinearGrid) -> NDArray[np.int64]:
    return np.where(_shrinkage(source, target) > _HALVED_FROM + _EPSILON, 2, 1)


def _tie_breaker(to_world: Floats) -> Floats:
    """Midway between two voxels, take the one further along the world, however it is stored."""
    linear = to_world[:3, :3]
    return _EPSILON / 2 * np.sign(linear[np.abs(linear).argmax(axis=0), range(3)])


@dataclass(frozen=True, eq=False)
class _Pull:
    others: tuple[int, ...]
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
        return (*self.others, *self.target.shape)

    @cached_property
    def _margins(self) -> NDArray[np.int64]:
        blur = np.ceil(self.sigmas * _SIGMAS_IN_KERNEL)
        return np.array(blur + REACH[self.interpolation], dtype=np.int64)

    @cached_property
    def _even(self) -> list[bool]:
        return self.source.even

    @cached_property
    def block(self) -> tuple[int, ...]:
        budget, strides = block_budget(self.shape), self.target.extent / self.target.shape

        def load(block: list[int]) -> float:
            spans = np.abs(self.to_source[:3, :3]) @ ((np.array(block) - 1) * strides)
            read = np.minimum(spans + 2 * self._margins, self.source.shape).prod()
            return max(math.prod(block) / budget, float(read) / (4 * MAX_BLOCK))

        block = fitted_block(self.target.shape, lambda block: load(block) <= 1)
        volumes = fitted_block(self.others, lambda counts: math.prod(counts) * load(block) <= 1)
        return (*volumes, *block)

    def _position(self, axis: int, marks: Floats) -> Floats:
        own = self.source.positions[axis]
        if self._even[axis]:
            return marks.clip(0, len(own) - 1)
        return np.interp(marks, own, np.arange(len(own)))

    def _marks(self, box: Box) -> list[Floats]:
        return [own[cut] for own, cut in zip(self.target.positions, box[-3:], strict=True)]

    def _span(self, marks: list[Floats]) -> Floats:
        """The lowest and highest source mark under the target's ``marks``, as (2, 3)."""
        ends = np.array([(line[0], line[-1]) for line in marks])
        terms = self.to_source[:3, :3, np.newaxis] * ends
        return np.array([end(terms, 2).sum(1) + self.to_source[:3, 3] for end in (np.min, np.max)])

    def needs(self, box: Box) -> tuple[Box | None, bool]:
        span = self._span(self._marks(box))
        before, beyond = span < -0.5 - _EPSILON, span > self.far_edges + _EPSILON
        if before[1].any() or beyond[0].any():
            return None, True
        cuts = []
        for axis, (margin, size) in enumerate(zip(self._margins, self.source.shape, strict=True)):
            low, high = self._position(axis, span[:, axis] + [-_EPSILON, _EPSILON]).tolist()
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
        marks = self._marks(box)
        slab = fitted_block(result.shape[-3:], lambda block: math.prod(block) <= _SLAB)
        for corner in np.ndindex(*(-(-len(m) // n) for m, n in zip(marks, slab, strict=True))):
            cuts = tuple(slice(c * n, (c + 1) * n) for c, n in zip(corner, slab, strict=True))
            own = [line[cut] for line, cut in zip(marks, cuts, strict=True)]
            positions, outside = self._positions(own, source[-3:], fill is not None)
            for sample, volume in zip(samplers, results, strict=True):
                if not np.all(outside):
                    volume[cuts] = in_dtype(sample(positions), self.dtype)
                if np.any(outside):
                    np.copyto(volume[cuts], fill, where=outside, casting="unsafe")
        return result

    def _make_sampler(self, volume: NDArray[Any]) -> Sampler:
        """Padding is not blended into the image: a sample is either padding or free of it."""
        is_padding = None if self.interpolation == "nearest" else find_padding(volume, self.padding)
        if is_padding is None:
            return sampler(self._smoothed(volume), self.interpolation)
        image, weight = (
            sampler(self._smoothed(part), self.interpolation)
            for part in (np.where(is_padding, 0, volume), ~is_padding)
        )
        padding_value = volume.flat[is_padding.argmax()]

        def sample(at: Sequence[Floats]) -> NDArray[Any]:
            share = weight(at)
            return np.asarray(np.where(share >= 0.5, image(at) / share.clip(0.5), padding_value))

        return sample

    def _smoothed(self, volume: NDArray[Any]) -> NDArray[Any]:
        if not self.sigmas.any():
            return volume
        from scipy.ndimage import gaussian_filter

        work = volume.astype(fractional_dtype(volume.dtype), copy=False)
        smoothed: NDArray[Any] = gaussian_filter(work, self.sigmas, truncate=_SIGMAS_IN_KERNEL)
        return smoothed

    def _positions(self, marks: list[Floats], source: Box, fills: bool) -> tuple[list[Floats], Any]:
        """Where a slab's voxels are within ``source``, and, if it ``fills``, which lie outside."""
        positions, lines, span = [], np.ix_(*marks), self._span(marks)
        outside: Any = False
        for axis, (row, cut) in enumerate(zip(self.to_source, source, strict=False)):
            # As thin as the row allows. Along k last, since NumPy is slow on short rows.
            at = sum((row[n] * lines[n] for n in (2, 1, 0) if row[n]), row[3:].copy())
            (low, high), last = span[:, axis], len(self.source.positions[axis]) - 1
            if not (self._even[axis] and _EPSILON < low <= high < last - _EPSILON):
                if fills:
                    outside = (
                        outside | (at < -0.5 - _EPSILON) | (at > self.far_edges[axis] + _EPSILON)
                    )
                at = self._position(axis, at)
            at -= cut.start
            positions.append(at)
        return positions, outside


class _PullUnlessLabels:
    """The shared scalar says whether the values are labels."""

    def __init__(self, usual: _Pull, nearest: _Pull, fill: Any, label_fill: Any) -> None:
        self._usual, self._nearest, self._fill, self._label_fill = usual, nearest, fill, label_fill
        self.shape, self.dtype, self.block = usual.shape, usual.dtype, usual.block

    def needs(self, box: Box) -> tuple[Box | None, bool]:
        return self._usual.needs(box)[0], True

    def run(self, box: Box, source: Box | None, values: Any, scalar: Scalar) -> NDArray[Any]:
        assert scalar is not None
        # Most boxes of most images show that they are no labels, and then no sample is read.
        if (values is None or not cannot_be_labels(values)) and scalar():
            return self._nearest.run(box, source, values, lambda: self._label_fill)
        return self._usual.run(box, source, values, lambda: self._fill)
