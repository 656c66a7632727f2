"""The voxels of one Zarr array, read on demand."""

from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from xvox.formats.ome_zarr.group import Group
from xvox.storage.zarr_store import ReadingStore

LONGEST_AXIS = 2**24


class ZarrSource:
    """A 2-D image gets a k axis of length 1."""

    def __init__(self, group: Group, path: str, ndim: int, flat: bool) -> None:
        self._location, self._flat = group.location.child(path), flat
        self._metadata = self._location.child("zarr.json" if group.zarr_format == 3 else ".zarray")
        self._store = ReadingStore(group.location)
        try:
            self._array = zarr.open_array(
                self._store, path=path, mode="r", zarr_format=group.zarr_format
            )
        except (FileNotFoundError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(
                f"its level {path!r} is not a readable Zarr array ({error}). "
                "Check that the store was copied whole."
            ) from error
        self._stamp = self._metadata.stamp()
        shape, chunks = self._array.shape, self._array.chunks
        if len(shape) != ndim or not all(0 < size <= LONGEST_AXIS for size in (*shape, *chunks)):
            raise ValueError(
                f"its level {path!r} has shape {shape} in chunks of {chunks}, but needs {ndim} "
                f"axes of 1 to {LONGEST_AXIS} voxels. Correct the metadata."
            )
        self.shape, self.chunks = self._with_k(shape), self._with_k(chunks)
        self.dtype: np.dtype[Any] = self._array.dtype.newbyteorder("=")

    def _with_k(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return (*sizes[:-2], 1, *sizes[-2:]) if self._flat else sizes

    def read(self, box: tuple[slice, ...]) -> NDArray[Any]:
        absences = self._store.absences
        try:
            values = np.asarray(self._array[(*box[:-3], *box[-2:]) if self._flat else box])
            # In a store that has been deleted or replaced, chunks would read as absent.
            self._metadata.require_unchanged(self._stamp)
            if self._store.absences != absences and self._metadata.read_if_present() is None:
                raise OSError("it has been moved or deleted since it was opened")
        except MemoryError:
            raise
        except Exception as error:  # each codec has its own class for a damaged chunk
            kind = type(error) if isinstance(error, ConnectionError | PermissionError) else OSError
            raise kind(
                f"Cannot read the voxels of {self._location} ({error}). "
                "Check that the store is whole and can be reached."
            ) from error
        values = values.astype(self.dtype, copy=False)
        return values[..., np.newaxis, :, :] if self._flat else values
