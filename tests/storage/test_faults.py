"""A faulty server gives the right voxels or an error that names the cause."""

import collections
import gzip
import json
import random
import time

import numpy as np
import pytest
from aiohttp import web
from numpy.testing import assert_array_equal
from zarr.codecs import GzipCodec

import xvox
from support.servers import until_dropped
from support.volumes import volume, write_nifti, write_ome_zarr

VALUES = np.random.default_rng(0).integers(1, 60000, (20, 70, 66), dtype=np.uint16)
LEVEL = (VALUES, (1, 1, 1), None)
GZIPPED = {"chunks": (16, 32, 32), "compressors": GzipCodec()}
STORES = {
    "chunks.zarr": lambda path: write_ome_zarr(path, [LEVEL], **GZIPPED),
    "shards.zarr": lambda path: write_ome_zarr(path, [LEVEL], shards=(32, 64, 64), **GZIPPED),
    "bricks": lambda path: volume(VALUES).vox.save(path, "bricks"),
}


@pytest.fixture(params=STORES)
def name(request, server):
    STORES[request.param](server.root / request.param)
    return request.param


def asked_for(request, root):
    """The status, headers and body that an honest server would send."""
    whole = (root / request.path[1:]).read_bytes()
    if "Range" not in request.headers:
        return 200, {}, whole
    start, stop, _ = request.http_range.indices(len(whole))
    return 206, {"Content-Range": f"bytes {start}-{stop - 1}/{len(whole)}"}, whole[start:stop]


def changed_body(change):
    def fault(request, root):
        status, headers, body = asked_for(request, root)
        return web.Response(status=status, headers=headers, body=change(body))

    return fault


def reset(request, root):
    request.transport.abort()
    return web.Response()


def stall(request, root):
    return until_dropped(request)


