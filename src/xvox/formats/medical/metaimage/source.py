"""Find the data files that a MetaImage header names, and read their voxels, raw or compressed."""

import functools
import io
import math
import re
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from xvox.containers.checks import require_sane_shape
from xvox.containers.compression import BEST_DEFLATE_RATIO, GZIP_MAGIC, Inflater
from xvox.containers.raw import RawSource
from xvox.errors import warn
from xvox.formats.medical.metaimage.header import Header
from xvox.multiscale.adapters import JoinedSource
from xvox.multiscale.source import VoxelSource
from xvox.storage.location import Location

_TYPES = {"MET_FLOAT": "f4", "MET_DOUBLE": "f8"} | {
    f"MET_{sign}{name}": f"{kind}{size}"
    for name, size in {"CHAR": 1, "SHORT": 2, "INT": 4, "LONG": 4, "LONG_LONG": 8}.items()
    for sign, kind in (("", "i"), ("U", "u"))
}
_MAX_FILES = 2**16
_NUMBERED = re.compile(r"([^%]*%0?\d{0,2}[di][^%]*?)((?: +-?\d{1,9}){0,3})")


@dataclass
class _FileSource(RawSource):
    """Voxels whose last axis holds their channels. A compressed stream begins at ``start``."""

    start: int
    is_zlib: bool

    @property
    def chunks(self) -> tuple[int, ...]:
        *others, rows, columns, channels = self.shape
        return (*(1 for _ in others), rows if self.gzipped else min(rows, 64), columns, channels)

    @functools.cached_property
    def _inflater(self) -> Inflater:
        return Inflater(self.end, self.start, "zlib" if self.is_zlib else "gzip")


def open_voxels(location: Location, header: Header) -> VoxelSource:
    """Return the voxels in C order, with the channels as a last axis even if there is one."""
    shape = (*header.sizes[::-1], *header.get_integers(1, "ElementNumberOfChannels", 1))
    require_sane_shape(shape, "its shape")
    if header.fields["ElementDataFile"] in ("LOCAL", "Local", "local"):
        return _open_file(location, header, shape, header.length)
    names, axes = _list_files(header)
    if len(names) != (needed := math.prod(shape[: -axes - 1])) or needed > _MAX_FILES:
        raise ValueError(
            f"it names {len(names)} data files, and its sizes need {needed}; the limit is "
            f"{_MAX_FILES}. Correct ElementDataFile."
        )
    part = (*(1 for _ in shape[: -axes - 1]), *shape[-axes - 1 :])
    parts = tuple(_open_data_file(location, name, header, part) for name in names)
    return JoinedSource(parts, shape, location.transport.threads) if parts[1:] else parts[0]


def _list_files(header: Header) -> tuple[list[str], int]:
    """Return the names of the data files, and the number of axes that each holds."""
    text, sizes = header.fields["ElementDataFile"], header.sizes
    if found := re.fullmatch(r"LIST(?:\s+(\d{1,9})D?)?", text):
        axes = int(found[1] or 0)
        return header.listed, axes if 0 < axes < len(sizes) else len(sizes) - 1
    if not (found := _NUMBERED.fullmatch(text)):
        return [text], len(sizes)
    stated = list(map(int, found[2].split()))
    first = stated[0] if stated else 1
    last = stated[1] if stated[1:] else first + sizes[-1] - 1
    step = stated[2] if stated[2:] else 1
    numbers = range(first, last + (1 if step > 0 else -1), step) if step else range(0)
    return [found[1] % n for n in numbers[: min(sizes[-1], _MAX_FILES + 1)]], len(sizes) - 1


def _open_data_file(
    location: Location, name: str, header: Header, shape: tuple[int, ...]
) -> _FileSource:
    path = PureWindowsPath(name)  # which knows both separators
    # A header from elsewhere must not expose files outside its own folder.
    if path.anchor or ".." in path.parts:
        raise ValueError(
            f"its data file {name!r} is outside the header's folder. Put it there, and correct "
            "ElementDataFile."
        )
    try:
        return _open_file(location.parent.child(path.as_posix()), header, shape, 0)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise FileNotFoundError(
            f"{location} has its voxels in {name!r}, which is not there. Put it beside the header."
        ) from error


def _read_dtype(header: Header) -> np.dtype[Any]:
    stated = header.fields.get("ElementType", "").removesuffix("_ARRAY")
    if stated not in _TYPES:
        raise ValueError(f"its ElementType is {stated!r:.40}, not one of {', '.join(_TYPES)}.")
    if not header.get_flag("BinaryData", default=True):
        raise ValueError("its voxels are text, which xvox does not read. Save it again with ITK.")
    is_big = header.get_flag("BinaryDataByteOrderMSB", "ElementByteOrderMSB")
    return np.dtype(_TYPES[stated]).newbyteorder(">" if is_big else "<")


def _open_file(file: Location, header: Header, shape: tuple[int, ...], start: int) -> _FileSource:
    dtype, is_packed = _read_dtype(header), header.get_flag("CompressedData")
    needed, (skipped,) = math.prod(shape) * dtype.itemsize, header.get_integers(1, "HeaderSize", 0)
    stamp = file.stamp()
    with file.open() as opened:
        size = opened.seek(0, io.SEEK_END)
        if skipped < (0 if is_packed else -1):
            raise ValueError(f"its HeaderSize of {skipped} cannot be followed. Correct it.")
        start = max(size - needed, start) if skipped == -1 else skipped or start
        if needed > (size - start) * (BEST_DEFLATE_RATIO if is_packed else 1):
            raise ValueError(
                f"its header needs {needed} bytes of voxels, which the {size} bytes of {file.name} "
                "cannot hold. The file is truncated, or its sizes or type are wrong."
            )
        opened.seek(start)
        is_zlib = is_packed and opened.read(2) != GZIP_MAGIC
    # A row or more of extra bytes suggests a wrong header.
    spare = 0 if is_packed else size - start - needed
    if spare > max(math.prod(shape[-2:]) * dtype.itemsize - 1, 16):
        warn(f"{file} has {spare} bytes after its voxels. Check the header's sizes and type.")
    offset = 0 if is_packed else start
    return _FileSource(file, offset, shape, dtype, None, None, is_packed, stamp, start, is_zlib)
