"""Voxels that lie one after another in a file, which may be gzipped, read on demand.
Write voxels one after another in a file, block by block, and gzip that file.
"""

import functools
import io
import itertools
import math
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from zlib_ng import zlib_ng

from xvox.concurrency.pools import CORES
from xvox.concurrency.runner import Runner, check_block
from xvox.containers.checks import reading_voxels, require_sane_shape
from xvox.containers.compression import BEST_DEFLATE_RATIO, GZIP_MAGIC, Inflater, unpacked
from xvox.multiscale.downsample import as_dask
from xvox.storage.location import Location

_TRIAL = 4096  # bytes
_ROWS_PER_READ = 64
_PAUSE = 0.001  # seconds
_MAX_SPAN = 2**23  # bytes that are read at once in order to pick from them

_Fill = Callable[[int, memoryview], None]

_PIECE = 2**22
_LEVEL = 3
_GZIP_START = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # deflate, with no name and no date


@dataclass
class RawSource:
    """``stored_shape`` is in C order. The parts of a colour voxel become a first axis.

    ``record`` is the step in bytes along the first stored axis, if other data lies between.
    """

    location: Location
    offset: int
    stored_shape: tuple[int, ...]
    stored_dtype: np.dtype[Any]
    rescale: tuple[float, float] | None
    record: int | None
    gzipped: bool
    stamp: object

    def __post_init__(self) -> None:
        self._lock, self._starts = threading.RLock(), list[int]()

    def __reduce__(self) -> Any:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def shape(self) -> tuple[int, ...]:
        parts = self.stored_dtype.names
        return (len(parts), *self.stored_shape) if parts else self.stored_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.stored_dtype.names:
            return np.dtype(np.uint8)
        native = self.stored_dtype.newbyteorder("=")
        return native if self.rescale is None else np.result_type(native, np.float32)

    @property
    def chunks(self) -> tuple[int, ...]:
        *others, rows, columns = self.shape
        return (*(1 for _ in others), rows if self.gzipped else min(rows, _ROWS_PER_READ), columns)

    @functools.cached_property
    def _strides(self) -> list[int]:
        sizes, item = self.stored_shape, self.stored_dtype.itemsize
        first, *others = (item * math.prod(sizes[n + 1 :]) for n in range(len(sizes)))
        return [self.record or first, *others]

    @property
    def end(self) -> int:
        last = self._start_of(size - 1 for size in self.stored_shape)
        return last + self.stored_dtype.itemsize

    def _start_of(self, index: Iterable[int]) -> int:
        return self.offset + sum(n * step for n, step in zip(index, self._strides, strict=False))

    def read(self, box: tuple[slice, ...], checked: bool = True) -> NDArray[Any]:
        """With ``checked``, a read that has the last plane goes on to gzip's checksum."""
        cuts = zip(box[-len(self.stored_shape) :], self.stored_shape, strict=True)
        picks = [range(*cut.indices(size)) for cut, size in cuts]
        planes = zip(picks[:-2], self.stored_shape, strict=False)
        last = all(pick[-1] + pick.step >= size for pick, size in planes)
        start = self._start_of(pick[0] for pick in picks[:-2])
        with reading_voxels(self.location, "If the file is truncated or damaged, copy it again."):
            self.location.require_unchanged(self.stamp)
            with self._filler(start, checked and last) as fill:
                stored = self._gather(picks, fill)
        if parts := self.stored_dtype.names:
            return np.stack([stored[part] for part in parts[box[0]]])
        values = stored.astype(self.dtype, copy=False)
        if self.rescale is not None:
            values *= self.rescale[0]
            values += self.rescale[1]
            if values.dtype.kind == "c":
                values += 1j * self.rescale[1]  # the standard scales both parts alike
        return values

    def _gather(self, picks: list[range], fill: _Fill) -> NDArray[Any]:
        """In the file's order, and straight into the result where nothing is to be left out."""
        sizes, out = self.stored_shape, np.empty(list(map(len, picks)), self.stored_dtype)
        axis, first = len(sizes) - 1, int(self.record is not None)
        while axis > first and len(picks[axis]) == sizes[axis]:
            axis -= 1
        if axis == len(sizes) - 1 > first and self._strides[axis - 1] <= _MAX_SPAN:
            axis -= 1  # whole rows cost less than a read for each
        along, inner = picks[axis], [slice(p.start, p.stop, p.step) for p in picks[axis + 1 :]]
        whole = out.shape[axis + 1 :] == sizes[axis + 1 :]
        count = max(_MAX_SPAN // (self._strides[axis] * along.step), 1)
        if along.step == 1 and whole:
            count = len(along)
        elif along.step > 1 and axis < len(sizes) - 2:
            count = 1  # planes that a stride steps over are not read
        for place in itertools.product(*map(range, out.shape[:axis])):
            index = [pick[n] for pick, n in zip(picks, place, strict=False)]
            for done in range(0, len(along), count):
                run, part = along[done : done + count], out[place][done : done + count]
                length = run[-1] + 1 - run[0]
                direct = whole and length == len(run)
                span = part if direct else np.empty((length, *sizes[axis + 1 :]), out.dtype)
                fill(self._start_of([*index, run[0]]), span.reshape(-1).view(np.uint8).data)
                if not direct:
                    part[...] = span[(slice(None, None, run.step), *inner)]
        return out

    @contextmanager
    def _filler(self, start: int, to_the_end: bool) -> Iterator[_Fill]:
        if not self.gzipped:
            with self._file() as file:
                yield functools.partial(_read_into, file)
            return
        with self._turn(start) as file:
            yield functools.partial(self._inflater.fill, file)
            if to_the_end:
                self._inflater.fill(file, self.end, memoryview(b""))
                self._inflater.finish(file)

    @contextmanager
    def _turn(self, start: int) -> Iterator[BinaryIO]:
        """Threads give way to one that starts earlier, whose part would else be inflated twice."""
        self._starts.append(start)
        try:
            while True:
                with self._lock, self._file() as file:
                    try:
                        first = start == min(self._starts)
                        if first and self._inflater.approach(file, start):
                            yield file
                            return
                    except BaseException:
                        # It may have stopped in the middle of a step.
                        self.__dict__.pop("_inflater", None)
                        raise
                if not first:
                    time.sleep(_PAUSE)
        finally:
            self._starts.remove(start)

    @functools.cached_property
    def _inflater(self) -> Inflater:
        return Inflater(self.end)

    @contextmanager
    def _file(self) -> Iterator[BinaryIO]:
        if self.location.is_local:
            with self.location.open() as file:
                yield file
            return
        with self._lock:
            try:
                yield self._remote_file
            except BaseException:
                self.__dict__.pop("_remote_file", None)
                raise

    @functools.cached_property
    def _remote_file(self) -> BinaryIO:
        """Kept, since opening it costs a request."""
        return self.location.open()


def _read_into(file: Any, start: int, buffer: memoryview) -> None:
    file.seek(start)
    if file.readinto(buffer) != len(buffer):
        raise ValueError("it is cut short")


def open_raw(
    location: Location,
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    rescale: tuple[float, float] | None = None,
    record: int | None = None,
) -> RawSource:
    require_sane_shape(shape, "its shape")
    with location.open() as file:
        start, size = file.read(_TRIAL), file.seek(0, io.SEEK_END)
    # The voxels of a pair come first in their file, and may look like gzip's magic.
    likely = location.name.lower().endswith(".gz") or unpacked(start) not in (start, b"")
    gzipped = likely and start.startswith(GZIP_MAGIC)
    source = RawSource(location, offset, shape, dtype, rescale, record, gzipped, location.stamp())
    if source.end > size * (BEST_DEFLATE_RATIO if source.gzipped else 1):
        raise ValueError(
            f"its header needs {source.end} bytes, which {size} cannot hold. "
            "The file is truncated or damaged; copy it again."
        )
    return source


def write_raw(path: Path, start: bytes, data: Any, dtype: np.dtype[Any], runner: Runner) -> None:
    """Blocks are written in whatever order they come, so the source is read once."""
    lazy = as_dask(data, _slab(data.shape, dtype.itemsize))
    if lazy.numblocks[-1] > 1 and lazy.shape[-1] <= 4:
        lazy = lazy.rechunk({lazy.ndim - 1: -1})  # else each colour would take a write a voxel
    with path.open("wb") as file:
        file.truncate(len(start) + math.prod(data.shape) * dtype.itemsize)
    step = _Step(path, len(start), lazy.chunks, lazy.dtype, dtype, runner)
    chunks = tuple((1,) * count for count in lazy.numblocks)
    meta = np.empty((0,) * lazy.ndim, bool)
    written = lazy.map_blocks(step, chunks=chunks, meta=meta, token="xvox-write")
    runner.compute(written, "Writing", lazy.npartitions)
    # The header comes last, so that an interrupted write leaves nothing that opens.
    with path.open("r+b") as file:
        file.write(start)


def _slab(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    inner = (itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return tuple(max(4 * _PIECE // size, 1) for size in inner)


@dataclass(frozen=True)
class _Step:
    path: Path
    offset: int
    chunks: tuple[tuple[int, ...], ...]
    declared: np.dtype[Any]
    stored: np.dtype[Any]
    runner: Runner

    def __call__(self, block: Any, block_id: tuple[int, ...] = ()) -> NDArray[np.bool_]:
        along = list(zip(self.chunks, block_id, strict=True))
        values = check_block(block, [lengths[n] for lengths, n in along], self.declared)
        shape, corner = tuple(map(sum, self.chunks)), [sum(lengths[:n]) for lengths, n in along]
        # From this axis on, the block is one run of the file.
        axis = max((n for n in range(len(shape)) if values.shape[n] < shape[n]), default=0)
        strides = np.cumprod([self.stored.itemsize, *shape[:0:-1]])[::-1]
        starts = self.offset + np.dot(corner, strides)
        for length, stride in zip(values.shape[:axis], strides, strict=False):
            starts = np.add.outer(starts, stride * np.arange(length))
        runs = np.ascontiguousarray(values, self.stored).reshape(np.size(starts), -1)
        with self._open() as file:
            for start, run in zip(np.ravel(starts).tolist(), runs.view(np.uint8), strict=True):
                file.seek(start)
                file.write(run)
        self.runner.tick()
        return np.ones((1,) * values.ndim, bool)

    def _open(self) -> Any:
        try:
            return self.path.open("r+b")
        except FileNotFoundError:
            raise OSError(
                f"{self.path.parent} is not there. On a cluster, every worker must see the "
                "target's folder under the same path."
            ) from None


def compress(source: Path, target: Path, runner: Runner) -> None:
    """Pieces are deflated side by side, and joined in one gzip member, which any tool reads."""
    checksum, size = 0, source.stat().st_size
    with (
        source.open("rb") as raw,
        target.open("wb") as packed,
        ThreadPoolExecutor(CORES) as pool,
        runner.bar("Compressing", -(-size // _PIECE)),
    ):
        packed.write(_GZIP_START)
        pieces = iter(functools.partial(raw.read, _PIECE), b"")
        while batch := list(itertools.islice(pieces, 2 * CORES)):
            for piece, deflated in zip(batch, pool.map(_deflated, batch), strict=True):
                checksum = zlib_ng.crc32(piece, checksum)
                packed.write(deflated)
                runner.tick()
        packed.write(_deflater().flush() + struct.pack("<II", checksum, size % 2**32))


def _deflater() -> Any:
    return zlib_ng.compressobj(_LEVEL, wbits=-zlib_ng.MAX_WBITS)


def _deflated(piece: bytes) -> bytes:
    deflater = _deflater()
    return bytes(deflater.compress(piece) + deflater.flush(zlib_ng.Z_SYNC_FLUSH))
