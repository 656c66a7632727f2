"""Distance maps: how many cells a ray may leap before it can meet anything visible."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.window import Window
from xvox.render.encode import CELL, CELLS, Encoding

# In table entries: more than the GPU's rounding can move a sample outside its cell's range.
_ROUNDING = 0.25


def visible_cells(
    bricks: Sequence[Encoding], window: Window, visible_entries: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """For each brick and cell, whether a sample there can land on a visible table entry."""
    gain, bias = np.array([brick.windowing(window) for brick in bricks]).T[..., None, None, None]
    last = len(visible_entries) - 1

    def entry(texels: list[NDArray[np.float32]], margin: float) -> NDArray[np.intp]:
        position: NDArray[np.float64] = (np.stack(texels) * gain + bias) * last + 0.5 + margin
        return position.clip(0, last).astype(np.intp)

    lowest = entry([brick.cell_lows for brick in bricks], -_ROUNDING)
    highest = entry([brick.cell_highs for brick in bricks], _ROUNDING)
    visible_below = np.concatenate([[0], np.cumsum(visible_entries)])
    visible: NDArray[np.bool_] = visible_below[highest + 1] > visible_below[lowest]
    return visible


def chebyshev_distances(visible: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Cells to the nearest visible one of the same brick; ``CELLS`` if there is none."""
    # Bricks go last, so that every step below runs over long contiguous rows.
    empty = np.ascontiguousarray(np.moveaxis(~visible, 0, -1))
    distances = np.zeros(empty.shape, np.uint8)
    for _ in range(CELLS):
        distances += empty
        for axis in range(3):
            along = np.moveaxis(empty, axis, 0)
            before = along.copy(order="K")
            along[1:] &= before[:-1]
            along[:-1] &= before[1:]
    return np.ascontiguousarray(np.moveaxis(distances, -1, 0))


def visible_span(distances: NDArray[np.uint8]) -> NDArray[np.int64] | None:
    """The low and high corner, in voxels, of a box around a brick's visible cells."""
    cells = np.argwhere(distances == 0)
    if not len(cells):
        return None
    # One voxel more, since a ray's last sample may lie just outside the volume.
    return np.array([cells.min(axis=0) * CELL - 1, (cells.max(axis=0) + 1) * CELL + 1])
