"""Aperio slides."""

from xvox.storage.location import Location

ENDINGS = (".svs",)


def matches_file(location: Location, start: bytes) -> bool:
    return start.startswith((b"II", b"MM")) and b"Aperio" in start


def matches_folder(location: Location) -> bool:
    return False
