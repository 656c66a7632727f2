"""Read the tiled images in a slide's TIFF file on demand. tifffile parses and decodes them."""

import io
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cache import index_cache
from xvox.concurrency.cancellation import for_each
from xvox.containers.checks import explain_read_errors, require_sane_shape
from xvox.containers.codestream import count_claimed_values
from xvox.errors import require_extra
from xvox.multiscale.chunks import Box, ChunkPiece, get_box_shape, split_box
from xvox.storage.location import Extent, Location, group_extents, read_run

_MAX_PAGES = 1024
_MAX_TILE_BYTES = 2**26
_MAX_TILE_EXCESS = 4  # a factor, since a compressed tile may have more samples than its page
_MIN_TILE_LIMIT = 2**22  # values, since a tile may be larger than a small level


@dataclass(frozen=True, eq=False)
class Page:
    """``shape`` and ``tile`` are (rows, columns, samples). ``extents`` has (offset, size) pairs."""

    description: str
    shape: tuple[int, ...]
    tile: tuple[int, ...]
    dtype: np.dtype[Any]
    extents: NDArray[np.int64]
    decode: Callable[[bytes, int], Any]


def read_pages(location: Location) -> list[Page]:
    """Return the tiled pages. The thumbnail, the label and the overview are not tiled."""
    return index_cache().get(
        (*location.key, "pages"),
        partial(_parse_pages, location),
        lambda pages: sum(8 * page.extents.nbytes + 2**14 for page in pages),
    )


def _parse_pages(location: Location) -> list[Page]:
    with require_extra("slides", location):
        import imagecodecs  # noqa: F401
        import tifffile
    with location.open() as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        try:
            with tifffile.TiffFile(file, name=location.name) as tiff:
                found: list[Any] = list(itertools.islice(tiff.pages, _MAX_PAGES + 1))
                _require_complete(tiff, len(found))
                if not (found[0].is_tiled and found[0].description.startswith("Aperio")):
                    raise ValueError("its first image is not tiled, or not marked as Aperio's")
                tiled = (page for page in found if page.is_tiled and not page.is_reduced)
                return [_parse_page(page, size) for page in tiled]
        except Exception as error:  # a damaged tag can fail in any way
            if isinstance(error, OSError) and not location.is_local:
                raise
            raise ValueError(
                f"it is not a complete Aperio slide ({error}). If it is a slide, copy it again."
            ) from error


def _require_complete(tiff: Any, count: int) -> None:
    """Raise if the chain of images leads past the end of the file, which tifffile only logs."""
    if count > _MAX_PAGES:
        raise ValueError(f"it has over {_MAX_PAGES} images, the limit")
    if not count:
        raise ValueError("it is cut short before its first image")
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise ValueError("its list of images is cut short or damaged")


def _parse_page(page: Any, file_size: int) -> Page:
    planes, depth, *shape = map(int, page.shaped)
    tile = (int(page.tilelength), int(page.tilewidth), shape[2])
    require_sane_shape([*shape, *tile], "an image, with its tile,")
    if (planes, depth) != (1, 1) or shape[2] not in (1, 3, 4) or page.dtype is None:
        raise ValueError(f"an image has the shape {page.shape}, not that of a grey or colour plane")
    if math.prod(tile) * page.dtype.itemsize > _MAX_TILE_BYTES:
        raise ValueError(f"its tiles of {tile} are over the limit of {_MAX_TILE_BYTES >> 20} MiB")
    counts = [-(-shape[n] // tile[n]) for n in (0, 1)]
    if not len(page.dataoffsets) == len(page.databytecounts) == math.prod(counts):
        raise ValueError(f"an image lists {len(page.dataoffsets)} tiles, not {math.prod(counts)}")
    extents = np.array([page.dataoffsets, page.databytecounts], np.int64).T.reshape(*counts, 2)
    if extents.min() < 0 or max(extents.max(), extents.sum(axis=-1).max()) > file_size:
        raise ValueError("it is cut short: some tiles lie past its end")
    decode = partial(page.decode, jpegtables=page.jpegtables)
    dtype = page.dtype.newbyteorder("=")
    return Page(page.description, tuple(shape), tile, dtype, extents, decode)


@dataclass(frozen=True, eq=False)
class TiledSource:
    """One level of a slide. Its axes are focal plane (one of ``pages``), row, column and sample."""

    location: Location
    stamp: object
    pages: tuple[int, ...]
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty(get_box_shape(box, self.shape), self.dtype)
        with explain_read_errors(self.location):
            self.location.require_unchanged(self.stamp)
            all_pages = read_pages(self.location)
            planes = [all_pages[number] for number in self.pages]
            extents = []
            for piece in split_box(box, self.shape, self.chunks):
                offset, size = planes[piece.number[0]].extents[piece.number[1:3]].tolist()
                if size:
                    extents.append(Extent(offset, size, piece))
                else:
                    values[piece.place] = get_fill_value(self.dtype, self.shape[-1])

            def put(run: list[Extent[ChunkPiece]]) -> None:
                for piece, data in read_run(self.location, run):
                    tile = _decode_tile(planes[piece.number[0]], piece, bytes(data), self.chunks)
                    values[piece.place] = tile[piece.within]

            for_each(put, group_extents(extents), self.location.transport.threads)
        return values


def get_fill_value(dtype: np.dtype[Any], samples: int) -> int:
    """Return the value of a tile that is not stored. That is bare glass, so white if in colour."""
    return 255 if dtype == np.uint8 and samples > 1 else 0


def _decode_tile(
    page: Page, piece: ChunkPiece, data: bytes, shape: tuple[int, ...]
) -> NDArray[Any]:
    row, column = piece.number[1:3]
    try:
        # A decoder allocates whatever the tile's own header claims.
        claimed = count_claimed_values(data)
        if claimed > max(_MAX_TILE_EXCESS * math.prod(shape), _MIN_TILE_LIMIT):
            raise ValueError(f"it claims {claimed} values, for a tile of {math.prod(shape)}")
        tile: NDArray[Any] = page.decode(data, row * page.extents.shape[1] + column)[0]
    except Exception as error:  # each codec has its own class
        raise OSError(f"the tile in row {row}, column {column} is corrupt: {error}") from error
    return tile
