"""Read boxes of a 3-D array for display, through a bounded cache of decoded blocks.

`BoxReader` reads any array. `BorderedReader` reads stores whose bricks have ghost borders and known
value ranges. It skips each brick whose core is invisible, because the voxels of that brick that
filtering can reach are also in the ghost border of a visible neighbour.
"""

import itertools
import math
import operator
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cache import SharedCache, SharedRead
from xvox.concurrency.cancellation import CancelScope, for_each, get_view_cache, wait_for
from xvox.concurrency.pools import CORES, get_pool
from xvox.multiscale.adapters import ConvertedSource
from xvox.multiscale.chunks import (
    BRICK,
    Box,
    ChunkPiece,
    choose_view_block,
    get_box_shape,
    get_chunk_box,
    split_box,
    to_edges,
)
from xvox.multiscale.dask_array import StoredArray, find_origins, is_stored
from xvox.multiscale.source import VoxelSource

_READ_THREADS = 16
_DISK_THREADS = min(CORES + 1, _READ_THREADS)  # reading from a disk is mostly decoding
_MAX_BYTES_AHEAD = 2**26  # for each caller
# After this many, the source counts as down, and the remaining blocks fail without a request.
_MAX_FAILURES_IN_A_ROW = 16
_RIM_OVERHEAD_BYTES = 2**10  # so that the cache's budget also bounds the number of empty rims

# Tells whether any value between a lower and an upper bound is visible.
Shows = Callable[[float, float], bool]
_Read = Callable[[], NDArray[Any]]
_Number = tuple[int, ...]


class BlockCache:
    """Read blocks in parallel into a `SharedCache`, and cancel reads that nobody waits for."""

    def __init__(self, budget: int) -> None:
        self._cache = SharedCache(budget)
        self.peek, self.swap = self._cache.peek, self._cache.swap
        self.forget_failures()

    def forget_failures(self) -> None:
        """Forget failed reads, which are kept so that 27 neighbouring bricks do not each retry."""
        self._failures: dict[Hashable, OSError] = {}
        self._failures_in_a_row: list[OSError] = []

    def read_blocks(
        self, reads: Mapping[Any, _Read], block_bytes: int, threads: int = _READ_THREADS
    ) -> Iterator[NDArray[Any]]:
        """Yield the block of each key in order, while the next ones are being read."""
        waiting = deque(reads.items())
        started: deque[SharedRead] = deque()
        try:
            while waiting or started:
                while waiting and len(started) * block_bytes < _MAX_BYTES_AHEAD:
                    started.append(self._start(*waiting.popleft(), threads))
                try:
                    block = wait_for(started[0].future)
                except OSError:
                    # Neighbouring bricks need the other blocks, so let those reads finish.
                    started.clear()
                    raise
                self._cache.leave(started.popleft())
                yield block
        finally:
            for shared in started:
                self._cache.leave(shared)

    def _start(self, key: Hashable, read: _Read, threads: int) -> SharedRead:
        shared, is_new = self._cache.join(key)
        if is_new:
            shared.scope = CancelScope(is_for_view=True)
            shared.scope.view_cache = self._cache
            read = partial(shared.scope.run, self._read_unless_failing, key, read)
            pool = get_pool("blocks", threads)
            pool.submit(self._cache.run, shared, read, lambda block: block.nbytes)
        return shared

    def _read_unless_failing(self, key: Hashable, read: _Read) -> NDArray[Any]:
        if failure := self._failures.get(key):
            raise failure
        try:
            if len(failures := self._failures_in_a_row) >= _MAX_FAILURES_IN_A_ROW:
                raise failures[0]
            block = read()
        except OSError as error:
            self._failures[key] = error
            self._failures_in_a_row.append(error)
            raise
        self._failures_in_a_row = []
        return block


def is_on_disk(data: Any) -> bool:
    """Return whether ``data`` is read from local files, and not downloaded or computed."""
    if not is_stored(data) or data.pyramid.is_preview:
        return False
    if getattr(data.selection.source, "is_computed", False):
        return False
    return {"://" in origin.address for origin in find_origins(data)} == {False}


class _Rim:
    """The faces of a block that lie in the borders of neighbouring bricks."""

    def __init__(self, block: NDArray[Any], box: Box) -> None:
        self._faces = {
            (axis, index): block[(*(slice(None),) * axis, slice(index, index + 1))].copy()
            for axis, cut in enumerate(box)
            for edge, index in ((cut.start, 0), (cut.stop, block.shape[axis] - 1))
            if edge % BRICK == 0
        }
        self.nbytes = sum(face.nbytes for face in self._faces.values()) + _RIM_OVERHEAD_BYTES

    def find(self, within: Box) -> NDArray[Any] | None:
        """Return these voxels of the block, or None if no face has them all."""
        for axis, cut in enumerate(within):
            if cut.stop - cut.start == 1 and (axis, cut.start) in self._faces:
                return self._faces[axis, cut.start][(*within[:axis], slice(1), *within[axis + 1 :])]
        return None


