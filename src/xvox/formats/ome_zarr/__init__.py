"""OME-Zarr."""

from xvox.formats import voxeldata
from xvox.storage.location import Location

ENDINGS = (".zarr", ".ozx", ".zip", "zarr.json", ".zattrs")


def matches_file(location: Location, start: bytes) -> bool:
    return start.startswith(b"PK\3\4")


def matches_folder(location: Location) -> bool:
    is_zarr = location.has("zarr.json", ".zattrs", ".zgroup", ".zarray")
    return is_zarr and not voxeldata.matches_folder(location)
