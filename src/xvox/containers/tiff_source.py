"""Read, on demand, an array whose planes are pages of one or several TIFF files."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from xvox.concurrency.cancellation import for_each
from xvox.containers.checks import explain_read_errors
from xvox.containers.tiff import Page, open_directory
from xvox.geometry.affines import Floats, make_scaling
from xvox.multiscale.chunks import Box, ChunkPiece, get_box_shape, split_box
from xvox.storage.location import Extent, Location, group_extents, read_run

ABSENT = -1
FILL_REMEDY = "To read what is absent as zeros, open it with fill_missing=True"

_Run = tuple[Location, Page, NDArray[Any], list[Extent[ChunkPiece]]]


@dataclass(frozen=True, eq=False)
class TiffSource:
    """The axes are those of ``planes`` but the last, and then the five of a `Page`.

    ``planes`` has each plane's file number (or `ABSENT`), its page, and the bytes by which it lies
    after that page's own pixels. ``level`` counts SubIFDs. Without ``fill``, nothing may be absent.
    """

    files: tuple[Location, ...]
    stamps: tuple[object, ...]
    planes: NDArray[np.int64]
    level: int
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype[Any]
    fill: int | None

    @classmethod
    def from_planes(
        cls,
        files: tuple[Location, ...],
        planes: NDArray[np.int64],
        level: int = 0,
        fill: int | None = None,
    ) -> "TiffSource":
        """Take the shape and the type from the first plane."""
        stamps = tuple(file.stamp() for file in files)
        file, number, _ = planes[planes[..., 0] != ABSENT][0].tolist()
        page = open_directory(files[file]).read_page(number, level)
        shape, chunks = (*planes.shape[:-1], *page.shape), (1,) * (planes.ndim - 1) + page.tile
        return cls(files, stamps, planes, level, shape, chunks, page.dtype, fill)

    def read_page(self, file: int, number: int) -> Page:
        page = open_directory(self.files[file]).read_page(number, self.level)
        if (page.shape, page.dtype) != (self.shape[-5:], self.dtype):
            raise ValueError(
                f"page {number} of {self.files[file].name} is {page.describe()}, unlike the first "
                f"plane, which is {self.dtype} {self.shape[-3:-1]}. Export the image again."
            )
        return page

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty(get_box_shape(box, self.shape), self.dtype)
        planes, runs = self.planes[box[:-5]], list[_Run]()
        threads = self.files[0].transport.threads

        def plan(file: int) -> None:
            with explain_read_errors(self.files[file]):
                self.files[file].require_unchanged(self.stamps[file])
                for index in map(tuple, np.argwhere(planes[..., 0] == file)):
                    _, number, shift = planes[index].tolist()
                    runs.extend(self._plan_runs(file, number, shift, box[-5:], values[index]))

        values[planes[..., 0] == ABSENT] = self.fill or 0
        for_each(plan, set(planes[..., 0].ravel().tolist()) - {ABSENT}, threads)
        for_each(lambda run: _read_tiles(*run), runs, threads)
        return values

    def _plan_runs(
        self, file: int, number: int, shift: int, box: Box, values: NDArray[Any]
    ) -> list[_Run]:
        page, extents = self.read_page(file, number), []
        for piece in split_box(box, page.shape, page.tile):
            offset, size = page.extents[piece.number].tolist()
            if size:
                extents.append(Extent(offset + shift, size, piece))
            elif self.fill is None:
                raise ValueError(f"page {number} stores nothing for a tile. {FILL_REMEDY}")
            else:
                values[piece.place] = self.fill
        return [(self.files[file], page, values, run) for run in group_extents(extents)]


def make_planes(files: ArrayLike, pages: ArrayLike, shifts: ArrayLike = 0) -> NDArray[np.int64]:
    return np.stack(np.broadcast_arrays(files, pages, shifts), axis=-1).astype(np.int64)


def _read_tiles(
    file: Location, page: Page, values: NDArray[Any], run: list[Extent[ChunkPiece]]
) -> None:
    with explain_read_errors(file):
        for piece, data in read_run(file, run):
            number = int(np.ravel_multi_index(piece.number, page.extents.shape[:-1]))
            try:
                values[piece.place] = page.decode(data, number)[piece.within]
            except Exception as error:  # each codec has its own class
                row, column = piece.number[2:4]
                raise OSError(
                    f"the tile in row {row}, column {column} is corrupt: {error}"
                ) from error


def map_to_finest(fine: tuple[int, ...], coarse: tuple[int, ...]) -> Floats:
    """Map a level's voxels to the finest's. Sizes are rounded, so prefer a whole factor."""
    ratios = np.divide(fine, coarse)
    power = 2.0 ** np.rint(np.log2(ratios[np.argmax(coarse)]))
    for whole in (power, np.rint(ratios[np.argmax(coarse)])):
        if np.abs(np.divide(fine, whole) - coarse).max() < 1:
            ratios[:] = whole
            break
    return make_scaling([1, *ratios], [0, *(ratios - 1) / 2])  # levels share their first corner
