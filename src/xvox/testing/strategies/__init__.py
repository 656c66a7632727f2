"""Hypothesis strategies for VoxelData arrays and their parts.

Each argument takes a value, which fixes that part, or a strategy, which replaces ours.
"""

try:
    import hypothesis  # noqa: F401
except ImportError as error:
    raise ImportError(
        "This part of xvox.testing needs the extra xvox[testing]. Run: pip install hypothesis"
    ) from error

from xvox.testing.strategies.anatomy import invalid_rfc4_axes, orientations, rfc4_axes
from xvox.testing.strategies.arrays import voxel_arrays
from xvox.testing.strategies.matrices import affines
from xvox.testing.strategies.storages import restorages

__all__ = [
    "affines",
    "invalid_rfc4_axes",
    "orientations",
    "restorages",
    "rfc4_axes",
    "voxel_arrays",
]
