"""Halve an array's resolution, to make each pyramid level from the next finer one."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import dask.array
import numpy as np
from numpy.typing import NDArray

from xvox._compat.dask import Chunks, refuse_query_planning
from xvox.geometry.window import Padding, find_padding

_SLAB_VOXELS = 2**18  # few enough for their temporaries to stay in the processor's cache


def halve_block(
    values: NDArray[Any], factors: Sequence[int], method: str = "mean", padding: Padding = None
) -> NDArray[Any]:
    """Reduce by ``factors`` (1 or 2) along the last three axes, and keep the dtype.

    An odd last plane counts twice. Means leave NaN and ``padding`` out, and round integers: ties
    to even, or up with ``"mean-up"``. ``"mode"`` takes the commonest value, then the largest.
    ``"max"`` takes the largest, which keeps a mask's thin structures.
    """
    *others, depth, rows, columns = values.shape
    sizes = [-(-size // f) for size, f in zip((depth, rows, columns), factors, strict=True)]
    result = np.empty([*others, *sizes], values.dtype)
    count = max(_SLAB_VOXELS // max(2 * values.size // max(depth, 1), 1), 1)
    for start in range(0, sizes[0], count):
        slab = values[..., start * factors[0] : (start + count) * factors[0], :, :]
        if any(odd := np.remainder(slab.shape[-3:], factors)):
            slab = np.pad(slab, [(0, n) for n in (*(0 for _ in others), *odd)], "edge")
        if method == "mode":
            reduced = _find_modes(slab, factors)
        elif method == "max":
            reduced = _join_pairs(slab, factors, np.fmax)
        elif (is_padding := find_padding(slab, padding)) is not None:
            reduced = _average_without_padding(slab, is_padding, factors)
        elif values.dtype.kind in "biu" and values.dtype.itemsize <= 4:
            reduced = _average_integers(slab, factors, method == "mean-up" or values.dtype == bool)
        else:
            reduced = _average(slab, factors)
        result[..., start : start + count, :, :] = reduced
    return result


def _join_pairs(
    values: Any, factors: Sequence[int], join: Callable[[Any, Any], NDArray[Any]]
) -> NDArray[Any]:
    for after, factor in zip((2, 1, 0), factors, strict=True):
        if factor == 2:
            rest = (slice(None),) * after
            values = join(*(values[(..., slice(first, None, 2), *rest)] for first in (0, 1)))
    return np.asarray(values)


def _average_integers(values: NDArray[Any], factors: Sequence[int], ties_up: bool) -> NDArray[Any]:
    if not (shift := list(factors).count(2)):
        return values
    # Widening takes half of the time, and a camera's 12 bits leave room for the sums.
    has_room = values.dtype.kind == "u" and values.max() < np.iinfo(values.dtype).max >> shift
    wide = np.dtype(values.dtype.name if has_room else f"i{2 * values.dtype.itemsize}")
    sums = _join_pairs(values, factors, lambda first, second: np.add(first, second, dtype=wide))
    half = 1 << shift - 1
    sums += half if ties_up else (sums >> shift & 1) + (half - 1)
    sums >>= shift
    return sums


def _average(values: NDArray[Any], factors: Sequence[int]) -> NDArray[Any]:
    def mean(work: NDArray[Any]) -> NDArray[Any]:
        # Halve before adding, so that the largest floats do not overflow.
        return _join_pairs(work, factors, lambda first, second: first * 0.5 + second * 0.5)

    work = values.astype(np.result_type(values, np.float32), copy=False)
    with np.errstate(invalid="ignore"):
        means = mean(work)
        if values.dtype.kind == "f" and np.isnan(means).any():
            present = ~np.isnan(work)
            means = mean(np.where(present, work, 0)) / mean(present.astype(work.dtype))
    if values.dtype.kind not in "iu":
        return means
    # float64 rounds the largest 64-bit integers up, out of their range.
    return np.asarray(np.rint(means).clip(max=np.nextafter(float(np.iinfo(values.dtype).max), 0)))


def _average_without_padding(
    values: NDArray[Any], is_padding: NDArray[np.bool_], factors: Sequence[int]
) -> NDArray[Any]:
    """Average the voxels that are not padding. A group that is mostly padding stays padding."""
    means = _average(np.where(is_padding, np.nan, values), factors)
    means = np.where(_average(is_padding, factors) > 0.5, values.flat[is_padding.argmax()], means)
    return means if values.dtype.kind == "f" else np.rint(means)


def _find_modes(values: Any, factors: Sequence[int]) -> NDArray[Any]:
    voxels = [
        np.array(values[(..., *map(slice, firsts, (None,) * 3, factors))])
        for firsts in itertools.product(*map(range, factors))
    ]
    best = voxels[-1]
    best_count = np.zeros(best.shape, np.uint8)
    # Comparing with later voxels is enough, since a value's first voxel gets its whole count.
    for number, voxel in enumerate(voxels[:-1]):
        count = np.zeros_like(best_count)
        for later in voxels[number + 1 :]:
            count += voxel == later
        wins = (count > best_count) | ((count == best_count) & (voxel > best))
        best = np.where(wins, voxel, best)
        best_count = np.maximum(count, best_count)
    return best


def halve(data: Any, factors: Sequence[int], method: Any = "mean", padding: Padding = None) -> Any:
    """Apply `halve_block` lazily to an array of any size. ``method`` may be a lazy scalar."""
    data = as_dask(data)
    per_axis = (1,) * (data.ndim - 3) + tuple(factors)
    data = data.rechunk(tuple(map(_align_chunks, data.chunks, per_axis)))
    chunks = halve_chunks(data.chunks, factors)
    meta = np.empty((0,) * data.ndim, data.dtype)
    return data.map_blocks(halve_block, tuple(factors), method, padding, chunks=chunks, meta=meta)


def halve_chunks(chunks: Sequence[Sequence[int]], factors: Sequence[int]) -> Chunks:
    per_axis = (1,) * (len(chunks) - 3) + tuple(factors)
    return tuple(
        tuple(-(-length // factor) for length in lengths)
        for lengths, factor in zip(chunks, per_axis, strict=True)
    )


def _align_chunks(lengths: tuple[int, ...], factor: int) -> tuple[int, ...]:
    """Return the nearest chunk lengths that break only at multiples of ``factor``."""
    ends = np.cumsum(lengths)
    return tuple(np.diff(np.unique([0, *(ends[:-1] // factor * factor), ends[-1]])).tolist())


def as_dask(data: Any, chunks: Any = "auto") -> Any:
    """Return a dask array as it is, and wrap any other with ``chunks``, without copying it."""
    refuse_query_planning()
    if isinstance(data, dask.array.Array):
        return data
    meta = data[(slice(0),) * data.ndim]
    return dask.array.from_array(_Uncopied(data), chunks, name=False, meta=meta)


class _Uncopied:
    """Hide an array's ``copy`` method, which dask would call on all of it."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype

    def __getitem__(self, key: Any) -> Any:
        return self._array[key]
