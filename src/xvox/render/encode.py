"""Turn a brick's voxels into 16-bit texels, with a scale and an offset of its own.
Distance maps: how many cells a ray may leap before it can meet anything visible.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xvox.geometry.window import Window
from xvox.multiscale.chunks import BORDER, BRICK

CELL = 4  # voxels along the edge of a cell of the distance map
CELLS = BRICK // CELL

_STEPS = 2**16 - 1
_HALF_STEPS = 2**11  # the whole numbers that a half float holds
# In window widths. Values farther out are clipped, so that one outlier cannot use up the 16 bits:
# the window keeps some 500 steps, and a surface moves by about a hundredth of a voxel at most.
_REACH = 64

# In table entries: more than the GPU's rounding can move a sample outside its cell's range.
_ROUNDING = 0.25


@dataclass(frozen=True, eq=False)
class Encoding:
    """A texel stands for ``offset + texel * scale``."""

    offset: float
    scale: float
    # The least and the greatest texel that a sample in each cell can blend.
    cell_lows: NDArray[np.float32]
    cell_highs: NDArray[np.float32]
    # Whether the cell has anything but NaN.
    cell_numbers: NDArray[np.bool_]
    has_nan: bool
    lossless: bool
    only_for: Window | None
    # The values' range, if they are half floats, which are finest around the offset.
    floating: tuple[float, float] | None

    def suits(self, window: Window) -> bool:
        if self.only_for is not None:
            return window == self.only_for
        if self.floating is not None:
            return self.offset == _pivot(window, *self.floating)
        return self.lossless or self.scale <= (2 * _REACH + 1) * window.width

    def windowing(self, window: Window) -> tuple[float, float]:
        """The gain and bias that take a texel to its place in the window."""
        return self.scale / window.width, (self.offset - window.low) / window.width


def encode(voxels: NDArray[Any], window: Window, norm16: bool) -> tuple[NDArray[Any], Encoding]:
    """The texels are normalised integers if ``norm16``, else half floats."""
    low, high = float(voxels.min()), float(voxels.max())
    gaps = np.isnan(voxels) if np.isnan(low) else None
    if gaps is not None:
        low, high = (float(pick.reduce(voxels, None)) for pick in (np.fmin, np.fmax))
    lossless = voxels.dtype.kind in "biu" and high - low <= (_STEPS if norm16 else _HALF_STEPS)
    floor, ceiling = window.low - _REACH * window.width, window.high + _REACH * window.width
    if clipped := not lossless and (low < floor or high > ceiling):
        voxels = voxels.astype(float).clip(floor, ceiling)
        low, high = np.clip([low, high], floor, ceiling).tolist()
    low, high = (0.0, 0.0) if np.isnan(low) else (low, high)
    floating = None if norm16 or lossless else (low, high)
    offset = low if floating is None else _pivot(window, low, high)
    if not norm16:
        scale = 1.0 if lossless else (high - low) / _HALF_STEPS
        texels: NDArray[Any] = _scaled(voxels, offset, scale, gaps).astype(np.float16)
    elif lossless and max(-low, high) < 2**53:
        steps = _STEPS // int(high - low or 1)  # a whole number of them per value
        texels = (voxels.astype(np.uint16) - np.uint16(int(low) % 2**16)) * np.uint16(steps)
        scale = _STEPS / steps if high > low else 0.0
    else:
        scale = high - low
        texels = (_scaled(voxels, low, scale, gaps) * _STEPS + 0.5).astype(np.uint16)
    numbers = np.ones((CELLS,) * 3, bool)
    if gaps is not None:
        bits = texels.view(np.uint16)
        bits[...] = bits & 0xFFFE | gaps
        numbers = _per_cell(~gaps, np.maximum)
    comparable, full = (texels, _STEPS) if norm16 else (texels.astype(np.float32), 1)
    lows, highs = (
        _per_cell(comparable, pick) / np.float32(full) for pick in (np.minimum, np.maximum)
    )
    only_for, has_nan = window if clipped else None, gaps is not None
    return texels, Encoding(
        offset, scale, lows, highs, numbers, has_nan, lossless, only_for, floating
    )


def _pivot(window: Window, low: float, high: float) -> float:
    """A value of the brick near the window's center, which a small move of the window keeps."""
    grain = 2.0 ** math.floor(math.log2(window.width))
    return min(max(round(window.center / grain) * grain, low), high)


def _scaled(
    voxels: NDArray[Any], offset: float, scale: float, gaps: NDArray[np.bool_] | None
) -> NDArray[np.float64]:
    scaled: NDArray[np.float64] = np.subtract(voxels, offset, dtype=np.float64)
    scaled *= 1 / scale if scale else 0
    if gaps is not None:
        from scipy.ndimage import uniform_filter

        # A NaN gets the mean of the numbers around it, so that filtering leaves no dark rim.
        scaled[gaps] = 0
        sums, shares = (uniform_filter(one, 3, np.float32)[gaps] for one in (scaled, ~gaps))
        scaled[gaps] = (sums / np.maximum(shares, 1 / 27)).clip(scaled.min(), scaled.max())
    return scaled


def _per_cell(values: NDArray[Any], pick: np.ufunc) -> NDArray[Any]:
    """Reduce over each cell and the ring of voxels that filtering reaches from inside it."""
    for _ in range(3):
        reduced = values[:BRICK:CELL].copy()
        for shift in range(1, CELL + 2 * BORDER):
            pick(reduced, values[shift : shift + BRICK : CELL][:CELLS], out=reduced)
        values = np.ascontiguousarray(np.moveaxis(reduced, 0, -1))
    return values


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


def compute_cell_maps(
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
    cells = np.stack([compute_distance_maps(visible), ceilings], axis=-1)
    return zip(cells, _spans(visible), strict=True)


def compute_distance_maps(visible: NDArray[np.bool_]) -> NDArray[np.uint8]:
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
