"""The array that a view or a plot shows, split into one pyramid for each time and channel.

`VolumeLayer` also chooses each channel's default window and opacity from a sample of its values.
"""

import contextlib
import itertools
import math
import secrets
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from xvox.concurrency.cache import SharedCache
from xvox.concurrency.cancellation import collect_checks
from xvox.geometry.affines import VOXEL_DIMS, make_scaling
from xvox.geometry.grid import Grid
from xvox.geometry.window import Window
from xvox.model import extra_coordinates, meaning
from xvox.model.assemble import assemble_like, make_regular_index, to_canonical
from xvox.model.extra_coordinates import choose_channel_colors, get_color_parts
from xvox.model.frame import frame_to_frame
from xvox.model.poses import drop_single_pose
from xvox.model.properties import get_grid, get_index, is_regular, report_orientation
from xvox.model.time import DURATION, REFERENCE, UNKNOWN_UNITS, compute_onsets
from xvox.multiscale.block_reader import BlockCache
from xvox.multiscale.dask_array import find_origins, get_stored_window
from xvox.multiscale.pyramid import CACHE_BYTES, BrickPyramid
from xvox.ops import intensity
from xvox.ops.intensity import Values
from xvox.ops.levels import list_stored_levels
from xvox.ops.preview import with_preview_levels
from xvox.ops.resample import as_one_volume
from xvox.orientation.vocabulary import Body, WorldTerms
from xvox.scene.palette import Palette, choose_colors_by_name
from xvox.scene.sampling import PlanePyramid, SlicePlane, is_computed

_MAX_BLACK = 0.02  # A windowed value below this looks black on a slice.
_MAX_FAINT = 0.5  # The default opacity leaves a windowed value below this too faint.
_MAX_SPARSE = 0.05  # Signal is sparse if it fills less than this fraction of the voxels.
_BINS = 128
_MODALITY_KEYS = ("modality", "Modality")
_MICROSCOPY_FORMATS = ("ome-zarr", "svs", "tiff", "mrc", "imaris")

_Opacity = list[tuple[float, float]]
DEFAULT_OPACITY: _Opacity = [(0.0, 0.0), (0.2, 0.0), (0.6, 0.05), (1.0, 0.8)]

_PYRAMID_CACHE_BYTES = 2**30
_MIN_PYRAMID_BYTES = 2**22  # Lazy pyramids count as this much, which bounds their number.


class IntensityStats:
    """The default windows, the default opacity and the histogram of one channel.

    ``coarse`` holds the coarsest level, where each value is the mean of ``pooled`` voxels. It
    decides whether ``stored``, the file's window, is usable and the image dense, and replaces a
    failed sample. ``read_sample`` is called on demand to read the arguments of
    `choose_sampled_window`.
    """

    def __init__(
        self,
        coarse: Values,
        pooled: float,
        stored: Window | None,
        read_sample: Callable[[], tuple[Values, Values]],
    ) -> None:
        self._coarse = coarse.astype(np.float64)
        self._read_sample = read_sample
        is_useless = stored is None or _hides_everything(stored, self._coarse, pooled)
        self._stored = None if is_useless else stored

    @cached_property
    def _sample(self) -> tuple[Values, Values]:
        try:
            return self._read_sample()
        except OSError:
            # The renderer reports the failure, if the picture needs those voxels.
            return self._coarse, self._coarse[:0]

    @cached_property
    def _sampled_window(self) -> Window:
        return Window.between(*intensity.choose_sampled_window(*self._sample))

    @property
    def window(self) -> Window:
        return self._stored or self._sampled_window

    @cached_property
    def extremes(self) -> tuple[float, float]:
        """The default window's ends, moved out to the lowest and highest values that were seen."""
        values = np.concatenate([*self._sample, [self.window.low, self.window.high]])
        return float(values.min()), float(values.max())

    @cached_property
    def dvr_window(self) -> Window:
        """The window for volume rendering, which ignores a stored window that is too faint."""
        # Averaging dims sparse signal, such as beads, so only a dense image can be judged faint.
        if self._stored is None or not self._is_dense:
            return self.window
        _, high = intensity.choose_window(self._coarse)
        is_faint = high < self._stored.low + _MAX_FAINT * self._stored.width
        return self._sampled_window if is_faint else self._stored

    @cached_property
    def _is_dense(self) -> bool:
        low, high = intensity.choose_window(self._coarse)
        bright = np.count_nonzero(self._coarse > low + (high - low) / 4)
        return bool(0.02 * self._coarse.size < bright < self._coarse.size)

    @cached_property
    def opacity(self) -> _Opacity:
        """The default curve, or for sparse signal one that rises just above the noise."""
        if self._is_dense or not self._sample[0].size:
            return DEFAULT_OPACITY
        ordered = intensity.sort_values(self._sample[0])
        window = self.dvr_window
        _, stop, signal = intensity.find_background(ordered)
        noise = max((float(ordered[stop - 1]) - window.low) / window.width, 0) + 0.05
        if not (signal < _MAX_SPARSE * ordered.size and stop < ordered.size and noise < 0.5):
            return DEFAULT_OPACITY
        return [(0.0, 0.0), (noise, 0.0), (noise + 0.2, 0.4), (1.0, 0.8)]

    @cached_property
    def histogram(self) -> dict[str, Any]:
        """The range extends a little past the windows, but not so far as to follow outliers."""
        windows = (self._sampled_window, self.window)
        values = self._sample[0].astype(np.float64)
        low, high = min(window.low for window in windows), max(window.high for window in windows)
        margin = (high - low) / 2
        low = max(low - margin, float(values.min(initial=low)))
        high = min(high + margin, float(values.max(initial=high))) + margin / 10
        counts, _ = np.histogram((values - low) / (high - low), _BINS, (0, 1))
        return {"low": low, "high": high, "counts": counts.tolist()}


