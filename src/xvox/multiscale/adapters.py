"""Voxel sources that show another one differently.
What the readers of images that come in several files, or several to a folder, share.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cancellation import for_each
from xvox.multiscale.chunks import Box, ChunkPiece, pieces_under, shape_of
from xvox.multiscale.source import Selection, VoxelSource


@dataclass(frozen=True, eq=False)
class RearrangedSource:
    """``order`` has the stored axis for each axis; None gives a new one of length 1.

    A stored axis of length 1 may be left out.
    """

    stored: VoxelSource
    order: tuple[int | None, ...]

    def _arranged(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(1 if axis is None else sizes[axis] for axis in self.order)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._arranged(self.stored.shape)

    @property
    def chunks(self) -> tuple[int, ...]:
        return self._arranged(self.stored.chunks)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype

    def read(self, box: tuple[slice, ...]) -> NDArray[Any]:
        cuts = {axis: cut for axis, cut in zip(self.order, box, strict=True) if axis is not None}
        cuts |= {axis: slice(0, 1) for axis in range(len(self.stored.shape)) if axis not in cuts}
        values = self.stored.read(tuple(cuts[axis] for axis in sorted(cuts)))
        return values.transpose(list(cuts)).reshape(self._arranged(values.shape))


@dataclass(frozen=True, eq=False)
class SelectedSource:
    """Shows a selection of another source's voxels as a source."""

    selection: Selection

    @property
    def shape(self) -> tuple[int, ...]:
        return self.selection.shape

    @property
    def chunks(self) -> tuple[int, ...]:
        return tuple(map(max, self.selection.block_lengths(self.selection.source.chunks)))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.selection.dtype

    def read(self, box: tuple[slice, ...]) -> NDArray[Any]:
        return self.selection[box]


@dataclass(frozen=True, eq=False)
class ConvertedSource:
    """The base of those that change values, and keep the shape."""

    stored: VoxelSource

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.stored.chunks


class BoolSource(ConvertedSource):
    dtype = np.dtype(bool)

    def read(self, box: tuple[slice, ...]) -> NDArray[np.bool_]:
        return self.stored.read(box).astype(bool)


@dataclass(frozen=True, eq=False)
class JoinedSource:
    """``parts`` have one shape, with as many axes as ``shape``, and fill that in C order."""

    parts: tuple[VoxelSource, ...]
    shape: tuple[int, ...]
    threads: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.parts[0].dtype

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.parts[0].chunks

    def read(self, box: Box) -> NDArray[Any]:
        values, each = np.empty(shape_of(box, self.shape), self.dtype), self.parts[0].shape
        counts = [whole // part for whole, part in zip(self.shape, each, strict=True)]

        def put(piece: ChunkPiece) -> None:
            part = self.parts[int(np.ravel_multi_index(piece.number, counts))]
            values[piece.place] = part.read(piece.within)

        for_each(put, pieces_under(box, self.shape, each), self.threads)
        return values
