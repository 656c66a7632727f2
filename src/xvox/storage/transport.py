"""`Transport`, the interface for reading bytes, and its implementation for local files.

A transport remembers the version of each file that it reads in spans, and raises if the file
changes, so that bytes of two versions are never mixed. `Remote` is the base of the HTTP and fsspec
ones.
"""

import asyncio
import contextlib
import copy
import io
import itertools
import os
import socket
import zlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from xvox.concurrency.pools import CORES
from xvox.storage.stats import TrafficCounter

CHANGED = "it has changed since it was opened; open it again"

# A file's validators by name, such as "size" and "etag". A reply may lack some.
Version = Mapping[str, object]

FORBIDDEN_REMEDY = (
    "if the server answers 403 for absent files, as buckets that forbid listing do, pass "
    "storage_options={'forbidden_is_absent': True}"
)

_HOST = socket.gethostname()
_MAX_VERSIONS_PICKLED = 16
_HEADER_BYTES = 2**14

# A transfer that averages fewer bytes a second than this runs out of time.
MIN_RATE = 512


def require_same(old: Version, new: Version, strict: bool = False) -> None:
    """Raise if a validator that both versions have differs.

    Mirrors give the same content different dates, so equal ETags outweigh dates unless ``strict``.
    """
    shared = old.keys() & new.keys()
    if "etag" in shared and not strict:
        shared -= {"modified"}
    if any(old[name] != new[name] for name in shared):
        raise OSError(CHANGED)


@dataclass(frozen=True, eq=False)
class _Inode:
    """Tell a file from a replacement that has the same size and date.

    Files differ only if both inode number and ctime do: chmod changes the ctime alone, and FAT
    renumbers inodes.
    """

    host: str
    number: int
    ctime: int

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Inode) and (
            self.host != other.host or self.number == other.number or self.ctime == other.ctime
        )

    def __hash__(self) -> int:
        return 0


def _get_local_version(status: os.stat_result) -> Version:
    inode = _Inode(_HOST, status.st_ino, status.st_ctime_ns)
    return {"size": status.st_size, "modified": status.st_mtime_ns, "inode": inode}


class Span(NamedTuple):
    """The bytes ``start:end``. A negative start counts from the end, and then ``end`` is None."""

    start: int
    end: int | None

    @property
    def length(self) -> int:
        return -self.start if self.end is None else self.end - self.start

    def within(self, size: int) -> slice:
        return slice(*slice(self.start, self.end).indices(size)[:2])


class Part(NamedTuple):
    """Bytes of a file of ``size`` bytes. If ``is_reliable``, every edit changes ``version``."""

    data: bytes
    size: int | None = None
    version: Version = {}  # noqa: RUF012
    is_reliable: bool = True

    @property
    def validators(self) -> Version:
        return self.version if self.size is None else {**self.version, "size": self.size}


class Listing(NamedTuple):
    """The sorted names of the entries in a folder."""

    folders: list[str]
    files: list[str]


class TooLargeError(OSError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"it is larger than {limit} bytes, the most that it can validly hold")

    def __reduce__(self) -> Any:
        return OSError, self.args


class Transport:
    """Each call of `open` has its own picklable transport. Its errors do not name the file."""

    threads = CORES
    has_folders = False  # whether a URL may be listed, to find out if it is a folder

    def __init__(self, meter: TrafficCounter | None = None) -> None:
        self.meter = meter or TrafficCounter()
        self._versions: dict[str, Version] = {}
        self._opened: set[str] = set()
        self.listings: dict[str, Listing] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A store may have thousands of shards. Pickle a few versions; checking its metadata detects
        # a replaced store.
        opened, versions = self._opened.copy(), self._versions.copy()
        kept = {
            path: versions[path]
            for path in (*opened, *itertools.islice(versions, _MAX_VERSIONS_PICKLED))
        }
        return self.__dict__ | {"_versions": kept, "_opened": opened, "listings": {}}

    def read_whole(self, path: str, limit: int) -> bytes:
        """Raise FileNotFoundError only if the file is absent."""
        raise NotImplementedError

    def read_document(self, path: str, limit: int) -> bytes:
        """Read metadata. A remote transport raises if it has changed since it was first read."""
        return self.read_whole(path, limit)

    def list_folder(self, path: str) -> Listing:
        raise OSError("its files cannot be listed; use a local folder or a bucket")

    def _read_span(self, path: str, span: Span) -> Part:
        raise NotImplementedError

    def read_span(self, path: str, span: Span) -> Part:
        """Read a span, which is cut short only by the end of the file."""
        part = self._read_span(path, span)
        validators = part.validators
        if (known := self._versions.setdefault(path, validators)) != validators:
            require_same(known, validators)
            self._versions[path] = {**validators, **known}
        return part

    def read_start(self, path: str, length: int) -> Part:
        """Read a file's header. Later span reads, even after pickling, raise if it changed."""
        part = self.read_span(path, Span(0, length))
        self._opened.add(path)
        return part

    def size(self, path: str) -> int:
        size = self.read_span(path, Span(0, 1)).size
        assert size is not None
        return size

    def stamp(self, path: str) -> object:
        """Return a value that changes when the file does, or None if that would take a request."""
        return None

    def require_unchanged(self, path: str, stamp: object) -> None:
        if self.stamp(path) != stamp:
            raise OSError(CHANGED)


