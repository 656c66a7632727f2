"""Keep another library's array on disk, such as a Zarr array or an HDF5 dataset, lazy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.multiscale.chunks import Box
from xvox.storage.stats import TrafficCounter

# xarray keeps an array that has one of these as it is, and reads any other.
_PROTOCOLS = ("__array_function__", "__array_namespace__", "__dask_graph__")


def keep_lazy(data: Any) -> Any:
    """Return an array on disk as a dask array that reads only what is selected; any other as is."""
    is_on_disk = all(hasattr(data, name) for name in ("chunks", "dtype", "shape"))
    is_duck_array = any(hasattr(data, name) for name in _PROTOCOLS)
    if not is_on_disk or is_duck_array or not np.prod(data.shape or 0):
        return data
    from xvox.multiscale.dask_array import SourceInfo, StoredLevel, StoredPyramid, make_stored_array

    # The origin lets save refuse to replace what the array is read from.
    path = _find_path(data)
    origin = None if path is None else SourceInfo(str(path), TrafficCounter())
    source = _OnDisk(data, path, _read_folder_inode(path))
    return make_stored_array(StoredPyramid((StoredLevel(source, np.eye(4)),), origin))


def _find_path(data: Any) -> Path | None:
    """Return the folder of a local Zarr array, or the file of an HDF5 dataset."""
    if isinstance(root := getattr(getattr(data, "store", None), "root", None), Path):
        return Path(root, data.path).resolve()
    name = getattr(getattr(data, "file", None), "filename", None)
    return Path(name).resolve() if isinstance(name, str) and Path(name).is_file() else None


def _read_folder_inode(path: Path | None) -> int | None:
    """Return a folder's inode. zarr would not notice a replaced folder; HDF5 files stay open."""
    return path.stat().st_ino if path is not None and path.is_dir() else None


@dataclass(frozen=True, eq=False)
class _OnDisk:
    array: Any
    path: Path | None
    inode: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        stored: np.dtype[Any] = np.dtype(self.array.dtype)
        return stored.newbyteorder("=")

    @property
    def chunks(self) -> tuple[int, ...]:
        """An HDF5 dataset without chunks is stored in C order, so it is read in planes."""
        return tuple(self.array.chunks or (*(1 for _ in self.shape[:-2]), *self.shape[-2:]))

    def read(self, box: Box) -> NDArray[Any]:
        values = np.asarray(self.array[box], self.dtype)
        if _read_folder_inode(self.path) != self.inode:
            raise OSError(f"{self.path} has been replaced since it was opened; open it again.")
        return values
