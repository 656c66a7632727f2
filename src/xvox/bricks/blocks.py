"""Read boxes of a lazy array through a bounded cache of its decoded blocks."""

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xvox.bricks.layout import BRICK
from xvox.model.selection import Selection
from xvox.model.stored import is_stored


class BlockCache:
    """Least recently used blocks leave first. Threads that want one block share one read."""

    def __init__(self, budget: int) -> None:
        self._budget, self._bytes = budget, 0
        self._blocks: OrderedDict[Hashable, NDArray[Any]] = OrderedDict()
        self._reading: dict[Hashable, Future[NDArray[Any]]] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, read: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        mine: Future[NDArray[Any]] = Future()
        with self._lock:
            if key in self._blocks:
                self._blocks.move_to_end(key)
                return self._blocks[key]
            future = self._reading.setdefault(key, mine)
        if future is mine:
            try:
                mine.set_result(self._keep(key, read()))
            except BaseException as error:
                mine.set_exception(error)
            with self._lock:
                del self._reading[key]
        return future.result()

    def _keep(self, key: Hashable, block: NDArray[Any]) -> NDArray[Any]:
        with self._lock:
            self._blocks[key] = block
            self._bytes += block.nbytes
            while self._bytes > self._budget and len(self._blocks) > 1:
                self._bytes -= self._blocks.popitem(last=False)[1].nbytes
        return block


class BoxReader:
    """Reads boxes of a 3-D array. A lazy one is read in whole blocks, through the cache."""

    def __init__(self, data: Any, cache: BlockCache) -> None:
        self._data, self._cache = data, cache
        self._edges: list[NDArray[np.int64]] | None = None
        lengths = getattr(data, "chunks", None)
        if is_stored(data):
            self._data = data.selection
            lengths = data.selection.block_lengths(_worthwhile_block(data.selection))
        if lengths is not None:
            self._edges = [np.cumsum([0, *along]) for along in lengths]

    def read(self, box: tuple[slice, ...]) -> NDArray[Any]:
        if self._edges is None:
            return np.asarray(self._data[box])
        values = np.empty([cut.stop - cut.start for cut in box], self._data.dtype)
        for pieces in itertools.product(*map(pieces_of, self._edges, box)):
            numbers, in_block, in_box = zip(*pieces, strict=True)
            values[in_box] = self._block(numbers)[in_block]
        return values

    def _block(self, numbers: tuple[int, ...]) -> NDArray[Any]:
        pairs = zip(self._edges or (), numbers, strict=True)
        box = tuple(slice(*edges[number : number + 2].tolist()) for edges, number in pairs)
        return self._cache.get((id(self), numbers), lambda: np.asarray(self._data[box]))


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