class Local(Transport):
    def read_whole(self, path: str, limit: int) -> bytes:
        with self._open(path) as file:
            size = os.fstat(file.fileno()).st_size
            data = file.read(size + 1) if size <= limit else b""
            # A device or a growing file holds more than its size says.
            if len(data) > size:
                data += file.read(limit + 1 - len(data))
        if max(size, len(data)) > limit:
            raise TooLargeError(limit)
        return data

    def _read_span(self, path: str, span: Span) -> Part:
        with self._open(path) as file:
            status = os.fstat(file.fileno())
            cut = span.within(status.st_size)
            file.seek(cut.start)
            data = file.read(max(cut.stop - cut.start, 0))
            return Part(data, status.st_size, _get_local_version(status))

    def list_folder(self, path: str) -> Listing:
        """List a broken link as a file. Skip pipes and devices, since a read might never end."""
        entries = sorted(Path(path).iterdir(), key=lambda entry: entry.name)
        return Listing(
            [entry.name for entry in entries if entry.is_dir()],
            [entry.name for entry in entries if entry.is_file() or not entry.exists()],
        )

    def stamp(self, path: str) -> object:
        return tuple(_get_local_version(Path(path).stat()).values())

    def _open(self, path: str) -> BinaryIO:
        try:
            return Path(path).open("rb")
        except (FileNotFoundError, NotADirectoryError):
            if Path(path).is_symlink():
                raise OSError("it is a link to content that is not here; fetch it") from None
            raise FileNotFoundError("it does not exist") from None


class SpanFile(io.RawIOBase):
    """A seekable file over spans, for libraries that want one."""

    _MIN_REQUEST_BYTES = 2**16

    def __init__(self, transport: Transport, path: str) -> None:
        self._transport, self._path, self._position = transport, path, 0
        first = transport.read_start(path, self._MIN_REQUEST_BYTES)
        self._size = transport.size(path) if first.size is None else first.size
        self._start, self._buffer = 0, first.data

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
        if start < self._start or end > self._start + len(self._buffer):
            # Near the end of the file, extend the read backwards, where a zip has its directory.
            first = max(min(start, self._size - self._MIN_REQUEST_BYTES), 0)
            span = Span(first, max(end, first + self._MIN_REQUEST_BYTES))
            self._start, self._buffer = first, self._transport.read_span(self._path, span).data
            if end > first + len(self._buffer):
                raise OSError("it is cut short")
        buffer[: end - start] = self._buffer[start - self._start : end - self._start]
        self._position = end
        return end - start


class Remote(Transport):
    def __init__(self) -> None:
        super().__init__()
        self._documents: dict[str, Version] = {}
        # The first bytes of files whose version may stay the same when they are replaced.
        self._headers: dict[str, tuple[Span, Version]] = {}

    def __getstate__(self) -> dict[str, Any]:
        own = {"_documents": self._documents.copy(), "_headers": self._headers.copy()}
        return super().__getstate__() | own

    def start_afresh(self) -> "Remote":
        """Return a transport to the same storage that remembers no file's version."""
        fresh = copy.copy(self)
        Remote.__init__(fresh)
        return fresh

    def _read_whole(self, path: str, limit: int) -> Part:
        raise NotImplementedError

    def _read_document(self, path: str, limit: int) -> Part:
        return self._read_whole(path, limit)

    def read_whole(self, path: str, limit: int) -> bytes:
        return self._read_whole(path, limit).data

    def read_document(self, path: str, limit: int) -> bytes:
        part = self._read_document(path, limit)
        version = _add_checksum(part)
        # Compare dates too: a replaced store may have identical metadata, and so the same ETag.
        try:
            require_same(self._documents.setdefault(path, version), version, strict=True)
        except OSError as error:
            remedy = "If its server gives unchanged files new dates or tags, pass check_etags=False"
            raise OSError(f"{error}. {remedy} in storage_options") from None
        return part.data

    def read_start(self, path: str, length: int) -> Part:
        part = super().read_start(path, length)
        if not part.is_reliable and part.data:
            header = part._replace(data=part.data[:_HEADER_BYTES])
            seen = Span(0, len(header.data)), _add_checksum(header)
            require_same(self._headers.setdefault(path, seen)[1], seen[1])
        return part

    def require_unchanged(self, path: str, stamp: object) -> None:
        if path in self._headers:
            span, version = self._headers[path]
            require_same(version, _add_checksum(self.read_span(path, span)))


def _add_checksum(part: Part) -> Version:
    return {**part.validators, "checksum": zlib.crc32(part.data)}


@contextlib.asynccontextmanager
async def keep_pace(timeout: float) -> AsyncIterator[Callable[[int], None]]:
    """Raise TimeoutError if a transfer falls ``timeout`` seconds behind `MIN_RATE`.

    The caller reports each piece's size to the yielded function.
    """
    now = asyncio.get_running_loop().time
    end = now() + timeout

    def count(size: int) -> None:
        nonlocal end
        # Each piece extends the deadline, but never beyond one timeout from now.
        end = min(end + size / MIN_RATE, now() + timeout)
        deadline.reschedule(end)

    async with asyncio.timeout_at(end) as deadline:
        yield count
