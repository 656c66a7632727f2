"""Iconeus SCAN, versions 1 and 2."""

from xvox.storage.location import Location

ENDINGS = (".scan",)


def matches_file(location: Location, start: bytes) -> bool:
    return start.startswith(b"scan")


def matches_folder(location: Location) -> bool:
    return False
