"""Distance maps: how many cells a ray may leap before it can meet anything visible."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xvox.geometry.window import Window
from xvox.render.encode import CELL, CELLS, Encoding

# In table entries: more than the GPU's rounding can move a sample outside its cell's range.
_ROUNDING = 0.25


@dataclass(frozen=True)
class Visibility:
    """Which values can change a pixel. ``entries`` has a flag for each of the transfer table."""

    window: Window
    entries: bytes

    @cached_property
    def _visible_below(self) -> NDArray[np.int64]:
        return np.concatenate([[0], np.cumsum(np.frombuffer(self.entries, bool))])

    def any_between(self, lows: ArrayLike, highs: ArrayLike) -> NDArray[np.bool_]:
        """For ranges of windowed values, whether a sample can land on a visible entry."""
        last = len(self.entries) - 1
        lowest, highest = (
            np.clip(np.multiply(ends, last) + 0.5 + margin, 0, last).astype(np.intp)
            for ends, margin in ((lows, -_ROUNDING), (highs, _ROUNDING))
        )
        visible: NDArray[np.bool_] = self._visible_below[highest + 1] > self._visible_below[lowest]
        return visible

    def shows(self, low: float, high: float) -> bool:
        ends = (np.array([low, high], dtype=np.float64) - self.window.low) / self.window.width
        return bool(self.any_between(ends[0], ends[1]))


def visible_cells(bricks: Sequence[Encoding], visibility: Visibility) -> NDArray[np.bool_]:
    """For each brick and cell, whether a sample there can be seen."""
    windowings = [brick.windowing(visibility.window) for brick in bricks]
    gain, bias = np.array(windowings).T[..., None, None, None]
    lows = np.stack([brick.cell_lows for brick in bricks]) * gain + bias
    highs = np.stack([brick.cell_highs for brick in bricks]) * gain + bias
    return visibility.any_between(lows, highs)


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
