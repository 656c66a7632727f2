"""What every way of getting bytes provides, and the way for local files."""

import io
import itertools
import os
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from xvox.flow.meter import Meter
from xvox.flow.process import CORES

_VERSIONS_PICKLED = 16


class Span(NamedTuple):
    """Bytes ``start:end``, where a negative start counts from the file's end and has no end."""

    start: int
    end: int | None

    @property
    def length(self) -> int:
        return -self.start if self.end is None else self.end - self.start

    def within(self, size: int) -> slice:
        return slice(*slice(self.start, self.end).indices(size)[:2])


class Part(NamedTuple):
    """Bytes of a file of ``size``, whose ``version`` changes when its content does."""

    data: bytes
    size: int | None = None
    version: object = None


class TooLargeError(OSError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"it is larger than {limit} bytes, the most that it could rightly be")

    def __reduce__(self) -> Any:
        return OSError, self.args


class Transport:
    """One per opening. It can be pickled, and its errors leave naming the file to the caller."""

    threads = CORES

    def __init__(self, meter: Meter | None = None) -> None:
        self.meter = meter or Meter()
        self._versions: dict[str, tuple[object, ...]] = {}

    def __getstate__(self) -> dict[str, Any]:
        first = itertools.islice(self._versions.copy().items(), _VERSIONS_PICKLED)
        return self.__dict__ | {"_versions": dict(first)}

    def read_whole(self, path: str, limit: int) -> bytes:
        """Raise FileNotFoundError only if the file is absent."""
        raise NotImplementedError

    def _read_span(self, path: str, span: Span) -> Part:
        raise NotImplementedError

    def read_span(self, path: str, span: Span) -> Part:
        """The bytes stop early only at the file's end. Spans of two versions are never mixed."""
        part = self._read_span(path, span)
        known = self._versions.setdefault(path, part[1:])
        if any(
            None not in pair and pair[0] != pair[1] for pair in zip(known, part[1:], strict=True)
        ):
            raise OSError("it has changed since it was opened; open it again")
        return part

    def size(self, path: str) -> int:
        size = self.read_span(path, Span(0, 1)).size
        assert size is not None
        return size

    def stamp(self, path: str) -> object:
        """What changes when the file is rewritten, where that costs no request."""
        return None


class Local(Transport):
    def read_whole(self, path: str, limit: int) -> bytes:
        with self._open(path) as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise TooLargeError(limit)
            return file.read()

    def _read_span(self, path: str, span: Span) -> Part:
        with self._open(path) as file:
            status = os.fstat(file.fileno())
            cut = span.within(status.st_size)
            file.seek(cut.start)
            return Part(file.read(max(cut.stop - cut.start, 0)), status.st_size, status.st_mtime_ns)

    def stamp(self, path: str) -> object:
        return Path(path).stat().st_mtime_ns

    def _open(self, path: str) -> BinaryIO:
        try:
            return Path(path).open("rb")
        except (FileNotFoundError, NotADirectoryError):
            if Path(path).is_symlink():
                raise OSError("it is a link to content that is not here; fetch it") from None
            raise FileNotFoundError("it does not exist") from None


class SpanFile(io.RawIOBase):
    """A seekable file over spans, for libraries that want one."""

    _LEAST_REQUEST = 2**16

    def __init__(self, transport: Transport, path: str) -> None:
        self._transport, self._path, self._position = transport, path, 0
        first = transport.read_span(path, Span(0, self._LEAST_REQUEST))
        self._size = transport.size(path) if first.size is None else first.size
        self._start, self._held = 0, first.data

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("it is cut short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self._size)
        if start >= end:
            return 0
        if start < self._start or end > self._start + len(self._held):
            # Near the end it reads back instead, where a zip has its directory.
            first = max(min(start, self._size - self._LEAST_REQUEST), 0)
            span = Span(first, max(end, first + self._LEAST_REQUEST))
            self._start, self._held = first, self._transport.read_span(self._path, span).data
        buffer[: end - start] = self._held[start - self._start : end - self._start]
        self._position = end
        return end - start
