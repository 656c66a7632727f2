"""Convert a brick's voxels to what the atlas stores: 16-bit texels and a cell map.

For each cell of 4³ voxels, the map has the distance to the nearest visible cell, and an upper
bound of the windowed values. Rays use both to skip empty space (shaders/cursor.wgsl).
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

CELL = 4  # voxels along the edge of a cell
CELLS = BRICK // CELL  # cells along the edge of a brick
NO_MIRROR = -1e9  # as `Visibility.mirror`, this makes the highest value the strongest
_STEPS = 2**16 - 1
_HALF_STEPS = 2**11  # a half float represents every integer up to this
# Values more than this many widths outside the window are clipped, or one outlier could use up the
# 16 bits. The window keeps some 500 steps, and a surface moves by about 0.01 voxels at most.
CLIP_MARGIN = 64
# The GPU's rounding moves a sample out of its cell's range by less than this many table entries.
_ROUNDING = 0.25
_ALL_CELLS = np.broadcast_to(True, (CELLS,) * 3)


@dataclass(frozen=True, eq=False)
class Encoding:
    """Describes the texels of one brick. A texel stands for ``offset + texel * scale``."""

    offset: float
    scale: float
    # The least and the greatest texel that a sample in each cell can blend.
    cell_lows: NDArray[np.uint16] | NDArray[np.float32]
    cell_highs: NDArray[np.uint16] | NDArray[np.float32]
    cell_numbers: NDArray[np.bool_]  # true where the cell has a value other than NaN
    has_nan: bool
    lossless: bool
    only_for: Window | None  # the window for which the values were clipped, if they were
    # The range of the values, if they were rounded to half floats, which are finest at the offset.
    floating: tuple[float, float] | None

    def suits(self, window: Window) -> bool:
        """Return whether the texels are precise enough to be shown in this window."""
        if self.only_for is not None:
            return window == self.only_for
        if self.floating is not None:
            return self.offset == _choose_offset(window, *self.floating)
        return self.lossless or self.scale <= (2 * CLIP_MARGIN + 1) * window.width

    @property
    def rounding(self) -> float:
        """In texels, at least what `bound_rounding` in shaders/brick.wgsl gives for any of them."""
        if self.lossless:
            return 0.0
        return 2 / _STEPS if self.floating is None else 4.0

    def to_gain_and_bias(self, window: Window) -> tuple[float, float]:
        """Return the pair for which ``texel * gain + bias`` is the windowed value."""
        return self.scale / window.width, (self.offset - window.low) / window.width


def encode(voxels: NDArray[Any], window: Window, norm16: bool) -> tuple[NDArray[Any], Encoding]:
    """Return a brick's texels and encoding. Texels are uint16 if ``norm16``, else float16."""
    low, high = float(voxels.min()), float(voxels.max())
    nans = np.isnan(voxels) if np.isnan(low) else None
    if nans is not None:
        low, high = (float(ufunc.reduce(voxels, None)) for ufunc in (np.fmin, np.fmax))
    lossless = voxels.dtype.kind in "biu" and high - low <= (_STEPS if norm16 else _HALF_STEPS)
    margin = CLIP_MARGIN * window.width
    floor, ceiling = window.low - margin, window.high + margin
    if clipped := not lossless and (low < floor or high > ceiling):
        voxels = voxels.astype(float).clip(floor, ceiling)
        low, high = np.clip([low, high], floor, ceiling).tolist()
    low, high = (0.0, 0.0) if np.isnan(low) else (low, high)
    floating = None if norm16 or lossless else (low, high)
    offset = low if floating is None else _choose_offset(window, low, high)
    if not norm16:
        scale = 1.0 if lossless else (high - low) / _HALF_STEPS
        texels: NDArray[Any] = _rescale(voxels, offset, scale, nans).astype(np.float16)
    elif lossless and max(-low, high) < 2**53:
        steps = _STEPS // int(high - low or 1)  # each value spans a whole number of steps
        texels = np.subtract(voxels, np.uint16(int(low) % 2**16), dtype="u2", casting="unsafe")
        texels *= np.uint16(steps)
        scale = _STEPS / steps if high > low else 0.0
    else:
        scale = high - low
        texels = (_rescale(voxels, low, scale, nans) * _STEPS + 0.5).astype(np.uint16)
    numbers = _ALL_CELLS
    if nans is not None:
        bits = texels.view(np.uint16)
        bits[...] = (bits & 0xFFFE) | nans  # the lowest bit marks NaN
        numbers = _reduce_cells(~nans, np.maximum)
    comparable = texels if norm16 else texels.astype(np.float32)
    lows, highs = _reduce_cells(comparable, np.minimum), _reduce_cells(comparable, np.maximum)
    only_for = window if clipped else None
    has_nan = nans is not None
    encoding = Encoding(offset, scale, lows, highs, numbers, has_nan, lossless, only_for, floating)
    return texels, encoding


def _choose_offset(window: Window, low: float, high: float) -> float:
    """Return a value near the window's center, rounded so that small changes do not move it."""
    grain = 2.0 ** math.floor(math.log2(window.width))
    return min(max(round(window.center / grain) * grain, low), high)


def _rescale(
    voxels: NDArray[Any], offset: float, scale: float, nans: NDArray[np.bool_] | None
) -> NDArray[np.float64]:
    scaled: NDArray[np.float64] = np.subtract(voxels, offset, dtype=np.float64)
    scaled *= 1 / scale if scale else 0
    if nans is not None:
        from scipy.ndimage import uniform_filter

        # A NaN gets the mean of the numbers around it, so that filtering leaves no dark rim.
        scaled[nans] = 0
        sums, shares = (uniform_filter(part, 3, np.float32)[nans] for part in (scaled, ~nans))
        scaled[nans] = (sums / np.maximum(shares, 1 / 27)).clip(scaled.min(), scaled.max())
    return scaled


