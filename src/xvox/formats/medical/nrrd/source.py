"""The voxels of one NRRD data file, in each encoding.
The data files that a NRRD header names.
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
from xvox.containers.checks import reading_voxels
from xvox.containers.compression import BEST_DEFLATE_RATIO, GZIP_MAGIC, unbzip2, ungzip
from xvox.containers.raw import RawSource
from xvox.errors import warn
from xvox.formats.medical.nrrd.header import MAX_LINES, Header, lines_from
from xvox.multiscale.adapters import JoinedSource
from xvox.multiscale.chunks import Box
from xvox.multiscale.source import VoxelSource
from xvox.storage.location import Location

MAX_DECODED = 2**31

_MAGIC = {"gzip": GZIP_MAGIC, "bzip2": b"BZh"}
_MAX_EXTRA = 2**26  # decoded bytes beside the voxels

MAX_FILES = 2**16

_NUMBERED = re.compile(r"([^%]*%0?\d{0,2}[di][^%]*?) ([-+]?\d+) ([-+]?\d+) ([-+]?\d+)(?: (\d+))?")
_LISTED = re.compile(r"LIST(?: (\d+))?")


@dataclass(frozen=True)
class Stored:
    """``shape`` is in C order, and its last ``plane_axes`` axes hold one plane."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    plane_axes: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def open_data(location: Location, start: int, header: Header, stored: Stored) -> VoxelSource:
    """``start`` is where the lines and bytes to skip begin."""
    encoding, stamp = header.encoding, location.stamp()
    lines, skip = (header.fields.get(name, 0) for name in ("line skip", "byte skip"))
    if not 0 <= lines <= MAX_LINES or skip < (0 if encoding in ("text", "hex") else -1):
        raise ValueError(
            f"it cannot skip {lines} lines and {skip} bytes of {encoding}. Correct it."
        )
    with location.open() as file:
        size = file.seek(0, io.SEEK_END)
        start += sum(map(len, itertools.islice(lines_from(file, start), lines)))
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
        return Streamed(*raw, start, stored.plane_axes)
    if max(stored.nbytes + skip, size - start) > MAX_DECODED:
        raise ValueError(
            f"its {encoding} data must be decoded whole, and is over the limit of "
            f"{MAX_DECODED >> 30} GiB for that. Convert it to raw or gzip."
        )
    return Decoded(location, stamp, start, size, skip, encoding, stored)


def _require_room(name: str, size: int, skip: int, encoding: str, stored: Stored) -> None:
    least = {
        "raw": skip + stored.nbytes,
        "hex": skip + 2 * stored.nbytes,
        "text": skip + 2 * math.prod(stored.shape) - 1,
        "gzip": (skip + stored.nbytes) // BEST_DEFLATE_RATIO,
    }.get(encoding, 0)
    if size < least:
        raise ValueError(
            f"its header needs at least {least} bytes of {encoding} data, and {name} has {size}. "
            "The file is truncated, or its sizes, type or encoding are wrong."
        )


def _check_spare(location: Location, spare: int, stored: Stored) -> None:
    """The format lets bytes follow the data, but a row or more points to a wrong header."""
    if spare > max(stored.shape[-1] * stored.dtype.itemsize - 1, 16):
        warn(f"{location} has {spare} bytes after its voxels. Check the header's sizes and type.")


@dataclass
class Streamed(RawSource):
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
            yield cast(BinaryIO, _Tail(file, self.start)) if self.start else file


@dataclass(frozen=True)
class _Tail:
    file: BinaryIO
    start: int

    def seek(self, offset: int) -> None:
        self.file.seek(self.start + offset)

    def read(self, length: int) -> bytes:
        return self.file.read(length)


