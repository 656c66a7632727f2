"""Find the pages of a TIFF file on demand, and where their tiles lie. tifffile parses the tags."""

import io
import math
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from xvox.concurrency.cache import index_cache
from xvox.containers.checks import require_sane_shape
from xvox.containers.codestream import count_claimed_values
from xvox.errors import require_extra
from xvox.storage.location import Location

MAX_PAGES = 2**20

_DESCRIPTION = 270
_BLOCK_BYTES = 2**14
_MAX_TILE_BYTES = 2**26
_MAX_STRIP_BYTES = 2**30  # a strip is often a whole plane
_MAX_TILE_EXCESS = 4  # a factor, since a compressed tile may have more samples than its page
_MIN_TILE_LIMIT = 2**22  # values, since a tile may be larger than a small level
_ROWS_PER_READ = 64
_BUILT_IN_CODECS = (1, 8, 32773, 32946, 34925)  # none, Deflate, PackBits, old Deflate and LZMA
_JPEG_CODECS = (6, 7, 33003, 33004, 33005, 33007, 34712, 34892)
# For these, tifffile would walk every page on opening, or open other files by itself.
# It would also call a stack uniform after looking at a few of its pages.
_PLAIN: dict[str, Any] = {
    f"is_{kind}": False for kind in ("lsm", "ndpi", "mmstack", "ome", "uniform")
}


@dataclass(frozen=True, eq=False)
class Page:
    """``shape`` and ``tile`` are (separate samples, depth, rows, columns, interleaved samples).

    ``extents`` has an (offset, size) pair for each tile. A strip is a tile as wide as the page.
    ``decode`` takes a tile's bytes and number. ``subpages`` are the offsets of the SubIFDs.
    """

    shape: tuple[int, ...]
    tile: tuple[int, ...]
    dtype: np.dtype[Any]
    extents: NDArray[np.int64]
    decode: Callable[[Any, int], NDArray[Any]]
    subpages: tuple[int, ...]
    is_color: bool

    def describe(self) -> str:
        samples = self.shape[0] * self.shape[4]
        sizes = [*(n for n in self.shape[1:2] if n > 1), *self.shape[2:4], *{samples} - {1}]
        return f"{self.dtype} {tuple(sizes)}"


class _ReadFailure(BaseException):
    """Carries a failed read past tifffile, which would take it for damage, or only log it."""


class _HeaderFile(io.RawIOBase):
    """A file that keeps no descriptor, and fetches each block of scattered headers only once."""

    def __init__(self, location: Location, size: int) -> None:
        self._location, self.size, self._position = location, size, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self.size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        end = self.size if size < 0 else min(start + size, self.size)
        if end <= start:
            return b""
        self._position = end
        first = start - start % _BLOCK_BYTES
        try:
            if end - start > _BLOCK_BYTES:
                return self._location.read_exactly(start, end - start)
            blocks = map(self._read_block, range(first, end, _BLOCK_BYTES))
            return b"".join(blocks)[start - first : end - first]
        except Exception as error:
            raise _ReadFailure(error) from None

    def readinto(self, buffer: Any) -> int:
        data = self.read(memoryview(buffer).nbytes)
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)

    def _read_block(self, start: int) -> bytes:
        read = partial(self._location.read_exactly, start, min(_BLOCK_BYTES, self.size - start))
        return index_cache().get((*self._location.key, "tiff block", start), read, len)


