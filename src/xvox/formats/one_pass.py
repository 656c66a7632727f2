"""Write every level of a pyramid while reading the source once.

A task writes a block of whole shards and hands on its half-size copy. Such copies are joined into
a block of the next level, so only a few blocks of each level are in memory at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import dask.array
import numpy as np
from numpy.typing import NDArray

from xvox.bricks.halve import as_dask, halve_block, halved_chunks
from xvox.bricks.layout import BRICK
from xvox.formats.running import Runner, as_declared
from xvox.formats.zarr_arrays.sink import ZarrSink
from xvox.model.stored import is_stored

_SHARD_VOXELS = (4 * BRICK) ** 3
_LARGEST_BLOCK_BYTES = 2**29


@dataclass(frozen=True)
class Pyramid:
    """``halvings`` has the factors from each level to the next. Levels are named by number."""

    folder: Path
    zarr_format: Literal[2, 3]
    names: Sequence[str]
    halvings: Sequence[tuple[int, ...]]
    method: str


def write_levels(data: Any, pyramid: Pyramid, runner: Runner, what: str) -> None:
    block, shard = _block_and_shard(data)
    level, ticks = as_dask(data, block), 0
    for number, factors in enumerate([*pyramid.halvings, None]):
        # A stored array takes new chunks for free; a cluster would choose a shuffle for others.
        level = level.rechunk(block, method=None if is_stored(level) else "tasks")
        chunks = tuple(map(min, (*(1 for _ in shard[:-3]), *(BRICK,) * 3), level.shape))
        shards = tuple(
            min(edge, -(-size // chunk) * chunk)
            for edge, size, chunk in zip(shard, level.shape, chunks, strict=True)
        )
        folder = pyramid.folder / str(number)
        sink = ZarrSink(folder, runner.scratch, pyramid.zarr_format, chunks, shards)
        sink.create(level.shape, stored_dtype(data.dtype), pyramid.names)
        ticks += level.npartitions
        step = _Step(sink, level.shape, level.dtype, block, factors, pyramid.method, runner)
        level = _written(level, step)
        every = (*(1 for _ in shard[:-3]), *(factors or (1, 1, 1)))
        block = tuple(max(b // f, s) for b, f, s in zip(block, every, shard, strict=True))
    runner.compute(level, what, ticks)


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Few viewers know bool."""
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")


def _block_and_shard(data: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A block covers a chunk of the source, so that no chunk is decoded again and again."""
    chunk: Sequence[int] = getattr(data, "chunksize", (1,) * data.ndim)
    if is_stored(data):
        chunk = list(map(max, data.selection.block_lengths(data.selection.source.chunks)))
    sizes = data.shape[-3:]
    edges = [max(BRICK, 1 << (length - 1).bit_length()) for length in chunk[-3:]]
    others = list(chunk[:-3])

    def voxels(block: Sequence[int]) -> int:
        return math.prod(map(min, block, sizes))

    while math.prod(others) * voxels(edges) * data.dtype.itemsize > _LARGEST_BLOCK_BYTES:
        along = others if math.prod(others) > 1 else edges
        longest = along.index(max(along))
        along[longest] = -(-along[longest] // 2)
    edges = _grown(edges, sizes, _SHARD_VOXELS // math.prod(others))
    shard = list(edges)
    while voxels(shard) > _SHARD_VOXELS:
        shard[shard.index(max(shard))] //= 2
    return (*others, *edges), (*(1 for _ in others), *shard)


def _grown(edges: list[int], sizes: Sequence[int], voxels: int) -> list[int]:
    while growing := [axis for axis in (2, 1, 0) if edges[axis] < sizes[axis]]:
        larger = list(edges)
        larger[min(growing, key=edges.__getitem__)] *= 2
        if math.prod(map(min, larger, sizes)) > voxels:
            break
        edges = larger
    return edges


@dataclass(frozen=True)
class _Step:
    sink: ZarrSink
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    block: tuple[int, ...]
    factors: tuple[int, ...] | None
    method: str
    runner: Runner

    def __call__(self, values: Any, block_id: tuple[int, ...] = ()) -> NDArray[Any]:
        start = np.multiply(block_id, self.block)
        values = as_declared(values, np.minimum(self.block, self.shape - start), self.dtype)
        values = values.astype(stored_dtype(self.dtype), copy=False)
        self.sink.write(start.tolist(), values)
        self.runner.tick()
        if self.factors is None:
            return np.zeros((1,) * values.ndim, values.dtype)
        return halve_block(values, self.factors, self.method)


def _written(level: Any, step: _Step) -> Any:
    chunks = tuple((1,) * count for count in level.numblocks)
    if step.factors is not None:
        chunks = halved_chunks(level.chunks, step.factors)
    meta = np.empty((0,) * level.ndim, stored_dtype(level.dtype))
    return dask.array.map_blocks(step, level, chunks=chunks, meta=meta, token="xvox-write")
