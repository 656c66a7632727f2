"""Turn a brick's voxels into 16-bit texels, with a scale and an offset of its own."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.bricks.layout import BORDER, BRICK
from xvox.geometry.window import Window

CELL = 4  # voxels along the edge of a cell of the distance map
CELLS = BRICK // CELL

_STEPS = 2**16 - 1
# In window widths. Values farther out are clipped, so that one outlier cannot use up the 16 bits:
# the window keeps some 500 steps, and a surface moves by about a hundredth of a voxel at most.
_REACH = 64


@dataclass(frozen=True, eq=False)
class Encoding:
    """A texel, which runs from 0 to 1, stands for ``offset + texel * scale``."""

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

    def suits(self, window: Window) -> bool:
        if self.only_for is not None:
            return window == self.only_for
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
    lossless = norm16 and voxels.dtype.kind in "biu" and high - low <= _STEPS
    floor, ceiling = window.low - _REACH * window.width, window.high + _REACH * window.width
    if clipped := not lossless and (low < floor or high > ceiling):
        voxels = voxels.astype(float).clip(floor, ceiling)
        low, high = np.clip([low, high], floor, ceiling).tolist()
    low, high = (0.0, 0.0) if np.isnan(low) else (low, high)
    if lossless and max(-low, high) < 2**53:
        steps = _STEPS // int(high - low or 1)  # a whole number of them per value
        texels = (voxels.astype(np.uint16) - np.uint16(int(low) % 2**16)) * np.uint16(steps)
        scale = _STEPS / steps if high > low else 0.0
    else:
        scale, texels = high - low, _fractions(voxels, low, high, gaps, norm16)
    bits, numbers = texels.view(np.uint16), np.ones((CELLS,) * 3, bool)
    if gaps is not None:
        bits[...] = bits & 0xFFFE | gaps
        numbers = _per_cell((~gaps).astype(np.uint16), np.maximum) > 0
    # Half floats that are not negative sort as their bits do, and those compare much faster.
    full = np.float32(_STEPS if norm16 else 1)
    lows, highs = (
        _per_cell(bits, pick).view(texels.dtype).astype(np.float32) / full
        for pick in (np.minimum, np.maximum)
    )
    only_for = window if clipped else None
    return texels, Encoding(low, scale, lows, highs, numbers, gaps is not None, lossless, only_for)


def _fractions(
    voxels: NDArray[Any], low: float, high: float, gaps: NDArray[np.bool_] | None, norm16: bool
) -> NDArray[Any]:
    fractions: NDArray[Any] = np.subtract(voxels, low, dtype=np.float64)
    fractions *= 1 / (high - low) if high > low else 0
    if gaps is not None:
        from scipy.ndimage import uniform_filter

        # A NaN gets the mean of the numbers around it, so that filtering leaves no dark rim.
        fractions[gaps] = 0
        sums, shares = (uniform_filter(one, 3, np.float32)[gaps] for one in (fractions, ~gaps))
        fractions[gaps] = (sums / np.maximum(shares, 1 / 27)).clip(0, 1)
    return (fractions * _STEPS + 0.5).astype(np.uint16) if norm16 else fractions.astype(np.float16)


def _per_cell(values: NDArray[np.uint16], pick: np.ufunc) -> NDArray[np.uint16]:
    """Reduce over each cell and the ring of voxels that filtering reaches from inside it."""
    for _ in range(3):
        reduced = values[:BRICK:CELL].copy()
        for shift in range(1, CELL + 2 * BORDER):
            pick(reduced, values[shift : shift + BRICK : CELL][:CELLS], out=reduced)
        values = np.ascontiguousarray(np.moveaxis(reduced, 0, -1))
    return values
