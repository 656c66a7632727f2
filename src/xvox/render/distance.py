"""Distance maps: how many cells a ray may leap before it can meet anything visible."""

from collections.abc import Iterator, Sequence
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
    seeks_minimum: bool = False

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


def cell_maps(
    bricks: Sequence[Sequence[Encoding]], visibilities: Sequence[Visibility]
) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.int64] | None]]:
    """For each brick of channels: the cells of shaders/cursor.wgsl, and a box round the visible."""
    visible = np.zeros((len(bricks), CELLS, CELLS, CELLS), bool)
    peaks = np.zeros(visible.shape, np.float32)
    for channel, visibility in zip(zip(*bricks, strict=True), visibilities, strict=True):
        windowings = [brick.windowing(visibility.window) for brick in channel]
        gain, bias = np.array(windowings, np.float32).T[..., None, None, None]
        lows = np.stack([brick.cell_lows for brick in channel]) * gain + bias
        highs = np.stack([brick.cell_highs for brick in channel]) * gain + bias
        numbers = np.stack([brick.cell_numbers for brick in channel])
        visible |= visibility.any_between(lows, highs) & numbers
        peaks = np.maximum(peaks, 1 - lows if visibility.seeks_minimum else highs)
    ceilings = np.ceil(np.minimum(peaks, 1) * 255 + _ROUNDING / 16).clip(max=255).astype(np.uint8)
    cells = np.stack([chebyshev_distances(visible), ceilings], axis=-1)
    return zip(cells, _spans(visible), strict=True)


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


def _spans(visible: NDArray[np.bool_]) -> list[NDArray[np.int64] | None]:
    """The low and high corner, in voxels, of a box around each brick's visible cells."""
    along = np.stack([visible.any(axis=others) for others in ((2, 3), (1, 3), (1, 2))], axis=1)
    # One voxel more, since a ray's last sample may lie just outside the volume.
    lows, highs = (
        along.argmax(axis=2) * CELL - 1,
        (CELLS - along[..., ::-1].argmax(axis=2)) * CELL + 1,
    )
    spans = np.stack([lows, highs], axis=1)
    return [span if flags.any() else None for span, flags in zip(spans, along, strict=True)]
