"""The default windows and the histogram of one channel.
The array that a view shows: its volumes by time and channel, and their default windows.
"""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from xvox.concurrency.cache import SharedCache
from xvox.concurrency.cancellation import checking_last
from xvox.geometry.affines import VOXEL_DIMS, scaling
from xvox.geometry.window import Window
from xvox.model.assemble import canonical, on_index, regular_index
from xvox.model.extra_coordinates import (
    COLOR,
    PHOTOMETRIC,
    channel_colors,
    channel_dim,
    color_parts,
)
from xvox.model.meaning import (
    LABEL_MARK,
    choose_downsampling,
    is_intensities,
    is_labels,
    mark_labels,
    padding_of,
)
from xvox.model.properties import grid_of, index_of, is_regular, orientation_report
from xvox.model.time import UNKNOWN_UNITS
from xvox.multiscale.block_reader import BlockCache
from xvox.multiscale.dask_array import network_of, stored_window
from xvox.multiscale.pyramid import CACHE_BYTES, BrickPyramid
from xvox.ops.intensity import (
    Values,
    choose_sampled_window,
    choose_window,
    find_background,
    keep_measured,
    sample_pyramid,
    sort_values,
)
from xvox.ops.levels import stored_levels
from xvox.ops.resample import as_one_volume
from xvox.orientation.vocabulary import Body
from xvox.scene.palette import Palette

# Of a window: what is black on a slice, and what the default opacity leaves too faint.
_UNSEEN, _FAINT = 0.02, 0.5
_BINS = 128
_SPARSE = 0.05  # of the voxels

Opacity = list[tuple[float, float]]
DEFAULT_OPACITY: Opacity = [(0.0, 0.0), (0.2, 0.0), (0.6, 0.05), (1.0, 0.8)]

_DERIVED_BYTES = 2**30
_MIN_PYRAMID_BYTES = 2**22  # so that the cache holds a bounded number of lazy ones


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


