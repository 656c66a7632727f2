"""AUTC recordings."""

from fnmatch import fnmatchcase

from xvox.storage.location import Location

ENDINGS: tuple[str, ...] = ()
PATTERN = "bf*part*.dat"


def matches_file(location: Location, start: bytes) -> bool:
    return fnmatchcase(location.name, PATTERN)


def matches_folder(location: Location) -> bool:
    return location.has(PATTERN)
