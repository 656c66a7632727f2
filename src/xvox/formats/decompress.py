"""Decompress bytes in memory, and stop at a limit whatever they would grow to.

Each function raises ValueError past the limit, and its library's own error for other damage.
"""

import bz2
import functools
import lzma
import math
import re
import struct
from collections.abc import Callable
from typing import Any

from zlib_ng import zlib_ng

from xvox.formats.chunking import GZIP, ZLIB
from xvox.formats.gzipped import GZIP_MAGIC

Bytes = bytes | memoryview

_NOT_PADDING = re.compile(rb"[^\0]")
_MAX_ZSTD_BLOCK = 2**17


def _streams(name: str, start: Callable[[], Any], magic: bytes, data: Bytes, limit: int) -> bytes:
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


ungzip = functools.partial(_streams, "gzip", lambda: zlib_ng.decompressobj(GZIP), GZIP_MAGIC)
unzlib = functools.partial(_streams, "zlib", lambda: zlib_ng.decompressobj(ZLIB), b"")
unbzip2 = functools.partial(_streams, "bzip2", bz2.BZ2Decompressor, b"BZh")


def unlzma(data: Bytes, limit: int, format: int = lzma.FORMAT_XZ, filters: Any = None) -> bytes:
    filters = filters if format == lzma.FORMAT_RAW else None
    return _streams(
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
