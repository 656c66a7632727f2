"""Analyze 7.5."""

from xvox.storage.location import Location

ENDINGS = (".hdr", ".img")


def matches_file(location: Location, start: bytes) -> bool:
    return False


def matches_folder(location: Location) -> bool:
    return False
