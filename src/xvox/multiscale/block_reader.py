"""Decoded blocks for a view: read side by side, once each, and only while someone waits.
Read boxes of a lazy array through a bounded cache of its decoded blocks.
Read for display from stored bricks that have ghost borders and statistics.

A brick whose core cannot be seen is not fetched. What filtering reaches of it from a visible
neighbour is in that neighbour's ghost border.
"""

import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from xvox.concurrency.cache import LRUCache
from xvox.concurrency.cancellation import CancelScope, result_of
from xvox.concurrency.pools import pool
from xvox.multiscale.chunks import BRICK
from xvox.multiscale.dask_array import is_stored
from xvox.multiscale.source import Selection, VoxelSource

_READERS = 16
_BYTES_AHEAD = 2**26  # for each caller
# After this many, a source is taken to be down, rather than waited for block by block.
_FAILURES_IN_A_ROW = 16

Read = Callable[[], NDArray[Any]]

Box = tuple[slice, ...]
# Whether any value from the first to the second can be seen.
Shows = Callable[[float, float], bool]

_Number = tuple[int, ...]


@dataclass(eq=False)
class _Flight:
    key: Hashable
    future: "Future[NDArray[Any]]" = field(default_factory=Future)
    errand: CancelScope = field(default_factory=lambda: CancelScope(is_for_view=True))
    waiters: int = 0


class BlockCache:
    def __init__(self, budget: int) -> None:
        self._kept, self._lock = LRUCache(budget), threading.Lock()
        self._flights: dict[Hashable, _Flight] = {}
        self.forgive()

    def forgive(self) -> None:
        """A failure is remembered until now, so that 27 neighbours do not each try again."""
        self._failures: dict[Hashable, OSError] = {}
        self._in_a_row: list[OSError] = []

    def blocks(self, reads: Mapping[Any, Read], size: int) -> Iterator[NDArray[Any]]:
        """The blocks in order, each of about ``size`` bytes."""
        waiting, ahead = deque(reads.items()), deque[_Flight]()
        try:
            while waiting or ahead:
                while waiting and (not ahead or len(ahead) * size < _BYTES_AHEAD):
                    ahead.append(self._join(*waiting.popleft()))
                try:
                    block = result_of(ahead[0].future)
                except OSError:
                    # Neighbours want the others, so they are not called off.
                    ahead.clear()
                    raise
                self._leave(ahead.popleft())
                yield block
        finally:
            for flight in ahead:
                self._leave(flight)

    def _join(self, key: Hashable, read: Read) -> _Flight:
        with self._lock:
            flight = self._flights.get(key) or _Flight(key)
            flight.waiters += 1
            if key in self._flights:
                return flight
            if key in self._kept:
                flight.future.set_result(self._kept[key])
            elif key in self._failures:
                flight.future.set_exception(self._failures[key])
            else:
                self._flights[key] = flight
                pool("blocks", _READERS).submit(self._fly, flight, read)
        return flight

    def _leave(self, flight: _Flight) -> None:
        with self._lock:
            flight.waiters -= 1
            if not flight.waiters and self._flights.get(flight.key) is flight:
                del self._flights[flight.key]
                flight.errand.cancel()

    def _fly(self, flight: _Flight, read: Read) -> None:
        try:
            if len(self._in_a_row) >= _FAILURES_IN_A_ROW:
                raise self._in_a_row[0]
            block = flight.errand.run(read)
        except BaseException as error:
            with self._lock:
                if isinstance(error, OSError):
                    self._failures[flight.key] = error
                    self._in_a_row.append(error)
                self._land(flight)
            flight.future.set_exception(error)
        else:
            with self._lock:
                self._kept.keep(flight.key, block, block.nbytes)
                self._in_a_row = []
                self._land(flight)
            flight.future.set_result(block)

    def _land(self, flight: _Flight) -> None:
        if self._flights.get(flight.key) is flight:
            del self._flights[flight.key]


