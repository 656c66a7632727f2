"""Bounded caches."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

from xvox.concurrency.cancellation import Cancelled, result_of
from xvox.concurrency.pools import per_process

T = TypeVar("T")


class LRUCache:
    """Values up to a budget of bytes. The least recently used go first, but never the last."""

    def __init__(self, budget: int) -> None:
        self._budget, self._bytes = budget, 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def __getitem__(self, key: Hashable) -> Any:
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def keep(self, key: Hashable, value: Any, size: int) -> None:
        self._bytes += size - self._entries.pop(key, (None, 0))[1]
        self._entries[key] = value, size
        while self._bytes > self._budget and len(self._entries) > 1:
            self._bytes -= self._entries.popitem(last=False)[1][1]


class SharedCache:
    """Threads that want one value share one read. A failure is not remembered."""

    def __init__(self, budget: int) -> None:
        self._kept, self._lock = LRUCache(budget), threading.Lock()
        self._reading: dict[Hashable, Future[Any]] = {}

    def get(self, key: Hashable, read: Callable[[], T], size: Callable[[T], int]) -> T:
        while True:
            mine: Future[Any] = Future()
            with self._lock:
                if key in self._kept:
                    kept: T = self._kept[key]
                    return kept
                future = self._reading.setdefault(key, mine)
            if future is mine:
                return self._read(key, read, size)
            # If its reader was called off, the next turn makes this thread the reader.
            if shared := result_of(future):
                value: T = shared[0]
                return value

    def _read(self, key: Hashable, read: Callable[[], T], size: Callable[[T], int]) -> T:
        try:
            value = read()
        except BaseException as error:
            with self._lock:
                future = self._reading.pop(key)
            if isinstance(error, Cancelled | KeyboardInterrupt):
                future.set_result(())
            else:
                future.set_exception(error)
            raise
        with self._lock:
            self._kept.keep(key, value, size(value))
            self._reading.pop(key).set_result((value,))
        return value


@per_process
def index_cache() -> SharedCache:
    """Of shards, bricks and archives. A worker unpickles a source anew for each task."""
    return SharedCache(2**28)
