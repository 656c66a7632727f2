"""Open an HDF5 file, with errors that name it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from xvox.errors import require_extra
from xvox.storage.location import Location

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


@contextmanager
def hdf5_file(location: Location) -> Iterator[Any]:
    with require_extra("hdf5", f"The HDF5 file {location}"):
        import h5py
    with location.open() as file:
        try:
            with h5py.File(file) as top:
                yield top
        except (KeyError, OSError, OverflowError, RuntimeError, TypeError) as error:
            # What a transport raised names the file already.
            if isinstance(error, OSError) and str(location) in str(error):
                raise
            raise ValueError(
                f"the HDF5 of {location.name} is cut short or damaged ({error}). Copy it again."
            ) from error


def has_group(location: Location, name: str) -> bool:
    """For telling formats apart, so a file that cannot be read has none."""
    with suppress(ImportError, OSError, ValueError), hdf5_file(location) as top:
        return name in top
    return False
