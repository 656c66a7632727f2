"""Helpers for 4x4 affines, whose rows are ordered (z, y, x) and whose columns are (k, j, i)."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats: TypeAlias = NDArray[np.floating[Any]]

VOXEL_DIMS = ("k", "j", "i")
WORLD_AXES = ("z", "y", "x")

# Positions within this many voxels count as equal. It absorbs rounding, as in float32 headers.
SAME_PLACE = 1e-3
# An affine is singular if its columns, scaled to length 1, span less than this volume.
_MIN_VOLUME = 1e-9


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
    has_zero_column = not column_norms(affine).all()
    if has_zero_column or (np.abs(np.linalg.det(unit_columns(affine))) < _MIN_VOLUME).any():
        raise ValueError(f"{name} is singular: it puts different voxels in the same place.")
    affine[..., 3, :] = (0, 0, 0, 1)
    affine.flags.writeable = False
    return affine


def compose(linear: ArrayLike, translation: ArrayLike) -> Floats:
    affine = np.eye(4)
    affine[:3, :3] = linear
    affine[:3, 3] = translation
    return affine


def make_scaling(scale: ArrayLike, translation: ArrayLike) -> Floats:
    """Return the affine for ``point * scale + translation``."""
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
    """Reverse the order of both sets of axes: from (x, y, z) and (i, j, k) to xvox's, or back."""
    order = [2, 1, 0, 3]
    return np.asarray(affine, dtype=np.float64)[np.ix_(order, order)]
