"""A loop over tiles, long tasks and a full graph all write the same store, and read it once."""

import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array
import fsspec
import numpy as np
import pytest
import zarr
from dask.callbacks import Callback
from numpy.testing import assert_array_equal

import xvox
from support.processes import files_of
from support.volumes import block_means, volume
from xvox.multiscale.dask_array import StoredLevel, StoredPyramid, make_stored_array

VALUES = np.random.default_rng(0).integers(0, 4000, (35, 50, 41), "u2")
VALUES[:16, :24] = 0
OPTIONS = {"ome-zarr": {"chunks": 4, "levels": 4}, "voxeldata": {}}


class Source:
    """Counts the reads of each chunk, and calls ``before_read`` with the number of reads so far."""

    def __init__(self, values, chunks, before_read=lambda count: None):
        self.values, self.chunks, self.before_read = values, chunks, before_read
        self.shape, self.dtype, self.boxes = values.shape, values.dtype, []

    def read(self, box):
        self.before_read(len(self.boxes))
        self.boxes.append(box)
        return self.values[box]

    def count_chunk_reads(self):
        counts = np.zeros(-(-np.array(self.shape) // self.chunks), int)
        for box in self.boxes:
            pairs = zip(box, self.chunks, strict=True)
            counts[tuple(slice(cut.start // n, -(-cut.stop // n)) for cut, n in pairs)] += 1
        return counts

    def open(self):
        return volume(make_stored_array(StoredPyramid((StoredLevel(self, np.eye(4)),))))


@pytest.fixture
def small_limits(monkeypatch):
    for name, value in {
        "formats.pyramid_writer._SHARD_VOXELS": 16**3,
        "formats.pyramid_writer._TILE_VOXELS": 2**8,
        "formats.pyramid_writer.MAX_BOX_TASKS": 8,
        "formats.long_tasks.MAX_BOX_TASKS": 8,
        "formats.native.voxeldata.writer._CHUNK_VOXELS": 4**3,
        "formats.native.voxeldata.writer._SHARD_BYTES": 2**12,
        "formats.writing._SUMMARIES_IN_FILE": 7,
        "containers.zarr.sink._APPEND_BYTES": 2**10,
    }.items():
        monkeypatch.setattr(f"xvox.{name}", value)


def save_in_every_way(folder, make_array, **options):
    """Return the store that the loop wrote, after comparing it with the others."""
    with dask.config.set(num_workers=5):
        make_array().vox.save(folder / "loop.zarr", **options)
    with dask.config.set(scheduler="synchronous"):
        make_array().vox.save(folder / "tasks.zarr", **options)
    array = make_array()
    array.copy(data=dask.array.from_array(array.values)).vox.save(folder / "graph.zarr", **options)
    assert files_of(folder / "loop.zarr") == files_of(folder / "tasks.zarr")
    assert files_of(folder / "loop.zarr") == files_of(folder / "graph.zarr")
    return zarr.open_group(folder / "loop.zarr", mode="r")


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize(
    "options",
    [
        {"chunks": 8, "shards": 16},
        {"chunks": 4, "shards": (12, 24, 12)},
        {"chunks": (3, 5, 7), "shards": (12, 10, 21)},
        {"chunks": (4, 8, 16), "version": "0.4"},
    ],
)
def test_every_way_writes_the_same_pyramid(tmp_path, options):
    def make_array():
        return Source(VALUES, (2, 2, 2)).open().assign_coords(channel="signal")

    group = save_in_every_way(tmp_path, make_array, levels=4, **options)
    expected = VALUES
    for level in range(4):
        assert_array_equal(np.squeeze(group[str(level)][...]), expected)
        even = np.pad(expected, [(0, size % 2) for size in expected.shape], "edge")
        expected = np.rint(block_means(even))
    window = group.attrs.get("ome", group.attrs)["omero"]["channels"][0]["window"]
    assert (window["min"], window["max"]) == (0, VALUES.max())


@pytest.mark.usefixtures("small_limits")
def test_every_way_writes_the_same_plain_store(tmp_path):
    save_in_every_way(tmp_path, Source(VALUES, (2, 2, 2)).open, format="voxeldata")
    assert_array_equal(xvox.open(tmp_path / "loop.zarr"), VALUES)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("scheduler", ["threads", "synchronous"])
@pytest.mark.parametrize("chunks", [(4, 4, 4), (16, 8, 41), (1, 50, 41)])
def test_each_chunk_of_the_source_is_read_once(tmp_path, chunks, scheduler):
    source = Source(VALUES, chunks)
    with dask.config.set(scheduler=scheduler):
        source.open().vox.save(tmp_path / "a.zarr", chunks=4, levels=3)
    assert (source.count_chunk_reads() == 1).all()


@pytest.mark.usefixtures("small_limits")
def test_tiles_cut_no_more_chunks_of_a_crop_than_its_blocks_do(tmp_path):
    source = Source(VALUES, (4, 4, 4))
    source.open()[1:, 1:, 1:].vox.save(tmp_path / "a.zarr", chunks=4, shards=16)
    assert len(source.boxes) == 3 * 4 * 3


@pytest.mark.parametrize("scheduler", ["threads", pytest.param("sync", marks=pytest.mark.slow)])
@pytest.mark.parametrize("format", ["ome-zarr", "voxeldata"])
def test_a_huge_volume_starts_in_little_memory(tmp_path, format, scheduler):
    def stop(count):
        if any(tmp_path.glob("*.partial/result/*/c/*/*/*")):
            raise EOFError("a shard is stored")

    array = Source(np.broadcast_to(np.uint8(0), (2**14,) * 3), (64,) * 3, stop).open()
    tracemalloc.start()
    try:
        with (
            dask.config.set(scheduler=scheduler, num_workers=2),
            pytest.raises(EOFError, match="is stored"),
        ):
            array.vox.save(tmp_path / "a.zarr", format)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**26
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_stops_every_thread_and_keeps_the_old_store(tmp_path, error):
    def fail(count):
        if count >= 20 and is_first.acquire(blocking=False):
            raise error("it broke")
        time.sleep(0.002)

    volume(VALUES).vox.save(path := tmp_path / "a.zarr")
    before, threads, is_first = files_of(tmp_path), set(threading.enumerate()), threading.Lock()
    source = Source(VALUES, (4, 4, 4), fail)
    with dask.config.set(num_workers=4), pytest.raises(error, match="it broke"):
        source.open().vox.save(path, chunks=4, overwrite=True)
    assert not source.count_chunk_reads().all()
    assert set(threading.enumerate()) <= threads
    assert files_of(tmp_path) == before


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("format", ["ome-zarr", "voxeldata"])
def test_a_long_task_that_outlives_a_failed_save_reads_no_more(tmp_path, format):
    def hold_one_and_fail_another(count):
        if is_first.acquire(blocking=False):
            assert has_ended.wait(30)
        elif not has_ended.is_set():
            raise OSError("it broke")

    is_first, has_ended = threading.Lock(), threading.Event()
    source = Source(VALUES, (4, 4, 4), hold_one_and_fail_another)
    # Like a cluster, this scheduler reports a failure while other tasks still run.
    with ThreadPoolExecutor(2) as pool, dask.config.set(scheduler=pool):
        with pytest.raises(OSError, match="it broke"):
            source.open().vox.save(f"memory://{tmp_path.name}/a.zarr", format, **OPTIONS[format])
        has_ended.set()
    assert len(source.boxes) == 1


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("format", ["ome-zarr", "voxeldata"])
def test_long_tasks_leave_only_the_store_in_a_bucket(tmp_path, format):
    array, url = Source(VALUES, (4, 4, 4)).open(), f"memory://{tmp_path.name}/a.zarr"
    array.vox.save(tmp_path / "a.zarr", format, **OPTIONS[format])
    with dask.config.set(scheduler="synchronous"):
        array.vox.save(url, format, **OPTIONS[format])
    stored = fsspec.get_mapper(f"memory://{tmp_path.name}")
    assert dict(stored) == {str(key): data for key, data in files_of(tmp_path).items()}


def test_a_progress_bar_of_dask_sees_the_save(tmp_path):
    tasks = []
    with Callback(pretask=lambda key, *_: tasks.append(str(key))):
        Source(VALUES, (4, 4, 4)).open().vox.save(tmp_path / "a.zarr")
    assert any("xvox-write" in task for task in tasks)
