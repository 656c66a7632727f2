"""Convert volumes and transforms to and from the conventions of SimpleITK."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.errors import require_extra
from xvox.geometry.affines import Floats, compose, reverse_axes, unit_columns
from xvox.geometry.grid import Grid
from xvox.ops.register_planes import find_plane_axes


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
    If the fixed image is a plane, it lies at z = 0, and with ``ndim=2`` that axis is left out.
    """

    sitk: Any
    grid: Grid
    ndim: int = 3

    @property
    def _radius(self) -> float:
        return float(np.linalg.norm(self.grid.spacing * self.grid.shape)) / 4

    @property
    def voxel_size(self) -> float:
        spacing = self.grid.spacing[np.array(self.grid.shape) > 1]
        return float(spacing.prod() ** (1 / len(spacing))) / self._radius

    @property
    def _to_itk(self) -> Floats:
        shape, matrix = self.grid.shape, self.grid.index_to_world
        linear = (find_plane_axes(shape, matrix) if 1 in shape else np.eye(3)) / self._radius
        return compose(linear, -linear @ self.grid.corners.mean(axis=0))

    def from_itk(self, matrix: Floats) -> Floats:
        return np.linalg.solve(self._to_itk, reverse_axes(matrix) @ self._to_itk)

    def to_itk(self, matrix: Floats) -> Floats:
        return reverse_axes(self._to_itk @ matrix @ np.linalg.inv(self._to_itk))

    def make_image(self, values: NDArray[Any], index_to_world: Floats) -> Any:
        values = values.view(np.uint8) if values.dtype == bool else values
        if self.ndim == 2:
            order = np.argsort(np.array(values.shape) > 1, kind="stable")
            values, index_to_world = values.transpose(order)[0], index_to_world[:, [*order, 3]]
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
    """Return the matrix for ITK's (x, y, z). A 2-D transform leaves z alone."""
    points, count = np.eye(4, 3, -1), transform.GetDimension()
    points[:, :count] = list(map(transform.TransformPoint, points[:, :count].tolist()))
    origin, *ends = points
    return compose(np.transpose(ends - origin), origin)
