"""Write consecutive levels of a pyramid, a tile at a time, from any number of threads.

A *tile* is a box of whole chunks. It is encoded, halved and dropped. Its half waits only until the
rest of the next level's tile has arrived, so memory does not grow with the volume.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xvox.containers.zarr.sink import ChunkWriter, ZarrSink
from xvox.formats.writing import StatsCollector, ValueStats
from xvox.geometry.window import Padding
from xvox.multiscale.chunks import Box, walk_boxes
from xvox.multiscale.downsample import halve_block

Shape = tuple[int, ...]
# The index of a box's first voxel, and the box's values.
_Placed = tuple[Sequence[int], NDArray[Any]]


@dataclass(frozen=True)
class Level:
    """``block`` is whole shards and whole tiles. ``factors`` lead to the next level, if any.

    Without a ``sink``, the level is already stored, and is only halved.
    """

    shape: Shape
    block: Shape
    factors: Shape | None
    sink: ZarrSink | None
    stats: ValueStats | None = None


@dataclass(frozen=True)
class Levels:
    """The plan for consecutive levels, which can be sent to dask's workers.

    ``tile`` is that of the first level. The edges of every tile are multiples of ``least_tile``.
    """

    levels: Sequence[Level]
    tile: Shape
    least_tile: Shape
    dtype: np.dtype[Any]
    method: str
    padding: Padding
    drop_unstored_axis: Callable[[Sequence[int]], Shape]

    @property
    def spans(self) -> list[Shape]:
        """For each level, the voxels of the first level that one of its blocks covers."""
        spans, scale = [], np.ones(len(self.tile), int)
        for level in self.levels:
            spans.append(tuple((scale * level.block).tolist()))
            scale *= level.factors or 1
        return spans

    def walk_tiles(self, box: Box) -> Iterator[Box]:
        """Yield the tiles in ``box``, in an order that finishes each block before the next."""
        return walk_boxes(box, [*reversed(self.spans), self.tile])

    def write_box(self, source: Any, box: Box) -> NDArray[Any] | None:
        """Write what one block of the last level covers. Return what `finish` does."""
        writer = LevelWriter(self)
        for tile in self.walk_tiles(box):
            writer.copy_tile(source, tile)
        return writer.finish()

    def write_block(self, start: list[int], values: NDArray[Any]) -> NDArray[Any] | None:
        """Do the same as `write_box` for a single level, whose tile is its block."""
        writer = LevelWriter(self)
        writer.add_tile(start, values)
        return writer.finish()


class _Step(NamedTuple):
    """What happens to a tile of one level. ``joiner`` makes the next level's tiles."""

    chunks: ChunkWriter | None
    stats: StatsCollector | None
    factors: Shape | None
    joiner: "_Joiner | None"


class LevelWriter:
    """Takes the first level's tiles in any order, each once."""

    def __init__(self, plan: Levels) -> None:
        self._plan = plan
        self._halved: NDArray[Any] | None = None
        self._steps: list[_Step] = []
        tile = plan.tile
        for level in plan.levels:
            chunks = stats = joiner = None
            if level.sink:
                chunks = ChunkWriter(level.sink, plan.drop_unstored_axis(level.shape))
            if level.stats:
                stats = StatsCollector(level.stats)
            if level.factors:
                if level is plan.levels[-1]:
                    tile = halve_shape(level.block, level.factors)  # all that `finish` returns
                else:
                    tile = tuple(map(math.lcm, halve_shape(tile, level.factors), plan.least_tile))
                joiner = _Joiner(halve_shape(level.shape, level.factors), tile)
            self._steps.append(_Step(chunks, stats, level.factors, joiner))

    def copy_tile(self, source: Any, tile: Box) -> None:
        self.add_tile([cut.start for cut in tile], np.asarray(source[tile]))

    def add_tile(self, start: Sequence[int], values: NDArray[Any]) -> None:
        plan = self._plan
        values = values.astype(plan.dtype, copy=False)
        for chunks, stats, factors, joiner in self._steps:
            if chunks:
                stored_start, shape = map(plan.drop_unstored_axis, (start, values.shape))
                chunks.write(stored_start, values.reshape(shape))
            if stats:
                stats.add(start, values)
            if not (factors and joiner):
                return
            half = halve_block(values, factors[-3:], plan.method, plan.padding)
            if not (joined := joiner.add(halve_shape(start, factors), half)):
                return
            start, values = joined
        self._halved = values

    def finish(self) -> NDArray[Any] | None:
        """Return the halved block of the last level, unless that level ends the pyramid."""
        for step in self._steps:
            if step.stats:
                step.stats.flush()
        return self._halved


def halve_shape(sizes: Sequence[int], factors: Shape) -> Shape:
    return tuple(-(-size // factor) for size, factor in zip(sizes, factors, strict=True))


class _Joiner:
    """Joins parts of an array of ``shape`` into tiles. No part may lie in two tiles."""

    def __init__(self, shape: Shape, tile: Shape) -> None:
        self._shape, self._tile = shape, tile
        self._lock = threading.Lock()
        self._tiles: dict[Shape, NDArray[Any]] = {}
        self._missing_voxels: dict[Shape, int] = {}

    def add(self, start: Sequence[int], part: NDArray[Any]) -> _Placed | None:
        """Return the tile that this part completes, if it does."""
        offsets = np.remainder(start, self._tile)
        corner = tuple((start - offsets).tolist())
        shape = tuple(np.minimum(self._tile, np.subtract(self._shape, corner)).tolist())
        if part.shape == shape:
            return corner, part
        with self._lock:
            if corner not in self._tiles:
                self._tiles[corner] = np.empty(shape, part.dtype)
                self._missing_voxels[corner] = math.prod(shape)
            self._tiles[corner][tuple(map(slice, offsets, offsets + part.shape))] = part
            self._missing_voxels[corner] -= part.size
            if self._missing_voxels[corner]:
                return None
            del self._missing_voxels[corner]
            return corner, self._tiles.pop(corner)
