"""Homogeneous 4x4 matrices, ordered (z, y, x) by (k, j, i)."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]

VOXEL_DIMS = ("k", "j", "i")
WORLD_AXES = ("z", "y", "x")

# In voxels: places this close are one. It absorbs float32 headers, and 3 * 0.1 not being 0.3.
SAME_PLACE = 1e-3

# The volume of the cell spanned by unit-length columns, so that the test has no unit.
_FLATTEST_CELL = 1e-9


def as_affine(matrix: ArrayLike, name: str) -> Floats:
    """Return a checked, read-only copy of a (4, 4) matrix or a (n, 4, 4) stack."""
    affine = np.array(matrix, dtype=np.float64)
    if affine.ndim not in (2, 3) or affine.shape[-2:] != (4, 4):
        raise ValueError(f"{name} must have shape (4, 4) or (pose, 4, 4), not {affine.shape}.")
    if not np.isfinite(affine).all():
        raise ValueError(f"{name} must be finite, but holds NaN or infinity.")
    if not np.allclose(affine[..., 3, :], (0, 0, 0, 1), rtol=0, atol=1e-9):
        raise ValueError(
            f"The last row of {name} must be 0 0 0 1, not {affine[..., 3, :].tolist()}. "
            "If the translation is there, transpose the matrix."
        )
    if (
        not column_norms(affine).all()
        or (np.abs(np.linalg.det(unit_columns(affine))) < _FLATTEST_CELL).any()
    ):
        raise ValueError(f"{name} is singular: it puts different voxels in the same place.")
    affine[..., 3, :] = (0, 0, 0, 1)
    affine.flags.writeable = False
    return affine


def compose(linear: ArrayLike, translation: ArrayLike) -> Floats:
    affine = np.eye(4)
    affine[:3, :3] = linear
    affine[:3, 3] = translation
    return affine


def scaling(scale: ArrayLike, translation: ArrayLike) -> Floats:
    """The matrix of ``point * scale + translation``."""
    return compose(np.diag(np.asarray(scale, dtype=np.float64)), translation)


def transform_points(affine: Floats, points: ArrayLike) -> Floats:
    """Map points of shape (..., 3)."""
    moved: Floats = np.asarray(points, dtype=np.float64) @ affine[:3, :3].T + affine[:3, 3]
    return moved


def column_norms(affine: Floats) -> Floats:
    norms: Floats = np.linalg.norm(affine[..., :3, :3], axis=-2)
    return norms


def unit_columns(affine: Floats) -> Floats:
    return affine[..., :3, :3] / column_norms(affine)[..., np.newaxis, :]


def reverse_axes(affine: ArrayLike) -> Floats:
    """Convert (x, y, z) by (i, j, k) to (z, y, x) by (k, j, i), or back."""
    order = [2, 1, 0, 3]
    return np.asarray(affine, dtype=np.float64)[np.ix_(order, order)]
