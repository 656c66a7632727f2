"""Iconeus SCAN, versions 1 and 2."""

from xvox.formats.hdf5 import HDF5_MAGIC, has_group
from xvox.storage.location import Location

ENDINGS = (".scan",)


def matches_file(location: Location, start: bytes) -> bool:
    if start.startswith(HDF5_MAGIC):
        return has_group(location, "acqMetaData")
    return start.startswith(b"scan") and b"\0" in start[:48]


def matches_folder(location: Location) -> bool:
    return False
