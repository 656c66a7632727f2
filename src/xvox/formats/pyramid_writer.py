"""Write every level of a pyramid while reading the source once.

A task writes a block of whole shards and hands on its half-size copy. Such copies are joined into
a block of the next level, so only a few blocks of each level are in memory at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.containers.zarr.sink import ZarrSink
from xvox.containers.zarr.source import ZarrSource
from xvox.formats.writing import ValueStats
from xvox.geometry.window import Padding
from xvox.model.assemble import to_canonical
from xvox.model.meaning import LABEL_ATTRIBUTE, choose_downsampling, get_padding
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.chunks import BRICK, grow_block, shrink_block
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid, is_stored, make_stored_array
from xvox.multiscale.downsample import as_dask, halve_block, halve_chunks
from xvox.multiscale.source import VoxelSource
from xvox.multiscale.tasks import map_writes, run_tasks
from xvox.storage.target import Target

_SHARD_VOXELS = (4 * BRICK) ** 3
_MAX_BLOCK_BYTES = 2**29


@dataclass(frozen=True)
class PyramidWriter:
    """Write levels as Zarr arrays named "0", "1" and so on.

    ``halvings`` has the downsampling factors from each level to the next. ``names`` are the stored
    axes; if there is one too few, the arrays are 2-D images, stored without k. ``mean`` is the
    downsampling method that stands for "mean", which decides how means are rounded.
    """

    target: Target
    zarr_format: Literal[2, 3]
    names: Sequence[str]
    halvings: Sequence[tuple[int, ...]]
    progress: bool
    mean: str = "mean"

    def write(
        self, array: xr.DataArray, downsample: str, title: str, stats: ValueStats | None
    ) -> str:
        """Write all levels, and return the downsampling method that was used.

        Choosing a method for "auto" takes a sample of the values. To read a lazy source only once,
        the method is guessed first, and then checked against the level 0 that was written.
        """
        method = downsample
        padding = get_padding(array)
        is_guess = method == "auto" and array.chunks is not None and array.dtype != bool
        if is_guess:
            method = "mode" if LABEL_ATTRIBUTE in array.attrs else "mean"
        elif method == "auto":
            method = choose_downsampling(to_canonical(array))
        run_tasks(self._plan(array.data, method, padding, stats), title, self.progress)
        if not is_guess:
            return method
        source: VoxelSource = ZarrSource(self.target.location.child("0"), self.zarr_format)
        if (count := len(source.shape)) < array.ndim:
            source = RearrangedSource(source, (*range(count - 2), None, count - 2, count - 1))
        written = make_stored_array(StoredPyramid((StoredLevel(source, np.eye(4)),)))
        chosen = choose_downsampling(to_canonical(array.copy(deep=False, data=written)))
        if chosen != method and self.halvings:
            for number in range(len(self.halvings)):
                self.target.remove(str(number + 1))
            tasks = self._plan(written, chosen, padding, None, has_finest=True)
            run_tasks(tasks, "Remaking levels", self.progress)
        return chosen

    def drop_unstored_axis(self, per_axis: Sequence[int]) -> tuple[int, ...]:
        is_plane = len(per_axis) > len(self.names)
        return (*per_axis[:-3], *per_axis[-2:]) if is_plane else tuple(per_axis)

    def _plan(
        self,
        data: Any,
        method: str,
        padding: Padding,
        stats: ValueStats | None,
        has_finest: bool = False,
    ) -> Any:
        """Return a dask array whose computation writes every level."""
        block, shard = _choose_block_and_shard(data)
        level = as_dask(data, block)
        method = method.replace("mean", self.mean)
        for number, factors in enumerate([*self.halvings, None]):
            level = rechunk_for_writing(level, block)
            sink = None if has_finest and not number else self._create_sink(number, level, shard)
            task = _LevelTask(self, sink, stats if number == 0 else None, factors, method, padding)
            if factors is None:
                break
            chunks = halve_chunks(level.chunks, factors)
            level = map_writes(task, level, chunks, get_stored_dtype(level.dtype))
            per_axis = (*(1 for _ in shard[:-3]), *factors)
            block = tuple(map(max, np.floor_divide(block, per_axis).tolist(), shard))
        return map_writes(task, level)

    def _create_sink(self, number: int, level: Any, shard: tuple[int, ...]) -> ZarrSink:
        chunks = tuple(map(min, (*(1 for _ in shard[:-3]), *(BRICK,) * 3), level.shape))
        shards = [
            min(edge, -(-size // chunk) * chunk)
            for edge, size, chunk in zip(shard, level.shape, chunks, strict=True)
        ]
        shape, *sizes = map(self.drop_unstored_axis, (level.shape, chunks, shards))
        sink = ZarrSink(self.target.child(str(number)), self.zarr_format, *sizes)
        sink.create(shape, get_stored_dtype(level.dtype), self.names)
        return sink


@dataclass(frozen=True)
class _LevelTask:
    """Write one block of a level, and return its downsampled copy for the next level."""

    pyramid: PyramidWriter
    sink: ZarrSink | None
    stats: ValueStats | None
    factors: tuple[int, ...] | None
    method: str
    padding: Padding

    def __call__(self, start: list[int], values: NDArray[Any]) -> NDArray[Any] | None:
        values = values.astype(get_stored_dtype(values.dtype), copy=False)
        if self.sink is not None:
            stored_start, shape = map(self.pyramid.drop_unstored_axis, (start, values.shape))
            self.sink.write(stored_start, values.reshape(shape))
        if self.stats is not None:
            self.stats.add(start, values)
        if self.factors is None:
            return None
        return halve_block(values, self.factors, self.method, self.padding)


def rechunk_for_writing(data: Any, chunks: tuple[int, ...]) -> Any:
    """Rechunk without a cluster's shuffle. A stored array takes new chunks for free."""
    return data.rechunk(chunks, method=None if is_stored(data) else "tasks")


def get_stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype to write. Few viewers read bool, so it becomes uint8."""
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")


def _choose_block_and_shard(data: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A block covers a source chunk if memory allows, so that no chunk is decoded repeatedly."""
    chunk: Sequence[int] = getattr(data, "chunksize", (1,) * data.ndim)
    if is_stored(data):
        chunk = data.selection.chunk_shape

    def count_voxels(edges: Sequence[int], others: Sequence[int] = ()) -> int:
        return math.prod(others) * math.prod(map(min, edges, data.shape[-3:]))

    limit = _MAX_BLOCK_BYTES // data.dtype.itemsize
    edges = [max(BRICK, 1 << (length - 1).bit_length()) for length in chunk[-3:]]
    others = shrink_block(chunk[:-3], lambda others: count_voxels(edges, others) <= limit)
    edges = shrink_block(edges, lambda edges: count_voxels(edges, others) <= limit)
    edges = grow_block(
        edges, data.shape[-3:], (2, 1, 0), lambda _, new: count_voxels(new, others) <= _SHARD_VOXELS
    )
    shard = shrink_block(edges, lambda shard: count_voxels(shard) <= _SHARD_VOXELS)
    return (*others, *edges), (*(1 for _ in others), *shard)
