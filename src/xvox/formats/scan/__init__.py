"""Iconeus SCAN, versions 1 and 2."""

import contextlib

from xvox.storage.location import Location

ENDINGS = (".scan",)


def matches_file(location: Location, start: bytes) -> bool:
    if not start.startswith(b"\x89HDF"):
        return start.startswith(b"scan") and b"\0" in start[:48]
    with contextlib.suppress(ImportError, ValueError):
        from xvox.formats.hdf5 import hdf5_file

        with hdf5_file(location) as top:
            return "acqMetaData" in top
    return False


def matches_folder(location: Location) -> bool:
    return False
