"""Every transport gives the bytes of one version of a file, within a limit and a deadline."""

import asyncio
import email.utils
import gzip
import os
import pickle
import socket
import struct
import time
import tracemalloc
import zipfile
import zlib

import fsspec
import numpy as np
import pytest
from aiohttp import web
from numpy.testing import assert_array_equal

import xvox
from support.servers import plain_reply
from support.volumes import volume, write_nifti
from xvox.storage.location import Location
from xvox.storage.urls import to_local_path

VALUES = np.random.default_rng(0).integers(1, 60000, (20, 50, 50), dtype=np.uint16)
DATA = VALUES.tobytes()


def date(seconds):
    return email.utils.formatdate(seconds, usegmt=True)


VALIDATORS = {
    "etag": lambda file: {"ETag": f'"{zlib.crc32(file.read_bytes())}"'},
    "date": lambda file: {"Last-Modified": date(file.stat().st_mtime)},
    "bare": lambda file: {},
}
VALIDATORS["s3"] = lambda file: VALIDATORS["etag"](file) | VALIDATORS["date"](file)


@pytest.fixture
def reach(server):
    """A function that gives the URL and options of a file in the server's folder."""

    def through(kind, name):
        if kind in VALIDATORS:
            server.fault = lambda request: plain_reply(request, server.root, VALIDATORS[kind])
        if kind == "s3":
            pytest.importorskip("s3fs")
            return f"s3://{name}", {"anon": True, "endpoint_url": server.url}
        start = {"path": server.root, "fsspec": f"local://{server.root}"}.get(kind, server.url)
        return f"{start}/{name}", {}

    (server.root / "b").mkdir()
    return through


def age(path):
    for file in [path, *path.rglob("*")]:
        os.utime(file, (1e9, 1e9))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.nii", "a.ozx", "a.zarr", "bricks"])
@pytest.mark.parametrize("kind", ["path", "fsspec", *VALIDATORS])
def test_a_replaced_source_is_noticed_also_after_pickling(server, reach, kind, name):
    url, options = reach(kind, f"b/{name}")
    target, format = server.root / "b" / name, "bricks" if name == "bricks" else None
    volume(VALUES).vox.save(target, format)
    age(target)
    da = xvox.open(url, storage_options=options)
    copy = pickle.dumps(da)
    assert_array_equal(xvox.open(url, storage_options=options), VALUES)
    # Where nothing is dated, only other metadata can tell.
    is_undated = kind == "bare" or (kind, name) == ("etag", "a.zarr")
    other = volume(VALUES.reshape(50, 20, 50) if is_undated else VALUES[::-1])
    other.vox.save(target, format, overwrite=True)
    for array in (pickle.loads(copy), da):
        with pytest.raises(OSError, match="changed since"):
            array.compute()


@pytest.mark.parametrize("kind", ["path", "fsspec", "date"])
def test_a_replacement_of_the_same_size_and_date_is_noticed(server, reach, kind):
    write_nifti(file := server.root / "a.nii", VALUES)
    write_nifti(new := server.root / "new.nii", VALUES.transpose(1, 0, 2))
    for path in (file, new):
        os.utime(path, (4e9, 4e9))
    da = xvox.open(reach(kind, "a.nii")[0])
    file.chmod(0o600)
    assert_array_equal(da, VALUES)
    time.sleep(0.02)
    new.replace(file)
    with pytest.raises(OSError, match="changed since"):
        da.compute()


def test_a_file_in_memory_or_in_an_archive_of_fsspecs_is_watched(tmp_path):
    def pack(values):
        write_nifti(tmp_path / "a.nii", values)
        fsspec.filesystem("memory").pipe("/watched.nii", (tmp_path / "a.nii").read_bytes())
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.write(tmp_path / "a.nii", "a.nii")

    pack(VALUES)
    age(tmp_path / "a.zip")
    arrays = xvox.open("memory://watched.nii"), xvox.open(f"zip://a.nii::{tmp_path}/a.zip")
    assert_array_equal(arrays, [VALUES, VALUES])
    pack(VALUES[::-1])
    for da in arrays:
        with pytest.raises(OSError, match="changed since"):
            da.compute()


