"""Voxel sources that wrap others to reorder axes, select voxels, convert values or join files."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cancellation import for_each
from xvox.multiscale.chunks import Box, ChunkPiece, get_box_shape, split_box
from xvox.multiscale.source import Selection, VoxelSource


@dataclass(frozen=True, eq=False)
class RearrangedSource:
    """A source with other axes. ``order`` has the stored axis for each, or None for a new one.

    A new axis has length 1, and a stored axis of length 1 may be left out.
    """

    stored: VoxelSource
    order: tuple[int | None, ...]

    def _rearrange(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(1 if axis is None else sizes[axis] for axis in self.order)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._rearrange(self.stored.shape)

    @property
    def chunks(self) -> tuple[int, ...]:
        return self._rearrange(self.stored.chunks)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype

    @property
    def is_threaded(self) -> bool:
        return getattr(self.stored, "is_threaded", False)

    def read(self, box: Box) -> NDArray[Any]:
        cuts = {axis: cut for axis, cut in zip(self.order, box, strict=True) if axis is not None}
        cuts |= {axis: slice(0, 1) for axis in range(len(self.stored.shape)) if axis not in cuts}
        values = self.stored.read(tuple(cuts[axis] for axis in sorted(cuts)))
        return values.transpose(list(cuts)).reshape(self._rearrange(values.shape))


@dataclass(frozen=True, eq=False)
class SelectedSource:
    selection: Selection

    @property
    def shape(self) -> tuple[int, ...]:
        return self.selection.shape

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.selection.chunk_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.selection.dtype

    def read(self, box: Box) -> NDArray[Any]:
        return self.selection[box]


@dataclass(frozen=True, eq=False)
class ConvertedSource:
    """The base class of sources that change another source's values and keep its shape."""

    stored: VoxelSource

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def chunks(self) -> tuple[int, ...]:
        return self.stored.chunks


class BoolSource(ConvertedSource):
    dtype = np.dtype(bool)

    def read(self, box: Box) -> NDArray[np.bool_]:
        return self.stored.read(box).astype(bool)


@dataclass(frozen=True, eq=False)
class JoinedSource:
    """Tile ``shape`` in C order with equally shaped ``parts`` that have as many axes as it."""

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
        values = np.empty(get_box_shape(box, self.shape), self.dtype)
        part_shape = self.parts[0].shape
        counts = [whole // part for whole, part in zip(self.shape, part_shape, strict=True)]

        def read_piece(piece: ChunkPiece) -> None:
            part = self.parts[int(np.ravel_multi_index(piece.number, counts))]
            values[piece.place] = part.read(piece.within)

        for_each(read_piece, split_box(box, self.shape, part_shape), self.threads)
        return values
