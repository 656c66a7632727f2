"""Convert volumes and transforms to and from the conventions of SimpleITK."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.errors import require_extra
from xvox.geometry.affines import Floats, compose, make_scaling, reverse_axes, unit_columns
from xvox.geometry.grid import Grid


def import_simpleitk(user: str) -> Any:
    with require_extra("registration", user):
        import SimpleITK
    return SimpleITK


def set_geometry(image: Any, index_to_world: Floats, start: float = 0.0, step: float = 1.0) -> Any:
    """Set an image's geometry. ``start`` and ``step`` describe its fourth axis, if it has one."""
    affine = reverse_axes(index_to_world)
    count = image.GetDimension()
    image.SetSpacing([*np.linalg.norm(affine[:3, :3], axis=0).tolist(), step][:count])
    image.SetDirection(compose(unit_columns(affine), 0)[:count, :count].ravel().tolist())
    image.SetOrigin([*affine[:3, 3].tolist(), start][:count])
    return image


@dataclass(frozen=True)
class ItkWorld:
    """The optimiser's world: centred on the fixed image, with about its radius as the unit.

    A shift of 1 and a turn of 1 radian then move the subject equally far, as optimisers assume.
    """

    sitk: Any
    grid: Grid

    @property
    def _radius(self) -> float:
        return float(np.linalg.norm(self.grid.spacing * self.grid.shape)) / 4

    @property
    def voxel_size(self) -> float:
        return float(self.grid.spacing.prod() ** (1 / 3)) / self._radius

    @property
    def _to_itk(self) -> Floats:
        return make_scaling([1 / self._radius] * 3, -self.grid.corners.mean(axis=0) / self._radius)

    def from_itk(self, matrix: Floats) -> Floats:
        return np.linalg.solve(self._to_itk, reverse_axes(matrix) @ self._to_itk)

    def to_itk(self, matrix: Floats) -> Floats:
        return reverse_axes(self._to_itk @ matrix @ np.linalg.inv(self._to_itk))

    def make_image(self, values: NDArray[Any], index_to_world: Floats) -> Any:
        values = values.view(np.uint8) if values.dtype == bool else values
        return set_geometry(self.sitk.GetImageFromArray(values), self._to_itk @ index_to_world)


@contextlib.contextmanager
def silence_warnings(sitk: Any) -> Iterator[None]:
    """Stop ITK from printing warnings. The diagnostics report the same problems."""
    before = sitk.ProcessObject.GetGlobalWarningDisplay()
    sitk.ProcessObject.SetGlobalWarningDisplay(False)
    try:
        yield
    finally:
        sitk.ProcessObject.SetGlobalWarningDisplay(before)


def to_matrix(transform: Any) -> Floats:
    origin, *ends = np.array(list(map(transform.TransformPoint, np.eye(4, 3, -1).tolist())))
    return compose(np.transpose(ends - origin), origin)