class BoxReader:
    """Read boxes of a 3-D array. A lazy array is read in whole blocks, through the cache."""

    def __init__(self, data: Any, cache: BlockCache) -> None:
        self._data, self._cache = data, cache
        self._token = object()
        self._is_on_disk = is_on_disk(data)
        lengths = getattr(data, "chunks", None)
        if is_stored(data):
            self._data, source = data.selection, data.selection.source
            block = choose_view_block(source.shape, source.chunks, self._data.axes)
            lengths = self._data.get_block_lengths(block)
        self._edges = to_edges(lengths or ())
        # For each block that several bricks share, those that have released it.
        self._released: dict[_Number, set[_Number]] = {}

    def read(self, box: Box, shows: Shows | None = None) -> tuple[NDArray[Any], bool]:
        """Return ``(values, exact)``. This reader never substitutes voxels, so it is exact."""
        if not self._edges:
            return np.asarray(self._data[box]), True
        values = np.empty([cut.stop - cut.start for cut in box], self._data.dtype)
        pieces = split_box(box, self._data.shape, self._edges)
        blocks: Iterable[Any] = [self._cache.peek((self._token, number)) for number, *_ in pieces]
        while pieces := self._paste(values, pieces, blocks):
            reads = {(self._token, n): partial(self._read_block, n) for n, *_ in pieces}
            first = get_chunk_box(pieces[0].number, self._edges)
            size = math.prod(cut.stop - cut.start for cut in first)
            threads = _DISK_THREADS if self._is_on_disk else _READ_THREADS
            blocks = self._cache.read_blocks(reads, size * values.itemsize, threads)
        return values, True

    def _paste(
        self, values: NDArray[Any], pieces: list[ChunkPiece], blocks: Iterable[Any]
    ) -> list[ChunkPiece]:
        """Copy each piece from its block, rim or None, and return the pieces that are missing."""
        missing = []
        for piece, block in zip(pieces, blocks, strict=True):
            if block is None:
                missing.append(piece)
            elif not isinstance(block, _Rim):
                values[piece.place] = block[piece.within]
            elif (part := block.find(piece.within)) is not None:
                values[piece.place] = part
            else:
                self._cache.swap((self._token, piece.number), block)
                missing.append(piece)
        return missing

    def release(self, brick: _Number) -> None:
        """Cut each block down to its rim, once all the bricks that it overlaps are released.

        Blocks that were downloaded or computed stay whole, since they are dear to get again.
        """
        if not self._is_on_disk:
            return
        core = tuple(slice(n * BRICK, (n + 1) * BRICK) for n in brick)
        for number, *_ in split_box(core, self._data.shape, self._edges):
            box = get_chunk_box(number, self._edges)
            bricks = math.prod((cut.stop - 1) // BRICK - cut.start // BRICK + 1 for cut in box)
            released = self._released.setdefault(number, set())
            released.add(brick)
            if len(released) == bricks:
                self._released.pop(number, None)
                if isinstance(block := self._cache.peek((self._token, number)), np.ndarray):
                    rim = _Rim(block, box)
                    self._cache.swap((self._token, number), block, rim, rim.nbytes)

    def find_block(self, index: Sequence[int]) -> Box:
        """Return the box that is read whole to get this voxel."""
        if not self._edges:
            return _find_brick(index, self._data.shape)
        number = [bisect_right(edges, n) - 1 for edges, n in zip(self._edges, index, strict=True)]
        return get_chunk_box(number, self._edges)

    def _read_block(self, number: _Number) -> NDArray[Any]:
        self._released.pop(number, None)
        return np.asarray(self._data[get_chunk_box(number, self._edges)])


@dataclass(frozen=True, eq=False)
class CachedSource(ConvertedSource):
    """Keep whole blocks in a view's cache, so that overlapping boxes read each of them once."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype

    def read(self, box: Box) -> NDArray[Any]:
        if (cache := get_view_cache()) is None:
            return self.stored.read(box)
        values = np.empty(get_box_shape(box, self.shape), self.dtype)
        block = choose_view_block(self.shape, self.chunks, range(len(box))[-3:])
        edges = [
            [*range(0, size, edge), size] for size, edge in zip(self.shape, block, strict=True)
        ]

        def copy(piece: ChunkPiece) -> None:
            read = partial(self.stored.read, get_chunk_box(piece.number, edges))
            whole = cache.get((self, piece.number), read, lambda whole: whole.nbytes)
            values[piece.place] = whole[piece.within]

        for_each(copy, split_box(box, self.shape, block), _READ_THREADS)
        return values


def _find_brick(index: Sequence[int], shape: Sequence[int]) -> Box:
    starts = (n // BRICK * BRICK for n in index)
    return tuple(slice(n, min(n + BRICK, size)) for n, size in zip(starts, shape, strict=True))


@runtime_checkable
class BorderedSource(VoxelSource, Protocol):
    """A source whose chunks are cubic bricks that are stored with a ghost border."""

    def brick_range(self, number: _Number) -> tuple[float, float]:
        """Return bounds on the values of a brick's core, without requesting the brick."""

    def read_bordered(self, number: _Number) -> NDArray[Any]:
        """Return a brick's core with one more voxel on every side."""


def has_borders(data: Any) -> bool:
    """Return whether `BorderedReader` applies. With a stride, a border holds the wrong voxels."""
    return (
        is_stored(data)
        and isinstance(data.selection.source, BorderedSource)
        and all(isinstance(pick, range) and abs(pick.step) == 1 for pick in data.selection.picks)
    )


class BorderedReader:
    def __init__(self, data: StoredArray, cache: BlockCache) -> None:
        self._selection, self._cache = data.selection, cache

    def read(self, box: Box, shows: Shows | None = None) -> tuple[NDArray[Any], bool]:
        """Return ``(values, exact)``. ``exact`` is false if invisible voxels were substituted."""
        source = _VisibleSource(cast(BorderedSource, self._selection.source), self._cache, shows)
        return replace(self._selection, source=source)[box], source.exact

    def find_block(self, index: Sequence[int]) -> Box:
        return _find_brick(index, self._selection.shape)


class _VisibleSource:
    """Fetch the bricks that may be visible, and fill each other brick with its lowest value."""

    def __init__(self, stored: BorderedSource, cache: BlockCache, shows: Shows | None) -> None:
        self._stored, self._cache, self._shows = stored, cache, shows
        self.shape, self.dtype, self.chunks = stored.shape, stored.dtype, stored.chunks
        self._edge = self.chunks[0]
        self._get_range = lru_cache(None)(stored.brick_range)
        self.exact = True

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty([cut.stop - cut.start for cut in box], self.dtype)
        numbers = [piece.number for piece in split_box(box, self.shape, self.chunks)]
        for number in numbers:
            if self._covers(number, box) and self._is_needed(number):
                self._paste(values, box, number, self._fetch([number])[number])
                return values
        bricks = self._fetch(list(filter(self._is_needed, numbers)))
        constant = [number for number in numbers if operator.eq(*self._get_range(number))]
        hidden = set(numbers).difference(bricks, constant)
        # Later pastes overwrite earlier ones, so substitutes go first and true values last.
        if hidden:
            self.exact = False
            for number in hidden:
                self._paste_lowest(values, box, number)
            # Lighting looks one voxel beyond a border, and gets a copy of the border there.
            for number, brick in bricks.items():
                self._paste(values, box, number, np.pad(brick, 1, "edge"))
        for number, brick in bricks.items():
            self._paste(values, box, number, brick)
        for number in constant:
            self._paste_lowest(values, box, number)
        return values

    def _fetch(self, numbers: list[_Number]) -> dict[_Number, NDArray[Any]]:
        reads = {(self._stored, n): partial(self._stored.read_bordered, n) for n in numbers}
        bricks = self._cache.read_blocks(reads, (self._edge + 2) ** 3 * self.dtype.itemsize)
        return dict(zip(numbers, bricks, strict=True))

    def _covers(self, number: _Number, box: Box) -> bool:
        return all(
            n * self._edge - 1 <= cut.start and cut.stop <= (n + 1) * self._edge + 1
            for n, cut in zip(number, box, strict=True)
        )

    def _paste(self, values: NDArray[Any], box: Box, number: _Number, cube: NDArray[Any]) -> None:
        """Centre ``cube`` on a brick's core, and copy its overlap with ``box`` into ``values``."""
        starts = [n * self._edge - (len(cube) - self._edge) // 2 for n in number]
        place, within = [], []
        for start, cut in zip(starts, box, strict=True):
            low, high = max(start, cut.start), min(start + len(cube), cut.stop)
            place.append(slice(low - cut.start, high - cut.start))
            within.append(slice(low - start, high - start))
        values[tuple(place)] = cube[tuple(within)]

    def _paste_lowest(self, values: NDArray[Any], box: Box, number: _Number) -> None:
        lowest = np.array(self._get_range(number)[0], self.dtype)
        self._paste(values, box, number, np.broadcast_to(lowest, self.chunks))

    def _is_needed(self, number: _Number) -> bool:
        low, high = self._get_range(number)
        if low == high:
            return False
        if self._shows is None or not np.isfinite(high - low) or self._shows(low, high):
            return True
        # Filtering between this brick and another skipped one may pass through visible values.
        counts = [-(-size // self._edge) for size in self.shape]
        around = (range(max(n - 1, 0), min(n + 2, c)) for n, c in zip(number, counts, strict=True))
        return any(
            self._shows(min(low, other_low), max(high, other_high))
            for other_low, other_high in set(map(self._get_range, itertools.product(*around)))
            if other_low == other_high or not self._shows(other_low, other_high)
        )
