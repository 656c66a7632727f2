"""Notice that a store was replaced after it was opened.

A transport notices a change in a file that it has read before. A chunk that is read for the first
time could be of any version of the store, so the store's metadata is checked after each read.
"""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from xvox.concurrency.cache import index_cache
from xvox.concurrency.cancellation import for_each, is_for_view, postpone
from xvox.storage.archive import Archive
from xvox.storage.location import Location

_SECONDS_BETWEEN_CHECKS = 1.0


@dataclass
class _Activity:
    reads: set[object] = field(default_factory=set)
    checked_at: float = -math.inf
    has_passed: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class Watch:
    """``files`` are the metadata files read on opening, and ``stamp`` is the first one's stamp.

    The first file is rewritten whenever the voxels are. In a local store only that file is checked,
    so that the store's attributes may be edited while it is open.
    """

    files: tuple[Location, ...]
    stamp: object

    @property
    def _activity(self) -> _Activity:
        return index_cache().get((*self.files[0].key, "activity"), _Activity, lambda _: 2**9)

    @contextmanager
    def check_after_read(self) -> Iterator[None]:
        """Check the store after the read inside the block.

        When a view's reads overlap, the last one checks for all of them, so that each brick does
        not wait for a request of its own.
        """
        if not is_for_view():
            yield
            self.require_unchanged(time.monotonic())
            return
        activity, this_read = self._activity, object()
        activity.reads.add(this_read)
        try:
            yield
        finally:
            activity.reads.remove(this_read)
        if postpone(self.files[0].key, lambda: self.require_unchanged(time.monotonic())):
            return
        if not activity.reads:
            self.require_unchanged(time.monotonic())
        elif not (activity.has_passed and activity.lock.locked()):
            self.require_unchanged(time.monotonic() - _SECONDS_BETWEEN_CHECKS)

    def require_unchanged(self, since: float) -> None:
        """Raise unless the store was still the same at the monotonic time ``since``."""
        first = self.files[0]
        # A zip is one file, which its own transport watches.
        if first.is_local or isinstance(first.transport, Archive):
            first.require_unchanged(self.stamp)
        elif (activity := self._activity).checked_at <= since:
            with activity.lock:
                if activity.checked_at <= since:
                    started = time.monotonic()
                    try:
                        for_each(_read_again, self.files, first.transport.threads)
                    except OSError:
                        activity.checked_at, activity.has_passed = -math.inf, False
                        raise
                    activity.checked_at, activity.has_passed = started, True


def _read_again(file: Location) -> None:
    """The transport raises if the file's date, ETag or content is not what it first read."""
    if file.read_json() is None:
        raise OSError("it has been moved or deleted since it was opened")
