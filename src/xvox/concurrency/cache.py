"""A bounded cache in which all threads that want the same value share one read."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from xvox.concurrency.cancellation import Cancelled, CancelScope, wait_for
from xvox.concurrency.pools import per_process

T = TypeVar("T")


@dataclass(eq=False)
class SharedRead:
    """The read of one value. Its ``scope``, if any, is cancelled when the last waiter leaves."""

    key: Hashable
    future: Future[Any] = field(default_factory=Future)
    scope: CancelScope | None = None
    waiters: int = 0


class SharedCache:
    """Keep values up to a budget of bytes, evicting the least recently used but never the last.

    `get` reads in the calling thread. To read elsewhere, use `join`, `run` and `leave`. A failure
    reaches the threads that wait for that read, and is not cached.
    """

    def __init__(self, budget: int) -> None:
        self._free_bytes = budget
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._running: dict[Hashable, SharedRead] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, read: Callable[[], T], size: Callable[[T], int]) -> T:
        while True:
            shared, is_new = self.join(key)
            if is_new:
                self.run(shared, read, size)
            try:
                return cast(T, wait_for(shared.future))
            except (Cancelled, KeyboardInterrupt) as error:
                # If it was another thread that was interrupted, this one takes over the read.
                if is_new or not shared.future.done() or shared.future.exception() is not error:
                    raise

    def peek(self, key: Hashable) -> Any:
        """Return the value if it is here, or else None."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def swap(self, key: Hashable, old: object, new: object = None, size: int = 0) -> None:
        """If the value is still ``old``, replace it with ``new``, or remove it if that is None."""
        with self._lock:
            if key in self._entries and self._entries[key][0] is old:
                self._free_bytes += self._entries.pop(key)[1]
                if new is not None:
                    self._store(key, new, size)

    def join(self, key: Hashable) -> tuple[SharedRead, bool]:
        """Become a waiter for a value. Return its read, and whether the caller must `run` it."""
        with self._lock:
            shared = self._running.get(key) or SharedRead(key)
            shared.waiters += 1
            if key in self._running:
                return shared, False
            if key in self._entries:
                self._entries.move_to_end(key)
                shared.future.set_result(self._entries[key][0])
                return shared, False
            self._running[key] = shared
            return shared, True

    def run(self, shared: SharedRead, read: Callable[[], T], size: Callable[[T], int]) -> None:
        try:
            value = read()
            nbytes = size(value)
        except BaseException as error:
            with self._lock:
                self._unregister(shared)
            shared.future.set_exception(error)
        else:
            with self._lock:
                self._store(shared.key, value, nbytes)
                self._unregister(shared)
            shared.future.set_result(value)

    def leave(self, shared: SharedRead) -> None:
        with self._lock:
            shared.waiters -= 1
            if shared.scope and not shared.waiters and not shared.future.done():
                self._unregister(shared)
                shared.scope.cancel()

    def _unregister(self, shared: SharedRead) -> None:
        # A newer read may have taken the key of one that was cancelled.
        if self._running.get(shared.key) is shared:
            del self._running[shared.key]

    def _store(self, key: Hashable, value: object, size: int) -> None:
        self._free_bytes += self._entries.pop(key, (None, 0))[1] - size
        self._entries[key] = value, size
        while self._free_bytes < 0 and len(self._entries) > 1:
            self._free_bytes += self._entries.popitem(last=False)[1][1]


@per_process
def index_cache() -> SharedCache:
    """Return the cache for file indexes. It outlives sources, which workers unpickle per task."""
    return SharedCache(2**28)
