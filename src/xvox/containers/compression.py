"""Know a gzipped file by its content.
Read anywhere in a gzip or deflate stream, without inflating it from its start each time.
Decompress bytes in memory, and stop at a limit whatever they would grow to.

Each function raises ValueError past the limit, and its library's own error for other damage.
"""

import bisect
import bz2
import contextlib
import functools
import gzip
import io
import lzma
import math
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from zlib_ng import zlib_ng

GZIP_MAGIC = b"\x1f\x8b"
BEST_DEFLATE_RATIO = 1032

_FETCHED, _FED, _MAX_STEP = 2**20, 2**16, 2**18
_MIN_GAP, _MAX_MARKS = 2**20, 1024  # a mark takes up to 100 kB
_MAX_TAIL = 2**26

Bytes = bytes | memoryview

_NOT_PADDING = re.compile(rb"[^\0]")
_MAX_ZSTD_BLOCK = 2**17

GZIP, _ZLIB_WBITS = 31, 15


def unpacking(file: BinaryIO) -> BinaryIO | gzip.GzipFile:
    """Browsers unpack a download and keep its name, so the name cannot be trusted."""
    file.seek(0)
    magic = file.read(2)
    file.seek(0)
    return gzip.GzipFile(fileobj=file) if magic == GZIP_MAGIC else file


def unpacked(start: bytes) -> bytes:
    """The first bytes of a file's content, whether or not it is gzipped."""
    if not start.startswith(GZIP_MAGIC):
        return start
    content = b""
    with (
        contextlib.suppress(EOFError, OSError, zlib.error),
        gzip.GzipFile(fileobj=io.BytesIO(start)) as file,
    ):
        # A member may be short or empty.
        while len(content) < 1024 and (piece := file.read1(1024 - len(content))):
            content += piece
    return content or start


class _Checkpoint(NamedTuple):
    position: int
    consumed: int
    stream: Any


