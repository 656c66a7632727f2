"""`StoredArray`, the dask array in every array that `open` returns, and what it records about its
file.

Slicing, transposing or rechunking one gives another, which reads only the chunks that it covers and
can still find the file's pyramid. Any operation that computes returns a plain dask array, so stored
levels cannot go stale.
"""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import dask.array
import numpy as np
from dask.array.core import normalize_chunks
from dask.base import tokenize
from dask.utils import parse_bytes

from xvox._compat import dask as compat
from xvox.geometry.affines import Floats
from xvox.geometry.window import Window
from xvox.multiscale.chunks import choose_dask_block
from xvox.multiscale.source import Selection, VoxelSource, count_runs
from xvox.storage.stats import Network, TrafficCounter

_OPENED = "xvox_opened"


@dataclass(frozen=True)
class SourceInfo:
    """The file or store that was opened, and the count of its traffic."""

    address: str
    meter: TrafficCounter
    members: frozenset[str] = frozenset()  # the files of an image that spans several

    @property
    def addresses(self) -> frozenset[str]:
        return self.members | {self.address}


@dataclass(frozen=True, eq=False)
class StoredLevel:
    """One resolution of an image. ``index_to_world`` applies to the source's last three axes."""

    source: VoxelSource
    index_to_world: Floats


@dataclass(frozen=True, eq=False)
class StoredPyramid:
    """Levels of one image, finest first. They differ by a scale and a shift along each axis."""

    levels: tuple[StoredLevel, ...]
    # The file that is read, or the files if the voxels are computed from several.
    origin: SourceInfo | frozenset[SourceInfo] | None = None
    # The file's display windows: one for all, or one per index of ``window_axis``.
    windows: tuple[Window | None, ...] = ()
    window_axis: int | None = None
    # The file's value ranges, each held as a Window: one for all, or one per channel.
    ranges: tuple[Window | None, ...] = ()
    # Metadata that the reader passes on to writers. It is valid while the values are unchanged.
    store: object = None
    # Each open gets its own dask keys, since the file may have changed.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    # Whether the coarser levels only stand in for the first, which makes them fit for display only.
    is_preview: bool = False
    # What a picture may draw in place of ``levels``. The first has the same values as theirs.
    previews: tuple[StoredLevel, ...] = ()


class StoredArray(dask.array.Array, metaclass=compat.EqualToBase):
    pyramid: StoredPyramid
    selection: Selection
    _name_as_read: str

    def __getitem__(self, key: Any) -> Any:
        parts = _expand_key(key, self.ndim) if is_stored(self) else None
        if parts is None:
            return super().__getitem__(key)
        selection = self.selection.narrow(parts)
        chunks = tuple(
            _index_chunks(lengths, part)
            for lengths, part in zip(self.chunks, parts, strict=True)
            if isinstance(part, slice) or np.ndim(part)
        )
        return make_stored_array(self.pyramid, selection, chunks)

    def __array__(self, dtype: Any = None, copy: Any = None, **options: Any) -> Any:
        """Read directly if possible, since dask needs twice the memory to join its blocks."""
        direct = is_stored(self) and getattr(self.selection.source, "is_threaded", False)
        if not direct or copy is False or options or compat.has_custom_scheduling():
            return super().__array__(dtype, copy, **options)
        values = np.asarray(self.selection.read(), dtype)
        # Libraries such as PyTorch refuse an array that runs backwards.
        return values.copy() if min(values.strides, default=0) < 0 else values

    def transpose(self, *axes: Any) -> Any:
        if not is_stored(self):
            return super().transpose(*axes)
        # Let NumPy parse the arguments, on a dummy array whose axis n has length n.
        order = np.empty(range(self.ndim)).transpose(*axes).shape
        selection = replace(self.selection, axes=tuple(self.selection.axes[n] for n in order))
        return make_stored_array(self.pyramid, selection, tuple(self.chunks[n] for n in order))

    def rechunk(self, chunks: Any = "auto", *args: Any, **options: Any) -> Any:
        if args or any(options.values()) or not is_stored(self):
            return super().rechunk(chunks, *args, **options)
        if isinstance(chunks, dict):
            chunks = [chunks.get(axis, chunks.get(axis - self.ndim)) for axis in range(self.ndim)]
        if isinstance(chunks, list | tuple):
            pairs = zip(chunks, self.chunks, strict=True)
            chunks = tuple(old if new is None else new for new, old in pairs)
        chunks = normalize_chunks(chunks, self.shape, dtype=self.dtype, previous_chunks=self.chunks)
        return make_stored_array(self.pyramid, self.selection, chunks)

    def copy(self) -> Any:
        if not is_stored(self):
            return super().copy()
        return make_stored_array(self.pyramid, self.selection, self.chunks)

    def __reduce__(self) -> Any:
        if not is_stored(self):
            return super().__reduce__()
        return make_stored_array, (self.pyramid, self.selection, self.chunks)


