"""The mirror is played by a server on loopback, which lists its files as S3 does."""

from xml.sax.saxutils import escape

import pytest
from aiohttp import web

from conformance import fetch
from support.servers import RangeServer

FILES = {
    "manifest.csv": b"test_id\n",
    "nifti/a b+c#é&.nii": bytes(range(256)) * 999,
    "ome-zarr/a.ome.zarr/.zattrs": b"{}",
    "ome-zarr/a.ome.zarr/0/0": b"",
}


def page_of(sizes, query):
    keys = [key for key in sizes if key.startswith(query["prefix"])]
    start = int(query.get("continuation-token", "+/=0").removeprefix("+/="))
    parts = [
        f"<Contents><Key>{escape(key)}</Key><Size>{sizes[key]}</Size></Contents>"
        for key in keys[start : start + 2]
    ]
    parts.append(f"<IsTruncated>{str(start + 2 < len(keys)).lower()}</IsTruncated>")
    parts.append(f"<NextContinuationToken>+/={start + 2}</NextContinuationToken>")
    start_tag = '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
    return web.Response(text=f"{start_tag}{''.join(parts)}</ListBucketResult>")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for key, content in FILES.items():
        (tmp_path / "bucket" / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "bucket" / key).write_bytes(content)
    with RangeServer(tmp_path / "bucket") as server:
        server.sizes = {"nifti/": 0} | {key: len(content) for key, content in FILES.items()}
        server.fault = lambda request: (
            page_of(server.sizes, request.query) if request.query.get("list-type") == "2" else None
        )
        yield server


@pytest.fixture
def get(mirror, tmp_path, capsys):
    """Gives the exit status, the last line printed, and the files that are then here."""

    def get(*options):
        folder = tmp_path / "data"
        status = fetch.main([str(folder), "--url", f"{mirror.url}/", *options])
        out, err = capsys.readouterr()
        files = (one for one in folder.rglob("*") if one.is_file())
        here = {one.relative_to(folder).as_posix(): one.read_bytes() for one in files}
        return status, (err + out).splitlines()[-1], here

    return get


def test_every_page_is_fetched_and_a_second_run_resumes(get, mirror, tmp_path):
    assert get()[::2] == (0, FILES)
    (tmp_path / "data" / "manifest.csv").write_bytes(b"te")
    mirror.requests.clear()
    status, line, here = get()
    assert (status, here) == (0, FILES)
    assert line.endswith("1 downloaded, 3 already here")
    assert set(mirror.requests) == {"/", "/manifest.csv"}


def test_a_prefix_chooses_files(get):
    status, line, here = get("--prefix", "minc/")
    assert (status, "no file that starts with 'minc/'" in line, here) == (1, True, {})
    assert sorted(get("--prefix", "ome-zarr/")[2]) == list(FILES)[2:]


@pytest.mark.parametrize(("key", "cause"), [("manifest.csv", "8 bytes came"), ("gone", "404")])
def test_a_failed_download_leaves_no_file(get, mirror, key, cause):
    mirror.sizes = {key: 99}
    status, line, here = get()
    assert (status, key in line, cause in line, here) == (1, True, True, {})


@pytest.mark.parametrize("key", ["../outside", "{}/outside", "nifti/../../outside"])
def test_a_key_cannot_leave_the_folder(get, mirror, tmp_path, key):
    mirror.sizes[key.format(tmp_path)] = 0
    status, line, here = get()
    assert (status, "would lie outside" in line, here) == (1, True, {})


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"status": 403}, "403"),
        ({"text": "Welcome"}, "not the listing"),
        ({"text": "<a><IsTruncated>true</IsTruncated></a>"}, "stops short"),
    ],
)
def test_a_bad_listing_is_an_error(get, mirror, reply, cause):
    mirror.fault = lambda request: web.Response(**reply)
    status, line, here = get()
    assert (status, cause in line, here) == (1, True, {})


def test_real_files_are_not_mixed_with_stand_ins(get, mirror, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "STAND-INS.txt").touch()
    status, line, _ = get()
    assert (status, "holds generated files" in line, mirror.requests) == (1, True, [])