def _reduce_cells(values: NDArray[Any], ufunc: np.ufunc) -> NDArray[Any]:
    """Reduce over each cell and the voxels around it that interpolation can reach."""

    def reduce(values: NDArray[Any], axis: int) -> NDArray[Any]:
        shape, strides = list(values.shape), list(values.strides)
        shape[axis : axis + 1] = CELLS, CELL + 2 * BORDER
        strides.insert(axis, CELL * strides[axis])
        windows = np.ndarray(shape, values.dtype, values, strides=strides)
        return np.asarray(ufunc.reduce(windows, axis + 1))

    # NumPy is slow at reducing short runs of the last axis, so that axis is moved to the front.
    rows = reduce(reduce(np.ascontiguousarray(values), 0), 1)
    return reduce(rows.transpose(2, 0, 1).copy(), 0).transpose(1, 2, 0).copy()


@dataclass(frozen=True)
class Visibility:
    """The values that can change a pixel. ``entries`` has a flag for each transfer table entry."""

    window: Window
    entries: bytes
    seeks_minimum: bool = False
    hidden: tuple[float, float] = (0, 0)  # `Channel` describes these two
    mirror: float = NO_MIRROR

    @cached_property
    def _visible_below(self) -> NDArray[np.int64]:
        return np.concatenate([[0], np.cumsum(np.frombuffer(self.entries, bool))])

    def any_between(
        self, lows: ArrayLike, highs: ArrayLike, slack: ArrayLike = 0
    ) -> NDArray[np.bool_]:
        """Return whether each range of windowed values includes a visible entry.

        A value that misses the threshold by no more than ``slack`` passes it.
        """
        last = len(self.entries) - 1
        lowest, highest = (
            np.clip(np.multiply(ends, last) + 0.5 + margin, 0, last).astype(np.intp)
            for ends, margin in ((lows, -_ROUNDING), (highs, _ROUNDING))
        )
        visible: NDArray[np.bool_] = self._visible_below[highest + 1] > self._visible_below[lowest]
        low, high = self.hidden
        if low < high:
            margin = np.add(slack, _ROUNDING / last)
            visible &= np.less_equal(lows, low + margin) | np.greater_equal(highs, high - margin)
        return visible

    def shows(self, low: float, high: float) -> bool:
        ends = (np.array([low, high], dtype=np.float64) - self.window.low) / self.window.width
        return bool(self.any_between(ends[0], ends[1]))


def compute_cell_maps(
    bricks: Sequence[Sequence[Encoding]], visibilities: Sequence[Visibility]
) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.int64] | None]]:
    """Yield each brick's cell map and visible box. A brick has an encoding for each channel."""
    visible = np.zeros((len(bricks), CELLS, CELLS, CELLS), bool)
    peaks = np.zeros(visible.shape, np.float32)
    for channel, visibility in zip(zip(*bricks, strict=True), visibilities, strict=True):
        gains_and_biases = [brick.to_gain_and_bias(visibility.window) for brick in channel]
        gain, bias = np.array(gains_and_biases, np.float32).T[..., None, None, None]
        lows = _stack_texels([brick.cell_lows for brick in channel]) * gain + bias
        highs = _stack_texels([brick.cell_highs for brick in channel]) * gain + bias
        numbers = np.stack([brick.cell_numbers for brick in channel])
        slack = np.reshape([brick.rounding for brick in channel], gain.shape) * gain
        visible |= visibility.any_between(lows, highs, slack) & numbers
        peaks = np.maximum(peaks, 1 - lows if visibility.seeks_minimum else highs)
        if visibility.mirror != NO_MIRROR:
            peaks = np.maximum(peaks, visibility.mirror - lows)
    ceilings = np.ceil(np.minimum(peaks, 1) * 255 + _ROUNDING / 16).clip(max=255).astype(np.uint8)
    cells = np.stack([compute_distance_maps(visible), ceilings], axis=-1)
    return zip(cells, _find_visible_boxes(visible), strict=True)


def _stack_texels(texels: list[NDArray[Any]]) -> NDArray[np.float32]:
    """Return the numbers that a shader reads from these texels."""
    stacked = np.stack(texels)
    return stacked / np.float32(_STEPS) if stacked.dtype == np.uint16 else stacked


def compute_distance_maps(visible: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Return each cell's distance to a visible cell of its brick, or ``CELLS`` if it has none."""
    # Move the axis of bricks to the end, so that the steps below run over long contiguous rows.
    shows = visible.any(axis=(1, 2, 3))
    empty = np.ascontiguousarray(np.moveaxis(~visible[shows], 0, -1))
    distances = np.zeros(empty.shape, np.uint8)
    while empty.any():
        distances += empty
        for axis in range(3):
            along = np.moveaxis(empty, axis, 0)
            before = along.copy(order="K")
            along[1:] &= before[:-1]
            along[:-1] &= before[1:]
    maps = np.full(visible.shape, CELLS, np.uint8)
    maps[shows] = np.moveaxis(distances, -1, 0)
    return maps


def _find_visible_boxes(visible: NDArray[np.bool_]) -> list[NDArray[np.int64] | None]:
    """Return the corners, in voxels, of a box around each brick's visible cells, or None."""
    along = np.stack([visible.any(axis=others) for others in ((2, 3), (1, 3), (1, 2))], axis=1)
    # The box is one voxel larger, because a ray's last sample may lie just outside the volume.
    lows = along.argmax(axis=2) * CELL - 1
    highs = (CELLS - along[..., ::-1].argmax(axis=2)) * CELL + 1
    spans = np.stack([lows, highs], axis=1)
    return [span if flags.any() else None for span, flags in zip(spans, along, strict=True)]
