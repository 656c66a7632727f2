"""Smooth with a Gaussian that is round in the world, on any grid.

A result is the mean of the measured voxels around it, weighted by their distance in the world.
Along an axis that is at right angles to the others, that is a product with a banded matrix. Axes
that are sheared against each other do not separate, and are convolved together by FFT.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.affines import Floats, column_norms, unit_columns
from xvox.geometry.grid import RectilinearGrid
from xvox.geometry.window import Padding, is_measured
from xvox.model import meaning
from xvox.multiscale.chunks import Box
from xvox.multiscale.dask_array import is_stored
from xvox.multiscale.sampling import classify_values, decide_lazily
from xvox.ops import filtering
from xvox.ops.interpolate import to_float_dtype
from xvox.ops.preview import with_preview_levels

_FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))
_SIGMAS_IN_KERNEL = 4
_MAX_COSINE = 1e-4  # between axes that count as perpendicular, since headers round directions
_BAND_ROWS = 16  # few enough that most of a band is not zero, and that BLAS starts no threads
_FFT_NOISE = 1e-15  # as a share of the largest value
_FFT_RANGE = 1e8  # values that differ by more than this factor are transformed separately
_LABEL_REMEDY = "To smooth one region, use a mask, as in (da == 17).vox.smooth(...)."


def smooth(array: xr.DataArray, fwhm: float | None, sigma: float | None) -> xr.DataArray:
    if (fwhm is None) == (sigma is None):
        raise TypeError("smooth needs either fwhm or sigma, as in smooth(fwhm=6).")
    if sigma is None:
        sigma = filtering.parse_length("fwhm", fwhm) / _FWHM_PER_SIGMA
    sigma = filtering.parse_length("sigma", sigma)
    canonical = filtering.as_filterable(array, "smooth")
    if canonical.dtype != bool and meaning.is_labels(canonical):
        raise ValueError(f"These values are labels, which must not be averaged. {_LABEL_REMEDY}")
    data = smooth_voxels(canonical, sigma, make_label_check(canonical, ("labels",), _LABEL_REMEDY))
    return mark_averages(filtering.with_filtered(array, canonical, data))


def mark_averages(array: xr.DataArray) -> xr.DataArray:
    """Mark floats whose padding has become NaN as intensities."""
    # On any other lazy array the mark is checked by computing a sample, so it gets none.
    is_trusted = array.chunks is None or is_stored(array.data)
    result = meaning.mark_intensities(array) if is_trusted else meaning.drop_marks(array)
    result.attrs.pop(meaning.PADDING, None)
    return result


def smooth_voxels(array: xr.DataArray, sigma: float, check: Any) -> Any:
    """Return lazy floats, in which padding has become NaN. A sigma of 0 does no more than that."""
    if array.dtype.kind not in "biufc":
        raise TypeError(f"Cannot average {array.dtype} voxels. Convert them to numbers.")
    make = partial(_Gaussian, to_float_dtype(array.dtype), sigma, meaning.get_padding(array))
    return filtering.run_filter(array, make, check)


def make_label_check(array: xr.DataArray, refused: tuple[str, ...], remedy: str) -> Any:
    """Refuse unmarked values that look like labels. For a lazy array, return a lazy check."""
    is_from_file = is_stored(array.data) or meaning.is_unstated(array)
    # Atlases are often stored as floats. Other floats pass, so that any array can be smoothed.
    if array.dtype.kind not in ("iuf" if is_from_file else "iu"):
        return None
    if is_from_file and meaning.may_always_blend(array):
        return None
    return decide_lazily(partial(_refuse_labels, refused, remedy), with_preview_levels(array), bool)


def _refuse_labels(refused: tuple[str, ...], remedy: str, array: xr.DataArray) -> bool:
    if not meaning.may_always_blend(array) and classify_values(array.data) in refused:
        raise ValueError(
            f"These values look like labels, which must not be averaged. {remedy} If "
            "they are intensities, pass them as computed floats, as in da * 1.0."
        )
    return True


@dataclass(frozen=True, eq=False)
class _Gaussian:
    dtype: np.dtype[Any]
    sigma: float
    padding: Padding
    grid: RectilinearGrid

    @cached_property
    def _radii(self) -> NDArray[np.int64]:
        """In voxel widths. The margin makes a half round up in every unit."""
        reach = filtering.measure_ball(self.grid, _SIGMAS_IN_KERNEL * self.sigma)
        return (reach + 0.5 + 1e-6).astype(np.int64)

    @property
    def halo(self) -> list[int]:
        return list(map(min, self._radii.tolist(), self.grid.shape))

    def prepare(self, source: Box, core: Box) -> filtering.VolumeFunction:
        lines = [line[cut] for line, cut in zip(self.grid.positions, source, strict=True)]
        axes = np.flatnonzero(self._radii)
        directions = unit_columns(self.grid.to_world)[:, axes]
        is_sheared = (np.abs(directions.T @ directions) > _MAX_COSINE).sum(axis=0) > 1
        steps: list[filtering.VolumeFunction] = []
        for axis in axes[~is_sheared].tolist():
            sigma = self.sigma / column_norms(self.grid.to_world)[axis]
            bands = _make_bands(lines[axis], core[axis], sigma, self._radii[axis], self.dtype)
            steps.append(partial(_multiply_bands, bands, axis))
        if is_sheared.any():
            linear = self.grid.to_world[:3, :3] / self.sigma
            steps.append(_ShearedStep(lines, core, axes[is_sheared].tolist(), self._radii, linear))

        def blur(values: NDArray[Any]) -> NDArray[Any]:
            # An axis that is not smoothed has no halo, so the steps leave just the core.
            for step in steps:
                values = step(values)
            return values

        def apply(volume: NDArray[Any]) -> NDArray[Any]:
            values = np.ascontiguousarray(volume, self.dtype)
            is_whole = self.padding is None and volume.dtype.kind in "biu"
            if is_whole or (measured := is_measured(volume, self.padding)).all():
                return blur(values)
            result = np.where(np.isinf(values[core]), values[core], np.nan)
            sums, weights = blur(np.where(measured, values, 0)), blur(measured.astype(self.dtype))
            np.divide(sums, weights, out=result, where=measured[core])
            return result

        return apply


# The rows of a result, the rows of the input that they need, and the weights between them.
_Band = tuple[slice, slice, NDArray[Any]]


def _make_bands(line: Floats, core: slice, sigma: float, radius: int, dtype: Any) -> list[_Band]:
    """Cut the matrix of weights along one axis into pieces. Each row adds up to 1."""
    bands = []
    for start in range(0, core.stop - core.start, _BAND_ROWS):
        centres = line[core][start : start + _BAND_ROWS]
        near = slice(*line.searchsorted([centres[0] - radius, centres[-1] + radius + 0.5]))
        distances = np.abs(line[near] - centres[:, np.newaxis])
        weights = np.exp(-0.5 * (distances / sigma) ** 2) * (distances <= radius)
        weights /= weights.sum(axis=1, keepdims=True)
        bands.append((slice(start, start + len(centres)), near, weights.astype(dtype)))
    return bands


def _multiply_bands(bands: list[_Band], axis: int, values: NDArray[Any]) -> NDArray[Any]:
    shape = list(values.shape)
    shape[axis] = bands[-1][0].stop
    result = np.empty(shape, values.dtype)
    # These views are stacks of matrices, whose rows run along the axis.
    given, wanted = np.swapaxes(values, axis, 1), np.swapaxes(result, axis, 1)
    for rows, near, weights in bands:
        np.matmul(weights, given[:, near], out=wanted[:, rows])
    return result


class _ShearedStep:
    """Convolves along two or three axes at once. ``linear`` maps steps of voxels to sigmas."""

    def __init__(
        self, lines: Sequence[Floats], core: Box, axes: list[int], radii: Any, linear: Floats
    ) -> None:
        from scipy import fft

        self._axes = axes
        self._places, self._kept, self._sizes, offsets = [], [], [], [np.zeros(1)] * 3
        for axis in axes:
            # Missing planes are put back as zeros, but no more of them than the kernel spans.
            places = np.diff(lines[axis], prepend=lines[axis][0]).clip(0, radii[axis] + 1).cumsum()
            radius = int(min(radii[axis], places[-1]))
            offsets[axis] = np.arange(-radius, radius + 1.0)
            self._places.append(places.astype(int))
            self._kept.append(places[core[axis]].astype(int) + radius)
            self._sizes.append(fft.next_fast_len(int(places[-1]) + 1 + radius, real=True))
        steps = np.ix_(*offsets)
        kernel = np.exp(-0.5 * sum(sum(map(np.multiply, row, steps)) ** 2 for row in linear))
        self._spectrum = fft.rfftn(kernel / kernel.sum(), self._sizes, axes)
        ones = np.ones([len(line) if axis in axes else 1 for axis, line in enumerate(lines)])
        self._weights = self._convolve(ones)

    def __call__(self, values: NDArray[Any]) -> NDArray[Any]:
        if values.dtype.kind == "c":
            return np.asarray(self(values.real) + 1j * self(values.imag))
        return np.asarray(self._convolve(values) / self._weights, values.dtype)

    def _convolve(self, values: NDArray[Any]) -> Floats:
        from scipy import fft

        sizes = np.abs(values)
        top = float(sizes.max())
        # An FFT's rounding error follows the largest value, which must not drown the others.
        is_small = (sizes > 0) & (sizes < top / _FFT_RANGE)
        if 2 * np.count_nonzero(is_small) > np.count_nonzero(sizes):
            small = np.where(is_small, values, 0)
            return self._convolve(values - small) + self._convolve(small)
        spread = values.astype(np.float64)
        for axis, places in zip(self._axes, self._places, strict=True):
            if places[-1] >= len(places):
                gaps = np.repeat(np.arange(1, len(places)), np.diff(places) - 1)
                spread = np.insert(spread, gaps, 0, axis)
        spectrum = fft.rfftn(spread, self._sizes, self._axes)
        spectrum *= self._spectrum
        result: Floats = fft.irfftn(spectrum, self._sizes, self._axes, overwrite_x=True)
        for axis, kept in zip(self._axes, self._kept, strict=True):
            result = result.take(kept, axis)
        # An empty background stays exactly 0.
        result[np.abs(result) < _FFT_NOISE * top] = 0
        return result
