"""Count the requests and bytes of remote reads, for `da.vox.network`."""

import threading
import time
import uuid
import weakref
from collections import deque
from collections.abc import Iterable
from typing import Any

from xvox.concurrency.pools import per_process

WINDOW_SECONDS = 2.0

_lock = per_process(lambda: threading.Lock())
_COUNTERS: "weakref.WeakValueDictionary[str, TrafficCounter]" = weakref.WeakValueDictionary()


class TrafficCounter:
    """The traffic of one opening. Copies that are unpickled in one process share a counter."""

    def __init__(self, token: str | None = None) -> None:
        self.token = token or uuid.uuid4().hex
        self.requests = self.total_bytes = 0
        self._recent: deque[tuple[float, int]] = deque()
        _COUNTERS[self.token] = self

    def __reduce__(self) -> Any:
        return _get_counter, (self.token,)

    def count(self, requests: int = 0, size: int = 0) -> None:
        with _lock():
            self.requests += requests
            self.total_bytes += size
            self._recent.append((time.monotonic(), size))
            self._forget()

    def recent_bytes(self) -> int:
        with _lock():
            self._forget()
            return sum(size for _, size in self._recent)

    def _forget(self) -> None:
        horizon = time.monotonic() - WINDOW_SECONDS
        while self._recent and self._recent[0][0] < horizon:
            self._recent.popleft()


def _get_counter(token: str) -> TrafficCounter:
    return _COUNTERS.get(token) or TrafficCounter(token)


class Network:
    """Live totals of this process's traffic for an array's remote sources, since opening."""

    def __init__(self, counters: Iterable[TrafficCounter]) -> None:
        self._counters = set(counters)

    @property
    def requests(self) -> int:
        """Requests made, retries included."""
        return sum(counter.requests for counter in self._counters)

    @property
    def total_bytes(self) -> int:
        """Bytes of content received."""
        return sum(counter.total_bytes for counter in self._counters)

    @property
    def throughput(self) -> float:
        """Bytes a second, over the last two seconds."""
        return sum(counter.recent_bytes() for counter in self._counters) / WINDOW_SECONDS

    def __repr__(self) -> str:
        return (
            f"Network(requests={self.requests}, total_bytes={self.total_bytes}, "
            f"throughput={self.throughput:.0f})"
        )
