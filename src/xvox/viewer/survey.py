"""Default windows and a histogram, from the values of a coarse level."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.geometry.window import Window
from xvox.ops.data_range import PERCENTILES

# Of a window: what is black on a slice, and what the default opacity leaves too faint.
_UNSEEN, _FAINT = 0.02, 0.5
_BINS = 128


class Survey:
    """Each of the finite ``values`` is the mean of ``pooled`` voxels."""

    def __init__(self, values: NDArray[Any], stored: Window | None, pooled: float) -> None:
        self._values, self._usual = values, _percentile_window(values)
        if stored is None or _hides_everything(stored, values, pooled):
            stored = self._usual
        faint = self._usual.high < stored.low + _FAINT * stored.width
        self.window = stored
        self.solid_window = self._usual if faint and self._is_dense else stored

    @property
    def _is_dense(self) -> bool:
        """Pooling dims what is sparse, such as beads, so that nothing can be told of those."""
        bright = self._values > self._usual.low + self._usual.width / 4
        return bool(bright.size and 0.02 < bright.mean() < 1 and np.ptp(self._values))

    @property
    def histogram(self) -> dict[str, Any]:
        """It reaches a little past the data, but outliers cannot squeeze it."""
        low, high = min(self._usual.low, self.window.low), max(self._usual.high, self.window.high)
        values, margin = self._values, (high - low) / 2
        low = max(low - margin, float(values.min(initial=low)))
        high = min(high + margin, float(values.max(initial=high))) + margin / 10
        counts, _ = np.histogram((values - low) / (high - low), _BINS, (0, 1))
        return {"low": low, "high": high, "counts": counts.tolist()}


def _hides_everything(window: Window, values: NDArray[Any], pooled: float) -> bool:
    """Even if a coarse voxel's brightness all came from one of the ``pooled`` fine voxels."""
    if not values.size or not np.ptp(values):
        return False
    return bool(values.min() + np.ptp(values) * pooled < window.low + _UNSEEN * window.width)


def _percentile_window(values: NDArray[Any]) -> Window:
    if not values.size:
        return Window.between(0, 1)
    # In a mask, or a few beads, the percentiles may both be the background.
    for low, high in (np.percentile(values, PERCENTILES), (values.min(), values.max())):
        if low < high:
            return Window.between(float(low), float(high))
    return Window.between(min(float(low), 0), max(float(low), 0) or float(low == 0))
