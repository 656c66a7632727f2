"""What writers share: their options, checks that an array fits a format, and value statistics.

A writer is a function ``write(array, target, options)``. It puts its files into the `Target`,
with the metadata that makes them open last, and then commits the target.
"""

import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.concurrency.cancellation import map_each
from xvox.errors import warn
from xvox.formats.microscopy.ome_zarr.provenance import StoreRegion
from xvox.geometry.affines import VOXEL_DIMS, Floats, unit_columns
from xvox.geometry.grid import Grid
from xvox.geometry.window import Padding, is_measured
from xvox.model.frame import WorldFrame
from xvox.model.meaning import get_padding
from xvox.model.properties import MAKE_REGULAR, get_grid
from xvox.ops.intensity import SAMPLE_VOXELS, choose_window, keep_measured
from xvox.orientation.rules import MAX_SHEAR_DEGREES
from xvox.orientation.vocabulary import nearest_world_axes
from xvox.storage.location import ZIP_ENDINGS
from xvox.storage.target import Target

_MIN_SHEAR = 1e-5  # the cosine between two axes; rounding to float32 causes less
_MIN_SAMPLED = 2**17  # voxels of each channel
_PEAKS = 128
_SUMMARIES_IN_FILE = 2**10
_MAX_SHARE_BYTES = 2**26


@dataclass(frozen=True)
class SaveOptions:
    """The arguments of ``save``, already checked against the format's `Writer` record.

    ``path`` is the target with its links unresolved; for a URL, a temporary path with its name.
    ``labels`` includes the label images that the array inherits, and ``trace`` leads back to the
    OME-Zarr store that it was opened from, if any.
    A writer calls ``check_overwrite`` before it changes any file other than the target.

    The last four are None where the writer chooses. ``chunks`` and ``shards`` are positive sizes
    in voxels along (k, j, i), and may exceed the array. ``compression`` is a name in lower case,
    "none" for no compression; a writer refuses one that its format lacks. ``levels`` is the most
    levels to write, at least 1, counting the full resolution.
    """

    path: Path
    version: str | None
    labels: Mapping[str, xr.DataArray]
    downsample: str
    qform: str | None
    sform: str | None
    progress: bool
    trace: StoreRegion | None
    check_overwrite: Callable[[Path], None]
    chunks: tuple[int, int, int] | None = None
    shards: tuple[int, int, int] | None = None
    compression: str | None = None
    levels: int | None = None

    @property
    def is_zipped(self) -> bool:
        return self.path.name.lower().endswith(ZIP_ENDINGS)


def refuse_poses(array: xr.DataArray, format: str) -> None:
    if "pose" in array.dims:
        raise ValueError(
            f"{format} has one affine for all voxels, so it cannot hold poses. Select one, merge "
            f"them with xvox.consolidate_poses, or save with format='voxeldata'. {MAKE_REGULAR}"
        )


def to_ome_order(array: xr.DataArray, format: str) -> xr.DataArray:
    """Return the array with its dimensions as time, channel, k, j and i."""
    get_grid(array)  # This raises a helpful error for poses or uneven voxels.
    extra = [dim for dim in array.dims if dim not in ("time", *VOXEL_DIMS)]
    if len(extra) > 1:
        raise ValueError(
            f"{format} holds time and one channel axis, not {extra}. Select from them with isel."
        )
    return array.transpose("time", *extra, *VOXEL_DIMS, missing_dims="ignore")


def choose_portable_dtype(dtype: np.dtype[Any], format: str) -> np.dtype[Any]:
    """Return the dtype in native byte order, with booleans and half floats widened."""
    if dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise TypeError(f"{format} has no portable {dtype}. Convert the voxels with astype.")
    code = f"{dtype.kind}{dtype.itemsize}"
    return np.dtype({"b1": "u1", "f2": "f4"}.get(code, code))


def is_sheared(affine: Floats) -> bool:
    directions = unit_columns(affine)
    return bool(np.abs(directions.T @ directions - np.eye(3)).max() > _MIN_SHEAR)


def warn_uncertain_orientation(frame: WorldFrame, format: str) -> None:
    """Warn that other tools will trust the orientation. Only xvox reads the stored uncertainty."""
    if doubts := frame.evidence.doubts:
        is_assumed = all(found.code == "orientation-assumed" for found in doubts)
        warn(
            f"The orientation of {frame.evidence.source or 'this array'} was "
            f"{'assumed' if is_assumed else 'conflicting'}, and other tools will take that of the "
            f"{format} file as known. Check left and right, then call da.vox.set_orientation."
        )


