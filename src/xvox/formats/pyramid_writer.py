"""Write every level of a pyramid while reading the source once.

A stored array or one in memory is read tile by tile, by a loop that writes all levels. On a
cluster, a task does the same for a part of the volume and for the finest levels. Any other array
needs its dask graph, in which a task writes one block and hands on its half-size copy.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr
from dask.array.core import normalize_chunks

from xvox._compat.dask import Chunks
from xvox.containers.zarr.sink import COMPRESSORS, ZarrSink, require_storable
from xvox.containers.zarr.source import ZarrSource
from xvox.formats.level_writer import Level, Levels, LevelWriter, Shape, halve_shape
from xvox.formats.long_tasks import MAX_BOX_TASKS, stop_with_save
from xvox.formats.writing import ValueStats
from xvox.geometry.window import Padding
from xvox.model.assemble import to_canonical
from xvox.model.meaning import LABEL_ATTRIBUTE, choose_downsampling, get_padding
from xvox.multiscale.adapters import RearrangedSource
from xvox.multiscale.chunks import BRICK, count_blocks, grow_block, shrink_block, to_box, to_edges
from xvox.multiscale.dask_array import (
    StoredLevel,
    StoredPyramid,
    get_network,
    is_stored,
    make_stored_array,
)
from xvox.multiscale.downsample import halve_chunks
from xvox.multiscale.read_chunks import get_read_chunks
from xvox.multiscale.source import VoxelSource
from xvox.multiscale.tasks import (
    Loop,
    get_direct_source,
    map_boxes,
    map_writes,
    may_loop,
    run_writes,
    to_blocks,
)
from xvox.storage.target import Target

_SHARD_VOXELS = (4 * BRICK) ** 3
_TILE_VOXELS = 2**20
_MAX_BLOCK_BYTES = 2**29
# A shard is encoded in memory, and its whole index is fetched to read one chunk.
_MAX_SHARD_BYTES = 2**31
_MAX_CHUNKS_IN_SHARD, _USUAL_CHUNKS_IN_SHARD = 2**18, 2**12


class PlannedPyramid(NamedTuple):
    """Give ``tasks`` to `run_writes`. Then ``finish`` returns the downsampling method."""

    tasks: Any
    finish: Callable[[], str]


@dataclass(frozen=True)
class Chunking:
    """How the levels are stored, as `SaveOptions` describes. None leaves the choice to xvox."""

    chunks: tuple[int, ...] | None = None
    shards: tuple[int, ...] | None = None
    compression: str | None = None

    @property
    def chunk(self) -> tuple[int, ...]:
        return self.chunks or tuple(min(edge, BRICK) for edge in self.shards or (BRICK,) * 3)

    def check(self, shape: Sequence[int], dtype: np.dtype[Any], zarr_format: int) -> None:
        require_storable(dtype)
        if self.compression not in (None, *COMPRESSORS):
            raise ValueError(
                f"OME-Zarr has no compression={self.compression!r}. Choose from {[*COMPRESSORS]}."
            )
        if self.shards and zarr_format == 2:
            raise ValueError("OME-Zarr 0.4 has no shards. Leave shards= out, or save version 0.5.")
        if self.shards and np.remainder(self.shards, self.chunk).any():
            raise ValueError(
                f"The shards {self.shards} do not hold whole chunks of {self.chunk}. Make each "
                "edge a multiple of the chunk's."
            )
        edges = list(map(min, self.shards or self.chunk, shape[-3:]))
        count = math.prod(-(-edge // unit) for edge, unit in zip(edges, self.chunk, strict=True))
        if math.prod(edges) * dtype.itemsize >= _MAX_SHARD_BYTES or count > _MAX_CHUNKS_IN_SHARD:
            raise ValueError(
                f"A shard or chunk must be under {_MAX_SHARD_BYTES >> 30} GiB, and a shard holds "
                f"up to {_MAX_CHUNKS_IN_SHARD} chunks. {tuple(edges)} is too large: reduce it."
            )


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
    chunking: Chunking = Chunking()

    def write(
        self, array: xr.DataArray, downsample: str, title: str, stats: ValueStats | None
    ) -> str:
        """Write all levels, and return the downsampling method that was used."""
        planned = self.plan(array, downsample, stats)
        run_writes([planned.tasks], title, self.progress)
        return planned.finish()

    def plan(
        self, array: xr.DataArray, downsample: str, stats: ValueStats | None
    ) -> PlannedPyramid:
        """Return the tasks uncomputed, so that pyramids of one source can share its blocks.

        Choosing a method for "auto" takes a sample of the values. To read a lazy source only once,
        the method is guessed first, and then checked against the level 0 that was written.
        """
        self.chunking.check(array.shape, array.dtype, self.zarr_format)
        method = downsample
        is_guess = method == "auto" and array.chunks is not None and array.dtype != bool
        if is_guess:
            method = "mode" if LABEL_ATTRIBUTE in array.attrs else "mean"
        elif method == "auto":
            method = choose_downsampling(to_canonical(array))
        tasks, describe = self._plan_levels(array.data, method, get_padding(array), stats)

        def finish() -> str:
            describe()
            return self._correct_guess(array, method) if is_guess else method

        return PlannedPyramid(tasks, finish)

    def _correct_guess(self, array: xr.DataArray, guess: str) -> str:
        source: VoxelSource = ZarrSource(self.target.location.child("0"), self.zarr_format)
        if (count := len(source.shape)) < array.ndim:
            source = RearrangedSource(source, (*range(count - 2), None, count - 2, count - 1))
        written = make_stored_array(StoredPyramid((StoredLevel(source, np.eye(4)),)))
        chosen = choose_downsampling(to_canonical(array.copy(deep=False, data=written)))
        if chosen != guess and self.halvings:
            for number in range(len(self.halvings)):
                self.target.remove(str(number + 1))
            tasks, describe = self._plan_levels(written, chosen, get_padding(array), None, True)
            run_writes([tasks], "Remaking levels", self.progress)
            describe()
        return chosen

    def drop_unstored_axis(self, per_axis: Sequence[int]) -> tuple[int, ...]:
        is_plane = len(per_axis) > len(self.names)
        return (*per_axis[:-3], *per_axis[-2:]) if is_plane else tuple(per_axis)

    def _plan_levels(
        self,
        data: Any,
        method: str,
        padding: Padding,
        stats: ValueStats | None,
        has_finest: bool = False,
    ) -> tuple[Any, Callable[[], None]]:
        """Return a `Loop` or a dask array that writes every level, and a function for metadata."""
        block, shard = _choose_block_and_shard(data, self.chunking)
        levels = self._list_levels(data.shape, block, shard)
        levels[0] = replace(levels[0], stats=stats, sink=None if has_finest else levels[0].sink)
        # A tile is whole chunks, and is halved by itself, so its edges are even.
        least_tile = _make_even((*(1 for _ in shard[:-3]), *self.chunking.chunk))
        plan = Levels(
            levels,
            self._choose_tile(data, levels[0].block, least_tile),
            least_tile,
            get_stored_dtype(data.dtype),
            method.replace("mean", self.mean),
            padding,
            self.drop_unstored_axis,
        )

        def describe() -> None:
            for level in levels:
                if level.sink:
                    level.sink.create(self.drop_unstored_axis(level.shape), plan.dtype, self.names)

        source = get_direct_source(data)
        if source is None or not may_loop():
            return _plan_graph(plan, data, source, self.target), describe
        writer, tiles = LevelWriter(plan), plan.walk_tiles(to_box(data.shape))
        count = count_blocks(data.shape, plan.tile)
        return Loop(partial(writer.copy_tile, source), tiles, count, writer.finish), describe

    def _list_levels(self, shape: Shape, block: Shape, shard: Shape) -> list[Level]:
        levels = []
        for number, halving in enumerate([*self.halvings, None]):
            block = tuple(map(math.lcm, block, _make_even(shard)))
            factors = halving and (*(1 for _ in shape[:-3]), *halving)
            levels.append(Level(shape, block, factors, self._make_sink(number, shape, shard)))
            if factors:
                shape, block = halve_shape(shape, factors), halve_shape(block, factors)
        return levels

    def _choose_tile(self, data: Any, block: Shape, least: Shape) -> Shape:
        """Halve a block along k and then j, as long as that cuts no chunk of the source."""
        # A network needs many requests in flight to hide its latency.
        if get_network(data).requests or not self.target.location.is_local:
            return block
        tile, source_edges = list(block), to_edges(get_read_chunks(data))
        for axis in (-3, -2):
            while (
                math.prod(map(min, tile, data.shape)) > _TILE_VOXELS
                and tile[axis] % (2 * least[axis]) == 0
                and {*range(0, data.shape[axis], tile[axis] // 2)} <= {*source_edges[axis]}
            ):
                tile[axis] //= 2
        return tuple(tile)

    def _make_sink(self, number: int, shape: Shape, shard: Shape) -> ZarrSink:
        chunks = tuple(map(min, (*(1 for _ in shard[:-3]), *self.chunking.chunk), shape))
        shards = [
            min(edge, -(-size // chunk) * chunk)
            for edge, size, chunk in zip(shard, shape, chunks, strict=True)
        ]
        return ZarrSink(
            self.target.child(str(number)),
            self.zarr_format,
            self.drop_unstored_axis(chunks),
            self.drop_unstored_axis(shards),
            self.chunking.compression or "zstd",
        )


def _plan_graph(plan: Levels, data: Any, source: Any, target: Target) -> Any:
    """Return the dask array that writes the levels. ``source`` reads ``data``, if it is given."""
    levels = list(plan.levels)

    def get_result(chunks: Chunks, written: Sequence[Level]) -> tuple[Any, ...]:
        """Return the chunks and dtype of what tasks hand on, after writing these levels."""
        if not written[-1].factors:
            return ()
        for level in written:
            chunks = halve_chunks(chunks, (level.factors or ())[-3:])
        return chunks, plan.dtype

    if source is not None:
        # Each task writes as many levels as it takes to keep the graph small.
        counts = [count_blocks(data.shape, span) for span in plan.spans[:-1]]
        depth = 1 + sum(count > MAX_BOX_TASKS for count in counts)
        source = source if depth == 1 else stop_with_save(source, target)
        first, levels = replace(plan, levels=levels[:depth]), levels[depth:]
        boxes = normalize_chunks(first.spans[-1], data.shape)
        data = map_boxes(partial(first.write_box, source), boxes, *get_result(boxes, first.levels))
    for level in levels:
        data = to_blocks(data, level.block)
        write = replace(plan, levels=[level], tile=level.block).write_block
        data = map_writes(write, data, *get_result(data.chunks, [level]))
    return data


def _make_even(edges: Shape) -> Shape:
    return (*edges[:-3], *(math.lcm(edge, 2) for edge in edges[-3:]))


def get_stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype to write. Few viewers read bool, so it becomes uint8."""
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype.newbyteorder("=")


