"""``xvox serve``."""

import gzip
import http.client
from urllib.parse import urlsplit

import pytest
from numpy.testing import assert_array_equal

import xvox
from support.processes import python, started
from support.volumes import numbered, volume

VALUES = numbered((4, 70, 6), "uint16")
VIEWER = "https://viewer.example"
HIDDEN = (".env", ".git/config", "a/.ssh/key", ".old/.zattrs", ".zattrs.swp")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (root := outside / "data").mkdir()
    (outside / "private").write_text("private")
    (outside / "private.gz").write_bytes(gzip.compress(b"private"))
    (outside / "data-too").write_text("private")
    (root / "digits").write_text("0123456789")
    (root / "digits.gz").symlink_to(outside / "private.gz")
    (root / "link").symlink_to(outside / "private")
    (root / "up").symlink_to(outside)
    volume(VALUES).vox.save(root / "a é.ozx")
    volume(VALUES).vox.save(root / "bricks", "bricks")
    for name in (*HIDDEN, ".git/annex/objects/1"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("hidden")
    (root / "settings").symlink_to(root / ".env")
    (root / "annexed").symlink_to(root / ".git/annex/objects/1")
    volume(VALUES).vox.save(root / "old.zarr", version="0.4")
    cors = ("--cors", f"{VIEWER.upper()}:443/", "--cors", "http://localhost:3000")
    with started("-m", "xvox", "serve", root, "--port", "0", *cors) as process:
        yield process.stdout.readline().strip(), outside


def ask(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    try:
        connection.request(
            method, path, headers={k.replace("_", "-"): v for k, v in headers.items()}
        )
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()
    finally:
        connection.close()


@pytest.mark.slow
def test_it_is_on_loopback_and_stores_open_through_it(served):
    assert served[0].startswith("http://127.0.0.1:")
    for name in ("a é.ozx", "bricks", "old.zarr"):
        assert_array_equal(xvox.open(served[0] + name), VALUES)


def test_ranges_and_cors(served):
    for asked, stated, expected in (("2-4", "2-4/10", b"234"), ("-2", "8-9/10", b"89")):
        status, headers, body = ask(served[0], "/digits", Range=f"bytes={asked}", Origin=VIEWER)
        assert (status, headers["Content-Range"], body) == (206, f"bytes {stated}", expected)
        assert "Content-Range" in headers["Access-Control-Expose-Headers"]
    assert ask(served[0], "/digits", Range="bytes=20-")[0] == 416
    assert ask(served[0], "/digits", "HEAD")[1]["Content-Length"] == "10"
    preflight = ask(served[0], "/digits", "OPTIONS", Origin=VIEWER)[1]
    assert "Range" in preflight["Access-Control-Allow-Headers"]
    assert ask(served[0], "/absent", Origin=VIEWER)[1]["Access-Control-Allow-Origin"] == VIEWER
    assert ask(served[0], "/digits", "PUT")[0] == 405


@pytest.mark.slow
def test_no_other_origin_is_admitted(served):
    with started("-m", "xvox", "serve", served[1] / "data", "--port", "0") as process:
        plain = process.stdout.readline().strip()
        for url, origin in ((plain, VIEWER), (served[0], f"{VIEWER}.other"), (served[0], "null")):
            for method in ("GET", "OPTIONS"):
                headers = ask(url, "/digits", method, Origin=origin)[1]
                assert not [name for name in headers if name.startswith("Access-Control")]


def test_no_foreign_host_is_answered(served):
    for host in ("other.example", "localhost.other.example:80", "127.0.0.1.other.example", ""):
        assert ask(served[0], "/digits", Host=host)[::2] == (421, b""), host
    for host in ("localhost:9", "LOCALHOST", "127.0.0.1", "[::1]:9"):
        assert ask(served[0], "/digits", Host=host)[0] == 200, host


def test_no_hidden_file_but_zarrs_own(served):
    for path in (*HIDDEN, "%2eenv", "a/../.env", ".git%2fconfig", ".git/annex/objects/1"):
        assert ask(served[0], f"/{path}")[::2] == (404, b""), path
    assert ask(served[0], "/settings")[::2] == (409, b"")
    assert ask(served[0], "/annexed")[0] == ask(served[0], "/old.zarr/.zattrs")[0] == 200


def test_nothing_outside_the_folder(served):
    url, outside = served
    for path in ("../private", "%2e%2e/private", "..%2fprivate", "../data-too"):
        assert ask(url, f"/{path}")[0] == 404, path
    for path in ("link", "up/private", "up/absent"):
        assert ask(url, f"/{path}")[::2] == (409, b""), path
    assert ask(url, f"/{outside}/private")[0] == ask(url, "/%00")[0] == 404
    assert ask(url, "/digits", Accept_Encoding="gzip")[2] == b"0123456789"


def test_a_chunk_behind_a_link_that_is_not_followed_is_an_error_not_zeros(served):
    url, outside = served
    volume(VALUES).vox.save(store := outside / "data" / "annexed.zarr")
    (store / "0/c/0/0/0").rename(outside / "annex")
    (store / "0/c/0/0/0").symlink_to(outside / "annex")
    with pytest.raises(OSError, match="leads out of the folder"):
        xvox.open(url + store.name).compute()


@pytest.mark.slow
def test_mistakes_get_one_line(served):
    port = str(urlsplit(served[0]).port)
    for arguments, cause in (
        (["absent"], "not a folder"),
        (["--port", port], "Cannot listen"),
        (["--cors", "viewer.example"], "needs an origin"),
    ):
        done = python("-m", "xvox", "serve", *arguments)
        assert (done.returncode, done.stderr.count("\n")) == (1, 1)
        assert cause in done.stderr
