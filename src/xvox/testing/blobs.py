"""Paint separate ellipsoids of different sizes, in an arrangement that has no symmetry."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MIN_CELL = 8  # voxels along each axis, which leaves the smallest blob a radius of about 2
_MARGIN = 1.0  # voxels between a blob and the wall of its cell


def paint_blobs(shape: Sequence[int], count: int, seed: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the number of each voxel's blob, and a height that falls from 1 to 0 at its edge.

    The volume is divided into equal cells, and each blob has one to itself, so none touch.
    """
    per_axis = next(n for n in itertools.count(2) if n**3 >= count)
    if count < 1 or len(shape) != 3 or min(shape) < per_axis * _MIN_CELL:
        raise ValueError(
            f"{count} objects do not fit the shape {tuple(shape)}. Ask for at least one object, "
            f"and for at least {per_axis * _MIN_CELL} voxels along each of k, j and i."
        )
    rng = np.random.default_rng(seed)
    cell = np.array(shape) // per_axis
    room = cell / 2 - _MARGIN
    labels, heights = np.zeros(shape, np.int64), np.zeros(shape)
    corners = rng.permutation(list(np.ndindex((per_axis,) * 3)))[:count] * cell
    for number, (corner, size) in enumerate(zip(corners, np.linspace(1, 0.75, count), strict=True)):
        radii = room * size * rng.permutation([0.98, 0.9, 0.8])
        centre = (cell - 1) / 2 + rng.uniform(-1, 1, 3) * (room - radii)
        offsets = (np.moveaxis(np.indices(cell), 0, -1) - centre) / radii
        height = np.clip(1 - (offsets**2).sum(axis=-1), 0, None)
        box = tuple(map(slice, corner, corner + cell))
        labels[box], heights[box] = (number + 1) * (height > 0), height / height.max()
    return labels, heights
