"""MINC 1 and 2."""

from xvox.storage.location import Location

ENDINGS = (".mnc",)


def matches_file(location: Location, start: bytes) -> bool:
    return start.startswith(b"CDF")


def matches_folder(location: Location) -> bool:
    return False
