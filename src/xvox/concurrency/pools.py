"""Thread pools, and other objects that each process must create for itself after a fork."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from xvox._compat.dask import forget_thread_pools

T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_lock = threading.RLock()


def per_process(make: Callable[..., T]) -> Callable[..., T]:
    """Call ``make`` once per process and arguments.

    A child keeps its parent's objects alive, since finalising them would close shared sockets.
    """
    made: dict[tuple[object, ...], T] = {}

    @functools.wraps(make)
    def get(*arguments: object) -> T:
        key = (os.getpid(), *arguments)
        if key not in made:
            with _lock:
                if key not in made:
                    made[key] = make(*arguments)
        return made[key]

    return get


@per_process
def get_pool(name: str, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, f"xvox-{name}")


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    forget_thread_pools()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
