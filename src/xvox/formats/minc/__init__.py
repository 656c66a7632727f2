"""MINC 1, which is netCDF, and MINC 2, which is HDF5."""

from xvox.formats.gzipped import unpacked
from xvox.formats.hdf5 import HDF5_MAGIC, has_group
from xvox.storage.location import Location

ENDINGS = (".mnc", ".mnc2")
NETCDF_MAGICS = (b"CDF\x01", b"CDF\x02")
ROOT = "minc-2.0"


def matches_file(location: Location, start: bytes) -> bool:
    if not start.startswith(HDF5_MAGIC):
        return unpacked(start).startswith(NETCDF_MAGICS)
    # Other formats are HDF5 too. The top group's name is near the start, unless an edit moved it.
    return ROOT.encode() in start or has_group(location, ROOT)


def matches_folder(location: Location) -> bool:
    return False