class VolumeLayer:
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
        self.is_labels, self.padding = is_labels(array), padding_of(array)
        self._table, array = array.attrs.get(LABEL_MARK), array.isel(dict.fromkeys(others, 0))
        self._array = array = (as_label_volume if self.is_labels else as_one_volume)(array)
        self.grid, self.name = grid_of(array), "" if array.name is None else str(array.name)
        self.times = array.sizes.get("time", 1)
        self.stamps, self.time_units = stamps_of(array)
        self._describe_channels()
        self._surveys: dict[int, IntensityStats] = {}
        self._palettes: dict[int, Palette] = {}
        self.release()

    def _describe_channels(self) -> None:
        array, dim = self._array, self._channel
        self.channels = [""] if dim is None else _distinct(array[dim].values.tolist())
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
            name, make, lambda one: one.nbytes + _MIN_PYRAMID_BYTES
        )
        return pyramid

    def volume(self, time: int, channel: int | list[int]) -> xr.DataArray:
        return self._array.isel({"time": time, self._channel: channel}, missing_dims="ignore")

    def _pyramid(self, time: int, channel: int) -> BrickPyramid:
        volume = self.volume(time, channel)
        return BrickPyramid(stored_levels(volume), partial(choose_halving, volume), self.blocks)

    def palette(self, channel: int) -> Palette:
        """Masks in several channels all hold 1, so each channel has other default colours."""
        if channel not in self._palettes:
            self._palettes[channel] = Palette(self._table, channel)
        return self._palettes[channel]

    def time_text(self, time: int) -> str:
        if "time" not in self._array.dims:
            return ""
        stamp = time if self.stamps is None else self.stamps[time]
        is_number = np.asarray(stamp).dtype.kind in "iuf"
        return f"t = {stamp:g} {self.time_units}".strip() if is_number else f"t = {stamp}"

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        """Check once, not after each of a sample's reads, that the store was not replaced."""
        try:
            with checking_last():
                yield
        except OSError:
            self._surveys.clear()
            self.release()
            raise

    def default_window(self, channel: int, solid: bool = False) -> Window:
        """One for all times. With the default opacity, a ``solid`` picture needs a bright one."""
        if not self.color_parts:
            survey = self._survey(channel)
            return survey.solid_window if solid else survey.window
        if self._array.dtype == np.uint8:
            return Window.between(0, 255)
        tops = [
            self._survey(n).window.high for n, part in enumerate(self.color_parts) if part != "A"
        ]
        return Window.between(0, max(*tops, 1e-30))

    def default_opacity(self, channel: int) -> Opacity:
        """Return the curve that suits the default window."""
        return DEFAULT_OPACITY if self.color_parts else self._survey(channel).opacity

    def stored_window(self, channel: int) -> Window | None:
        return stored_window(self.volume(0, channel).data)

    def histogram(self, channel: int) -> dict[str, Any]:
        return self._survey(channel).histogram

    def _survey(self, channel: int) -> IntensityStats:
        if channel not in self._surveys:
            # The first time may be blank, as in a subtraction.
            for time in dict.fromkeys((0, self.times // 2, self.times - 1)):
                coarsest = self.pyramid(time, channel).read_coarsest()
                values = keep_measured(coarsest, self.padding)
                if values.size and values.min() < values.max():
                    break
            pooled = math.prod(self.grid.shape) / coarsest.size
            # A weak reference lets the voxels be freed with the view.
            read_sample = partial(VolumeLayer._read_sample, weakref.proxy(self), time, channel)
            stored = self.stored_window(channel)
            self._surveys[channel] = IntensityStats(values, pooled, stored, read_sample)
        return self._surveys[channel]

    def _read_sample(self, time: int, channel: int) -> tuple[NDArray[Any], NDArray[Any]]:
        return sample_pyramid(self.pyramid(time, channel), self.padding)


def choose_halving(volume: xr.DataArray, data: Any) -> str:
    """Return the method for missing levels. ``data`` may be the volume, loaded by now."""
    is_loaded = not hasattr(data, "dask") and data.shape == volume.shape
    is_stated = is_intensities(volume)  # which only the stored values are taken for on trust
    return choose_downsampling(volume.copy(False, data) if is_loaded and not is_stated else volume)


def as_label_volume(array: xr.DataArray) -> xr.DataArray:
    """Return labels on one regular grid. A slice that was left out gets none."""
    if "pose" not in array.dims and not is_regular(array):
        array = _fill_gaps(array)
    return mark_labels(as_one_volume(array, labels=True))


def _fill_gaps(array: xr.DataArray) -> xr.DataArray:
    voxels, steps, firsts = array.variable, [], []
    for dim in VOXEL_DIMS:
        marks = array[dim].values
        steps.append(math.gcd(*np.diff(marks).tolist()) or 1)
        firsts.append(marks.min())
        found = pd.Index(marks).get_indexer(pd.RangeIndex(firsts[-1], marks.max() + 1, steps[-1]))
        voxels = voxels.isel({dim: found}).where(xr.Variable(dim, found >= 0), array.dtype.type(0))
    matrix = index_of(array).voxel_to_world @ scaling(steps, firsts)
    index = regular_index(voxels.shape[-3:], matrix, index_of(array).frame)
    return on_index(array, voxels.data, index)


def stamps_of(array: xr.DataArray) -> tuple[NDArray[Any] | None, str]:
    """When each volume, or its first pose, was taken; and the unit, if that is known."""
    if "time" not in array.coords:
        return None, ""
    stamps = np.reshape(array["time"].values, (array.sizes.get("time", 1), -1))[:, 0]
    return stamps, str(array["time"].attrs.get("units", "")).replace(UNKNOWN_UNITS, "")


def _distinct(labels: list[Any]) -> list[str]:
    names: dict[str, None] = {}
    for label in labels:
        options = (f"{label} ({n})" if n > 1 else str(label) for n in itertools.count(1))
        names[next(name for name in options if name not in names)] = None
    return list(names)


def _orientation_notes(array: xr.DataArray) -> list[str]:
    terms = index_of(array).frame.terms
    unknown = "" if all(terms) else "partly unknown" if any(terms) else "unknown"
    return [f"orientation {state}" for state in (unknown, doubt_of(array)) if state]


def doubt_of(array: xr.DataArray) -> str:
    """Return "assumed", "conflicting" or nothing."""
    basis = orientation_report(array).basis
    return basis if basis in ("assumed", "conflicting") else ""
