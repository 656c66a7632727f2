"""EchoFrame recordings."""

from xvox.storage.location import Location

ENDINGS: tuple[str, ...] = ()


def matches_file(location: Location, start: bytes) -> bool:
    return False


def matches_folder(location: Location) -> bool:
    return location.has("ScanParameters.mat")
