"""The default windows and the histogram of one channel."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from xvox.geometry.window import Window
from xvox.ops.data_range import choose_sampled_window, choose_window
from xvox.ops.value_sample import Values, find_background, sort_values

# Of a window: what is black on a slice, and what the default opacity leaves too faint.
_UNSEEN, _FAINT = 0.02, 0.5
_BINS = 128
_SPARSE = 0.05  # of the voxels

Opacity = list[tuple[float, float]]
DEFAULT_OPACITY: Opacity = [(0.0, 0.0), (0.2, 0.0), (0.6, 0.05), (1.0, 0.8)]


class IntensityStats:
    """Each of the ``coarse`` values is the mean of ``pooled`` voxels.

    They only decide whether the file's window will do. If it will not, or there is none,
    ``read_sample`` gives the arguments of `choose_sampled_window`.
    """

    def __init__(
        self,
        coarse: Values,
        pooled: float,
        stored: Window | None,
        read_sample: Callable[[], tuple[Values, Values]],
    ) -> None:
        self._coarse, self._read_sample = coarse.astype(np.float64), read_sample
        is_useless = stored is None or _hides_everything(stored, self._coarse, pooled)
        self._stored = None if is_useless else stored

    @cached_property
    def _sample(self) -> tuple[Values, Values]:
        try:
            return self._read_sample()
        except OSError:
            # The picture reports the failure if it needs those voxels.
            return self._coarse, self._coarse[:0]

    @cached_property
    def _sampled_window(self) -> Window:
        return Window.between(*choose_sampled_window(*self._sample))

    @property
    def window(self) -> Window:
        return self._stored or self._sampled_window

    @cached_property
    def solid_window(self) -> Window:
        """Pooling dims what is sparse, such as beads, so only a dense image counts as faint."""
        if self._stored is None or not self._is_dense:
            return self.window
        is_faint = choose_window(self._coarse)[1] < self._stored.low + _FAINT * self._stored.width
        return self._sampled_window if is_faint else self._stored

    @cached_property
    def _is_dense(self) -> bool:
        low, high = choose_window(self._coarse)
        bright = np.count_nonzero(self._coarse > low + (high - low) / 4)
        return bool(0.02 * self._coarse.size < bright < self._coarse.size)

    @cached_property
    def opacity(self) -> Opacity:
        """Sparse signal shows from the noise up, since the usual curve would hide most of it."""
        if self._is_dense or not self._sample[0].size:
            return DEFAULT_OPACITY
        ordered, window = sort_values(self._sample[0]), self.solid_window
        _, stop, signal = find_background(ordered)
        noise = max((float(ordered[stop - 1]) - window.low) / window.width, 0) + 0.05
        if not (signal < _SPARSE * ordered.size and stop < ordered.size and noise < 0.5):
            return DEFAULT_OPACITY
        return [(0.0, 0.0), (noise, 0.0), (noise + 0.2, 0.4), (1.0, 0.8)]

    @cached_property
    def histogram(self) -> dict[str, Any]:
        """It reaches a little past the data, but outliers cannot squeeze it."""
        windows, values = (self._sampled_window, self.window), self._sample[0].astype(np.float64)
        low, high = min(window.low for window in windows), max(window.high for window in windows)
        margin = (high - low) / 2
        low = max(low - margin, float(values.min(initial=low)))
        high = min(high + margin, float(values.max(initial=high))) + margin / 10
        counts, _ = np.histogram((values - low) / (high - low), _BINS, (0, 1))
        return {"low": low, "high": high, "counts": counts.tolist()}


def _hides_everything(window: Window, values: Values, pooled: float) -> bool:
    """Even if a coarse voxel's brightness all came from one of the ``pooled`` fine voxels."""
    if not values.size or not np.ptp(values):
        return False
    return bool(values.min() + np.ptp(values) * pooled < window.low + _UNSEEN * window.width)