def test_an_encodings_own_etag_or_a_mirrors_own_date_is_no_change(server):
    def compressing(request):
        headers = {"ETag": '"1"', "Last-Modified": date(len(server.requests))}
        if "gzip" not in request.headers["Accept-Encoding"]:
            return web.Response(body=DATA, headers=headers)
        headers |= {"ETag": '"1-gzip"', "Content-Encoding": "gzip"}
        return web.Response(body=gzip.compress(DATA), headers=headers)

    server.fault, location = compressing, Location.parse(f"{server.url}/a")
    assert location.read_exactly(0, len(DATA)) == location.read_exactly(0, len(DATA)) == DATA
    assert location.read_exactly(400, 10) == DATA[400:410]


@pytest.mark.parametrize("total", ["stated", "*"])
def test_the_rest_of_a_short_206_is_asked_for(server, total):
    (server.root / "a").write_bytes(DATA)

    def short(request):
        reply = plain_reply(request, server.root, VALIDATORS["etag"], most=7000)
        if total == "*" and reply.status == 206:
            reply.headers["Content-Range"] = reply.headers["Content-Range"].split("/")[0] + "/*"
        return reply

    server.fault, location = short, Location.parse(f"{server.url}/a")
    assert location.read_exactly(5, 30000) == DATA[5:30005]
    with pytest.raises(OSError, match="cut short"):
        location.read_exactly(len(DATA) - 9000, 9001)
    if total == "stated":
        assert location.read_exactly(-20000, 20000) == DATA[-20000:]


def test_short_replies_of_two_versions_are_not_joined(server):
    (server.root / "a").write_bytes(DATA)
    server.fault = lambda request: plain_reply(
        request, server.root, lambda _: {"ETag": f'"{len(server.requests)}"'}, most=7000
    )
    with pytest.raises(OSError, match="changed since"):
        Location.parse(f"{server.url}/a").read_exactly(0, 8000)


def test_retry_after_as_a_date_counts_on_the_servers_clock(server):
    (server.root / "a").write_bytes(b"1")
    replies = [web.Response(status=429, headers={"Date": date(0), "Retry-After": date(1)})]
    server.fault, start = lambda request: replies.pop() if replies else None, time.monotonic()
    assert Location.parse(f"{server.url}/a").read_if_present(1) == b"1"
    assert 1 <= time.monotonic() - start < 20


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["honest", "body", "after a fast start", "head"])
def test_a_drip_meets_the_deadline_and_a_slow_transfer_does_not(server, kind):
    head = f"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {len(DATA)}\r\n\r\n".encode()
    at_once = {"head": 0, "after a fast start": len(head) + 90000}.get(kind, len(head))
    step, whole = 4000 if kind == "honest" else 1, head + DATA

    async def drip(request):
        request.transport.write(whole[:at_once])
        for start in range(at_once, len(whole), step):
            await asyncio.sleep(0.05)
            if request.transport is None:
                break
            request.transport.write(whole[start : start + step])
        return web.Response()

    server.fault, start = drip, time.monotonic()
    location = Location.parse(f"{server.url}/a", {"timeout": 0.5, "retries": 0})
    if kind == "honest":
        assert location.read_if_present(len(DATA)) == DATA
    else:
        with pytest.raises(ConnectionError, match="timed out"):
            location.read_if_present(len(DATA))
        assert time.monotonic() - start < 3


