"""Average blocks of two voxels, to make a pyramid level from the one below."""

from collections.abc import Sequence
from typing import Any

import dask.array
import numpy as np
from numpy.typing import NDArray

_SLAB = 2**18  # voxels whose temporaries stay in the processor's cache


def halve_block(values: NDArray[Any], factors: Sequence[int]) -> NDArray[Any]:
    """Average over ``factors`` (1 or 2) along the last three axes, and keep the dtype.

    An odd last plane counts twice, NaN is left out, and integers are rounded to the nearest.
    """
    plane = values.size // max(values.shape[-3], 1)
    count = 2 * max(_SLAB // max(2 * plane, 1), 1)
    starts = range(0, max(values.shape[-3], 1), count)
    slabs = [_halve_slab(values[..., start : start + count, :, :], factors) for start in starts]
    return np.concatenate(slabs, axis=-3)


def _halve_slab(values: NDArray[Any], factors: Sequence[int]) -> NDArray[Any]:
    small = values.dtype.itemsize <= 2 or values.dtype == np.float32
    work = values.astype(np.float32 if small else np.result_type(values, np.float64), copy=False)
    with np.errstate(invalid="ignore"):
        mean = _pair_means(work, factors)
        if values.dtype.kind == "f" and np.isnan(mean).any():
            present = ~np.isnan(work)
            mean = _pair_means(np.where(present, work, 0), factors)
            mean = mean / _pair_means(present.astype(work.dtype), factors)
    if values.dtype.kind == "b":
        return mean >= 0.5
    return (np.rint(mean) if values.dtype.kind in "iu" else mean).astype(values.dtype, copy=False)


def _pair_means(values: NDArray[Any], factors: Sequence[int]) -> NDArray[Any]:
    for axis, factor in zip((-3, -2, -1), factors, strict=True):
        if factor == 2:
            planes = np.moveaxis(values, axis, 0)
            # Halved before adding, so that the largest floats do not overflow.
            means = planes[::2] * 0.5
            means[: len(planes) // 2] += planes[1::2] * 0.5
            means[len(planes) // 2 :] *= 2
            values = np.moveaxis(means, 0, axis)
    return values


def halve(data: Any, factors: Sequence[int]) -> Any:
    """`halve_block` for an array of any size: a lazy result, made chunk by chunk."""
    data = as_dask(data)
    every = (1,) * (data.ndim - 3) + tuple(factors)
    aligned = data.rechunk(tuple(map(aligned_chunks, data.chunks, every)))
    chunks = tuple(
        tuple(-(-length // factor) for length in lengths)
        for lengths, factor in zip(aligned.chunks, every, strict=True)
    )
    return aligned.map_blocks(halve_block, tuple(factors), chunks=chunks, meta=aligned._meta)


def aligned_chunks(lengths: tuple[int, ...], factor: int) -> tuple[int, ...]:
    """The nearest chunk lengths that break only at multiples of ``factor``."""
    ends = np.cumsum(lengths)
    return tuple(np.diff(np.unique([0, *(ends[:-1] // factor * factor), ends[-1]])).tolist())


def as_dask(data: Any) -> Any:
    if isinstance(data, dask.array.Array):
        return data
    return dask.array.from_array(_Borrowed(data), name=False, meta=data[(slice(0),) * data.ndim])


class _Borrowed:
    """Hides an array's ``copy`` method, which dask would call on all of it."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype

    def __getitem__(self, key: Any) -> Any:
        return self._array[key]
