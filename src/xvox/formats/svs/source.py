"""One level of a slide, read tile by tile."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.flow.errand import for_each
from xvox.formats.chunking import Box, ChunkPiece, pieces_under, reading_voxels, shape_of
from xvox.formats.dicom.codestream import count_claimed_values
from xvox.formats.svs.pages import Page, pages_of
from xvox.storage.location import Location
from xvox.storage.spans import Extent, read_run, runs_of

_MAX_EXCESS = 4  # a tile may have another number of samples
_ANY_TILE = 2**22  # values; a tile may be larger than a small level


@dataclass(frozen=True, eq=False)
class Tiles:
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
            everything = pages_of(self.location)
            pages, extents = [everything[n] for n in self.pages], []
            for piece in pieces_under(box, self.shape, self.chunks):
                offset, size = pages[piece.number[0]].extents[piece.number[1:3]].tolist()
                if size:
                    extents.append(Extent(offset, size, piece))
                else:
                    values[piece.place] = blank(self.dtype, self.shape[-1])

            def put(run: list[Extent[ChunkPiece]]) -> None:
                for piece, data in read_run(self.location, run):
                    tile = _decoded(pages[piece.number[0]], piece, bytes(data), self.chunks)
                    values[piece.place] = tile[piece.within]

            for_each(put, runs_of(extents), self.location.transport.threads)
        return values


def blank(dtype: np.dtype[Any], samples: int) -> int:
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
