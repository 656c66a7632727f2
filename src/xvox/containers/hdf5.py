"""Open HDF5 files, even gzipped ones, and read their datasets. Errors say what is damaged."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.containers.checks import explain_read_errors
from xvox.containers.gzipped_hdf5 import open_if_gzipped
from xvox.errors import require_extra
from xvox.multiscale.chunks import Box
from xvox.storage.location import Location

HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_MAX_FIELD_VALUES = 2**24
_MAX_CHUNK_BYTES = 2**31


@contextmanager
def open_hdf5(location: Location, checked: bool = False) -> Iterator[Any]:
    """If ``checked``, also verify the checksum of a gzipped file, which means reading it all."""
    with require_extra("hdf5", f"The HDF5 file {location}"):
        import h5py
    with location.open() as file:
        try:
            with h5py.File(open_if_gzipped(location, file, checked)) as root:
                yield root
        except (KeyError, OSError, OverflowError, RuntimeError, TypeError) as error:
            # What a transport raised names the file already.
            if isinstance(error, OSError) and str(location) in str(error):
                raise
            raise ValueError(
                f"the HDF5 of {location.name} is cut short or damaged ({error}). Copy it again."
            ) from error


@dataclass(frozen=True, eq=False)
class DatasetSource:
    """The voxels of one dataset. The file is opened for each read, so this can be pickled."""

    location: Location
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    stamp: object

    def read(self, box: Box) -> NDArray[Any]:
        with explain_read_errors(self.location):
            self.location.require_unchanged(self.stamp)
            has_end = bool(box) and self.shape[0] - 1 in range(self.shape[0])[box[0]]
            with open_hdf5(self.location, checked=has_end) as top:
                # HDF5 reads a strided last axis one voxel at a time, so read whole rows.
                rows = [slice(cut.start, cut.stop) for cut in box[-1:]]
                values = np.asarray(top[self.path][(*box[:-1], *rows)], self.dtype)
        return values[..., :: box[-1].step] if box else values


def has_group(location: Location, name: str) -> bool:
    """Return false if the file cannot be read, since this serves to detect formats."""
    with suppress(ImportError, OSError, ValueError), open_hdf5(location) as root:
        return name in root
    return False


def require_readable(dataset: Any, path: str, chunks: Sequence[int] | None) -> None:
    """Refuse a dataset that leads to other files, or whose ``chunks`` are too large to read."""
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"its {path} is kept in other files. Gather it with h5repack.")
    if math.prod(chunks or ()) * dataset.dtype.itemsize > _MAX_CHUNK_BYTES:
        raise ValueError(
            f"the chunks of its {path}, {chunks}, are over the limit of 2 GiB. Use h5repack."
        )


def find_dataset(root: Any, path: str) -> Any:
    """Return None if it is absent or empty. Raise if unwritten, since HDF5 would give zeros."""
    found = root.get(path)
    if getattr(found, "shape", None) is None or not found.size or found.attrs.get("MATLAB_empty"):
        return None
    require_readable(found, path, found.chunks)
    chunks = found.chunks or found.shape
    count = math.prod(-(-size // chunk) for size, chunk in zip(found.shape, chunks, strict=True))
    if not found.id.get_storage_size() or (found.chunks and found.id.get_num_chunks() < count):
        raise ValueError(f"its {path} was never written in full. Export the file again.")
    return found


def read_field(root: Any, *paths: str) -> NDArray[Any] | None:
    """Return the values of the first of ``paths`` that exists, or None."""
    for path in paths:
        if (found := find_dataset(root, path)) is not None:
            if found.size * max(found.dtype.itemsize // 8, 1) > _MAX_FIELD_VALUES:
                raise ValueError(f"its {path} has over {_MAX_FIELD_VALUES} values. Check the file.")
            return np.asarray(found[()])
    return None


def read_numbers(root: Any, *paths: str) -> NDArray[np.float64]:
    values = read_field(root, *paths)
    if values is None or values.dtype.kind not in "biuf":
        raise ValueError(f"it has no numbers at {' or '.join(paths)}. Check the file.")
    return values.astype(np.float64)


def read_count(root: Any, path: str) -> int:
    values = read_numbers(root, path).ravel()
    if len(values) != 1 or not 1 <= values[0] < 2**31 or values[0] % 1:
        raise ValueError(f"its {path} is {values[:4].tolist()}, not a count. Check the file.")
    return int(values[0])


def read_positive_number(root: Any, *paths: str) -> float | None:
    """Return None unless the field is one finite, positive number."""
    values = read_field(root, *paths)
    if values is None or values.dtype.kind not in "biuf" or values.size != 1:
        return None
    return float(values.item()) if 0 < values.item() < np.inf else None
