"""Load the bricks that are wanted now, in order, in the background."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, TypeVar

from xvox.flow.errand import Cancelled, CancelScope
from xvox.flow.process import pool

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

_AT_ONCE = 16
_OVERTIME = 0.05  # seconds past a deadline in which bricks that are there are still taken
_MAX_HELD = 64  # loaded or loading, and not yet taken


class Loader(Generic[K, T]):
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[tuple[K, Callable[[K], T]]] = deque()
        self._running: dict[K, CancelScope] = {}
        self._arrived: dict[K, T | BaseException] = {}
        self._interrupted = False

    def want(self, keys: Sequence[K], load: Callable[[K], T]) -> None:
        """Bricks that were wanted before and are not now are called off, with their requests."""
        wanted = set(keys)
        with self._changed:
            for key in self._running.keys() - wanted:
                self._running.pop(key).cancel()
            self._arrived = {key: one for key, one in self._arrived.items() if key in wanted}
            begun = self._running.keys() | self._arrived.keys()
            self._queue = deque((key, load) for key in keys if key not in begun)
            self._start_more()

    def arrivals(self, deadline: float | None) -> Iterator[tuple[K, T | OSError]]:
        """Each wanted brick as it comes, or why it cannot be read. `interrupt` ends it early."""
        while True:
            patience = None if deadline is None else deadline - time.monotonic()
            if patience is not None and patience < -_OVERTIME:
                return
            with self._changed:
                try:
                    self._changed.wait_for(
                        lambda: self._arrived or self._interrupted or not self._running, patience
                    )
                except KeyboardInterrupt:
                    self.close()
                    raise
                if self._interrupted or not self._arrived:
                    self._interrupted = False
                    return
                outcome = self._arrived.pop(key := next(iter(self._arrived)))
                self._start_more()
            if isinstance(outcome, BaseException) and not isinstance(outcome, OSError):
                self.close()
                raise outcome
            yield key, outcome

    @property
    def pending(self) -> int:
        with self._changed:
            return len(self._queue) + len(self._running) + len(self._arrived)

    def interrupt(self) -> None:
        with self._changed:
            self._interrupted = True
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            for errand in self._running.values():
                errand.cancel()
            self._queue, self._running, self._arrived = deque(), {}, {}

    def _start_more(self) -> None:
        while self._queue and len(self._running) < min(_AT_ONCE, _MAX_HELD - len(self._arrived)):
            key, load = self._queue.popleft()
            self._running[key] = errand = CancelScope()
            pool("bricks", 2 * _AT_ONCE).submit(self._run, key, load, errand)

    def _run(self, key: K, load: Callable[[K], T], errand: CancelScope) -> None:
        outcome: T | BaseException
        try:
            outcome = errand.run(load, key)
        except (Exception, Cancelled) as error:
            outcome = error
        with self._changed:
            if self._running.get(key) is errand:
                del self._running[key]
                self._arrived[key] = outcome
                self._start_more()
                self._changed.notify_all()
