"""NIfTI-1 and NIfTI-2."""

import contextlib
import zlib

from xvox.storage.location import Location

ENDINGS = (".nii", ".hdr", ".img")
GZIP_MAGIC = b"\x1f\x8b"


def matches_file(location: Location, start: bytes) -> bool:
    start = unpacked(start)
    return start[344:348] in (b"n+1\0", b"ni1\0") or start[4:8] in (b"n+2\0", b"ni2\0")


def matches_folder(location: Location) -> bool:
    return False


def unpacked(start: bytes) -> bytes:
    """The first bytes of a file's content, whether or not it is gzipped."""
    with contextlib.suppress(zlib.error):
        return zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(start, 1024)
    return start
