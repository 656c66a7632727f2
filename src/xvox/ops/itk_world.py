"""Volumes and transforms as SimpleITK's registration wants them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from xvox.geometry.affines import Floats, as_affine, compose, reverse_axes, scaling, unit_columns
from xvox.geometry.grid import Grid
from xvox.model.frame import WorldFrame, frame_to_frame
from xvox.model.placement import grid_of, index_of

_SHORTEST_AXIS = 4  # what ITK's smoothing needs


def simpleitk(user: str) -> Any:
    try:
        import SimpleITK
    except ImportError as error:
        raise ImportError(
            f"{user} needs the extra xvox[registration]. Run: pip install SimpleITK"
        ) from error
    return SimpleITK


def place(image: Any, index_to_world: Floats, start: float = 0.0, step: float = 1.0) -> Any:
    """``start`` and ``step`` are those of a fourth axis, if the image has one."""
    affine, count = reverse_axes(index_to_world), image.GetDimension()
    image.SetSpacing([*np.linalg.norm(affine[:3, :3], axis=0).tolist(), step][:count])
    image.SetDirection(compose(unit_columns(affine), 0)[:count, :count].ravel().tolist())
    image.SetOrigin([*affine[:3, 3].tolist(), start][:count])
    return image


@dataclass(frozen=True)
class ItkWorld:
    """Centred on the fixed image, with about its radius as the unit.

    A shift of 1 and a turn of 1 radian then move the subject alike, as optimisers assume.
    """

    sitk: Any
    frame: WorldFrame
    grid: Grid

    @property
    def _radius(self) -> float:
        return float(np.linalg.norm(self.grid.spacing * self.grid.shape)) / 4

    @property
    def voxel(self) -> float:
        return float(self.grid.spacing.prod() ** (1 / 3)) / self._radius

    @property
    def _to_itk(self) -> Floats:
        return scaling([1 / self._radius] * 3, -self.grid.corners.mean(axis=0) / self._radius)

    def from_itk(self, matrix: Floats) -> Floats:
        return np.linalg.solve(self._to_itk, reverse_axes(matrix) @ self._to_itk)

    def _placed(self, array: xr.DataArray, values: Any) -> Any:
        conversion = frame_to_frame(index_of(array).frame, self.frame)
        affine = self._to_itk @ conversion @ grid_of(array).index_to_world
        return place(self.sitk.GetImageFromArray(values), affine)

    def image(self, array: xr.DataArray, role: str) -> Any:
        grid_of(array)
        if min(array.shape) < _SHORTEST_AXIS:
            raise ValueError(
                f"{role} has shape {array.shape}, but registration needs {_SHORTEST_AXIS} voxels "
                "along every axis. Single planes cannot be registered."
            )
        values = array.values
        if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
            raise ValueError(f"{role} must be real and finite. Use fillna, or abs, and a mask.")
        low, high = float(values.min()), float(values.max())
        if low == high:
            raise ValueError(f"{role} is {low:g} everywhere, so there is nothing to register.")
        return self._placed(array, ((values - np.float64(low)) / (high - low)).astype(np.float32))

    def mask(self, array: xr.DataArray) -> Any:
        return self._placed(array, (array.values != 0).astype(np.uint8))

    def first_guess(self, initialization: Any, fixed: Any, moving: Any) -> Floats:
        if initialization is None:
            return np.eye(4)
        if not isinstance(initialization, str):
            matrix = as_affine(initialization, "initialization")
            return reverse_axes(self._to_itk @ matrix @ np.linalg.inv(self._to_itk))
        kinds = self.sitk.CenteredTransformInitializerFilter
        kind = kinds.GEOMETRY if initialization == "center_geometry" else kinds.MOMENTS
        shift = self.sitk.Euler3DTransform()
        return matrix_of(self.sitk.CenteredTransformInitializer(fixed, moving, shift, kind))


def matrix_of(transform: Any) -> Floats:
    origin, *ends = np.array([transform.TransformPoint(one) for one in np.eye(4, 3, -1).tolist()])
    return compose(np.transpose(ends - origin), origin)
