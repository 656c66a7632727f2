"""The members of ``da.vox`` that put an array on another grid."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import xarray as xr
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from xvox.ops.transforms import Transform


class ResamplingMethods:
    _array: xr.DataArray

    def resample_like(
        self,
        other: xr.DataArray,
        transform: ArrayLike | Transform | Sequence[ArrayLike | Transform] | None = None,
        interpolation: str = "auto",
        *,
        fill_value: float | complex | None = None,
        smooth: bool = True,
    ) -> xr.DataArray:
        """Sample this array at the voxels of ``other``, converting units and anatomical frames.

        The result has the labels, affine and spaces of ``other``, and this array's dtype and
        further dimensions. It is lazy if either array is, or a displacement field.

        Parameters
        ----------
        transform : transform, (4, 4) array, displacement field, or a list of them, optional
            Maps a point of ``other`` to the point of this array that is sampled there. The point
            passes through a list in order, and the array is interpolated once. **A bare matrix
            is (z, y, x)**, in the unit and frame of ``other``. Other tools' matrices are
            (x, y, z), so read their files with `xvox.read_transform`.
        interpolation : {"auto", "nearest", "linear", "bspline"}
            ``"auto"`` is nearest for labels and linear for intensities. If the array is marked
            as neither, it is nearest for integers and floats that look like labels.
        fill_value : number, optional
            For points outside this array. By default NaN for floats, 0 for labels, and for other
            integers their minimum.
        smooth : bool
            Blur before shrinking, to avoid aliasing. Nearest interpolation never blurs.
        """
        from xvox.ops.resample import resample_like

        return resample_like(self._array, other, transform, interpolation, fill_value, smooth)

    def resample(
        self,
        spacing: float | Sequence[float | None] | Mapping[str, float | None] | None = None,
        interpolation: str = "auto",
        *,
        upright: bool = False,
        fill_value: float | complex | None = None,
        smooth: bool = True,
    ) -> xr.DataArray:
        """Resample onto a regular grid with the same outer edges and directions, or an upright one.

        ``spacing`` is one number, or one for each of k, j, i. Sizes are rounded, and the spacing
        is then fitted to the edges. With None, an axis keeps its spacing, or takes its finest
        spacing if it is uneven. The other arguments are those of `resample_like`.

        With ``upright=True``, k, j and i run along the world's z, y and x, which deskews a stage
        scan or a tilted gantry. ``spacing`` is then for z, y, x, and is kept exactly. Its default
        loses no detail. Voxels outside this array get ``fill_value``.

        Examples
        --------
        >>> import xvox
        >>> xvox.phantom(8).vox.resample(spacing=(60, 10, None)).shape
        (4, 24, 8)
        """
        from xvox.ops.resample import resample

        return resample(self._array, spacing, interpolation, smooth, upright, fill_value)