def test_a_bucket_is_never_listed_and_may_forbid_what_is_absent(server, reach):
    volume(VALUES).vox.save(server.root / "b/a.zarr")
    url, options = reach("s3", "b/a.zarr")
    honest = server.fault
    server.fault = lambda request: (
        honest(request)
        if (server.root / request.path[1:]).is_file()
        else web.Response(status=403, text="<Error><Code>AccessDenied</Code></Error>")
    )
    assert_array_equal(xvox.open(url, storage_options=options), VALUES)
    with pytest.raises(PermissionError, match="forbidden_is_absent"):
        Location.parse(url, options).child("absent").read_if_present(9)
    lenient = Location.parse(url, options | {"forbidden_is_absent": True})
    assert lenient.child("absent").read_if_present(9) is None
    assert all(target.startswith("/b/a.zarr") for target, _ in server.heads)


def refusal_peak(read):
    tracemalloc.start()
    try:
        with pytest.raises((OSError, ValueError), match=r"larger than|corrupt|limit"):
            read()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["path", "fsspec", "http", "s3"])
def test_an_oversized_file_is_refused_before_it_is_held(server, reach, kind):
    location = Location.parse(*reach(kind, "b/a"))
    server.fault = lambda request: None
    (file := server.root / "b/a").touch()
    assert location.read_if_present(0) == b""
    os.truncate(file, 2**26)
    assert refusal_peak(lambda: location.read_if_present(1000)) < 2**24
    assert refusal_peak(lambda: location.read_json(1000)) < 2**24


def test_a_reply_is_not_inflated_past_the_limit(server):
    body, headers = gzip.compress(bytes(2**26)), {"Content-Encoding": "gzip"}
    server.fault = lambda request: web.Response(body=body, headers=headers)
    assert refusal_peak(lambda: Location.parse(f"{server.url}/a").read_if_present(10**5)) < 2**24


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_is_not_unpacked_past_its_stated_size(tmp_path, method):
    with zipfile.ZipFile(file := tmp_path / "a.zip", "w", method) as archive:
        archive.writestr("whole", DATA)
        archive.writestr("empty", b"")
        archive.writestr("large", bytes(2**24 + 2**22))
        archive.getinfo("large").file_size = 1000
        archive.getinfo("large").CRC = 0
    folder = Location.parse(file).inside_zip(["whole"])
    assert folder.child("whole").read_if_present(len(DATA)) == DATA
    assert folder.child("empty").read_if_present(0) == b""
    assert refusal_peak(lambda: folder.child("large").read_if_present(1000)) < 2**24


def test_an_oversized_directory_of_an_archive_is_refused(tmp_path):
    with (tmp_path / "a.zip").open("wb") as file:
        file.seek(2**29)
        file.write(struct.pack("<4s4H2LH", b"PK\5\6", 0, 0, 1, 1, 2**29, 0, 0))
    assert refusal_peak(lambda: Location.parse(tmp_path / "a.zip").inside_zip(["a"])) < 2**24


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names")
@pytest.mark.parametrize("name", ["a b#1?é.nii", "a%20b%23%31%3F%C3%A9.nii"])
def test_all_spellings_of_a_file_url(tmp_path, monkeypatch, name):
    write_nifti(file := tmp_path / "a b#1?é.nii", VALUES)
    monkeypatch.chdir(tmp_path)
    hosts = ("", "localhost", "LocalHost", "127.0.0.1", socket.gethostname())
    starts = ["file:", "FILE://", *(f"file://{host}" for host in hosts)]
    for url in [f"{start}{tmp_path}/{name}" for start in starts] + [f"file:{name}"]:
        assert to_local_path(url) == file, url
        assert_array_equal(xvox.open(url), VALUES)
    assert to_local_path("file://localhost2/a") == tmp_path / "localhost2/a"
    assert Location.parse(f"local://{file}").resolved == str(file.resolve())


@pytest.mark.parametrize("root", ["/", "memory://", "http://127.0.0.1/"])
def test_a_root_is_the_folder_of_its_files(root):
    folder = Location.parse(f"{root}a").parent
    for parent in (folder, folder.parent):
        assert parent.child("b").address == Location.parse(f"{root}b").address
    assert folder.child("b").shown == f"{root}b"
