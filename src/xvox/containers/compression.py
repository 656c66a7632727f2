"""Decompress files and chunks without trusting the sizes that they claim.

`Inflater` reads anywhere in a gzip, zlib or deflate stream. The ``un*`` functions decompress bytes
in memory. They raise ValueError past their ``limit``, and their library's error for other damage.
"""

import bisect
import bz2
import contextlib
import functools
import gzip
import io
import lzma
import math
import mmap
import operator
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from isal import isal_zlib
from zlib_ng import zlib_ng

from xvox.concurrency.cancellation import for_each

Bytes = bytes | memoryview

GZIP_MAGIC = b"\x1f\x8b"
GZIP_WBITS = 31  # the ``wbits`` that makes zlib use the gzip format
BEST_DEFLATE_RATIO = 1032

_WBITS = {"gzip": GZIP_WBITS, "zlib": zlib_ng.MAX_WBITS, "deflate": -zlib_ng.MAX_WBITS}
_READ_BYTES = 2**20  # read from the file at once
_FEED_BYTES = 2**16  # passed to zlib at once
_MAX_STEP_BYTES = 2**18  # inflated at once
_PART_BYTES = 2**24  # of a large result, filled at once
_MAX_TAIL_BYTES = 2**26  # inflated only to reach the checksum
_MIN_CHECKPOINT_GAP = 2**20
_MAX_CHECKPOINTS = 1024  # each takes up to 100 kB
_MAX_ZSTD_BLOCK = 2**17
_NOT_PADDING = re.compile(rb"[^\0]")


def read_start(file: BinaryIO) -> bytes:
    """Return at least the first KiB of a file's content, if it has one, and even if gzipped."""
    file.seek(0)
    return decompress_start(file.read(4096))


def open_decompressed(file: BinaryIO) -> BinaryIO | gzip.GzipFile:
    """Unzip the file if its content is gzip. Browsers unzip a download but keep its name."""
    file.seek(0)
    magic = file.read(2)
    file.seek(0)
    return gzip.GzipFile(fileobj=file) if magic == GZIP_MAGIC else file


def decompress_start(start: bytes) -> bytes:
    """Return the first bytes of a file's content, whether or not ``start`` is gzipped."""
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
    position: int  # in the inflated data
    consumed: int  # the offset in the file
    stream: Any  # a copy of zlib's state, which includes the running checksum


class Inflater:
    """Reads at any position, resuming from the nearest checkpoint. It is not thread-safe."""

    _library: Any = zlib_ng

    def __init__(self, length: int | None, start: int = 0, kind: str = "gzip") -> None:
        """The stream begins at ``start``. Checkpoints are kept only if its ``length`` is known."""
        gap = math.inf if length is None else length // _MAX_CHECKPOINTS
        self._gap = max(gap, _MIN_CHECKPOINT_GAP)
        self._name = kind
        stream = zlib_ng.decompressobj(_WBITS[self._name])
        self._checkpoints = [_Checkpoint(0, start, stream)]
        self._buffer_start, self._buffer = 0, memoryview(b"")
        self._resume(self._checkpoints[0])

    def _resume(self, checkpoint: _Checkpoint) -> None:
        self._position, self._consumed = checkpoint.position, checkpoint.consumed
        self._stream = checkpoint.stream.copy()

    def make_one_pass(self) -> "Inflater":
        """Return a faster inflater for the same stream, which can only read forwards."""
        return _OnePassInflater(None, self._checkpoints[0].consumed, self._name)

    def approach(self, file: BinaryIO, start: int) -> bool:
        """Inflate a limited distance towards ``start``, and return whether it was reached."""
        after = bisect.bisect(self._checkpoints, start, key=lambda point: point.position)
        if not self._checkpoints[after - 1].position <= self._position <= start:
            self._resume(self._checkpoints[after - 1])
        goal = min(start, self._position + _MIN_CHECKPOINT_GAP)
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
        """Inflate up to the end of the member, so that zlib verifies its checksum."""
        limit = self._position + _MAX_TAIL_BYTES
        while not self._stream.eof and self._position < limit:
            self._step(file, _MAX_STEP_BYTES)

    def read_pieces(self, file: BinaryIO) -> Iterator[bytes]:
        """Yield the rest of a deflate stream, or of a gzip member."""
        while not self._stream.eof:
            yield self._step(file, _MAX_STEP_BYTES)

    def _next_input(self, file: BinaryIO) -> memoryview:
        if not 0 <= self._consumed - self._buffer_start < len(self._buffer):
            file.seek(self._consumed)
            self._buffer_start, self._buffer = self._consumed, memoryview(file.read(_READ_BYTES))
        return self._buffer[self._consumed - self._buffer_start :][:_FEED_BYTES]

    def _start_member(self, file: BinaryIO) -> None:
        """Start the next gzip member, skipping any zeros before it."""
        if self._name != "gzip":
            raise ValueError(f"its {self._name} stream is cut short")
        while (fed := self._next_input(file)) and not fed[0]:
            self._consumed += len(fed) - len(bytes(fed).lstrip(b"\0"))
        self._stream = self._library.decompressobj(GZIP_WBITS)

    def _step(self, file: BinaryIO, limit: int) -> bytes:
        if self._stream.eof:
            self._start_member(file)
        if self._position >= self._checkpoints[-1].position + self._gap:
            state = self._stream.copy()
            self._checkpoints.append(_Checkpoint(self._position, self._consumed, state))
        fed = self._next_input(file)
        try:
            piece: bytes = self._stream.decompress(fed, min(limit, _MAX_STEP_BYTES))
        except self._library.error as error:
            raise ValueError(f"its {self._name} stream is damaged: {error}") from error
        if not (piece or fed or self._stream.eof):
            raise ValueError(f"its {self._name} stream is cut short")
        left = self._stream.unused_data if self._stream.eof else self._stream.unconsumed_tail
        self._consumed += len(fed) - len(left)
        self._position += len(piece)
        return piece


