"""Things that a forked child must not share with its parent."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_making = threading.RLock()


def per_process(make: Callable[..., T]) -> Callable[..., T]:
    """Call ``make`` once per process and arguments.

    A child keeps its parent's objects alive, since finalising them would close shared sockets.
    """
    made: dict[tuple[object, ...], T] = {}

    @functools.wraps(make)
    def get(*arguments: object) -> T:
        key = (os.getpid(), *arguments)
        if key not in made:
            with _making:
                if key not in made:
                    made[key] = make(*arguments)
        return made[key]

    return get


@per_process
def pool(name: str, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, f"xvox-{name}")


def _after_fork() -> None:
    global _making
    _making = threading.RLock()
    # dask keeps pools whose threads the child does not have, and would wait for them forever.
    if threaded := sys.modules.get("dask.threaded"):
        vars(threaded).update(default_pool=None, pools_lock=threading.Lock())
        threaded.pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
