"""Reads through the cache are shared, cancelled and remembered as their callers need."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

from xvox.concurrency.cache import SharedCache
from xvox.concurrency.cancellation import Cancelled, CancelScope, wait_for
from xvox.multiscale.block_reader import BlockCache


def test_the_least_recently_used_value_is_evicted_but_never_the_last():
    cache, reads = SharedCache(2), []
    for key in ["a", "b", "a", "c", "a", "b", "large", "large"]:
        cache.get(key, lambda key=key: reads.append(key) or key, len)
    assert reads == ["a", "b", "c", "b", "large"]


@pytest.mark.parametrize("error", [Cancelled(), KeyboardInterrupt(), OSError("down")])
def test_a_waiter_shares_a_failure_but_takes_over_an_interrupted_read(error):
    cache = SharedCache(100)
    shared, _ = cache.join("key")

    def fail():
        raise error

    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(cache.get, "key", lambda: "own", len)
        while shared.waiters < 2:
            threading.Event().wait(0.001)
        cache.run(shared, fail, len)
    assert waiter.exception() is error if isinstance(error, OSError) else waiter.result() == "own"
    assert cache.get("key", lambda: "own", len) == "own"


def test_a_block_that_nobody_waits_for_is_cancelled():
    caller, stopped = CancelScope(), threading.Event()

    def read():
        caller.cancel()
        try:
            wait_for(Future())
        finally:
            stopped.set()

    cache = BlockCache(100)
    with pytest.raises(Cancelled):
        caller.run(list, cache.read_blocks({"key": read}, 8))
    assert stopped.wait(10)
    assert next(cache.read_blocks({"key": lambda: np.ones(1)}, 8)) == 1


def test_a_failed_block_is_not_read_again_until_failures_are_forgotten():
    cache, attempts = BlockCache(100), []

    def read():
        attempts.append(None)
        raise OSError("down")

    for expected in (1, 1, 2):
        if expected == 2:
            cache.forget_failures()
        with pytest.raises(OSError, match="down"):
            list(cache.read_blocks({"key": read}, 8))
        assert len(attempts) == expected
