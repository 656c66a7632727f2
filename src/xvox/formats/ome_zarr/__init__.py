"""OME-Zarr."""

from xvox.storage.location import Location

ENDINGS = (".zarr", ".ozx", ".zip", "zarr.json", ".zattrs")


def matches_file(location: Location, start: bytes) -> bool:
    return start.startswith(b"PK\3\4")


def matches_folder(location: Location) -> bool:
    return location.has("zarr.json", ".zattrs", ".zgroup", ".zarray")
