"""Decoded blocks for a view: read side by side, once each, and only while someone waits."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from xvox.flow.cache import LRUCache
from xvox.flow.errand import CancelScope, result_of
from xvox.flow.process import pool

_READERS = 16
_BYTES_AHEAD = 2**26  # for each caller
# After this many, a source is taken to be down, rather than waited for block by block.
_FAILURES_IN_A_ROW = 16

Read = Callable[[], NDArray[Any]]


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