class BoxReader:
    """Reads boxes of a 3-D array. A lazy one is read in whole blocks, through the cache."""

    def __init__(self, data: Any, cache: BlockCache) -> None:
        self._data, self._cache, self._name = data, cache, object()
        self._edges: list[NDArray[np.int64]] | None = None
        lengths = getattr(data, "chunks", None)
        if is_stored(data):
            self._data = data.selection
            lengths = data.selection.block_lengths(_worthwhile_block(data.selection))
        if lengths is not None:
            self._edges = [np.cumsum([0, *along]) for along in lengths]

    def read(self, box: Box, shows: Shows | None = None) -> tuple[NDArray[Any], bool]:
        """The values, and whether they are all the true ones, which here they are."""
        if self._edges is None:
            return np.asarray(self._data[box]), True
        values = np.empty([cut.stop - cut.start for cut in box], self._data.dtype)
        pieces = [
            tuple(zip(*parts, strict=True))
            for parts in itertools.product(*map(pieces_of, self._edges, box))
        ]
        reads = {(self._name, numbers): partial(self._block, numbers) for numbers, *_ in pieces}
        size = math.prod(cut.stop - cut.start for cut in self._box_of(pieces[0][0]))
        blocks = self._cache.blocks(reads, size * values.itemsize)
        for (_, in_block, in_box), block in zip(pieces, blocks, strict=True):
            values[in_box] = block[in_block]
        return values, True

    def block_at(self, index: Sequence[int]) -> Box:
        """Return the box that is read whole to get this voxel."""
        if self._edges is None:
            return brick_at(index, self._data.shape)
        pairs = zip(self._edges, index, strict=True)
        return self._box_of(tuple(int(edges.searchsorted(n, "right")) - 1 for edges, n in pairs))

    def _box_of(self, numbers: tuple[int, ...]) -> Box:
        pairs = zip(self._edges or (), numbers, strict=True)
        return tuple(slice(*edges[number : number + 2].tolist()) for edges, number in pairs)

    def _block(self, numbers: tuple[int, ...]) -> NDArray[Any]:
        return np.asarray(self._data[self._box_of(numbers)])


