"""Read, on demand, voxels that are stored contiguously in a file, which may be gzipped."""

import functools
import io
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from xvox.containers.checks import explain_read_errors, require_sane_shape
from xvox.containers.compression import BEST_DEFLATE_RATIO, GZIP_MAGIC, Inflater, decompress_start
from xvox.multiscale.chunks import Box
from xvox.storage.location import Location

_SNIFF_BYTES = 4096
_ROWS_PER_READ = 64
_WAIT_SECONDS = 0.001
_MAX_SPAN_BYTES = 2**23  # read at once when only some of them are wanted

_Fill = Callable[[int, memoryview], None]  # fills a buffer with the bytes from an offset


@dataclass
class RawSource:
    """A `VoxelSource` in C order. The components of colour voxels become its first axis.

    ``record`` is the step in bytes along the first stored axis, if other data lies in between.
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
        self._lock = threading.RLock()
        self._waiting: list[int] = []  # the start offsets of the reads in progress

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

    @property
    def is_threaded(self) -> bool:
        """A stream is inflated in order, so dask's threads would only add a copy."""
        return self.gzipped

    @functools.cached_property
    def _strides(self) -> list[int]:
        sizes, item = self.stored_shape, self.stored_dtype.itemsize
        first, *others = (item * math.prod(sizes[n + 1 :]) for n in range(len(sizes)))
        return [self.record or first, *others]

    @property
    def end(self) -> int:
        last = self._compute_offset(size - 1 for size in self.stored_shape)
        return last + self.stored_dtype.itemsize

    def _compute_offset(self, index: Iterable[int]) -> int:
        return self.offset + sum(n * step for n, step in zip(index, self._strides, strict=False))

    def read(self, box: Box, checked: bool = True) -> NDArray[Any]:
        """If ``checked``, a read that includes the last plane also verifies gzip's checksum."""
        cuts = zip(box[-len(self.stored_shape) :], self.stored_shape, strict=True)
        ranges = [range(*cut.indices(size)) for cut, size in cuts]
        planes = zip(ranges[:-2], self.stored_shape, strict=False)
        has_last_plane = all(wanted[-1] + wanted.step >= size for wanted, size in planes)
        start = self._compute_offset(wanted[0] for wanted in ranges[:-2])
        with explain_read_errors(
            self.location, "If the file is truncated or damaged, copy it again."
        ):
            self.location.require_unchanged(self.stamp)
            stored = self._inflate_whole(ranges) if self.gzipped and checked else None
            if stored is None:
                with self._open_filler(start, checked and has_last_plane) as fill:
                    stored = self._gather(ranges, fill)
        if parts := self.stored_dtype.names:
            return np.stack([stored[part] for part in parts[box[0]]])
        values = stored.astype(self.dtype, copy=False)
        if self.rescale is not None:
            values *= self.rescale[0]
            values += self.rescale[1]
            if values.dtype.kind == "c":
                values += 1j * self.rescale[1]  # the standard scales both parts alike
        return values

    def _inflate_whole(self, ranges: list[range]) -> NDArray[Any] | None:
        """Read in one fast pass if all voxels are wanted. Return None if not, or if that fails."""
        if tuple(map(len, ranges)) != self.stored_shape:
            return None
        inflater = self._inflater.make_one_pass()
        # ISA-L also refuses some valid headers of later gzip members, so zlib-ng has the last word.
        with suppress(ValueError), self._file() as file:
            stored = self._gather(ranges, functools.partial(inflater.fill, file))
            inflater.finish(file)
            return stored
        return None

    def _gather(self, ranges: list[range], fill: _Fill) -> NDArray[Any]:
        """Read in the file's order, and straight into the result where nothing is skipped."""
        sizes = self.stored_shape
        result = np.empty(list(map(len, ranges)), self.stored_dtype)
        # Each read is a run along `axis`, with all of every later axis. It never crosses records.
        axis, outermost = len(sizes) - 1, int(self.record is not None)
        while axis > outermost and len(ranges[axis]) == sizes[axis]:
            axis -= 1
        if axis == len(sizes) - 1 > outermost and self._strides[axis - 1] <= _MAX_SPAN_BYTES:
            axis -= 1  # reading whole rows costs less than a read for each
        along = ranges[axis]
        inner = [slice(wanted.start, wanted.stop, wanted.step) for wanted in ranges[axis + 1 :]]
        is_whole = result.shape[axis + 1 :] == sizes[axis + 1 :]
        count = max(_MAX_SPAN_BYTES // (self._strides[axis] * along.step), 1)
        if along.step == 1 and is_whole:
            count = len(along)
        elif along.step > 1 and axis < len(sizes) - 2:
            count = 1  # planes that a stride steps over are not read
        for outer in itertools.product(*map(range, result.shape[:axis])):
            index = [wanted[n] for wanted, n in zip(ranges, outer, strict=False)]
            for done in range(0, len(along), count):
                run, part = along[done : done + count], result[outer][done : done + count]
                length = run[-1] + 1 - run[0]
                is_direct = is_whole and length == len(run)
                span = part if is_direct else np.empty((length, *sizes[axis + 1 :]), result.dtype)
                fill(self._compute_offset([*index, run[0]]), span.reshape(-1).view(np.uint8).data)
                if not is_direct:
                    part[...] = span[(slice(None, None, run.step), *inner)]
        return result

    @contextmanager
    def _open_filler(self, start: int, to_the_end: bool) -> Iterator[_Fill]:
        if not self.gzipped:
            with self._file() as file:
                yield functools.partial(_read_into, file)
            return
        with self._wait_for_turn(start) as file:
            yield functools.partial(self._inflater.fill, file)
            if to_the_end:
                self._inflater.fill(file, self.end, memoryview(b""))
                self._inflater.finish(file)

    @contextmanager
    def _wait_for_turn(self, start: int) -> Iterator[BinaryIO]:
        """Let the read that starts earliest go first, or its part would be inflated twice."""
        self._waiting.append(start)
        try:
            while True:
                with self._lock, self._file() as file:
                    try:
                        is_first = start == min(self._waiting)
                        if is_first and self._inflater.approach(file, start):
                            yield file
                            return
                    except BaseException:
                        # The inflater may have stopped in the middle of a step.
                        self.__dict__.pop("_inflater", None)
                        raise
                if not is_first:
                    time.sleep(_WAIT_SECONDS)
        finally:
            self._waiting.remove(start)

    @functools.cached_property
    def _inflater(self) -> Inflater:
        return Inflater(self.end)

    @contextmanager
    def _file(self) -> Iterator[BinaryIO]:
        """Yield the open file. NRRD's source overrides this, to skip a header before the gzip."""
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
        """A remote file stays open, since opening it costs a request."""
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
        start, size = file.read(_SNIFF_BYTES), file.seek(0, io.SEEK_END)
    # A file without a header starts with voxels, which may happen to equal gzip's magic.
    is_plausible = location.name.lower().endswith(".gz") or decompress_start(start) not in (
        start,
        b"",
    )
    gzipped = is_plausible and start.startswith(GZIP_MAGIC)
    source = RawSource(location, offset, shape, dtype, rescale, record, gzipped, location.stamp())
    if source.end > size * (BEST_DEFLATE_RATIO if source.gzipped else 1):
        raise ValueError(
            f"its header needs {source.end} bytes, which {size} cannot hold. "
            "The file is truncated or damaged; copy it again."
        )
    return source
