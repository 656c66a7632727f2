"""The sharded bricks of the Kiln viewer."""

from xvox.storage.location import Location

ENDINGS = ("volume.json",)


def matches_file(location: Location, start: bytes) -> bool:
    return False


def matches_folder(location: Location) -> bool:
    return location.has("volume.json")