def _choose_block_and_shard(
    data: Any, chunking: Chunking
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A block covers a source chunk if memory allows, so that no chunk is decoded repeatedly."""
    chunk: Sequence[int] = getattr(data, "chunksize", (1,) * data.ndim)
    if is_stored(data):
        chunk = data.selection.chunk_shape
    shape = data.shape[-3:]
    # Blocks and shards grow from this unit by doubling.
    unit = chunking.shards or chunking.chunk

    def count_voxels(edges: Sequence[int], others: Sequence[int] = ()) -> int:
        return math.prod(others) * math.prod(map(min, edges, shape))

    def fits_shard(edges: list[int]) -> bool:
        voxels = count_voxels(edges)
        return voxels <= min(_SHARD_VOXELS, _USUAL_CHUNKS_IN_SHARD * count_voxels(unit))

    limit = _MAX_BLOCK_BYTES // data.dtype.itemsize
    pairs = zip(chunk[-3:], unit, strict=True)
    edges = [edge << ((length - 1) // edge).bit_length() for length, edge in pairs]
    others = shrink_block(chunk[:-3], lambda others: count_voxels(edges, others) <= limit)
    edges = shrink_block(edges, lambda edges: count_voxels(edges, others) <= limit, unit)
    edges = grow_block(
        edges, shape, (2, 1, 0), lambda _, new: count_voxels(new, others) <= _SHARD_VOXELS
    )
    shard = chunking.shards or shrink_block(edges, fits_shard, unit)
    return (*others, *edges), (*(1 for _ in others), *shard)
