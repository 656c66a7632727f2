"""A dask array that knows which stored voxels it holds.

Slicing one reads only the chunks under the slice, and keeps the way back to the stored pyramid.
Any operation that computes returns a plain dask array, so stored levels cannot go stale."""

import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import dask.array
import numpy as np
from dask.array.core import normalize_chunks
from dask.base import get_scheduler, tokenize
from dask.callbacks import Callback
from dask.utils import parse_bytes
from numpy.typing import NDArray

from xvox.geometry.affines import Floats
from xvox.geometry.window import Window
from xvox.multiscale.source import Selection, VoxelSource, count_runs
from xvox.storage.stats import Network, TrafficCounter

Chunks = tuple[tuple[int, ...], ...]
_ORIGIN = "read from"
_OPENED = "xvox_opened"


@dataclass(frozen=True)
class SourceInfo:
    """The file or store that was opened, and the count of its traffic."""

    address: str
    meter: TrafficCounter


@dataclass(frozen=True, eq=False)
class StoredLevel:
    """``index_to_world`` places the last three axes of ``source``."""

    source: VoxelSource
    index_to_world: Floats


@dataclass(frozen=True, eq=False)
class StoredPyramid:
    """Levels of one image, finest first. They differ by a scale and a shift along each axis."""

    levels: tuple[StoredLevel, ...]
    origin: SourceInfo | None = None
    # The file's display windows: one for all, or one per index of ``window_axis``.
    windows: tuple[Window | None, ...] = ()
    window_axis: int | None = None
    # The lowest and highest values that the file states, listed like the windows.
    ranges: tuple[Window | None, ...] = ()
    # What the reader notes of the file for a writer, which holds while the values are the file's.
    store: object = None
    # A file may change between two openings, so no two share dask keys.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


class StoredArray(dask.array.Array):
    pyramid: StoredPyramid
    selection: Selection
    _name_as_read: str

    def __getitem__(self, key: Any) -> Any:
        parts = _one_part_per_axis(key, self.ndim) if is_stored(self) else None
        if parts is None:
            return super().__getitem__(key)
        selection = self.selection.narrowed(parts)
        chunks = tuple(
            lengths if _is_whole(part) else count_runs(_chunk_numbers(lengths)[part])
            for lengths, part in zip(self.chunks, parts, strict=True)
            if isinstance(part, slice) or np.ndim(part)
        )
        return stored_array(self.pyramid, selection, chunks)

    def __array__(self, dtype: Any = None, copy: Any = None, **options: Any) -> Any:
        """dask would read blocks and then join them, in twice the memory."""
        direct = is_stored(self) and getattr(self.selection.source, "is_threaded", False)
        if not direct or copy is False or options or _dask_is_directed():
            return super().__array__(dtype, copy, **options)
        return np.asarray(self.selection.read(), dtype)

    def transpose(self, *axes: Any) -> Any:
        if not is_stored(self):
            return super().transpose(*axes)
        # NumPy reads the arguments, on a stand-in whose lengths number its axes.
        order = np.empty(range(self.ndim)).transpose(*axes).shape
        selection = replace(self.selection, axes=tuple(self.selection.axes[n] for n in order))
        return stored_array(self.pyramid, selection, tuple(self.chunks[n] for n in order))

    def rechunk(self, chunks: Any = "auto", *args: Any, **options: Any) -> Any:
        if args or any(options.values()) or not is_stored(self):
            return super().rechunk(chunks, *args, **options)
        if isinstance(chunks, dict):
            chunks = [chunks.get(axis, chunks.get(axis - self.ndim)) for axis in range(self.ndim)]
        if isinstance(chunks, list | tuple):
            pairs = zip(chunks, self.chunks, strict=True)
            chunks = tuple(old if new is None else new for new, old in pairs)
        chunks = normalize_chunks(chunks, self.shape, dtype=self.dtype, previous_chunks=self.chunks)
        return stored_array(self.pyramid, self.selection, chunks)

    def copy(self) -> Any:
        if not is_stored(self):
            return super().copy()
        return stored_array(self.pyramid, self.selection, self.chunks)

    def __reduce__(self) -> Any:
        if not is_stored(self):
            return super().__reduce__()
        return stored_array, (self.pyramid, self.selection, self.chunks)


def is_stored(data: Any) -> bool:
    """Whether ``data`` still holds stored values. Assigning into a dask array renames it."""
    return isinstance(data, StoredArray) and data.name == data._name_as_read


def _dask_is_directed() -> bool:
    """Whether the user has chosen where tasks run, or is watching them."""
    settings = (dask.config.get(name, None) for name in ("num_workers", "pool"))
    return bool(get_scheduler() or any(settings) or Callback.active)


