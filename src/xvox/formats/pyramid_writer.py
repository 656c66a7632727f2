"""Write every level of a pyramid while reading the source once.

A task writes a block of whole shards and hands on its half-size copy. Such copies are joined into
a block of the next level, so only a few blocks of each level are in memory at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import dask.array
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.concurrency.runner import Runner, check_block
from xvox.containers.zarr.sink import ZarrSink
from xvox.containers.zarr.source import ZarrSource
from xvox.formats.writing import ValueStats
from xvox.geometry.window import Padding
from xvox.model.assemble import canonical
from xvox.model.meaning import LABEL_MARK, choose_downsampling, padding_of
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.chunks import BRICK
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid, is_stored, stored_array
from xvox.multiscale.downsample import as_dask, halve_block, halved_chunks
from xvox.multiscale.source import VoxelSource
from xvox.storage.location import Location
from xvox.storage.target import remove

_SHARD_VOXELS = (4 * BRICK) ** 3
_MAX_BLOCK_BYTES = 2**29


@dataclass(frozen=True)
class PyramidWriter:
    """``halvings`` has the factors from each level to the next. Levels are named by number.

    If ``names`` is one short, the arrays are stored without k. ``mean`` says how means round.
    """

    folder: Path
    zarr_format: Literal[2, 3]
    names: Sequence[str]
    halvings: Sequence[tuple[int, ...]]
    mean: str = "mean"
    padding: Padding = None

    def stored(self, per_axis: Sequence[int]) -> tuple[int, ...]:
        is_plane = len(per_axis) > len(self.names)
        return (*per_axis[:-3], *per_axis[-2:]) if is_plane else tuple(per_axis)


def write_levels(
    array: xr.DataArray,
    pyramid: PyramidWriter,
    downsample: str,
    runner: Runner,
    what: str,
    survey: ValueStats | None,
) -> str:
    """Return the method that made the coarser levels. ``array`` has its marks settled.

    To choose one takes a sample of the values. So that a lazy source is still read only once, the
    method is guessed, and then chosen from the level 0 that was written.
    """
    method, pyramid = downsample, replace(pyramid, padding=padding_of(array))
    is_guess = method == "auto" and array.chunks is not None and array.dtype != bool
    if is_guess:
        method = "mode" if LABEL_MARK in array.attrs else "mean"
    elif method == "auto":
        method = choose_downsampling(canonical(array))
    _write(array.data, pyramid, method, runner, what, survey)
    if not is_guess:
        return method
    source: VoxelSource = ZarrSource(Location.of(pyramid.folder / "0"), pyramid.zarr_format)
    if (count := len(source.shape)) < array.ndim:
        source = RearrangedSource(source, (*range(count - 2), None, count - 2, count - 1))
    written = stored_array(StoredPyramid((StoredLevel(source, np.eye(4)),)))
    chosen = choose_downsampling(canonical(array.copy(deep=False, data=written)))
    if chosen != method and pyramid.halvings:
        for number in range(len(pyramid.halvings)):
            remove(pyramid.folder / str(number + 1))
        _write(written, pyramid, chosen, runner, "Remaking levels", None, has_finest=True)
    return chosen


def _write(
    data: Any,
    pyramid: PyramidWriter,
    method: str,
    runner: Runner,
    what: str,
    survey: ValueStats | None,
    has_finest: bool = False,
) -> None:
    block, shard = _block_and_shard(data)
    level, ticks, method = as_dask(data, block), 0, method.replace("mean", pyramid.mean)
    for number, factors in enumerate([*pyramid.halvings, None]):
        # A stored array takes new chunks for free; a cluster would choose a shuffle for others.
        level = level.rechunk(block, method=None if is_stored(level) else "tasks")
        sink = None if has_finest and not number else _sink(pyramid, number, level, shard, runner)
        ticks += level.npartitions
        step = _Step(
            pyramid, sink, survey, level.shape, level.dtype, block, factors, method, runner
        )
        level, survey = _written(level, step), None
        every = (*(1 for _ in shard[:-3]), *(factors or (1, 1, 1)))
        block = tuple(max(b // f, s) for b, f, s in zip(block, every, shard, strict=True))
    runner.compute(level, what, ticks)


def _sink(
    pyramid: PyramidWriter, number: int, level: Any, shard: tuple[int, ...], runner: Runner
) -> ZarrSink:
    chunks = tuple(map(min, (*(1 for _ in shard[:-3]), *(BRICK,) * 3), level.shape))
    shards = [
        min(edge, -(-size // chunk) * chunk)
        for edge, size, chunk in zip(shard, level.shape, chunks, strict=True)
    ]
    folder, sizes = pyramid.folder / str(number), map(pyramid.stored, (chunks, shards))
    sink = ZarrSink(folder, runner.scratch, pyramid.zarr_format, *sizes)
    sink.create(pyramid.stored(level.shape), stored_dtype(level.dtype), pyramid.names)
    return sink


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

    while math.prod(others) * voxels(edges) * data.dtype.itemsize > _MAX_BLOCK_BYTES:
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
    pyramid: PyramidWriter
    sink: ZarrSink | None
    survey: ValueStats | None
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    block: tuple[int, ...]
    factors: tuple[int, ...] | None
    method: str
    runner: Runner

    def __call__(self, values: Any, block_id: tuple[int, ...] = ()) -> NDArray[Any]:
        start = np.multiply(block_id, self.block)
        values = check_block(values, np.minimum(self.block, self.shape - start), self.dtype)
        values = values.astype(stored_dtype(self.dtype), copy=False)
        if self.sink is not None:
            stored = self.pyramid.stored
            self.sink.write(stored(start.tolist()), values.reshape(stored(values.shape)))
        if self.survey is not None:
            self.survey.add(start.tolist(), values)
        self.runner.tick()
        if self.factors is None:
            return np.zeros((1,) * values.ndim, values.dtype)
        return halve_block(values, self.factors, self.method, self.pyramid.padding)


def _written(level: Any, step: _Step) -> Any:
    chunks = tuple((1,) * count for count in level.numblocks)
    if step.factors is not None:
        chunks = halved_chunks(level.chunks, step.factors)
    meta = np.empty((0,) * level.ndim, stored_dtype(level.dtype))
    return dask.array.map_blocks(step, level, chunks=chunks, meta=meta, token="xvox-write")
