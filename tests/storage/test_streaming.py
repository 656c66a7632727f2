"""Connections, counts, and the places where a reader has to work."""

import asyncio
import pickle
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xvox
from support.processes import python
from support.volumes import write_ome_zarr

VALUES = np.random.default_rng(0).integers(1, 60000, (32, 40, 48), dtype=np.uint16)

FORKING = """
import multiprocessing, sys, xvox
da = xvox.open(sys.argv[1])
before = int(da.sum())
def total(_):
    return int(da.sum()), int(xvox.open(sys.argv[1]).sum())
with multiprocessing.get_context("fork").Pool(2) as pool:
    print({before, *sum(pool.map(total, range(4)), ()), int(da.sum())})
"""


def bytes_asked_for(server, ending=""):
    paths = [path for path in server.requests if path.endswith(ending)]
    return sum((server.root / path[1:]).stat().st_size for path in paths)


@pytest.fixture
def url(server):
    write_ome_zarr(server.root / "a.zarr", [(VALUES, (1, 1, 1), None)])
    return f"{server.url}/a.zarr"


def test_requests_run_side_by_side_on_a_bounded_number_of_kept_connections(url, server):
    running, most = set(), []

    async def slowly(request):
        running.add(request.path)
        most.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(request.path)

    server.fault = slowly
    assert_array_equal(xvox.open(url, chunks=16, storage_options={"connections": 5}), VALUES)
    assert max(most) == len(server.peers) == 5
    assert len(server.chunks) == 4 * 5 * 6


@pytest.mark.slow
def test_the_counts_are_the_servers_and_throughput_looks_back_two_seconds(url, server):
    da = xvox.open(url)
    network, changed = da.vox.network, (da[:, ::-1] * 2).vox.resample(2)
    changed.compute()
    size = bytes_asked_for(server)
    assert len(set(server.chunks)) == len(server.chunks)
    assert (network.requests, network.total_bytes) == (len(server.requests), size)
    assert changed.vox.network.total_bytes == size
    time.sleep(2.05)
    assert network.throughput == 0
    server.requests.clear()
    da[0, 0, 0].compute()
    assert network.throughput == bytes_asked_for(server) / 2
    assert xvox.open(server.root / "a.zarr").compute().vox.network.requests == 0


def test_a_list_or_a_stride_fetches_each_chunk_that_it_touches_once(url, server):
    da = xvox.open(url)
    server.requests.clear()
    listed = [1, 30, 2, 7, 31, 2]
    assert_array_equal(da[listed, ::20, 0], VALUES[listed, ::20, 0])
    assert sorted(server.chunks) == [f"/a.zarr/s0/c/{k}/{j}/0" for k in (0, 3) for j in (0, 2)]


def test_of_a_shard_only_its_index_and_the_chunks_wanted_are_fetched(server):
    options = {"shards": (32, 40, 48), "compressors": None}
    write_ome_zarr(server.root / "a.zarr", [(VALUES, (1, 1, 1), None)], **options)
    da = xvox.open(f"{server.url}/a.zarr")
    assert_array_equal(da[:8, :8, :16], VALUES[:8, :8, :16])
    assert_array_equal(da[30, 30, 30], VALUES[30, 30, 30])
    of_shards = da.vox.network.total_bytes - bytes_asked_for(server, ".json")
    assert of_shards == (120 * 16 + 4) + 3 * 8**3 * 2


def test_inside_a_running_event_loop(url):
    async def cell():
        return xvox.open(url).values

    assert_array_equal(asyncio.run(cell()), VALUES)


@pytest.mark.slow
def test_after_a_fork(url):
    done = python("-W", "ignore::DeprecationWarning", "-c", FORKING, url)
    assert (done.stdout.strip(), done.stderr) == (str({int(VALUES.sum())}), "")


@pytest.mark.slow
def test_after_pickling_in_another_process(url, server, tmp_path):
    (tmp_path / "da").write_bytes(pickle.dumps(xvox.open(url)[:8, :8]))
    code = "import pickle; a = pickle.load(open('da', 'rb'))"
    code += "; print(int(a.sum()), a.vox.network.requests)"
    server.requests.clear()
    done = python("-c", code, cwd=tmp_path)
    assert done.stdout.split() == [str(VALUES[:8, :8].sum()), str(len(server.requests))], done
    assert len(server.chunks) == 6


def test_options_as_fsspec_users_write_them_and_mistyped_ones(url, server):
    server.fault = lambda request: seen.append(request.headers["X-Key"])
    seen = []
    xvox.open(url, storage_options={"anon": True, "client_kwargs": {"headers": {"X-Key": "1"}}})
    assert seen == ["1", "1"]
    with pytest.raises(TypeError, match=r"not \['header'\]"):
        xvox.open(url, storage_options={"header": {}})


def test_any_fsspec_url(tmp_path):
    import fsspec

    store = write_ome_zarr(tmp_path / "a.zarr", [(VALUES, (1, 1, 1), None)], shards=(16, 16, 16))
    fsspec.filesystem("memory").put(str(store), "/any/a.zarr", recursive=True)
    assert_array_equal(xvox.open("memory://any/a.zarr"), VALUES)
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}}
    assert_array_equal(
        xvox.open("simplecache::memory://any/a.zarr", storage_options=options), VALUES
    )
