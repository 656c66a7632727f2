"""Find the data files that a NRRD header names, and read their voxels in any encoding.

Raw and gzip data are read in parts. Text, hex and bzip2 data must be decoded whole.
"""

import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cache import index_cache
from xvox.containers.checks import explain_read_errors
from xvox.containers.compression import BEST_DEFLATE_RATIO, GZIP_MAGIC, unbzip2, ungzip
from xvox.containers.raw import RawSource
from xvox.errors import warn
from xvox.formats.medical.nrrd.header import MAX_LINES, Header, read_lines
from xvox.multiscale.adapters import JoinedSource
from xvox.multiscale.chunks import Box
from xvox.multiscale.source import VoxelSource
from xvox.storage.location import Location

_MAX_DECODED = 2**31
_MAX_FILES = 2**16
_MAX_EXTRA = 2**26  # decoded bytes besides the voxels
_MAGIC = {"gzip": GZIP_MAGIC, "bzip2": b"BZh"}

_NUMBERED = re.compile(r"([^%]*%0?\d{0,2}[di][^%]*?) ([-+]?\d+) ([-+]?\d+) ([-+]?\d+)(?: (\d+))?")
_LISTED = re.compile(r"LIST(?: (\d+))?")


@dataclass(frozen=True)
class VoxelLayout:
    """The voxels' layout. ``shape`` is in C order, and its last ``plane_axes`` hold one plane."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    plane_axes: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _open_data(location: Location, start: int, header: Header, stored: VoxelLayout) -> VoxelSource:
    """Open the voxels of one file. The header's line and byte skips count from ``start``."""
    encoding = header.encoding
    stamp = location.stamp()
    lines, skip = (header.fields.get(name, 0) for name in ("line skip", "byte skip"))
    if not 0 <= lines <= MAX_LINES or skip < (0 if encoding in ("text", "hex") else -1):
        raise ValueError(
            f"it cannot skip {lines} lines and {skip} bytes of {encoding}. Correct it."
        )
    with location.open() as file:
        size = file.seek(0, io.SEEK_END)
        start += sum(map(len, itertools.islice(read_lines(file, start), lines)))
        file.seek(start)
        if encoding in _MAGIC and not file.read(3).startswith(_MAGIC[encoding]):
            raise ValueError(
                f"its encoding is {encoding}, but the data in {location.name} is not. "
                "Correct the field, or copy the file again."
            )
    _require_room(location.name, size - start, max(skip, 0), encoding, stored)
    if encoding == "raw":
        if skip >= 0 and (spare := size - start - skip - stored.nbytes):
            _check_spare(location, spare, stored)
        start, skip = 0, size - stored.nbytes if skip < 0 else start + skip
    if encoding == "raw" or (encoding == "gzip" and skip >= 0):
        raw = (location, skip, stored.shape, stored.dtype, None, None, encoding == "gzip", stamp)
        return _StreamedSource(*raw, start, stored.plane_axes)
    if max(stored.nbytes + skip, size - start) > _MAX_DECODED:
        raise ValueError(
            f"its {encoding} data must be decoded whole, and is over the limit of "
            f"{_MAX_DECODED >> 30} GiB for that. Convert it to raw or gzip."
        )
    return _DecodedSource(location, stamp, start, size, skip, encoding, stored)


def _require_room(name: str, size: int, skip: int, encoding: str, stored: VoxelLayout) -> None:
    needed = {
        "raw": skip + stored.nbytes,
        "hex": skip + 2 * stored.nbytes,
        "text": skip + 2 * math.prod(stored.shape) - 1,
        "gzip": (skip + stored.nbytes) // BEST_DEFLATE_RATIO,
    }.get(encoding, 0)
    if size < needed:
        raise ValueError(
            f"its header needs at least {needed} bytes of {encoding} data, and {name} has {size}. "
            "The file is truncated, or its sizes, type or encoding are wrong."
        )


def _check_spare(location: Location, spare: int, stored: VoxelLayout) -> None:
    """Warn of a row or more of extra bytes. NRRD allows them, but they suggest a wrong header."""
    if spare > max(stored.shape[-1] * stored.dtype.itemsize - 1, 16):
        warn(f"{location} has {spare} bytes after its voxels. Check the header's sizes and type.")


@dataclass
class _StreamedSource(RawSource):
    """Raw voxels, or a gzip stream that begins at ``start``."""

    start: int
    plane_axes: int

    @property
    def chunks(self) -> tuple[int, ...]:
        if self.plane_axes == 2:
            return super().chunks
        return (*(1 for _ in self.shape[: -self.plane_axes]), *self.shape[-self.plane_axes :])

    @contextmanager
    def _file(self) -> Iterator[BinaryIO]:
        with super()._file() as file:
            yield cast(BinaryIO, _OffsetFile(file, self.start)) if self.start else file


@dataclass(frozen=True)
class _OffsetFile:
    file: BinaryIO
    start: int

    def seek(self, offset: int) -> None:
        self.file.seek(self.start + offset)

    def read(self, length: int) -> bytes:
        return self.file.read(length)