def is_stored(data: Any) -> bool:
    """Return whether ``data`` still holds stored values. ``data[...] = x`` changes its name."""
    return isinstance(data, StoredArray) and data.name == data._name_as_read


def make_stored_array(
    pyramid: StoredPyramid, selection: Selection | None = None, chunks: compat.Chunks | None = None
) -> StoredArray:
    """Return a lazy array of a selection from the pyramid's first level, by default all of it."""
    selection = selection or Selection.from_source(pyramid.levels[0].source)
    if chunks is None:
        source = selection.source
        voxels = parse_bytes(dask.config.get("array.chunk-size")) // source.dtype.itemsize
        chunks = selection.get_block_lengths(choose_dask_block(source.shape, source.chunks, voxels))
    token = tokenize(pyramid.token, repr(selection.picks), selection.axes, chunks)
    name = f"xvox-read-{token}"
    record = pyramid, selection  # lets a preview find the levels from a computed array's graph
    array = compat.wrap_as_subclass(StoredArray, selection, chunks, name, pyramid.origin, record)
    array.pyramid, array.selection, array._name_as_read = pyramid, selection, name
    return array


@dataclass(frozen=True, repr=False, eq=False)
class _Opened:
    pyramid: StoredPyramid | None

    def __deepcopy__(self, memo: object) -> "_Opened":
        return self

    def __reduce__(self) -> Any:
        # A source may hold credentials, which must stay out of a pickle of loaded values.
        return _Opened, (None,)


def make_encoding(data: StoredArray) -> dict[str, object]:
    """Return the xarray encoding that lets `find_opened_pyramid` find the pyramid after loading."""
    return {} if data.pyramid.store is None else {_OPENED: _Opened(data.pyramid)}


def find_opened_pyramid(data: Any, encoding: Mapping[Any, Any]) -> StoredPyramid | None:
    """Return the pyramid that the values were read from, even if loaded. Arithmetic loses it."""
    if is_stored(data):
        return cast(StoredPyramid, data.pyramid)
    opened = encoding.get(_OPENED)
    pyramid = opened.pyramid if isinstance(opened, _Opened) else None
    # copy(data=...) keeps the encoding. A changed dtype reveals that the values are new.
    return pyramid if pyramid and pyramid.levels[0].source.dtype == data.dtype else None


def drop_coarser_levels(data: Any) -> Any:
    """Return the same voxels, cut off from the file's coarser levels."""
    if not is_stored(data) or len(data.pyramid.levels) == 1:
        return data
    alone = replace(data.pyramid, levels=data.pyramid.levels[:1], token=f"{data.pyramid.token}-0")
    return make_stored_array(alone, data.selection, data.chunks)


def find_origins(data: Any) -> set[SourceInfo]:
    """Return the files and stores that computing ``data`` would read."""
    found = compat.read_origins(data) if isinstance(data, dask.array.Array) else ()
    return set().union(*(each if isinstance(each, frozenset) else {each} for each in found))


def get_network(data: Any) -> Network:
    return Network(origin.meter for origin in find_origins(data))


def get_channel_windows(data: Any, kind: str = "windows") -> list[Window | None]:
    """Return the file's ``windows`` or ``ranges`` for the channels in ``data``, if it has any."""
    if not is_stored(data) or not (stated := getattr(data.pyramid, kind)):
        return []
    axis = data.pyramid.window_axis
    return [stated[n] for n in ((0,) if axis is None else data.selection.picks[axis])]


def get_stored_window(data: Any) -> Window | None:
    """Return the file's display window for the first channel in ``data``."""
    return next(iter(get_channel_windows(data)), None)


def get_stored_range(data: Any) -> tuple[float, float] | None:
    """Return the file's range of values over the channels in ``data``, if each has one."""
    stated = get_channel_windows(data, "ranges")
    ranges = [window for window in stated if window is not None]
    if not ranges or len(ranges) < len(stated):
        return None
    return min(window.low for window in ranges), max(window.high for window in ranges)


def _index_chunks(lengths: tuple[int, ...], part: Any) -> tuple[int, ...]:
    """Return the chunk lengths that remain along an axis after indexing it with ``part``."""
    if isinstance(part, slice) and part == slice(None):
        return lengths
    return count_runs(np.repeat(np.arange(len(lengths)), lengths)[part])


def _expand_key(key: Any, ndim: int) -> tuple[Any, ...] | None:
    """Return one index per axis for a key of integers, slices and at most one list, or None."""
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
