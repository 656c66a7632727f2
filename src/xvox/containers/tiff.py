"""The tiled images in a slide's TIFF file, as tifffile finds and decodes them.
One level of a slide, read tile by tile.
"""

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
from xvox.containers.checks import reading_voxels, require_sane_shape
from xvox.containers.codestream import count_claimed_values
from xvox.errors import require_extra
from xvox.multiscale.chunks import Box, ChunkPiece, pieces_under, shape_of
from xvox.storage.location import Extent, Location, read_run, runs_of

_MAX_PAGES = 1024
_MAX_TILE_BYTES = 2**26

_MAX_EXCESS = 4  # a tile may have another number of samples
_ANY_TILE = 2**22  # values; a tile may be larger than a small level


@dataclass(frozen=True, eq=False)
class Page:
    """``shape`` and ``tile`` are rows, columns and samples. ``extents`` has offsets and sizes."""

    description: str
    shape: tuple[int, ...]
    tile: tuple[int, ...]
    dtype: np.dtype[Any]
    extents: NDArray[np.int64]
    decode: Callable[[bytes, int], Any]


def read_pages(location: Location) -> list[Page]:
    """Without the thumbnail, the label and the overview, which are not tiled."""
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
                _require_whole(tiff, len(found))
                if not (found[0].is_tiled and found[0].description.startswith("Aperio")):
                    raise ValueError("its first image is not tiled, or not marked as Aperio's")
                return [_page(one, size) for one in found if one.is_tiled and not one.is_reduced]
        except Exception as error:  # a damaged tag can fail in any way
            if isinstance(error, OSError) and not location.is_local:
                raise
            raise ValueError(
                f"it is no whole Aperio slide ({error}). If it is one, copy it again."
            ) from error


def _require_whole(tiff: Any, count: int) -> None:
    """tifffile only logs a chain of images that leads past the end."""
    if count > _MAX_PAGES:
        raise ValueError(f"it has over {_MAX_PAGES} images, the limit")
    if not count:
        raise ValueError("it is cut short before its first image")
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise ValueError("its list of images is cut short or damaged")


def _page(page: Any, file_size: int) -> Page:
    planes, depth, *shape = map(int, page.shaped)
    tile = (int(page.tilelength), int(page.tilewidth), shape[2])
    require_sane_shape([*shape, *tile], "an image, with its tile,")
    if (planes, depth) != (1, 1) or shape[2] not in (1, 3, 4) or page.dtype is None:
        raise ValueError(f"an image has the shape {page.shape}, so it is no grey or colour plane")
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
    """The axes are focal plane, row, column and sample. Each plane is one of ``pages``."""

    location: Location
    stamp: object
    pages: tuple[int, ...]
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty(shape_of(box, self.shape), self.dtype)
        with reading_voxels(self.location):
            self.location.require_unchanged(self.stamp)
            everything = read_pages(self.location)
            pages, extents = [everything[n] for n in self.pages], []
            for piece in pieces_under(box, self.shape, self.chunks):
                offset, size = pages[piece.number[0]].extents[piece.number[1:3]].tolist()
                if size:
                    extents.append(Extent(offset, size, piece))
                else:
                    values[piece.place] = get_fill_value(self.dtype, self.shape[-1])

            def put(run: list[Extent[ChunkPiece]]) -> None:
                for piece, data in read_run(self.location, run):
                    tile = _decoded(pages[piece.number[0]], piece, bytes(data), self.chunks)
                    values[piece.place] = tile[piece.within]

            for_each(put, runs_of(extents), self.location.transport.threads)
        return values


def get_fill_value(dtype: np.dtype[Any], samples: int) -> int:
    """Where no tile was stored: bare glass, which is white in a colour picture."""
    return 255 if dtype == np.uint8 and samples > 1 else 0


def _decoded(page: Page, piece: ChunkPiece, data: bytes, shape: tuple[int, ...]) -> NDArray[Any]:
    row, column = piece.number[1:3]
    try:
        # A decoder allocates whatever the tile's own header claims.
        if (claimed := count_claimed_values(data)) > max(_MAX_EXCESS * math.prod(shape), _ANY_TILE):
            raise ValueError(f"it claims {claimed} values, for a tile of {math.prod(shape)}")
        tile: NDArray[Any] = page.decode(data, row * page.extents.shape[1] + column)[0]
    except Exception as error:  # each codec has its own class
        raise OSError(f"the tile in row {row}, column {column} is corrupt: {error}") from error
    return tile