async def broken_off(request, root):
    status, headers, body = asked_for(request, root)
    response = web.StreamResponse(status=status, headers=headers)
    response.content_length = len(body)
    await response.prepare(request)
    await response.write(body[: len(body) // 2])
    request.transport.close()
    return response


def flipped(body):
    middle = len(body) // 2
    return body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]


PASSING = {
    "500": (lambda *_: web.Response(status=500), "HTTP 500"),
    "429": (lambda *_: web.Response(status=429), "HTTP 429"),
    "reset": (reset, "connection"),
    "stall": (stall, "timed out"),
    "broken off": (broken_off, "cut short"),
}
LASTING = {
    "short": (changed_body(lambda body: body[:-3]), "cut short"),
    "empty": (changed_body(lambda body: b""), "cut short"),
    "flipped bit": (changed_body(flipped), "corrupt"),
    "403": (lambda *_: web.Response(status=403), "HTTP 403"),
}


def choose_timeout(fault):
    """On a busy machine, a short timeout could strike before any other fault."""
    return {"timeout": 0.5} if fault == "stall" else {}


def holds_voxels(request):
    return not request.path.endswith(".json")


@pytest.mark.slow
@pytest.mark.parametrize("fault", PASSING)
def test_a_passing_fault_is_outlasted(server, name, fault):
    da = xvox.open(f"{server.url}/{name}", storage_options=choose_timeout(fault))
    seen = collections.Counter()

    def at_first(request):
        seen[key := (request.path, request.headers.get("Range"))] += 1
        return PASSING[fault][0](request, server.root) if seen[key] == 1 else None

    server.fault = lambda request: at_first(request) if holds_voxels(request) else None
    assert_array_equal(da, VALUES)
    assert min(seen.values()) == 2


@pytest.mark.slow
@pytest.mark.parametrize("fault", PASSING | LASTING)
def test_a_lasting_fault_is_named_and_not_remembered(server, name, fault):
    da = xvox.open(f"{server.url}/{name}", storage_options=choose_timeout(fault) | {"retries": 1})
    send, cause = (PASSING | LASTING)[fault]
    server.fault = lambda request: send(request, server.root) if holds_voxels(request) else None
    with pytest.raises(OSError, match=f"{name}.*{cause}"):
        da.compute()
    server.fault = lambda request: None
    assert_array_equal(da, VALUES)


def test_retries_leave_the_users_random_numbers_alone(server):
    STORES["chunks.zarr"](server.root / "a.zarr")
    da = xvox.open(f"{server.url}/a.zarr", storage_options={"retries": 2})
    server.fault = lambda request: web.Response(status=503)
    state = random.getstate()
    with pytest.raises(OSError, match="in 3 attempts"):
        da[0, 0, 0].compute()
    assert random.getstate() == state


def test_pauses_grow_and_follow_retry_after(server):
    STORES["chunks.zarr"](server.root / "a.zarr")
    da, times = xvox.open(f"{server.url}/a.zarr"), []

    def busy(request):
        if not holds_voxels(request):
            return None
        times.append(time.monotonic())
        headers = {"Retry-After": "1"} if len(times) == 1 else {}
        return web.Response(status=503, headers=headers) if len(times) < 4 else None

    server.fault = busy
    assert da[0, 0, 0] == VALUES[0, 0, 0]
    assert (np.diff(times) >= [1, 0.1, 0.2]).all()


@pytest.mark.slow
@pytest.mark.parametrize("ignored", ["bytes=", "bytes=-"])
@pytest.mark.parametrize("status", [200, 416])
def test_ranges_that_are_ignored_or_suffixes_that_are_refused(server, name, ignored, status):
    def whole(request):
        if request.headers.get("Range", "").startswith(ignored if status == 200 else "bytes=-"):
            return web.Response(status=status, body=(server.root / request.path[1:]).read_bytes())
        return None

    server.fault = whole
    da = xvox.open(f"{server.url}/{name}")
    assert_array_equal(da[3:5, 60:, 60:], VALUES[3:5, 60:, 60:])
    assert_array_equal(da, VALUES)


def test_a_huge_file_is_not_downloaded_for_want_of_ranges(server):
    STORES["bricks"](server.root / "a")

    async def endless(request):
        response = web.StreamResponse()
        response.content_length = 10**12
        await response.prepare(request)
        await until_dropped(request)
        return response

    server.fault = lambda request: endless(request) if holds_voxels(request) else None
    with pytest.raises(OSError, match="ignores Range"):
        xvox.open(f"{server.url}/a").compute()


def test_a_range_of_other_bytes_is_never_used(server):
    STORES["bricks"](server.root / "a")
    da = xvox.open(f"{server.url}/a", storage_options={"retries": 0})
    assert da[0, 0, 0] == VALUES[0, 0, 0]
    whole = (server.root / "a/lod0.bin").read_bytes()

    def reply(body, **headers):
        headers["Content-Range"] = f"bytes 0-{len(body) - 1}/{len(whole)}"
        return lambda request: web.Response(status=206, headers=headers, body=body)

    server.fault = reply(whole[:1000])
    with pytest.raises(OSError, match="wrong Range"):
        da[:, 65].compute()
    server.fault = reply(gzip.compress(whole), **{"Content-Encoding": "gzip"})
    with pytest.raises(OSError, match="Content-Encoding"):
        da.compute()


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_403_for_absent_keys_is_an_error_unless_asked_for(server, version):
    sparse = np.where(np.arange(20)[:, None, None] < 16, 7, VALUES).astype("u2")
    level = (sparse, (1, 1, 1), None)
    write_ome_zarr(server.root / "a", [level], version=version, fill_value=7, chunks=(16, 70, 66))
    server.fault = lambda request: (
        None if (server.root / request.path[1:]).is_file() else web.Response(status=403)
    )
    with pytest.raises(PermissionError, match="forbidden_is_absent"):
        xvox.open(f"{server.url}/a").compute()
    lenient = xvox.open(f"{server.url}/a", storage_options={"forbidden_is_absent": True})
    assert_array_equal(lenient, sparse)
    # A key that expires must not turn the whole volume into its fill value.
    server.fault = lambda request: web.Response(status=403)
    with pytest.raises(OSError, match="moved or deleted"):
        lenient.compute()


def test_a_remote_file_that_is_replaced_is_not_read_by_its_old_header(server):
    write_nifti(server.root / "a.nii", VALUES)
    da = xvox.open(f"{server.url}/a.nii")
    write_nifti(server.root / "a.nii", VALUES.transpose(1, 0, 2))
    with pytest.raises(OSError, match="changed since"):
        da.compute()


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def chunk_shape(document):
    return document["chunk_grid"]["configuration"]


@pytest.mark.parametrize(
    ("name", "file", "change"),
    [
        ("chunks.zarr", "s0/zarr.json", lambda one: one.update(shape=[10**12] * 3)),
        ("chunks.zarr", "s0/zarr.json", lambda one: one.update(shape=[10**7] * 3)),
        (
            "chunks.zarr",
            "s0/zarr.json",
            lambda one: chunk_shape(one).update(chunk_shape=[9999] * 3),
        ),
        (
            "shards.zarr",
            "s0/zarr.json",
            lambda one: chunk_shape(one).update(chunk_shape=[2**20] * 3),
        ),
        ("bricks", "volume.json", lambda one: one.update(originalDimensions=[10**5] * 3)),
        ("bricks", "volume.json", lambda one: one.update(brickSize=10**5)),
        ("bricks", "lod0_index.json", lambda one: one["entries"]["0/0/0"].update(size=10**13)),
        ("bricks", "lod0_index.json", lambda one: one["entries"]["0/0/0"].update(offset=-1)),
    ],
    indirect=["name"],
)
def test_absurd_sizes_are_refused_before_any_voxel_is_asked_for(server, name, file, change):
    edit(server.root / name / file, change)
    with pytest.raises((OSError, ValueError), match=f"{name}.*limit"):
        xvox.open(f"{server.url}/{name}").compute()
    assert all(path.endswith(".json") for path in server.requests)


def test_metadata_and_chunks_that_would_fill_the_memory_are_refused(server):
    store = STORES["chunks.zarr"](server.root / "a.zarr")
    (store / "s0/c/0/0/0").write_bytes(gzip.compress(bytes(10**8)))
    with pytest.raises(OSError, match="inflates to over"):
        xvox.open(f"{server.url}/a.zarr").compute()
    with (store / "zarr.json").open("r+b") as file:
        file.truncate(10**10)
    for source in (store, f"{server.url}/a.zarr"):
        with pytest.raises(ValueError, match="over the limit of 64 MiB"):
            xvox.open(source)
