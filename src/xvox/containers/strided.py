"""Voxels that lie uncompressed at known offsets, in blocks that follow each other in time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cancellation import for_each
from xvox.containers.checks import reading_voxels
from xvox.multiscale.chunks import Box, pieces_under, shape_of
from xvox.storage.location import Location

# Reading through a gap of this size costs less than another request.
_MAX_GAP = 2**15
_MAX_READ = 2**23


def compute_strides(
    stored: Sequence[str], sizes: dict[str, int], dims: Sequence[str], itemsize: int
) -> tuple[int, ...]:
    """In bytes, along ``dims``, for voxels that are in C order of ``stored``."""
    after = {dim: stored[n + 1 :] for n, dim in enumerate(stored)}
    return tuple(itemsize * math.prod(sizes[one] for one in after[dim]) for dim in dims)


def size_of(location: Location) -> int:
    with location.open() as file:
        return file.seek(0, 2)


@dataclass(frozen=True, eq=False)
class StridedSource:
    """Blocks are joined along the first axis. ``starts`` has each one's file number and offset."""

    files: tuple[Location, ...]
    stamps: tuple[object, ...]
    starts: NDArray[np.int64]
    block: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.starts) * self.block[0], *self.block[1:])

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty(shape_of(box, self.shape), self.dtype)
        steps = [(cut.step or 1) * stride for cut, stride in zip(box, self.strides, strict=True)]
        reads = []
        for piece in pieces_under(box, self.shape, self.block):
            file, offset = self.starts[piece.number[0]].tolist()
            offset += sum(cut.start * n for cut, n in zip(piece.within, self.strides, strict=True))
            reads += [(file, *one) for one in _close_parts(offset, values[piece.place], steps)]
        for_each(lambda one: self._fill(steps, *one), reads, self.files[0].transport.threads)
        return values

    def _fill(self, steps: list[int], number: int, offset: int, part: NDArray[Any]) -> None:
        file, stored = self.files[number], self.dtype.newbyteorder("<")
        with reading_voxels(file):
            data = file.read_exactly(offset, _extents(part, steps)[-1])
            file.require_unchanged(self.stamps[number])
        part[...] = np.ndarray(part.shape, stored, data, strides=steps)


def _long_axes(part: NDArray[Any], steps: list[int]) -> list[int]:
    """From the fastest in the file to the slowest."""
    return sorted(
        (axis for axis in range(part.ndim) if part.shape[axis] > 1), key=steps.__getitem__
    )


def _extents(part: NDArray[Any], steps: list[int]) -> list[int]:
    """The bytes from first to last of a voxel, a row, a plane and so on."""
    lengths = ((part.shape[axis] - 1) * steps[axis] for axis in _long_axes(part, steps))
    return list(itertools.accumulate(lengths, initial=part.itemsize))


def _close_parts(
    offset: int, part: NDArray[Any], steps: list[int]
) -> Iterator[tuple[int, NDArray[Any]]]:
    """Halve ``part`` until each piece is one short read with no wide gap."""
    axes, extents = _long_axes(part, steps), _extents(part, steps)
    gaps = (steps[axis] - extent for axis, extent in zip(axes, extents, strict=False))
    if extents[-1] <= _MAX_READ and max(gaps, default=0) <= _MAX_GAP:
        yield offset, part
        return
    half = part.shape[axes[-1]] // 2
    first, second = np.split(part, [half], axes[-1])
    yield from _close_parts(offset, first, steps)
    yield from _close_parts(offset + half * steps[axes[-1]], second, steps)
