"""Read, on demand, uncompressed voxels from equal blocks at known offsets, in any axis order."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cancellation import for_each
from xvox.containers.checks import explain_read_errors
from xvox.multiscale.chunks import Box, get_box_shape, split_box
from xvox.storage.location import Location

# Reading through a gap of this size costs less than another request.
_MAX_GAP_BYTES = 2**15
_MAX_READ_BYTES = 2**23


def compute_strides(
    stored: Sequence[str], sizes: dict[str, int], dims: Sequence[str], itemsize: int
) -> tuple[int, ...]:
    """Return the strides in bytes along ``dims``, for voxels in the C order of ``stored``."""
    after = {dim: stored[n + 1 :] for n, dim in enumerate(stored)}
    return tuple(itemsize * math.prod(sizes[later] for later in after[dim]) for dim in dims)


def read_file_size(location: Location) -> int:
    with location.open() as file:
        return file.seek(0, 2)


@dataclass(frozen=True, eq=False)
class StridedSource:
    """Joins blocks along the first axis. ``starts`` has each one's file number and offset."""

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
        values = np.empty(get_box_shape(box, self.shape), self.dtype)
        steps = [(cut.step or 1) * stride for cut, stride in zip(box, self.strides, strict=True)]
        reads = []
        for piece in split_box(box, self.shape, self.block):
            file, offset = self.starts[piece.number[0]].tolist()
            offset += sum(cut.start * n for cut, n in zip(piece.within, self.strides, strict=True))
            parts = _split_into_reads(offset, values[piece.place], steps)
            reads += [(file, *part) for part in parts]
        for_each(lambda read: self._fill(steps, *read), reads, self.files[0].transport.threads)
        return values

    def _fill(self, steps: list[int], number: int, offset: int, part: NDArray[Any]) -> None:
        file = self.files[number]
        with explain_read_errors(file):
            data = file.read_exactly(offset, _measure_extents(part, steps)[-1])
            file.require_unchanged(self.stamps[number])
        part[...] = np.ndarray(part.shape, self.dtype.newbyteorder("<"), data, strides=steps)


def _sort_long_axes(part: NDArray[Any], steps: list[int]) -> list[int]:
    """Return the axes that are longer than 1, from the fastest in the file to the slowest."""
    axes = (axis for axis in range(part.ndim) if part.shape[axis] > 1)
    return sorted(axes, key=steps.__getitem__)


def _measure_extents(part: NDArray[Any], steps: list[int]) -> list[int]:
    """Return the number of bytes that a voxel spans in the file, then a row, a plane and so on."""
    lengths = ((part.shape[axis] - 1) * steps[axis] for axis in _sort_long_axes(part, steps))
    return list(itertools.accumulate(lengths, initial=part.itemsize))


def _split_into_reads(
    offset: int, part: NDArray[Any], steps: list[int]
) -> Iterator[tuple[int, NDArray[Any]]]:
    """Halve ``part`` until each piece is one short read with no wide gap."""
    axes, extents = _sort_long_axes(part, steps), _measure_extents(part, steps)
    gaps = (steps[axis] - extent for axis, extent in zip(axes, extents, strict=False))
    if extents[-1] <= _MAX_READ_BYTES and max(gaps, default=0) <= _MAX_GAP_BYTES:
        yield offset, part
        return
    half = part.shape[axes[-1]] // 2
    first, second = np.split(part, [half], axes[-1])
    yield from _split_into_reads(offset, first, steps)
    yield from _split_into_reads(offset + half * steps[axes[-1]], second, steps)
