"""Aperio slides."""

import struct

from xvox.storage.location import Location

ENDINGS = (".svs",)

_DESCRIPTION = 270
# By TIFF's version: where the first directory's offset is, and the types of a count and an offset.
_LAYOUTS = {42: (4, "H", "I"), 43: (8, "Q", "Q")}
_FIRST_TAGS = 24  # they are sorted, and few come before the description


def matches_file(location: Location, start: bytes) -> bool:
    """The first description starts with the maker's name, and lies after the first level."""
    order = {b"II": "<", b"MM": ">"}.get(start[:2])
    if order is None or len(start) < 16:
        return False
    try:
        at, count, offset = _LAYOUTS[struct.unpack_from(f"{order}H", start, 2)[0]]
        entry = struct.Struct(f"{order}HH{offset}{offset}")
        with location.open() as file:
            file.seek(struct.unpack_from(order + offset, start, at)[0] + struct.calcsize(count))
            tags = file.read(_FIRST_TAGS * entry.size).ljust(_FIRST_TAGS * entry.size)
            file.seek(next(one[3] for one in entry.iter_unpack(tags) if one[0] == _DESCRIPTION))
            return file.read(6) == b"Aperio"
    except (KeyError, OSError, OverflowError, StopIteration, ValueError):
        return False


def matches_folder(location: Location) -> bool:
    return False
