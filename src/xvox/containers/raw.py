"""Voxels that lie one after another in a file, which may be gzipped, read on demand."""

import functools
import io
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from xvox.containers.checks import reading_voxels, require_sane_shape
from xvox.containers.compression import BEST_DEFLATE_RATIO, GZIP_MAGIC, Inflater, unpacked
from xvox.storage.location import Location

_TRIAL = 4096  # bytes
_ROWS_PER_READ = 64
_PAUSE = 0.001  # seconds
_MAX_SPAN = 2**23  # bytes that are read at once in order to pick from them

_Fill = Callable[[int, memoryview], None]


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
