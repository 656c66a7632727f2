"""Find the blocks of a recording. Each is a record: ten integers, and then its frames."""

import struct
from dataclasses import replace
from pathlib import Path

import numpy as np

from xvox.errors import warn
from xvox.flow.errand import for_each
from xvox.formats.chunking import require_sane_shape
from xvox.formats.packed import PackedSource, size_of, strides_of
from xvox.geometry.affines import VOXEL_DIMS
from xvox.storage.location import Location

DIMS = ("time", *VOXEL_DIMS)
MAX_BLOCKS = 2**20

# The block's number, nz, nx and the frames.
_HEADER = struct.Struct("<i4x3i20x")
_DTYPE = np.dtype(np.complex64)

_Block = tuple[int, ...]


def blocks_of(location: Location, pattern: str) -> PackedSource:
    """In the order of their numbers."""
    files = _files(location, pattern)
    stamps = tuple(file.stamp() for file in files)
    block, places = _header(files[0], 0)[1], dict[int, tuple[int, int]]()
    for which, file in enumerate(files):
        for number, offset in _records(file, block, MAX_BLOCKS - len(places)):
            if number in places:
                raise ValueError(
                    f"block {number} is in {files[places[number][0]].name} and again in "
                    f"{file.name}. Keep one recording to a folder, or pass dats_pattern=."
                )
            places[number] = which, offset
    require_sane_shape((len(places) * block[0], *block[1:]), "its shape")
    if missing := max(places) - min(places) + 1 - len(places):
        warn(
            f"{location} lacks {missing} of the blocks {min(places)} to {max(places)}. Time has no "
            "gap for them, unless you pass block_times=."
        )
    starts = np.array([places[number] for number in sorted(places)])
    sizes = dict(zip(DIMS, block, strict=True))
    strides = strides_of(("k", "i", "j", "time"), sizes, DIMS, _DTYPE.itemsize)
    return PackedSource(files, stamps, starts, block, strides, _DTYPE, block)


def without_ends(source: PackedSource, first: int, last: int) -> PackedSource:
    count = len(source.starts)
    whole = all(isinstance(skip, int | np.integer) and skip >= 0 for skip in (first, last))
    if not whole or first + last >= count:
        raise ValueError(
            f"it has {count} blocks, so the first {first!r} and the last {last!r} cannot be "
            "skipped. Give counts that leave one."
        )
    return replace(source, starts=source.starts[first : count - last])


def _files(location: Location, pattern: str) -> tuple[Location, ...]:
    if location.is_folder:
        paths = sorted(filter(Path.is_file, Path(location.address).glob(pattern)))
        files = [location.child(path.relative_to(location.address).as_posix()) for path in paths]
    elif location.is_local or location.name.lower().endswith(".dat"):
        files = [location]
    else:
        raise ValueError("a folder of AUTC files cannot be listed at a URL. Download it first.")
    empty = [file for file in files if not size_of(file)]
    if len(empty) == len(files):
        raise ValueError(f"it is empty: there is no record in a file {pattern}. Check the path.")
    if empty:
        warn(f"{location}: {', '.join(file.name for file in empty)} is empty, and is skipped.")
    return tuple(file for file in files if file not in empty)


def _header(file: Location, offset: int) -> tuple[int, _Block]:
    if not offset and size_of(file) < _HEADER.size:
        raise ValueError(f"{file.name} is cut short: it holds no record. Copy it again.")
    number, depth, width, frames = _HEADER.unpack(file.read_exactly(offset, _HEADER.size))
    if number < 0 or min(depth, width, frames) < 1:
        raise ValueError(
            f"{file.name} has at byte {offset} a block {number} of {frames} frames of {depth} by "
            f"{width}. It is damaged, or no AUTC file."
        )
    return number, (frames, 1, depth, width)


def _records(file: Location, block: _Block, limit: int) -> list[tuple[int, int]]:
    """Each block's number, and where its frames start."""
    size, length = size_of(file), _HEADER.size + _DTYPE.itemsize * block[0] * block[2] * block[3]
    numbers = {}

    def look_at(offset: int) -> None:
        numbers[offset], shape = _header(file, offset)
        if shape != block:
            raise ValueError(
                f"{file.name} has at byte {offset} a block of shape {shape}, after one of "
                f"{block}. Keep one recording to a folder, or pass dats_pattern=."
            )

    look_at(0)
    if size % length:
        raise ValueError(
            f"{file.name} is cut short or damaged: {size} bytes are not whole records of {length}. "
            f"Copy it again, or cut a copy to {size - size % length} bytes."
        )
    if size // length > limit:
        raise ValueError(f"it has more than the limit of {MAX_BLOCKS} blocks. Open it in parts.")
    for_each(look_at, range(length, size, length), 1 if file.is_local else file.transport.threads)
    return [(number, offset + _HEADER.size) for offset, number in sorted(numbers.items())]
