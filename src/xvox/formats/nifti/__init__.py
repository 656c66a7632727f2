"""NIfTI-1 and NIfTI-2."""

from xvox.formats.gzipped import unpacked
from xvox.storage.location import Location

ENDINGS = (".nii", ".hdr", ".img")


def matches_file(location: Location, start: bytes) -> bool:
    start = unpacked(start)
    return start[344:348] in (b"n+1\0", b"ni1\0") or start[4:8] in (b"n+2\0", b"ni2\0")


def matches_folder(location: Location) -> bool:
    return False