class _OnePassInflater(Inflater):
    """ISA-L inflates faster than zlib-ng, but its state cannot be copied for a checkpoint."""

    _library = isal_zlib

    def _resume(self, checkpoint: _Checkpoint) -> None:
        self._position, self._consumed = checkpoint.position, checkpoint.consumed
        self._stream = isal_zlib.decompressobj(_WBITS[self._name])

    def fill(self, file: BinaryIO, start: int, buffer: memoryview) -> None:
        """New memory is slow at its first touch, so another thread touches the next part."""
        for done in range(0, len(buffer), _PART_BYTES):
            part, rest = buffer[done:][:_PART_BYTES], buffer[done + _PART_BYTES :]
            jobs = [functools.partial(super().fill, file, start + done, part)]
            if rest:
                pages = np.frombuffer(rest[:_PART_BYTES], np.uint8)[:: mmap.PAGESIZE]
                jobs.append(functools.partial(pages.fill, 0))
            for_each(operator.call, jobs, 2)


def _decompress_streams(
    name: str, new_stream: Callable[[], Any], magic: bytes, data: Bytes, limit: int
) -> bytes:
    """Decompress and join consecutive streams, which may have zeros between them."""
    view = memoryview(data)
    pieces, room = list[bytes](), limit
    stream, position, step = new_stream(), 0, len(view)
    while True:
        if not (fed := view[position : position + step]):
            raise ValueError(f"its {name} data is corrupt or cut short")
        try:
            pieces.append(stream.decompress(fed, room + 1))
        except (OSError, lzma.LZMAError, zlib_ng.error) as error:  # type: ignore[misc]
            raise ValueError(f"its {name} data is corrupt: {error}") from error
        if (room := room - len(pieces[-1])) < 0:
            raise ValueError(f"its {name} data is corrupt: it inflates to over {limit} bytes")
        position += len(fed) - len(stream.unused_data)
        if stream.eof:
            found = _NOT_PADDING.search(view, position)
            if not (magic and found and view[found.start() :][: len(magic)] == magic):
                return b"".join(pieces)
            # A decompressor copies its unused input, so feed the later ones in small steps.
            stream, position, step = new_stream(), found.start(), 2**14


ungzip = functools.partial(
    _decompress_streams, "gzip", lambda: zlib_ng.decompressobj(GZIP_WBITS), GZIP_MAGIC
)
unzlib = functools.partial(_decompress_streams, "zlib", zlib_ng.decompressobj, b"")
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
    """If the frames state no size and could exceed the limit, they must give ``expected`` bytes."""
    from numcodecs import zstd

    stated, blocks = _measure_zstd(data)
    if limit < stated < math.inf:
        raise ValueError(f"its zstd header claims {stated} bytes")
    if min(stated, (blocks - 1) * _MAX_ZSTD_BLOCK) <= limit:
        return bytes(zstd.decompress(data))
    return memoryview(zstd.decompress(data, bytearray(expected)))


def _measure_zstd(data: Bytes) -> tuple[float, int]:
    """Return the size that the frames state (or infinity) and their block count. See RFC 8878."""
    position = blocks = 0

    def read_integer(length: int) -> int:
        nonlocal position
        if (position := position + length) > len(data):
            raise ValueError("its zstd data is corrupt or cut short")
        return int.from_bytes(data[position - length : position], "little")

    stated: float = 0
    while position < len(data):
        if (magic := read_integer(4)) >> 4 == 0x184D2A5:  # a frame that is to be skipped
            skipped = read_integer(4)
            position += skipped
            continue
        if magic != 0xFD2FB528:
            raise ValueError("it is not zstd data")
        flags = read_integer(1)
        is_single_segment = flags >> 5 & 1
        position += 1 - is_single_segment + (0, 1, 2, 4)[flags & 3]  # window and dictionary ID
        width = (is_single_segment, 2, 4, 8)[flags >> 6]  # of the content size
        stated += read_integer(width) + 256 * (width == 2) if width else math.inf
        header = 0
        while not header & 1:  # bit 0 marks the last block
            header, blocks = read_integer(3), blocks + 1
            position += 1 if header >> 1 & 3 == 1 else header >> 3  # a run stores one byte
        position += flags & 4  # the checksum
    return stated, blocks