def brick_at(index: Sequence[int], shape: Sequence[int]) -> Box:
    starts = (n // BRICK * BRICK for n in index)
    return tuple(slice(n, min(n + BRICK, size)) for n, size in zip(starts, shape, strict=True))


def pieces_of(edges: NDArray[np.int64], cut: slice) -> list[tuple[int, slice, slice]]:
    """For each block under ``cut``: its number, the part of it wanted, and where that goes."""
    first, last = (edges.searchsorted([cut.start, cut.stop - 1], side="right") - 1).tolist()
    pieces = []
    spans = itertools.pairwise(edges[first : last + 2].tolist())
    for number, (start, stop) in enumerate(spans, first):
        low, high = max(start, cut.start), min(stop, cut.stop)
        in_block = slice(low - start, high - start)
        pieces.append((number, in_block, slice(low - cut.start, high - cut.start)))
    return pieces


def _worthwhile_block(selection: Selection) -> tuple[int, ...]:
    """Whole stored chunks, joined until a read is worth its overhead and is no thin sheet."""
    shape, block = selection.source.shape, list(selection.source.chunks)
    while growing := [n for n in selection.axes if block[n] < min(shape[n], BRICK)]:
        axis = min(growing, key=block.__getitem__)
        voxels = math.prod(block[n] for n in selection.axes)
        if voxels >= BRICK**3 and (block[axis] >= BRICK // 8 or voxels >= (2 * BRICK) ** 3):
            break
        block[axis] *= 2
    return tuple(block)


@runtime_checkable
class BorderedSource(VoxelSource, Protocol):
    """Its chunks are cubes."""

    def brick_range(self, number: _Number) -> tuple[float, float]:
        """Bounds on the values of a brick's core, which cost no request for the brick."""

    def read_bordered(self, number: _Number) -> NDArray[Any]:
        """The core with one more voxel on every side."""


def has_borders(data: Any) -> bool:
    """With a stride, a brick's border would not hold the next voxel that is shown."""
    return (
        is_stored(data)
        and isinstance(data.selection.source, BorderedSource)
        and all(isinstance(pick, range) and abs(pick.step) == 1 for pick in data.selection.picks)
    )


class BorderedReader:
    def __init__(self, data: Any, cache: BlockCache) -> None:
        self._selection: Selection = data.selection
        self._source: BorderedSource = data.selection.source
        self._cache = cache

    def read(self, box: Box, shows: Shows | None = None) -> tuple[NDArray[Any], bool]:
        """The values, and whether they are all the true ones."""
        display = _Display(self._source, self._cache, shows)
        return replace(self._selection, source=display)[box], display.exact

    def block_at(self, index: Sequence[int]) -> Box:
        return brick_at(index, self._selection.shape)


@dataclass
class _Display:
    stored: BorderedSource
    cache: BlockCache
    shows: Shows | None
    exact: bool = True

    def __post_init__(self) -> None:
        self.shape, self.dtype, self.chunks = (
            self.stored.shape,
            self.stored.dtype,
            self.stored.chunks,
        )
        self._edge, self._ranges = self.chunks[0], dict[_Number, tuple[float, float]]()

    def read(self, box: Box) -> NDArray[Any]:
        values, edge = np.empty([cut.stop - cut.start for cut in box], self.dtype), self._edge
        under = [range(cut.start // edge, (cut.stop - 1) // edge + 1) for cut in box]
        for number in itertools.product(*under):
            if self._covers(number, box) and self._is_fetched(number):
                self._paste(values, box, number, self._fetch([number])[0])
                return values
        fetched = [number for number in itertools.product(*under) if self._is_fetched(number)]
        bricks = dict(zip(fetched, self._fetch(fetched), strict=True))
        others = [number for number in itertools.product(*under) if number not in bricks]
        hidden = [number for number in others if not self._is_constant(number)]
        self.exact &= not hidden
        for number in hidden:
            self._paste(values, box, number, self._lowest(number))
        # Lighting looks one voxel further than a border reaches, and gets a copy of it there.
        for number, brick in bricks.items() if hidden else ():
            self._paste(values, box, number, np.pad(brick, 1, "edge"))
        for number, brick in bricks.items():
            self._paste(values, box, number, brick)
        for number in set(others) - set(hidden):
            self._paste(values, box, number, self._lowest(number))
        return values

    def _fetch(self, numbers: list[_Number]) -> list[NDArray[Any]]:
        reads: Any = {(self.stored, n): partial(self.stored.read_bordered, n) for n in numbers}
        return list(self.cache.blocks(reads, (self._edge + 2) ** 3 * self.dtype.itemsize))

    def _covers(self, number: _Number, box: Box) -> bool:
        return all(
            n * self._edge - 1 <= cut.start and cut.stop <= (n + 1) * self._edge + 1
            for n, cut in zip(number, box, strict=True)
        )

    def _paste(self, values: NDArray[Any], box: Box, number: _Number, cube: NDArray[Any]) -> None:
        """``cube`` is centred on the brick's core."""
        starts = [n * self._edge - (len(cube) - self._edge) // 2 for n in number]
        into, out_of = [], []
        for start, cut in zip(starts, box, strict=True):
            low, high = max(start, cut.start), min(start + len(cube), cut.stop)
            into.append(slice(low - cut.start, high - cut.start))
            out_of.append(slice(low - start, high - start))
        values[tuple(into)] = cube[tuple(out_of)]

    def _range(self, number: _Number) -> tuple[float, float]:
        if number not in self._ranges:
            self._ranges[number] = self.stored.brick_range(number)
        return self._ranges[number]

    def _lowest(self, number: _Number) -> NDArray[Any]:
        return np.broadcast_to(np.array(self._range(number)[0], self.dtype), self.chunks)

    def _is_constant(self, number: _Number) -> bool:
        return self._range(number)[0] == self._range(number)[1]

    def _is_fetched(self, number: _Number) -> bool:
        if self._is_constant(number):
            return False
        low, high = self._range(number)
        if self.shows is None or not np.isfinite(high - low) or self.shows(low, high):
            return True
        # Between this and a neighbour that brings no border either, filtering may pass through
        # visible values.
        counts = [-(-size // self._edge) for size in self.shape]
        around = (range(max(n - 1, 0), min(n + 2, c)) for n, c in zip(number, counts, strict=True))
        return any(
            self.shows(min(low, other[0]), max(high, other[1]))
            for other in set(map(self._range, itertools.product(*around)))
            if other[0] == other[1] or not self.shows(*other)
        )