@dataclass(frozen=True, eq=False)
class _DecodedSource:
    """Voxels that cannot be read without decoding the whole file. The result is cached."""

    location: Location
    stamp: object
    start: int
    end: int
    skip: int
    encoding: str
    stored: VoxelLayout

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype.newbyteorder("=")

    def read(self, box: Box) -> NDArray[Any]:
        with explain_read_errors(self.location):
            self.location.require_unchanged(self.stamp)
            key = (*self.location.key, "decoded")
            values = index_cache().get(key, self._decode, lambda values: values.nbytes)
        return values[box].astype(self.dtype)

    def _decode(self) -> NDArray[Any]:
        data = self.location.read_exactly(self.start, self.end - self.start)
        stored = self.stored
        if self.encoding == "text":
            data = _from_text(data[self.skip :], stored.dtype)
        elif self.encoding == "hex":
            digits = data[self.skip :].translate(None, b" \t\r\n\v\f")[: 2 * stored.nbytes]
            data = bytes.fromhex(digits.decode("latin-1"))
        else:
            decompress = ungzip if self.encoding == "gzip" else unbzip2
            data = decompress(data, stored.nbytes + self.skip + _MAX_EXTRA)
            data = data[self.skip :] if self.skip >= 0 else data[-stored.nbytes :]
        count = math.prod(stored.shape)
        if len(data) < stored.nbytes or (self.encoding == "text" and len(data) > stored.nbytes):
            raise ValueError(f"it has {len(data) // stored.dtype.itemsize} values, not {count}")
        return np.frombuffer(data, stored.dtype, count).reshape(stored.shape)


def _from_text(text: bytes, dtype: np.dtype[Any]) -> bytes:
    words = io.BytesIO(text.translate(bytes.maketrans(b" \t\r,\v\f", b"\n" * 6)))
    part = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    if not text.strip(b" \t\r,\v\f\n"):
        return b""
    return np.loadtxt(words, part, comments=None, ndmin=1, encoding="latin-1").tobytes()


def open_voxels(
    location: Location, header: Header, stored: VoxelLayout, outside: bool
) -> VoxelSource:
    if "data file" not in header.fields:
        return _open_data(location, header.length, header, stored)
    names, axes = _list_data_files(header)
    # The two parts of a complex number are an axis of the file, but not of ``stored``.
    axes -= len(header.sizes) - len(stored.shape)
    part = replace(stored, shape=_divide_shape(stored.shape, axes, len(names)))
    parts = tuple(_open_data_file(location, name, header, part, outside) for name in names)
    return JoinedSource(parts, stored.shape, location.transport.threads) if parts[1:] else parts[0]


def _list_data_files(header: Header) -> tuple[Sequence[str], int]:
    """Return the names of the data files, and the number of axes that each holds."""
    text = header.fields["data file"]
    count = len(header.sizes)
    if found := _LISTED.fullmatch(" ".join(text.split())):
        return header.listed, int(found[1] or count - 1)
    if not (found := _NUMBERED.fullmatch(" ".join(text.split()))):
        return [text], count
    first, last, step = map(int, found.group(2, 3, 4))
    numbers = range(first, last + (1 if step > 0 else -1), step) if step else range(0)
    return [found[1] % n for n in numbers[: _MAX_FILES + 1]], int(found[5] or count - 1)


def _divide_shape(shape: tuple[int, ...], axes: int, files: int) -> tuple[int, ...]:
    if files > _MAX_FILES:
        raise ValueError(f"it names more data files than the limit of {_MAX_FILES}. Join them.")
    if files and axes == len(shape) and shape[0] % files == 0:
        return (shape[0] // files, *shape[1:])
    if 0 < axes < len(shape) and math.prod(shape[:-axes]) == files:
        return (*(1 for _ in shape[:-axes]), *shape[-axes:])
    raise ValueError(
        f"its {files} data files of {axes} axes each do not make up its sizes "
        f"{list(shape[::-1])}. Correct 'data file'."
    )


def _open_data_file(
    location: Location, name: str, header: Header, part: VoxelLayout, outside: bool
) -> VoxelSource:
    file = _locate_data_file(location, name, outside)
    try:
        return _open_data(file, 0, header, part)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise FileNotFoundError(
            f"{location} has its voxels in {name!r}, which is not there. Put it beside the header."
        ) from error


def _locate_data_file(location: Location, name: str, outside: bool) -> Location:
    """Locate a data file. An untrusted header must not expose files outside its own folder."""
    path = PureWindowsPath(name)  # which knows both separators
    if not (path.anchor or ".." in path.parts):
        return location.parent.child(path.as_posix())
    if location.is_local:
        folder = Path(location.address).parent
        target = (folder / path.as_posix()).resolve()
        if outside or target.is_relative_to(folder.resolve()):
            return Location(str(target), str(target), location.transport)
    raise ValueError(
        f"its data file {name!r} is outside the header's folder. Put it there and correct "
        "'data file', or, for a local header that you trust, pass data_outside=True."
    )