def _hides_everything(window: Window, values: Values, pooled: float) -> bool:
    """Return whether the window shows only black, even if each mean hides one bright voxel."""
    if not values.size or not np.ptp(values):
        return False
    return bool(values.min() + np.ptp(values) * pooled < window.low + _MAX_BLACK * window.width)


class VolumeLayer:
    """An array on one regular grid. ``notes`` lists the facts that its picture cannot show.

    An overlay is placed in the world of its ``image``, and shares that layer's caches.
    ``hue_shift`` rotates the default colours of its labels.
    """

    def __init__(
        self, array: xr.DataArray, image: "VolumeLayer | None" = None, hue_shift: int = 0
    ) -> None:
        array = with_preview_levels(drop_single_pose(to_canonical(array)))
        self._image, self._hue_shift = image, hue_shift
        self.token = secrets.token_hex(6)  # names these voxels in an atlas
        if array.dtype.kind not in "biuf":
            raise TypeError(f"Cannot render {array.dtype} voxels. Make them real, as abs(da) does.")
        if not array.size:
            raise ValueError(f"Cannot render an empty array of sizes {dict(array.sizes)}.")
        self.frame = get_index(array).frame
        self.sources = find_origins(array.data)
        self.body = Body.from_terms(self.frame.terms)
        self._channel_dim = extra_coordinates.find_channel_dim(array)
        shown = ("time", "pose", self._channel_dim, *VOXEL_DIMS)
        others = {dim: size for dim, size in array.sizes.items() if dim not in shown}
        evidence = self.frame.evidence
        # Cultured cells have no left or right, so there is nothing to warn of.
        self.has_no_anatomy = evidence.format in _MICROSCOPY_FORMATS and not (
            any(self.frame.terms) or evidence.violations
        )
        self.notes = [] if self.has_no_anatomy else _note_unknown_axes(self.frame.terms)
        self.notes += list_uncertainty_notes(array, "orientation")
        self.notes += [f"{dim}: first of {size}" for dim, size in others.items() if size > 1]
        if not is_regular(array):
            self.notes.append("resampled to one regular grid")
        self.is_inverted = array.attrs.get(extra_coordinates.PHOTOMETRIC) == "MONOCHROME1"
        self.is_labels = meaning.is_labels(array)
        self.padding = meaning.get_padding(array)
        self._label_table = array.attrs.get(meaning.LABEL_ATTRIBUTE)
        array = array.isel(dict.fromkeys(others, 0))
        self._array = array = as_label_volume(array) if self.is_labels else as_one_volume(array)
        self._to_image = np.eye(4) if image is None else frame_to_frame(self.frame, image.frame)
        self.grid = get_grid(array).transform(self._to_image)
        self.dtype, self.is_computed = array.dtype, is_computed(array.data)
        self.units = str(array.attrs.get("units", ""))
        self.is_ct = self.units == "HU" or "CT" in map(str, map(array.attrs.get, _MODALITY_KEYS))
        self.name = "" if array.name is None else str(array.name)
        self.time_count = array.sizes.get("time", 1)
        self.times, self.time_units = read_times(array)
        self.onsets = _read_onsets(array)
        dim = self._channel_dim
        self.channels = [""] if dim is None else _make_unique(array[dim].values.tolist())
        # Such as "RGB" for a colour image.
        self.color_parts = "" if dim is None else get_color_parts(array, dim)
        if self.color_parts or extra_coordinates.COLOR in array.coords:
            self.colors = choose_channel_colors(array, dim)
        else:
            is_grey = len(self.channels) == 1
            self.colors = ["#FFFFFF"] if is_grey else choose_colors_by_name(self.channels)
        self._stats: dict[int, IntensityStats] = {}
        self._palettes: dict[int, Palette] = {}
        self.release()

    def release(self) -> None:
        """Forget the voxels that were read or derived."""
        self._blocks = BlockCache(CACHE_BYTES)
        self._pyramids = SharedCache(_PYRAMID_CACHE_BYTES)

    @property
    def blocks(self) -> BlockCache:
        return (self._image or self)._blocks

    def select(self, time: int, channel: int | list[int]) -> xr.DataArray:
        return self._array.isel({"time": time, self._channel_dim: channel}, missing_dims="ignore")

    def list_levels(self, time: int, channel: int | list[int]) -> list[tuple[Any, Grid]]:
        """Return the voxels and the grid of each stored level, in the image's world."""
        levels = list_stored_levels(self.select(time, channel).transpose(..., *VOXEL_DIMS))
        return [(data, grid.transform(self._to_image)) for data, grid in levels]

    def name_pyramid(self, time: int, channel: int, plane: SlicePlane | None = None) -> Hashable:
        return self.token, time, channel, plane if self.is_computed else None

    def get_pyramid(self, time: int, channel: int, plane: SlicePlane | None = None) -> BrickPyramid:
        """Pass ``plane`` if only that slice is drawn. A computed array is then read only there."""

        def build() -> BrickPyramid:
            levels = self.list_levels(time, channel)
            if plane and self.is_computed:
                return PlanePyramid(*levels[0], plane, self.is_labels or self.dtype == bool)
            method = partial(choose_level_method, self.select(time, channel))
            return BrickPyramid(levels, method, self.blocks, self.padding)

        return self.cache_pyramid(self.name_pyramid(time, channel, plane), build)

    def cache_pyramid(self, key: Hashable, build: Callable[[], BrickPyramid]) -> BrickPyramid:
        cache = (self._image or self)._pyramids
        return cache.get(key, build, lambda pyramid: pyramid.nbytes + _MIN_PYRAMID_BYTES)

    def sample_planes(self, time: int, channel: int, planes: Sequence[SlicePlane]) -> None:
        """Let the first slices of a computed array, and not all its voxels, set its defaults."""
        if self.is_computed and channel not in self._stats:
            slices = (self.get_pyramid(time, channel, plane) for plane in planes)
            self.set_sample(channel, np.concatenate([_read_finest(part) for part in slices]))

    def set_sample(self, channel: int, values: Values) -> None:
        """Choose the channel's defaults from these values, without reading any others."""
        sample = intensity.keep_measured(values, self.padding)
        self._stats[channel] = IntensityStats(sample, 1, None, lambda: (sample, sample[:0]))

    def get_palette(self, channel: int) -> Palette:
        """Masks in several channels all hold 1, so each channel gets different default colours."""
        if channel not in self._palettes:
            self._palettes[channel] = Palette(self._label_table, channel + self._hue_shift)
        return self._palettes[channel]

    def format_time(self, time: int) -> str:
        if "time" not in self._array.dims:
            return ""
        stamp = time if self.times is None else self.times[time]
        if np.asarray(stamp).dtype.kind in "iuf":
            return f"t = {stamp:g} {self.time_units}".strip()
        return f"t = {pd.Timestamp(stamp) if isinstance(stamp, np.datetime64) else stamp}"

    @contextlib.contextmanager
    def batch_reads(self) -> Iterator[None]:
        """Check once on exit, instead of after every read, that the store was not replaced."""
        try:
            with collect_checks():
                yield
        except OSError:
            self._stats.clear()
            (self._image or self).release()
            raise

    def choose_window(self, channel: int, for_dvr: bool = False) -> Window:
        """Return the default window. ``for_dvr`` means DVR with the default opacity."""
        if not self.color_parts:
            stats = self.get_stats(channel)
            return stats.dvr_window if for_dvr else stats.window
        if self._array.dtype == np.uint8:
            return Window.between(0, 255)
        colors = [n for n, part in enumerate(self.color_parts) if part != "A"]
        return Window.between(0, max(1e-30, *(self.get_stats(n).window.high for n in colors)))

    def choose_opacity(self, channel: int) -> _Opacity:
        """Return the curve that suits the default window."""
        return DEFAULT_OPACITY if self.color_parts else self.get_stats(channel).opacity

    def get_stored_window(self, channel: int) -> Window | None:
        return get_stored_window(self.select(0, channel).data)

    def has_stats(self, channel: int) -> bool:
        """Return whether `get_stats` has already read the channel."""
        return channel in self._stats

    def get_stats(self, channel: int) -> IntensityStats:
        if channel not in self._stats:
            # The first time frame may be blank, as in a subtraction series.
            for time in dict.fromkeys((0, self.time_count // 2, self.time_count - 1)):
                coarsest = self.get_pyramid(time, channel).read_coarsest()
                values = intensity.keep_measured(coarsest, self.padding)
                if values.size and values.min() < values.max():
                    break
            pooled = math.prod(self.grid.shape) / coarsest.size
            # A weak reference lets the voxels be freed with the view.
            read_sample = partial(VolumeLayer._read_sample, weakref.proxy(self), time, channel)
            stored = self.get_stored_window(channel)
            self._stats[channel] = IntensityStats(values, pooled, stored, read_sample)
        return self._stats[channel]

    def _read_sample(self, time: int, channel: int) -> tuple[Values, Values]:
        return intensity.sample_pyramid(self.get_pyramid(time, channel), self.padding)


def _read_finest(pyramid: BrickPyramid) -> Values:
    whole = tuple(slice(0, size) for size in pyramid.grids[0].shape)
    return pyramid.readers[0].read(whole)[0].ravel()


def choose_level_method(volume: xr.DataArray, data: Any) -> str:
    """Choose how to derive missing levels. ``data`` may be the volume's voxels, once loaded."""
    is_loaded = not hasattr(data, "dask") and data.shape == volume.shape
    is_stated = meaning.is_intensities(
        volume
    )  # Ask before swapping in loaded data, which would be checked again.
    volume = volume.copy(False, data) if is_loaded and not is_stated else volume
    return meaning.choose_downsampling(volume)


def as_label_volume(array: xr.DataArray) -> xr.DataArray:
    """Return labels on one regular grid. Without poses, missing slices become background."""
    array = drop_single_pose(array)
    if "pose" not in array.dims and not is_regular(array):
        array = _fill_gaps(array)
    return meaning.mark_labels(as_one_volume(array, labels=True))


def _fill_gaps(array: xr.DataArray) -> xr.DataArray:
    voxels = array.variable
    steps, firsts = [], []
    for dim in VOXEL_DIMS:
        labels = array[dim].values
        steps.append(math.gcd(*np.diff(labels).tolist()) or 1)
        firsts.append(labels.min())
        found = pd.Index(labels).get_indexer(pd.RangeIndex(firsts[-1], labels.max() + 1, steps[-1]))
        voxels = voxels.isel({dim: found}).where(xr.Variable(dim, found >= 0), array.dtype.type(0))
    matrix = get_index(array).voxel_to_world @ make_scaling(steps, firsts)
    index = make_regular_index(voxels.shape[-3:], matrix, get_index(array).frame)
    return assemble_like(array, voxels.data, index)


def read_times(array: xr.DataArray) -> tuple[NDArray[Any] | None, str]:
    """Return the time of each volume (or of its first pose), and the unit if it is known."""
    if "time" not in array.coords:
        return None, ""
    stamps = np.reshape(array["time"].values, (array.sizes.get("time", 1), -1))[:, 0]
    return stamps, str(array["time"].attrs.get("units", "")).replace(UNKNOWN_UNITS, "")


def _read_onsets(array: xr.DataArray) -> NDArray[Any] | None:
    """Return when each volume began. Its timestamp may mark its middle or its end."""
    if "time" in array.coords and array["time"].attrs.get(REFERENCE, "start") != "start":
        time = array["time"].variable
        if DURATION in time.attrs:
            return np.reshape(compute_onsets(time).values, (array.sizes.get("time", 1), -1))[:, 0]
    return read_times(array)[0]


def _make_unique(labels: list[Any]) -> list[str]:
    names: dict[str, None] = {}
    for label in labels:
        options = (f"{label} ({n})" if n > 1 else str(label) for n in itertools.count(1))
        names[next(name for name in options if name not in names)] = None
    return list(names)


def _note_unknown_axes(terms: WorldTerms) -> list[str]:
    return [] if all(terms) else [f"orientation {'partly unknown' if any(terms) else 'unknown'}"]


def list_uncertainty_notes(array: xr.DataArray, topic: str) -> list[str]:
    """Return a note such as "orientation assumed" if the array's orientation is uncertain."""
    basis = report_orientation(array).basis
    return [f"{topic} {basis}"] if basis in ("assumed", "conflicting") else []