def stored_array(
    pyramid: StoredPyramid, selection: Selection | None = None, chunks: Chunks | None = None
) -> StoredArray:
    """A lazy array of a selection from the pyramid's first level; by default, of all of it."""
    selection = selection or Selection.of_all(pyramid.levels[0].source)
    if chunks is None:
        chunks = selection.block_lengths(_large_block(selection.source))
    token = tokenize(pyramid.token, repr(selection.picks), selection.axes, chunks)
    name = f"xvox-read-{token}"
    meta = np.empty((0,) * selection.ndim, selection.dtype)
    plain = dask.array.from_array(
        selection, chunks, name, meta=meta, inline_array=True, fancy=False
    )
    array = StoredArray(plain.dask, name, chunks, meta=meta)
    array.dask.layers[name].collection_annotations[_ORIGIN] = pyramid.origin
    array.pyramid, array.selection, array._name_as_read = pyramid, selection, name
    return array


@dataclass(frozen=True, repr=False, eq=False)
class _Opened:
    pyramid: StoredPyramid | None

    def __deepcopy__(self, memo: object) -> "_Opened":
        return self

    def __reduce__(self) -> Any:
        # The way to a file may hold a credential, which a pickle of loaded values must not.
        return _Opened, (None,)


def encoding_of(data: StoredArray) -> dict[str, object]:
    """Return the encoding by which an opened array still knows its store once it is loaded."""
    return {} if data.pyramid.store is None else {_OPENED: _Opened(data.pyramid)}


def opened_pyramid(data: Any, encoding: Mapping[Any, Any]) -> StoredPyramid | None:
    """Return the pyramid that an array's values are from, unless they were computed."""
    if is_stored(data):
        return cast(StoredArray, data).pyramid
    pyramid = opened.pyramid if isinstance(opened := encoding.get(_OPENED), _Opened) else None
    # copy(data=...) keeps the encoding, and another dtype gives that away.
    return pyramid if pyramid and pyramid.levels[0].source.dtype == data.dtype else None


def without_coarser_levels(data: Any) -> Any:
    """Return the same voxels, cut off from the file's coarser levels."""
    if not is_stored(data) or len(data.pyramid.levels) == 1:
        return data
    alone = replace(data.pyramid, levels=data.pyramid.levels[:1], token=f"{data.pyramid.token}-0")
    return stored_array(alone, data.selection, data.chunks)


def origins_of(data: Any) -> set[SourceInfo]:
    """The files and stores that computing ``data`` would read."""
    layers = data.dask.layers.values() if isinstance(data, dask.array.Array) else ()
    notes = (layer.collection_annotations or {} for layer in layers)
    return {note[_ORIGIN] for note in notes if note.get(_ORIGIN)}


def network_of(data: Any) -> Network:
    return Network(origin.meter for origin in origins_of(data))


def channel_windows(data: Any, kind: str = "windows") -> list[Window | None]:
    """The file's ``windows`` or ``ranges`` for the channels that ``data`` holds; or none."""
    if not is_stored(data) or not (stated := getattr(data.pyramid, kind)):
        return []
    axis = data.pyramid.window_axis
    return [stated[n] for n in ((0,) if axis is None else data.selection.picks[axis])]


def stored_window(data: Any) -> Window | None:
    """The file's display window for the first channel that ``data`` holds."""
    return next(iter(channel_windows(data)), None)


def stored_range(data: Any) -> tuple[float, float] | None:
    """The file's range of values over the channels that ``data`` holds, if it has one for each."""
    stated = channel_windows(data, "ranges")
    ranges = [one for one in stated if one is not None]
    if not ranges or len(ranges) < len(stated):
        return None
    return min(one.low for one in ranges), max(one.high for one in ranges)


def _large_block(source: VoxelSource) -> tuple[int, ...]:
    """Whole stored chunks, up to dask's chunk size. Few large chunks keep graphs small."""
    stored = tuple(map(min, source.chunks, source.shape))
    block, limit = list(stored), parse_bytes(dask.config.get("array.chunk-size"))
    for axes in (range(len(block))[-3:], range(len(block))[:-3]):
        while growing := [axis for axis in axes if block[axis] < source.shape[axis]]:
            if 2 * math.prod(block) * source.dtype.itemsize > limit:
                return tuple(block)
            axis = min(reversed(growing), key=block.__getitem__)
            block[axis] = min(2 * block[axis], source.shape[axis])
    return tuple(block)


def _chunk_numbers(lengths: tuple[int, ...]) -> NDArray[np.int64]:
    return np.repeat(np.arange(len(lengths)), lengths)


def _is_whole(part: Any) -> bool:
    return isinstance(part, slice) and part == slice(None)


def _one_part_per_axis(key: Any, ndim: int) -> tuple[Any, ...] | None:
    """Spell out a key of integers, slices and at most one list. None for any other key."""
    parts = list(key) if isinstance(key, tuple) else [key]
    dots = next((n for n, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[dots : dots + 1] = [slice(None)] * (ndim - len(parts) + (dots < len(parts)))
    others = [part for part in parts if not isinstance(part, slice)]
    if len(parts) != ndim or not all(map(_is_integer_or_list, others)):
        return None
    return tuple(parts) if sum(map(np.ndim, others)) <= 1 else None


def _is_integer_or_list(part: Any) -> bool:
    plain = isinstance(part, int | np.integer | list | np.ndarray)
    return plain and np.asarray(part).dtype.kind in "iu"