class Directory:
    """The chain of a file's pages. It is followed only as far as the page that is wanted."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._lock = threading.RLock()
        with location.open() as file:
            self._size = file.seek(0, io.SEEK_END)
        with explain_damage(location):
            self._tiff = self.open_tiff(is_scanimage=False)
            if not self._tiff.pages:
                raise ValueError("it is cut short before its first image")
            self.first: Any = self._tiff.pages.first
            self.orientation = self.first.tags.valueof("Orientation", 1)
            # The description is often last in the file, and tifffile drops an unreadable tag.
            if _DESCRIPTION in self._list_first_tags() and _DESCRIPTION not in self.first.tags:
                raise ValueError("it is cut short before its description")
        self._offsets, self._seen, self._is_whole = [self.first.offset], {self.first.offset}, False

    def _list_first_tags(self) -> list[int]:
        file, form = self._tiff.filehandle, self._tiff.tiff
        file.seek(self.first.offset)
        (count,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
        entries = np.frombuffer(file.read(count * form.tagsize), f"{form.byteorder}u2")
        return list(entries[:: form.tagsize // 2])

    def open_tiff(self, **flags: Any) -> Any:
        file: Any = _HeaderFile(self.location, self._size)
        return tifffile.TiffFile(file, name=self.location.name, **_PLAIN | flags)

    def count_pages(self, limit: int = MAX_PAGES) -> int:
        with self._lock, explain_damage(self.location):
            self._follow(limit)
            if len(self._offsets) > limit:
                raise ValueError(f"it has over {limit} images, the limit")
            return len(self._offsets)

    def _follow(self, number: int) -> None:
        """Find the pages up to ``number``. tifffile only logs a broken chain, and may loop."""
        file, form = self._tiff.filehandle, self._tiff.tiff
        while len(self._offsets) <= number and not self._is_whole:
            try:
                file.seek(self._offsets[-1])
                (tags,) = struct.unpack(form.tagnoformat, file.read(form.tagnosize))
                file.seek(self._offsets[-1] + form.tagnosize + tags * form.tagsize)
                (offset,) = struct.unpack(form.offsetformat, file.read(form.offsetsize))
            except struct.error:
                offset = file.size
            if offset >= file.size or offset in self._seen:
                raise ValueError("its list of images is cut short or damaged")
            self._is_whole = not offset
            self._offsets += [offset] if offset else []
            self._seen.add(offset)

    def read_tags(self, number: int, level: int = 0) -> Any:
        """Return tifffile's page. A ``level`` above 0 is one of the page's SubIFDs."""
        offsets = self.read_page(number).subpages if level else ()
        with self._lock, explain_damage(self.location):
            self._follow(number)
            if number >= len(self._offsets) or level > len(offsets):
                raise ValueError(f"it has no page {number}" + f" at level {level}" * bool(level))
            self._tiff.filehandle.seek(offsets[level - 1] if level else self._offsets[number])
            return tifffile.TiffPage(self._tiff, index=(number, level) if level else number)

    def read_page(self, number: int, level: int = 0) -> Page:
        def parse() -> Page:
            tags = self.read_tags(number, level)
            with self._lock, explain_damage(self.location):
                return _parse_page(tags, self.location)

        key = (*self.location.key, "tiff page", number, level)
        return index_cache().get(key, parse, lambda page: page.extents.nbytes + 2**11)


def open_directory(location: Location) -> Directory:
    return index_cache().get(
        (*location.key, "tiff"),
        partial(Directory, location),
        lambda found: 2 * len(found.first.description) + 2**15,
    )


@contextmanager
def explain_damage(location: Location) -> Iterator[None]:
    """Every use of tifffile that may read the file belongs inside this."""
    try:
        yield
    except _ReadFailure as failure:
        raise failure.args[0] from failure.args[0].__cause__
    except (ImportError, MemoryError, OSError):
        raise
    except Exception as error:  # a damaged tag can fail in any way
        raise ValueError(
            f"{location.name} is not a complete TIFF file ({error}). Copy it again."
        ) from error


def _parse_page(tags: Any, location: Location) -> Page:
    shape = tuple(map(int, tags.shaped))
    require_sane_shape(shape, "an image")
    if tags.dtype is None:
        raise ValueError(f"its samples of {tags.bitspersample} bits are of no known type")
    dtype, size = tags.dtype.newbyteorder("="), tags.parent.filehandle.size
    is_whole_bytes = tags.bitspersample == 8 * dtype.itemsize
    is_packed = not is_whole_bytes and tags.bitspersample != 1
    if tags.compression not in _BUILT_IN_CODECS or tags.predictor > 2 or is_packed:
        with require_extra("slides", f"The compression of {location}"):
            import imagecodecs  # noqa: F401
    nbytes = math.prod(shape) * dtype.itemsize
    is_raw = tags.is_final and is_whole_bytes and not tags.is_tiled
    if is_raw and nbytes <= min(sum(tags.databytecounts), size):
        tile, extents = _cut_rows(shape, tags.dataoffsets[0], dtype.itemsize)
        decode = partial(_view_rows, dtype.newbyteorder(tags.parent.byteorder), shape[3:])
    else:
        tile, extents = _list_tiles(tags, shape, dtype.itemsize)
        limit = max(_MAX_TILE_EXCESS * math.prod(tile), _MIN_TILE_LIMIT)
        library = partial(tags.decode, jpegtables=tags.jpegtables, jpegheader=tags.jpegheader)
        decode = partial(_decode, library, limit if tags.compression in _JPEG_CODECS else None)
    if extents.min() < 0 or max(extents.max(), extents.sum(axis=-1).max()) > size:
        raise ValueError("it is cut short: some tiles lie past its end")
    # JPEG's decoder turns YCbCr into RGB.
    is_color = tags.photometric == 2 or (tags.photometric == 6 and tags.compression in _JPEG_CODECS)
    return Page(shape, tile, dtype, extents, decode, tuple(tags.subifds or ()), is_color)


def _cut_rows(
    shape: tuple[int, ...], offset: int, itemsize: int
) -> tuple[tuple[int, ...], NDArray[np.int64]]:
    """Cut an uncompressed page into short strips, so that a crop does not read all of it."""
    rows, row_bytes = shape[2], shape[3] * shape[4] * itemsize
    firsts = np.arange(0, rows, _ROWS_PER_READ)
    starts = np.add.outer(np.arange(shape[0] * shape[1]) * rows, firsts) * row_bytes + offset
    sizes = np.broadcast_to(np.minimum(rows - firsts, _ROWS_PER_READ) * row_bytes, starts.shape)
    extents = np.stack([starts, sizes], axis=-1).reshape(*shape[:2], -1, 1, 1, 2)
    return (1, 1, min(rows, _ROWS_PER_READ), *shape[3:]), extents


def _list_tiles(
    tags: Any, shape: tuple[int, ...], itemsize: int
) -> tuple[tuple[int, ...], NDArray[np.int64]]:
    if tags.is_tiled:
        edges, limit = (tags.tiledepth, tags.tilelength, tags.tilewidth), _MAX_TILE_BYTES
    else:
        edges, limit = (1, min(tags.rowsperstrip, shape[2]), shape[3]), _MAX_STRIP_BYTES
    tile = (1, *map(int, edges), shape[4])
    require_sane_shape(tile, "a tile")
    if math.prod(tile) * itemsize > limit:
        raise ValueError(f"its tiles of {tile[2:]} are over the limit of {limit >> 20} MiB")
    counts = [-(-size // edge) for size, edge in zip(shape, tile, strict=True)]
    if not len(tags.dataoffsets) == len(tags.databytecounts) == math.prod(counts):
        raise ValueError(f"an image lists {len(tags.dataoffsets)} tiles, not {math.prod(counts)}")
    extents = np.array([tags.dataoffsets, tags.databytecounts], np.int64).T.reshape(*counts, 2)
    extents[extents[..., 0] == 0] = 0  # A tile at offset 0 was never written.
    return tile, extents


def _view_rows(dtype: np.dtype[Any], row: tuple[int, ...], data: Any, number: int) -> NDArray[Any]:
    return np.frombuffer(data, dtype).reshape(1, 1, -1, *row)


def _decode(decode: Callable[..., Any], limit: int | None, data: Any, number: int) -> NDArray[Any]:
    data = bytes(data)
    # A decoder allocates whatever the tile's own header claims.
    if limit and (claimed := count_claimed_values(data)) > limit:
        raise ValueError(f"it claims {claimed} values, far more than a tile has")
    tile: NDArray[Any] = decode(data, number)[0][np.newaxis]
    return tile
