"""Reads through the cache are shared, cancelled and remembered as their callers need."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xvox
from support.volumes import write_ome_zarr
from xvox.concurrency.cache import SharedCache
from xvox.concurrency.cancellation import Cancelled, CancelScope, wait_for
from xvox.containers.zarr.source import ZarrSource
from xvox.multiscale.block_reader import BlockCache, is_on_disk
from xvox.multiscale.chunks import BrickKey
from xvox.multiscale.pyramid import BrickPyramid
from xvox.ops.levels import list_stored_levels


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


@pytest.fixture
def reads(monkeypatch):
    """The boxes that are read from any Zarr array."""
    boxes, read = [], ZarrSource.read
    monkeypatch.setattr(ZarrSource, "read", lambda it, box: boxes.append(str(box)) or read(it, box))
    return boxes


def open_pyramid(address, cut=()):
    stored = list_stored_levels(xvox.open(address)[cut])[:1]
    coarse = np.zeros((1, 1, 1), "u2"), stored[0][1].coarsen(stored[0][1].shape)
    return BrickPyramid([*stored, coarse], "mean", BlockCache(2**30))


def read_and_release_all(pyramid, values):
    padded = np.pad(values, (1, 65), "edge")
    numbers = np.random.default_rng(0).permutation(list(np.ndindex(*pyramid.counts[0])))
    for k, j, i in numbers.tolist():
        brick, _ = pyramid.read_brick(key := BrickKey(0, k, j, i))
        assert_array_equal(brick, padded[64 * k :, 64 * j :, 64 * i :][:66, :66, :66])
        pyramid.release_brick(key)


VALUES = np.random.default_rng(0).integers(0, 2**16, (129, 140, 192), "u2")


@pytest.mark.parametrize("cut", [(), np.s_[1:, ::-1, 30:]])
@pytest.mark.parametrize("chunks", [(64, 64, 64), (1, 140, 192), (50, 37, 90), (128, 128, 128)])
def test_released_bricks_free_their_chunks_and_none_is_read_twice(tmp_path, reads, chunks, cut):
    store = write_ome_zarr(tmp_path / "a.zarr", [(VALUES, (1, 1, 1), None)], chunks=chunks)
    pyramid = open_pyramid(store, cut)
    for _ in range(2):  # the second time is as after an eviction from the atlas
        reads.clear()
        read_and_release_all(pyramid, VALUES[cut])
        assert len(reads) == len(set(reads)) > 0
        assert 2**30 - pyramid.cache._cache._free_bytes < 0.15 * VALUES.nbytes
    assert pyramid.read_voxel(0, (70, 71, 72)) == VALUES[cut][70, 71, 72]


def test_downloaded_chunks_stay_when_their_bricks_are_released(server, reads):
    write_ome_zarr(server.root / "a.zarr", [(VALUES, (1, 1, 1), None)], chunks=(64, 64, 64))
    pyramid = open_pyramid(f"{server.url}/a.zarr")
    for _ in range(2):
        read_and_release_all(pyramid, VALUES)
    assert len(reads) == 27


def test_computed_voxels_are_not_as_cheap_as_their_file(tmp_path):
    xvox.phantom(8).vox.save(tmp_path / "a.nii.gz")
    stored = xvox.open(tmp_path / "a.nii.gz")
    assert is_on_disk(stored.data)
    assert not is_on_disk(stored.vox.map_levels(lambda block: block + 1).data)
    assert not is_on_disk(stored.vox.smooth(40).data)


def test_a_flipped_array_is_read_into_memory_that_runs_forwards(tmp_path):
    xvox.phantom(8).vox.save(tmp_path / "a.nii.gz")
    values = xvox.open(tmp_path / "a.nii.gz")[::-1].values
    assert min(values.strides) > 0
    assert_array_equal(values, xvox.phantom(8).values[::-1])
