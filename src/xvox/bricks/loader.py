"""Load the bricks that are wanted now, in order, in the background."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from xvox.bricks.layout import BrickKey
from xvox.flow.errand import CalledOff, Errand
from xvox.flow.process import pool

T = TypeVar("T")

_AT_ONCE = 16
_MOST_HELD = 64  # loaded or loading, and not yet taken


class Loader(Generic[T]):
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: deque[tuple[BrickKey, Callable[[BrickKey], T]]] = deque()
        self._running: dict[BrickKey, Errand] = {}
        self._arrived: dict[BrickKey, T | BaseException] = {}
        self._interrupted = False

    def want(self, keys: Sequence[BrickKey], load: Callable[[BrickKey], T]) -> None:
        """Bricks that were wanted before and are not now are called off, with their requests."""
        wanted = set(keys)
        with self._changed:
            for key in self._running.keys() - wanted:
                self._running.pop(key).cancel()
            self._arrived = {key: one for key, one in self._arrived.items() if key in wanted}
            begun = self._running.keys() | self._arrived.keys()
            self._queue = deque((key, load) for key in keys if key not in begun)
            self._start_more()

    def arrivals(self) -> Iterator[tuple[BrickKey, T | OSError]]:
        """Each wanted brick as it comes, or why it cannot be read. `interrupt` ends it early."""
        while True:
            with self._changed:
                try:
                    self._changed.wait_for(
                        lambda: self._arrived or self._interrupted or not self._running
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
        while self._queue and len(self._running) < min(_AT_ONCE, _MOST_HELD - len(self._arrived)):
            key, load = self._queue.popleft()
            self._running[key] = errand = Errand()
            pool("bricks", 2 * _AT_ONCE).submit(self._run, key, load, errand)

    def _run(self, key: BrickKey, load: Callable[[BrickKey], T], errand: Errand) -> None:
        outcome: T | BaseException
        try:
            outcome = errand.run(load, key)
        except (Exception, CalledOff) as error:
            outcome = error
        with self._changed:
            if self._running.get(key) is errand:
                del self._running[key]
                self._arrived[key] = outcome
                self._start_more()
                self._changed.notify_all()
