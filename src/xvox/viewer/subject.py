"""The array that a view shows: its volumes by time and channel, and their default windows."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.bricks.cache import BlockCache
from xvox.bricks.halve import method_for
from xvox.bricks.pyramid import CACHE_BYTES, BrickPyramid
from xvox.flow.cache import SharedCache
from xvox.geometry.affines import VOXEL_DIMS
from xvox.geometry.window import Window
from xvox.model.attach import canonical
from xvox.model.channels import COLOR, PHOTOMETRIC, channel_colors, channel_dim, color_parts
from xvox.model.placement import grid_of, index_of, is_regular
from xvox.model.stored import network_of, stored_window
from xvox.ops.data_range import PERCENTILES
from xvox.ops.levels import stored_levels
from xvox.ops.mosaic import as_one_volume
from xvox.orientation.body import Body

_UNSEEN = 0.02  # of a window
_DERIVED_BYTES = 2**30
_LEAST_PYRAMID_BYTES = 2**22  # so that the cache holds a bounded number of lazy ones
_BINS = 128


class Subject:
    """``notes`` say what a picture of it cannot show by itself."""

    def __init__(self, array: xr.DataArray) -> None:
        array = canonical(array)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"Cannot render {array.dtype} voxels. Make them real, as abs(da) does.")
        if not array.size:
            raise ValueError(f"Cannot render an empty array of sizes {dict(array.sizes)}.")
        self.frame, self.network = index_of(array).frame, network_of(array.data)
        self.body, self._channel = Body.of(self.frame.terms), channel_dim(array)
        shown = ("time", "pose", self._channel, *VOXEL_DIMS)
        others = {dim: size for dim, size in array.sizes.items() if dim not in shown}
        self.notes = _orientation_notes(array)
        self.notes += [f"{dim}: first of {size}" for dim, size in others.items() if size > 1]
        if not is_regular(array) and array.sizes.get("pose") != 1:
            self.notes.append("resampled to one regular grid")
        self.is_inverted = array.attrs.get(PHOTOMETRIC) == "MONOCHROME1"
        self._array = array = as_one_volume(array.isel(dict.fromkeys(others, 0)))
        self.grid, self.name = grid_of(array), "" if array.name is None else str(array.name)
        self.times = array.sizes.get("time", 1)
        self._describe_channels()
        self._surveys: dict[int, tuple[Window, dict[str, Any]]] = {}
        self.release()

    def _describe_channels(self) -> None:
        array, dim = self._array, self._channel
        self.channels = [""] if dim is None else list(map(str, array[dim].values.tolist()))
        self.color_parts = "" if dim is None else color_parts(array, dim)
        plain = len(self.channels) == 1 and COLOR not in array.coords
        self.colors = ["#FFFFFF"] if plain else channel_colors(array, dim)

    def release(self) -> None:
        """Forget the voxels that were read or derived."""
        self.blocks, self.pyramids = BlockCache(CACHE_BYTES), SharedCache(_DERIVED_BYTES)

    def pyramid(self, time: int, channel: int) -> BrickPyramid:
        return self.cached(("image", time, channel), partial(self._pyramid, time, channel))

    def cached(self, name: Hashable, make: Any) -> BrickPyramid:
        pyramid: BrickPyramid = self.pyramids.get(
            name, make, lambda one: one.nbytes + _LEAST_PYRAMID_BYTES
        )
        return pyramid

    def volume(self, time: int, channel: int | list[int]) -> xr.DataArray:
        return self._array.isel({"time": time, self._channel: channel}, missing_dims="ignore")

    def _pyramid(self, time: int, channel: int) -> BrickPyramid:
        volume = self.volume(time, channel)
        return BrickPyramid(stored_levels(volume), method_for(volume.attrs), self.blocks)

    def time_text(self, time: int) -> str:
        if "time" not in self._array.dims:
            return ""
        stamps = self._array["time"]
        unit = str(stamps.attrs.get("units", "")).replace("unknown", "")
        stamp = stamps.values.reshape(self.times, -1)[time, 0]
        return f"t = {stamp:g} {unit}".strip() if stamps.dtype.kind in "iuf" else f"t = {stamp}"

    def default_window(self, channel: int) -> Window:
        """That of the first time, so that playback shows change and not a moving window."""
        if not self.color_parts:
            return self._survey(channel)[0]
        if self._array.dtype == np.uint8:
            return Window.between(0, 255)
        tops = [self._survey(n)[0].high for n, part in enumerate(self.color_parts) if part != "A"]
        return Window.between(0, max(*tops, 1e-30))

    def window_over(self, channel: int, values: NDArray[Any], pooled: float = 1) -> Window:
        """The file's, unless it would hide all of ``values``; else their percentiles."""
        window = stored_window(self.volume(0, channel).data)
        if window is None or _hides_everything(window, values, pooled):
            return _percentile_window(values)
        return window

    def histogram(self, channel: int) -> dict[str, Any]:
        return self._survey(channel)[1]

    def _survey(self, channel: int) -> tuple[Window, dict[str, Any]]:
        if channel not in self._surveys:
            coarsest = self.pyramid(0, channel).read_coarsest()
            values = coarsest[np.isfinite(coarsest)].astype(np.float64)
            window = self.window_over(channel, values, math.prod(self.grid.shape) / coarsest.size)
            self._surveys[channel] = window, _histogram(values, window)
        return self._surveys[channel]


def _orientation_notes(array: xr.DataArray) -> list[str]:
    frame = index_of(array).frame
    if not all(frame.terms):
        return ["orientation partly unknown" if any(frame.terms) else "orientation unknown"]
    codes = {found.code for found in frame.evidence.warnings}
    return ["orientation assumed"] if "orientation-assumed" in codes else []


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


def _histogram(values: NDArray[Any], window: Window) -> dict[str, Any]:
    """It reaches a little past the data, but outliers cannot squeeze it."""
    usual = _percentile_window(values)
    low, high = min(usual.low, window.low), max(usual.high, window.high)
    margin = (high - low) / 2
    low = max(low - margin, float(values.min(initial=low)))
    high = min(high + margin, float(values.max(initial=high))) + margin / 10
    counts, _ = np.histogram((values - low) / (high - low), _BINS, (0, 1))
    return {"low": low, "high": high, "counts": counts.tolist()}
