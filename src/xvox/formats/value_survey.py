"""Gather the range of an array's values, and a sample of them, while its blocks are written."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.geometry.padding import Padding, is_measured
from xvox.model.meaning import padding_of
from xvox.ops.data_range import choose_window
from xvox.ops.value_sample import SAMPLE_VOXELS, keep_measured
from xvox.storage.atomic import write_file

_MIN_SAMPLED = 2**17  # of each channel
_PEAKS = 128


@dataclass(frozen=True)
class ValueStats:
    """Workers may be other machines, so each block leaves a file for each of its channels."""

    folder: Path
    channel_axis: int | None
    channels: int
    stride: int
    padding: Padding

    @classmethod
    def of(cls, array: xr.DataArray, channel_axis: int | None, folder: Path) -> "ValueStats":
        channels = 1 if channel_axis is None else array.shape[channel_axis]
        budget = max(SAMPLE_VOXELS // channels, _MIN_SAMPLED)
        stride = -(-array.size // channels // budget)
        return cls(folder, channel_axis, channels, stride, padding_of(array))

    def add(self, start: Sequence[int], block: NDArray[Any]) -> None:
        axis, name = self.channel_axis, "_".join(map(str, start))
        parts = [block] if axis is None else np.moveaxis(block, axis, 0)
        for channel, values in enumerate(parts, 0 if axis is None else start[axis]):
            if (found := self._summarise(np.real(values))).size:
                file = self.folder / str(channel) / name
                write_file(file, self.folder.parent, [found.tobytes()])

    def _summarise(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return the lowest value, the peaks of the brightest rows, and then the sample."""
        # A stride that divides the length of a row would see only some columns.
        stride = next(n for n in itertools.count(self.stride) if math.gcd(n, values.size) == 1)
        sample = keep_measured(values.flat[::stride], self.padding)
        low, peaks = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=-1).ravel()
        if not (
            is_measured(np.array(low), self.padding) and is_measured(peaks, self.padding).all()
        ):
            measured = is_measured(values, self.padding)
            if not measured.any():
                return np.zeros(0)
            low = values[measured].min()
            peaks = np.where(measured, values, low).max(axis=-1).ravel()
        brightest = np.sort(peaks.astype(np.float64))[-_PEAKS:]
        return np.concatenate(
            [[float(low)], np.full(_PEAKS - len(brightest), np.nan), brightest, sample]
        )

    def complete(self, channel: int, stated: dict[str, Any]) -> dict[str, Any]:
        """Return a window with all four ends. A stated range is widened to hold the values."""
        parts = [np.fromfile(file) for file in (self.folder / str(channel)).glob("*")]
        parts = parts or [np.zeros(_PEAKS + 2)]
        peaks = np.concatenate([part[1 : _PEAKS + 1] for part in parts])
        peaks = np.sort(peaks[~np.isnan(peaks)])[-_PEAKS:]
        low, high = float(min(part[0] for part in parts)), float(peaks[-1])
        window = dict(stated)
        if "start" not in window:
            # A sample alone may miss sparse signal.
            found = [part[_PEAKS + 1 :] for part in parts] + [peaks] * (self.stride > 1)
            window["start"], window["end"] = choose_window(np.concatenate(found))
        ends = [window[key] for key in (("min", "max") if "min" in window else ("start", "end"))]
        return window | {"min": min(*ends, low), "max": max(*ends, high)}
