"""Write every level of a pyramid while reading the source once.

A task writes a block of whole shards and hands on its half-size copy. Such copies are joined into
a block of the next level, so only a few blocks of each level are in memory at a time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from xvox.containers.zarr.sink import COMPRESSORS, ZarrSink, require_storable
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
# A shard is encoded in memory, and its whole index is fetched to read one chunk.
_MAX_SHARD_BYTES = 2**31
_MAX_CHUNKS_IN_SHARD, _USUAL_CHUNKS_IN_SHARD = 2**18, 2**12


class PlannedPyramid(NamedTuple):
    """Compute ``tasks``, and then call ``finish``, which returns the downsampling method."""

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
        run_tasks(planned.tasks, title, self.progress)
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
            run_tasks(tasks, "Remaking levels", self.progress)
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
        """Return a dask array that writes every level, and a function for their metadata."""
        block, shard = _choose_block_and_shard(data, self.chunking)
        level, dtype = as_dask(data, block), get_stored_dtype(data.dtype)
        method = method.replace("mean", self.mean)
        # A block is whole shards, and is halved by itself, so its edges are even.
        unit = np.array([*shard[:-3], *np.lcm(shard[-3:], 2)])
        shapes: list[tuple[ZarrSink, tuple[int, ...]]] = []
        for number, factors in enumerate([*self.halvings, None]):
            level = rechunk_for_writing(level, tuple((-(-np.array(block) // unit) * unit).tolist()))
            sink = None if has_finest and not number else self._make_sink(number, level, shard)
            shapes += [(sink, self.drop_unstored_axis(level.shape))] if sink else []
            task = _LevelTask(self, sink, stats if number == 0 else None, factors, method, padding)
            if factors is None:
                break
            level = map_writes(task, level, halve_chunks(level.chunks, factors), dtype)
            per_axis = (*(1 for _ in shard[:-3]), *factors)
            block = tuple(map(max, np.floor_divide(block, per_axis).tolist(), shard))

        def describe() -> None:
            for sink, shape in shapes:
                sink.create(shape, dtype, self.names)

        return map_writes(task, level), describe

    def _make_sink(self, number: int, level: Any, shard: tuple[int, ...]) -> ZarrSink:
        chunks = tuple(map(min, (*(1 for _ in shard[:-3]), *self.chunking.chunk), level.shape))
        shards = [
            min(edge, -(-size // chunk) * chunk)
            for edge, size, chunk in zip(shard, level.shape, chunks, strict=True)
        ]
        return ZarrSink(
            self.target.child(str(number)),
            self.zarr_format,
            self.drop_unstored_axis(chunks),
            self.drop_unstored_axis(shards),
            self.chunking.compression or "zstd",
        )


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