@dataclass(frozen=True, eq=False)
class Decoded:
    """Data in which no voxel can be found without decoding all of it."""

    location: Location
    stamp: object
    start: int
    end: int
    skip: int
    encoding: str
    stored: Stored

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
        with reading_voxels(self.location):
            self.location.require_unchanged(self.stamp)
            key = (*self.location.key, "decoded")
            values = index_cache().get(key, self._decode, lambda values: values.nbytes)
        return values[box].astype(self.dtype)

    def _decode(self) -> NDArray[Any]:
        data, needed = self.location.read_exactly(self.start, self.end - self.start), self.stored
        if self.encoding == "text":
            data = _from_text(data[self.skip :], needed.dtype)
        elif self.encoding == "hex":
            digits = data[self.skip :].translate(None, b" \t\r\n\v\f")[: 2 * needed.nbytes]
            data = bytes.fromhex(digits.decode("latin-1"))
        else:
            decompress = ungzip if self.encoding == "gzip" else unbzip2
            data = decompress(data, needed.nbytes + self.skip + _MAX_EXTRA)
            data = data[self.skip :] if self.skip >= 0 else data[-needed.nbytes :]
        count = math.prod(needed.shape)
        if len(data) < needed.nbytes or (self.encoding == "text" and len(data) > needed.nbytes):
            raise ValueError(f"it has {len(data) // needed.dtype.itemsize} values, not {count}")
        return np.frombuffer(data, needed.dtype, count).reshape(needed.shape)


def _from_text(text: bytes, dtype: np.dtype[Any]) -> bytes:
    words = io.BytesIO(text.translate(bytes.maketrans(b" \t\r,\v\f", b"\n" * 6)))
    part = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    if not text.strip(b" \t\r,\v\f\n"):
        return b""
    return np.loadtxt(words, part, comments=None, ndmin=1, encoding="latin-1").tobytes()


def open_voxels(location: Location, header: Header, stored: Stored, outside: bool) -> VoxelSource:
    if "data file" not in header.fields:
        return open_data(location, header.length, header, stored)
    names, axes = _names(header)
    # The two parts of a complex number are an axis of the file, but not of ``stored``.
    axes -= len(header.sizes) - len(stored.shape)
    part = replace(stored, shape=_shape_of_each(stored.shape, axes, len(names)))
    parts = tuple(_open_one(location, name, header, part, outside) for name in names)
    return JoinedSource(parts, stored.shape, location.transport.threads) if parts[1:] else parts[0]


def _names(header: Header) -> tuple[Sequence[str], int]:
    """With the number of axes that each file holds."""
    text, count = header.fields["data file"], len(header.sizes)
    if found := _LISTED.fullmatch(" ".join(text.split())):
        return header.listed, int(found[1] or count - 1)
    if not (found := _NUMBERED.fullmatch(" ".join(text.split()))):
        return [text], count
    first, last, step = map(int, found.group(2, 3, 4))
    numbers = range(first, last + (1 if step > 0 else -1), step) if step else range(0)
    return [found[1] % n for n in numbers[: MAX_FILES + 1]], int(found[5] or count - 1)


def _shape_of_each(shape: tuple[int, ...], axes: int, files: int) -> tuple[int, ...]:
    if files > MAX_FILES:
        raise ValueError(f"it names more data files than the limit of {MAX_FILES}. Join them.")
    if files and axes == len(shape) and shape[0] % files == 0:
        return (shape[0] // files, *shape[1:])
    if 0 < axes < len(shape) and math.prod(shape[:-axes]) == files:
        return (*(1 for _ in shape[:-axes]), *shape[-axes:])
    raise ValueError(
        f"its {files} data files of {axes} axes each do not make up its sizes "
        f"{list(shape[::-1])}. Correct 'data file'."
    )


def _open_one(
    location: Location, name: str, header: Header, part: Stored, outside: bool
) -> VoxelSource:
    file = _resolved(location, name, outside)
    try:
        return open_data(file, 0, header, part)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise FileNotFoundError(
            f"{location} has its voxels in {name!r}, which is not there. Put it beside the header."
        ) from error


def _resolved(location: Location, name: str, outside: bool) -> Location:
    """A header from elsewhere must not make a private file into voxels unasked."""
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
