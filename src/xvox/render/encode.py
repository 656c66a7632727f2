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
    lossless = norm16 and voxels.dtype.kind in "biu" and high - low <= _STEPS
    floor, ceiling = window.low - _REACH * window.width, window.high + _REACH * window.width
    in_reach = floor <= low and high <= ceiling  # false for NaN too
    altered = not (lossless or in_reach)
    if altered:
        voxels = np.where(np.isnan(voxels), window.low, voxels.astype(float).clip(floor, ceiling))
        low, high = float(voxels.min()), float(voxels.max())
    scale = high - low
    if lossless and scale:
        scale = _STEPS / (_STEPS // scale)  # a whole number of steps per value
    fractions = np.subtract(voxels, low, dtype=np.float64) * (1 / scale if scale else 0.0)
    texels = (
        (fractions * _STEPS + 0.5).astype(np.uint16) if norm16 else fractions.astype(np.float16)
    )
    # Half floats that are not negative sort as their bits do, and those compare much faster.
    lows, highs = (
        _per_cell(texels.view(np.uint16), pick).view(texels.dtype).astype(np.float32)
        / (_STEPS if norm16 else 1)
        for pick in (np.minimum, np.maximum)
    )
    return texels, Encoding(low, scale, lows, highs, lossless, window if altered else None)


def _per_cell(values: NDArray[np.uint16], pick: np.ufunc) -> NDArray[np.uint16]:
    """Reduce over each cell and the ring of voxels that filtering reaches from inside it."""
    for _ in range(3):
        reduced = values[:BRICK:CELL].copy()
        for shift in range(1, CELL + 2 * BORDER):
            pick(reduced, values[shift : shift + BRICK : CELL][:CELLS], out=reduced)
        values = np.ascontiguousarray(np.moveaxis(reduced, 0, -1))
    return values
