"""The members of ``da.vox`` that mix neighbouring voxels."""

from __future__ import annotations

from collections.abc import Callable

import xarray as xr
from numpy.typing import ArrayLike, DTypeLike


class FilteringMethods:
    _array: xr.DataArray

    def smooth(self, fwhm: float | None = None, *, sigma: float | None = None) -> xr.DataArray:
        """Blur each volume with a Gaussian that is round in the world, also on a sheared grid.

        A result is the weighted mean of the measured voxels around it. NaN, pixel padding and the
        space outside the array are left out, and NaN stays NaN. Labels are refused. The result
        has floats, is on the same grid, and is lazy if this array is.

        Parameters
        ----------
        fwhm, sigma : float
            The full width at half maximum or the standard deviation, in the array's unit.

        Examples
        --------
        >>> import xvox
        >>> xvox.phantom(32).vox.smooth(fwhm=12).dtype
        dtype('float32')
        """
        from xvox.ops.smooth import smooth

        return smooth(self._array, fwhm, sigma)

    def map_overlap(
        self,
        func: Callable[..., ArrayLike],
        depth: float,
        *,
        dtype: DTypeLike | None = None,
        check: bool = True,
    ) -> xr.DataArray:
        """Apply a filter to each volume in overlapping blocks, lazily if this array is lazy.

        Parameters
        ----------
        func : callable
            Takes a NumPy block with the axes k, j, i, and returns one of the same shape and of any
            dtype. If it has a parameter ``spacing``, that gets the voxel sizes along those axes.
            Blocks end at the array's faces, so ``func`` decides what lies beyond them.
        depth : float
            How far from a voxel ``func`` looks, in the array's unit.
        dtype : dtype, optional
            That of the result. By default it is found by calling ``func`` on a trial block.
        check : bool
            Refuse a function whose results on trial blocks depend on voxels beyond ``depth``.

        Examples
        --------
        >>> import xvox
        >>> from scipy.ndimage import median_filter
        >>> head = xvox.phantom(120)  # 2 mm voxels
        >>> head.vox.map_overlap(lambda block: median_filter(block, 3), depth=2).shape
        (120, 120, 120)
        """
        from xvox.ops.map_overlap import map_overlap

        return map_overlap(self._array, func, depth, dtype, check)
