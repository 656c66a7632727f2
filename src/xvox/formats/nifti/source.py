"""The voxels of a NIfTI file, read on demand."""

import functools
import io
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, BinaryIO

import numpy as np
from indexed_gzip import IndexedGzipFile
from nibabel.fileslice import fileslice
from numpy.typing import NDArray

from xvox.formats.nifti.header import PAIR_ENDING, is_gzip
from xvox.storage.location import Location, builtin_kind

_BEST_DEFLATE_RATIO = 1032
_ROWS_PER_READ = 64


@dataclass
class NiftiSource:
    """``stored_shape`` is in C order. The parts of a colour voxel become a first axis."""

    location: Location
    offset: int
    stored_shape: tuple[int, ...]
    stored_dtype: np.dtype[Any]
    rescale: tuple[float, float] | None
    gzipped: bool
    stamp: object

    def __post_init__(self) -> None:
        self._lock, self._checksum_holds = threading.Lock(), False

    def __reduce__(self) -> Any:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @property
    def shape(self) -> tuple[int, ...]:
        parts = self.stored_dtype.names
        return (len(parts), *self.stored_shape) if parts else self.stored_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.stored_dtype.names:
            return np.dtype(np.uint8)
        native = self.stored_dtype.newbyteorder("=")
        return native if self.rescale is None else np.result_type(native, np.float32)

    @property
    def chunks(self) -> tuple[int, ...]:
        *others, rows, columns = self.shape
        return (*(1 for _ in others), rows if self.gzipped else min(rows, _ROWS_PER_READ), columns)

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.stored_shape) * self.stored_dtype.itemsize

    def read(self, box: tuple[slice, ...]) -> NDArray[Any]:
        stored = self._read_stored(box[-len(self.stored_shape) :])
        if parts := self.stored_dtype.names:
            return np.stack([stored[part] for part in parts[box[0]]])
        values = stored.astype(self.dtype)
        if self.rescale is not None:
            values *= self.rescale[0]
            values += self.rescale[1]
        return values

    def _read_stored(self, box: tuple[slice, ...]) -> NDArray[Any]:
        try:
            self.location.require_unchanged(self.stamp)
            with self._file() as file:
                stored: NDArray[Any] = fileslice(
                    file, box, self.stored_shape, self.stored_dtype, self.offset, order="C"
                )
                if self.gzipped:
                    self._check_gzip_trailer(file, box)
                return stored
        except (OSError, ValueError, EOFError) as error:
            kind = builtin_kind(error)
            raise (OSError if kind is FileNotFoundError else kind)(
                f"Cannot read the voxels of {self.location} ({error}). "
                "If the file is truncated or damaged, copy it again."
            ) from error

    def _check_gzip_trailer(self, file: Any, box: tuple[slice, ...]) -> None:
        """indexed_gzip compares the checksum only in one unbroken pass over the file."""
        ends = zip(box[:-2], self.stored_shape, strict=False)
        if not self._checksum_holds and all(cut.stop + cut.step > size for cut, size in ends):
            file.build_full_index()
            self._checksum_holds = True

    @contextmanager
    def _file(self) -> Iterator[BinaryIO]:
        if self.gzipped or not self.location.is_local:
            with self._lock:
                try:
                    yield self._kept_file
                except BaseException:
                    # After a failure it might serve what it had buffered as if it were sound.
                    self.__dict__.pop("_kept_file", None)
                    raise
        else:
            with self.location.open() as file:
                yield file

    @functools.cached_property
    def _kept_file(self) -> Any:
        """Kept for its index of seek points, so that no read inflates from the start again."""
        if not self.gzipped:
            return self.location.open()
        if self.location.is_local:
            return IndexedGzipFile(self.location.address, drop_handles=True)
        return IndexedGzipFile(fileobj=self.location.open(), readbuf_size=2**20)


def open_source(location: Location, header: Any, shape: tuple[int, ...]) -> NiftiSource:
    with location.open() as file:
        gzipped, size = is_gzip(file), file.seek(0, io.SEEK_END)
    offset = float(header["vox_offset"])
    if not 0 <= offset < 2**62:
        raise ValueError(f"its header is damaged: vox_offset is {offset}.")
    if not PAIR_ENDING.search(location.name):
        offset = max(offset, header.single_vox_offset)
    dtype = _stored_dtype(header)
    rescale = None if dtype.names else _rescale(header)
    source = NiftiSource(location, int(offset), shape, dtype, rescale, gzipped, location.stamp())
    if source.end > size * (_BEST_DEFLATE_RATIO if gzipped else 1):
        raise ValueError(
            f"its header needs {source.end} bytes, which {size} cannot hold. "
            "The file is truncated or damaged; copy it again."
        )
    return source


def _stored_dtype(header: Any) -> np.dtype[Any]:
    try:
        dtype: np.dtype[Any] = header.get_data_dtype()
    except KeyError:
        dtype = np.dtype("V0")
    if not dtype.itemsize:
        raise ValueError(f"its datatype {header['datatype']} cannot be read. Convert the file.")
    return dtype


def _rescale(header: Any) -> tuple[float, float] | None:
    slope, intercept = float(header["scl_slope"]), float(header["scl_inter"])
    intercept = intercept if math.isfinite(intercept) else 0.0
    unscaled = slope == 0 or not math.isfinite(slope) or (slope, intercept) == (1, 0)
    return None if unscaled else (slope, intercept)