class Inflater:
    """Keeps copies of the stream's state, its running checksum included. For one thread."""

    def __init__(self, length: int | None, start: int = 0, raw: bool = False) -> None:
        """The stream is at ``start`` in the file. Without its ``length``, no copies are kept."""
        self._gap = math.inf if length is None else max(_MIN_GAP, length // _MAX_MARKS)
        self._raw, self._name = raw, "deflate" if raw else "gzip"
        self._marks = [
            _Checkpoint(0, start, zlib_ng.decompressobj(-zlib_ng.MAX_WBITS if raw else GZIP))
        ]
        self._held_from, self._held = 0, memoryview(b"")
        self._resume(self._marks[0])

    def _resume(self, mark: _Checkpoint) -> None:
        self._position, self._consumed = mark.position, mark.consumed
        self._stream = mark.stream.copy()

    def approach(self, file: BinaryIO, start: int) -> bool:
        """Go a short way towards ``start``, and tell whether that was all of it."""
        mark = self._marks[bisect.bisect(self._marks, start, key=lambda one: one.position) - 1]
        if not mark.position <= self._position <= start:
            self._resume(mark)
        goal = min(start, self._position + _MIN_GAP)
        while self._position < goal:
            self._step(file, goal - self._position)
        return goal == start

    def fill(self, file: BinaryIO, start: int, buffer: memoryview) -> None:
        while not self.approach(file, start):
            pass
        while (done := self._position - start) < len(buffer):
            piece = self._step(file, len(buffer) - done)
            buffer[done : done + len(piece)] = piece

    def finish(self, file: BinaryIO) -> None:
        """Go on to the checksum."""
        limit = self._position + _MAX_TAIL
        while not self._stream.eof and self._position < limit:
            self._step(file, _MAX_STEP)

    def pieces(self, file: BinaryIO) -> Iterator[bytes]:
        """Yield the rest of a deflate stream, or of a gzip member."""
        while not self._stream.eof:
            yield self._step(file, _MAX_STEP)

    def _input(self, file: BinaryIO) -> memoryview:
        if not 0 <= self._consumed - self._held_from < len(self._held):
            file.seek(self._consumed)
            self._held_from, self._held = self._consumed, memoryview(file.read(_FETCHED))
        return self._held[self._consumed - self._held_from :][:_FED]

    def _start_member(self, file: BinaryIO) -> None:
        """Members may follow one another, with zeros between them."""
        if self._raw:
            raise ValueError("its deflate stream is cut short")
        while (fed := self._input(file)) and not fed[0]:
            self._consumed += len(fed) - len(bytes(fed).lstrip(b"\0"))
        self._stream = zlib_ng.decompressobj(GZIP)

    def _step(self, file: BinaryIO, most: int) -> bytes:
        if self._stream.eof:
            self._start_member(file)
        if self._position >= self._marks[-1].position + self._gap:
            self._marks.append(_Checkpoint(self._position, self._consumed, self._stream.copy()))
        fed = self._input(file)
        try:
            piece: bytes = self._stream.decompress(fed, min(most, _MAX_STEP))
        except zlib_ng.error as error:  # type: ignore[misc]
            raise ValueError(f"its {self._name} stream is damaged: {error}") from error
        if not (piece or fed or self._stream.eof):
            raise ValueError(f"its {self._name} stream is cut short")
        left = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
        self._consumed += len(fed) - len(left)
        self._position += len(piece)
        return piece


def _decompress_streams(
    name: str, start: Callable[[], Any], magic: bytes, data: Bytes, limit: int
) -> bytes:
    """Join the streams that follow one another, with any zeros between them."""
    view, place, pieces, room = memoryview(data), 0, list[bytes](), limit
    stream, step = start(), len(view)
    while True:
        if not (fed := view[place : place + step]):
            raise ValueError(f"its {name} data is corrupt or cut short")
        try:
            pieces.append(stream.decompress(fed, room + 1))
        except (OSError, lzma.LZMAError, zlib_ng.error) as error:  # type: ignore[misc]
            raise ValueError(f"its {name} data is corrupt: {error}") from error
        if (room := room - len(pieces[-1])) < 0:
            raise ValueError(f"its {name} data is corrupt: it inflates to over {limit} bytes")
        place += len(fed) - len(stream.unused_data)
        if stream.eof:
            found = _NOT_PADDING.search(view, place)
            if not (magic and found and view[found.start() :][: len(magic)] == magic):
                return b"".join(pieces)
            # A stream copies the input that it leaves, so later ones are fed little at a time.
            stream, place, step = start(), found.start(), 2**14


ungzip = functools.partial(
    _decompress_streams, "gzip", lambda: zlib_ng.decompressobj(GZIP), GZIP_MAGIC
)
unzlib = functools.partial(
    _decompress_streams, "zlib", lambda: zlib_ng.decompressobj(_ZLIB_WBITS), b""
)
unbzip2 = functools.partial(_decompress_streams, "bzip2", bz2.BZ2Decompressor, b"BZh")


def unlzma(data: Bytes, limit: int, format: int = lzma.FORMAT_XZ, filters: Any = None) -> bytes:
    filters = filters if format == lzma.FORMAT_RAW else None
    return _decompress_streams(
        "LZMA", lambda: lzma.LZMADecompressor(format, None, filters), b"\xfd7zXZ", data, limit
    )


def unlz4(data: Bytes, limit: int) -> bytes:
    from numcodecs import lz4

    if (size := int.from_bytes(data[:4], "little")) > limit:
        raise ValueError(f"its LZ4 header claims {size} bytes")
    return bytes(lz4.decompress(data))


def unblosc(data: Bytes, limit: int) -> bytes:
    from numcodecs import blosc

    # Blosc believes its header, and would read past the end of data that is cut short.
    size, _, stored = struct.unpack_from("<III", data, 4)
    if size > limit or stored > len(data):
        raise ValueError("its Blosc header does not fit it")
    return bytes(blosc.decompress(data))


def unzstd(data: Bytes, limit: int, expected: int) -> Bytes:
    """Frames that state no size, and could exceed the limit, must make ``expected`` bytes."""
    from numcodecs import zstd

    stated, blocks = _measure_zstd(data)
    if limit < stated < math.inf:
        raise ValueError(f"its zstd header claims {stated} bytes")
    if min(stated, (blocks - 1) * _MAX_ZSTD_BLOCK) <= limit:
        return bytes(zstd.decompress(data))
    return memoryview(zstd.decompress(data, bytearray(expected)))


def _measure_zstd(data: Bytes) -> tuple[float, int]:
    """Return the size that the frames state (infinite if one does not), and the count of blocks.

    RFC 8878, section 3.1, has the layout.
    """
    place, blocks = 0, 0

    def number(length: int) -> int:
        nonlocal place
        if (place := place + length) > len(data):
            raise ValueError("its zstd data is corrupt or cut short")
        return int.from_bytes(data[place - length : place], "little")

    stated: float = 0
    while place < len(data):
        if (magic := number(4)) >> 4 == 0x184D2A5:  # a frame that is to be skipped
            skipped = number(4)
            place += skipped
            continue
        if magic != 0xFD2FB528:
            raise ValueError("it is not zstd data")
        flags = number(1)
        is_single_segment = flags >> 5 & 1
        place += 1 - is_single_segment + (0, 1, 2, 4)[flags & 3]
        width = (is_single_segment, 2, 4, 8)[flags >> 6]
        stated += number(width) + 256 * (width == 2) if width else math.inf
        header = 0
        while not header & 1:
            header, blocks = number(3), blocks + 1
            place += 1 if header >> 1 & 3 == 1 else header >> 3  # a run stores one byte
        place += flags & 4  # the checksum
    return stated, blocks
