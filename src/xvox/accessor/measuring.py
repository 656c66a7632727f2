"""The members of ``da.vox`` that read values off an array."""

from __future__ import annotations

import xarray as xr
from numpy.typing import ArrayLike


class MeasuringMethods:
    _array: xr.DataArray

    def measure(self, labels: xr.DataArray) -> xr.Dataset:
        """Return the size, place and values of each labelled region, with a row for each label.

        A region is the voxels of this array whose centres lie in it. Both arrays are read block
        by block, in one pass that runs at once, since the labels decide which rows there are.

        Parameters
        ----------
        labels : VoxelData array
            Whole numbers or a mask, on any grid and in any unit and frame. 0 and NaN are the
            background. If it has time or channels, its volumes are paired with this array's.

        Returns
        -------
        xarray.Dataset
            Along ``label``, it has ``name``, ``count``, ``volume``, ``centroid`` and ``bounds``,
            in this array's world. ``mean``, ``std``, ``min`` and ``max`` keep time and channels.
            They leave out NaN and padding, which ``nan_count`` counts.

        Examples
        --------
        >>> import xvox
        >>> da = xvox.create_voxeldata([[[1.0, 3.0, 8.0]]], dims="kji", spacing=(2, 2, 2))
        >>> table = da.vox.measure(da < 5)
        >>> table["mean"].values.tolist(), table["volume"].values.tolist()
        ([2.0], [16.0])
        """
        from xvox.ops.measure import measure

        return measure(self._array, labels)

    def sample(self, positions: ArrayLike, interpolation: str = "auto") -> xr.DataArray:
        """Return the values at points of the world, along a new last dimension ``point``.

        The result is lazy if this array is, and reads only the chunks that the points touch.
        Labels and masks keep their dtype, and are 0 outside the array. Other values become floats,
        and are NaN there. The coordinate ``inside`` tells which points are in the array.

        Parameters
        ----------
        positions : (n, 3) array
            Points as (z, y, x), in this array's unit and frame. A data frame's columns z, y and x
            are taken by name, and the centroids of `measure` are converted from their own world.
        interpolation : {"auto", "nearest", "linear"}
            ``"auto"`` chooses as `resample_like` does. Labels are never interpolated.

        Examples
        --------
        >>> import xvox
        >>> da = xvox.create_voxeldata([[[0.5, 1.5]]], dims="kji", spacing=(2, 2, 2))
        >>> da.vox.sample([(0, 0, 1), (0, 0, 9)]).values.tolist()
        [1.0, nan]
        """
        from xvox.ops.sample import sample

        return sample(self._array, positions, interpolation)

    def project(self, axis: str, method: str = "max") -> xr.DataArray:
        """Project along an axis of the world, into one voxel that is as thick as this array.

        The result keeps time and channels, and is lazy if this array is. NaN and padding are
        left out. A ray that meets no value gives NaN, or 0 for labels.

        Parameters
        ----------
        axis : {"z", "y", "x"}
            The direction of the rays, however the voxels are stored or tilted.
        method : {"max", "min", "mean", "sum"}
            Labels take only ``"max"``.

        Examples
        --------
        >>> import xvox
        >>> xvox.phantom(8).vox.project("y", "max").shape
        (8, 1, 8)
        """
        from xvox.ops.project import project

        return project(self._array, axis, method)