def measure_tilt(grid: Grid) -> float:
    """Return the largest angle in degrees between a voxel axis and its world axis.

    An angle within rounding error gives 0, unless it moves some voxel by over half its size.
    """
    off_axis = unit_columns(grid.index_to_world)
    off_axis[nearest_world_axes(off_axis), range(3)] = 0
    sines = np.linalg.norm(off_axis, axis=0) * np.greater(grid.shape, 1)
    degrees = float(np.degrees(np.arcsin(min(sines.max(), 1))))
    moves = np.linalg.solve(grid.index_to_world[:3, :3], off_axis * grid.spacing)
    voxels = np.abs(moves) @ np.subtract(grid.shape, 1)
    return degrees if degrees > MAX_SHEAR_DEGREES or voxels.max() > 0.5 else 0.0


@dataclass(frozen=True)
class ValueStats:
    """Collect each channel's value range and a sample of its values, to choose a display window.

    Workers may be on other machines, so a `StatsCollector` writes their shares to scratch files.
    """

    target: Target
    channel_axis: int | None
    channels: int
    stride: int
    padding: Padding

    @classmethod
    def from_array(
        cls, array: xr.DataArray, channel_axis: int | None, target: Target
    ) -> "ValueStats":
        channels = 1 if channel_axis is None else array.shape[channel_axis]
        budget = max(SAMPLE_VOXELS // channels, _MIN_SAMPLED)
        stride = -(-array.size // channels // budget)
        return cls(target, channel_axis, channels, stride, get_padding(array))

    def summarise(self, values: NDArray[Any]) -> NDArray[np.float64]:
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
        return _pack_summary(float(low), peaks, sample)

    def complete(self, channel: int, stated: dict[str, Any]) -> dict[str, Any]:
        """Return a window with all four ends. A stated range is widened to hold the values."""
        folder = self.target.location.child(str(channel))

        def fetch(name: str) -> NDArray[np.float64]:
            return np.frombuffer(folder.child(name).read_if_present(_MAX_SHARE_BYTES) or b"")

        parts = map_each(fetch, folder.list_once().files, folder.transport.threads)
        summary = _merge_summaries(parts or [np.zeros(_PEAKS + 2)])
        peaks = summary[1 : _PEAKS + 1]
        peaks = peaks[~np.isnan(peaks)]
        low, high = float(summary[0]), float(peaks[-1])
        window = dict(stated)
        if "start" not in window:
            # A sample alone may miss sparse signal.
            found = [summary[_PEAKS + 1 :]] + [peaks] * (self.stride > 1)
            window["start"], window["end"] = choose_window(np.concatenate(found))
        ends = [window[key] for key in (("min", "max") if "min" in window else ("start", "end"))]
        return window | {"min": min(*ends, low), "max": max(*ends, high)}


def _pack_summary(low: float, peaks: NDArray[Any], sample: NDArray[Any]) -> NDArray[np.float64]:
    brightest = np.sort(peaks.astype(np.float64))[-_PEAKS:]
    return np.concatenate([[low], np.full(_PEAKS - len(brightest), np.nan), brightest, sample])


def _merge_summaries(parts: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
    peaks = np.concatenate([part[1 : _PEAKS + 1] for part in parts])
    sample = np.concatenate([part[_PEAKS + 1 :] for part in parts])
    return _pack_summary(min(part[0] for part in parts), peaks[~np.isnan(peaks)], sample)


class StatsCollector:
    """Summarises blocks from any thread, and stores many summaries as one. Call `flush` last."""

    def __init__(self, stats: ValueStats) -> None:
        self._stats, self._lock = stats, threading.Lock()
        self._summaries: dict[int, list[NDArray[np.float64]]] = {}
        self._last_start: Sequence[int] = ()

    def add(self, start: Sequence[int], block: NDArray[Any]) -> None:
        axis = self._stats.channel_axis
        parts = [block] if axis is None else np.moveaxis(block, axis, 0)
        found = [self._stats.summarise(np.real(values)) for values in parts]
        with self._lock:
            self._last_start = start
            for channel, summary in enumerate(found, 0 if axis is None else start[axis]):
                if summary.size:
                    self._summaries.setdefault(channel, []).append(summary)
            if sum(map(len, self._summaries.values())) >= _SUMMARIES_IN_FILE:
                self.flush()

    def flush(self) -> None:
        # Files are named after a block, so a task that runs again replaces its own.
        name = "_".join(map(str, self._last_start))
        while self._summaries:
            channel, parts = self._summaries.popitem()
            self._stats.target.put(f"{channel}/{name}", _merge_summaries(parts).tobytes())
