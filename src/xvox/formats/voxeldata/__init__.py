"""Any VoxelData array in a Zarr store, as xarray lays it out."""

from xvox.storage.location import Location

ENDINGS = (".zarr",)


def matches_file(location: Location, start: bytes) -> bool:
    return False


def matches_folder(location: Location) -> bool:
    """By the arrays of labels, of which one may have been lost."""
    return sum(location.has(f"{dim}/zarr.json", f"{dim}/.zarray") for dim in "kji") > 1
