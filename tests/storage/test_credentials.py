"""A credential goes only to the origin and the opening that it was given for."""

import base64
import os
import socket
import traceback

import pytest
from aiohttp import web
from numpy.testing import assert_array_equal

import xvox
from support.servers import RangeServer
from support.volumes import numbered, volume
from xvox.storage.location import Location
from xvox.storage.urls import may_share_options, strip_secrets

VALUES = numbered((4, 5, 6), "uint16")


def basic(pair):
    return "Basic " + base64.b64encode(pair.encode()).decode()


def redirect(url, **headers):
    return web.Response(status=302, headers={"Location": url, **headers})


def sent(server, name):
    return {headers.get(name) for _, headers in server.heads}


def read(url, **options):
    return Location.parse(url, options).read_if_present(100)


@pytest.fixture
def other(server):
    (server.root / "a").write_bytes(b"content")
    with RangeServer(server.root) as running:
        yield running


@pytest.fixture
def proxy(other, monkeypatch):
    """It answers for any host itself. Only it knows the name data.invalid."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    resolve = socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            raise socket.gaierror(socket.EAI_NONAME, "unknown name")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    return other


@pytest.mark.parametrize("login", ["url", "auth", "header"])
def test_credentials_follow_a_redirect_only_within_their_origin(server, other, login):
    server.fault = lambda request: redirect("/c" if request.path == "/b" else f"{other.url}/a")
    options = {"headers": {"X-Key": "1"}, "cookies": {"id": "2"}, "params": {"key": "3"}}
    options |= {"auth": ("me", "p@w")} if login == "auth" else {}
    options["headers"] |= {"Authorization": basic("me:p@w")} if login == "header" else {}
    url = server.url.replace("://", "://me:p%40w@") if login != "auth" else server.url
    assert read(f"{url}/b", **options) == b"content"
    assert [target for target, _ in server.heads + other.heads] == ["/b?key=3", "/c", "/a"]
    for name, value in (("X-Key", "1"), ("Cookie", "id=2"), ("Authorization", basic("me:p@w"))):
        assert (sent(server, name), sent(other, name)) == ({value}, {None})


def test_a_servers_cookie_stays_with_its_origin_and_opening(server, other):
    near, far = (running.url.replace("127.0.0.1", "localhost") for running in (server, other))
    steps = {"/b": redirect("/c", **{"Set-Cookie": "session=1"}), "/c": redirect(f"{far}/a")}
    server.fault = lambda request: steps.get(request.path)
    assert read(f"{near}/b") == read(f"{near}/a") == b"content"
    assert [headers.get("Cookie") for _, headers in server.heads] == [None, "session=1", None]
    assert sent(other, "Cookie") == {None}


def test_netrc_is_read_on_request_and_its_default_follows_no_redirect(server, other, monkeypatch):
    (file := server.root / "netrc").write_text("default login me password pw")
    monkeypatch.setenv("NETRC", str(file))
    server.fault = lambda request: redirect(f"{other.url}/a")
    assert read(f"{server.url}/b") == read(f"{server.url}/b", trust_env=True)
    assert [headers.get("Authorization") for _, headers in server.heads] == [None, basic("me:pw")]
    assert sent(other, "Authorization") == {None}


@pytest.mark.parametrize("query", ["a=x%2Fy%3B&b=%7e+%3d", "a[]=1|2&b=100%&c==&&d", "q=a@b/../c"])
def test_a_signed_url_goes_out_byte_for_byte(server, other, query):
    signed = f"/%61?{query}"
    server.fault = lambda request: redirect(other.url + signed)
    assert read(other.url + signed) == read(f"{server.url}/b") == b"content"
    assert Location.parse(f"{other.url}/?{query}#top").child("a").read_if_present(9) == b"content"
    assert [target for target, _ in other.heads] == [signed, signed, f"/a?{query}"]


FAULTS = {
    "echo": lambda request: web.Response(status=400, reason=f"Bad {request.raw_path}"),
    "refusal": lambda request: web.Response(status=403),
    "loop": lambda request: redirect(request.raw_path),
    "bad redirect": lambda request: redirect("ftp://me:hush@127.0.0.1/a?hush"),
    "reset": lambda request: request.transport.abort() or web.Response(),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("form", ["{}/a.nii", "{}/a.zarr", "simplecache::{}/a.nii"])
def test_no_traceback_holds_a_password_or_a_query(server, fault, form):
    server.fault = FAULTS[fault]
    url = form.format(server.url.replace("://", "://me:hush@")) + "?key=hush"
    with pytest.raises((OSError, ValueError)) as caught:
        xvox.open(url, storage_options={} if "::" in form else {"retries": 0})
    assert "hush" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:p@w@host/a@2.nii?key=a@b#c", "https://host/a@2.nii"),
        ("https://host?key=a@b", "https://host"),
        ("https://me:p/w?@host:8/a", "https://host:8/a"),
        ("https://[::1]:8/a@b", "https://[::1]:8/a@b"),
        ("zip://a?.nii::ftp://me:pw@host/b.zip?key", "zip://a?.nii::ftp://host/b.zip"),
        ("local:///data/a?#.nii", "local:///data/a?#.nii"),
        ("data/a?#.nii", "data/a?#.nii"),
    ],
)
def test_only_secrets_are_left_out(url, shown):
    assert strip_secrets(url) == shown


def test_no_attribute_or_saved_file_holds_a_secret(server, tmp_path):
    volume(VALUES).vox.save(server.root / "a.zarr")
    url = server.url.replace("://", "://me:hush@") + "/a.zarr?key=hush"
    da = xvox.open(url, storage_options={"headers": {"X-Key": "hush"}})
    assert "hush" not in repr((da, da.attrs, da.encoding, da.data.name, Location.parse(url)))
    for name in ("b.zarr", "b.nii"):
        da.vox.save(tmp_path / name)
    assert not any(b"hush" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "all_proxy"])
def test_the_environments_proxy_is_used_by_default(proxy, monkeypatch, variable):
    monkeypatch.setenv(variable, proxy.url.replace("http://", "me:pw@"))
    volume(VALUES).vox.save(proxy.root / "a.zarr")
    assert_array_equal(xvox.open("http://data.invalid/a.zarr"), VALUES)
    assert sent(proxy, "Host") == {"data.invalid"}
    assert sent(proxy, "Proxy-Authorization") == {basic("me:pw")}
    assert sent(proxy, "Authorization") == {None}


def test_the_environments_proxy_is_never_used_for_loopback(server, proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url.replace("://", "://me:pw@"))
    for url in (server.url, server.url.replace("127.0.0.1", "LOCALHOST")):
        assert read(f"{url}/a") == b"content"
    assert not proxy.heads
    proxy.fault = lambda request: redirect(f"{server.url}/a")
    assert read("http://data.invalid/a") == b"content"
    assert (len(proxy.heads), sent(server, "Proxy-Authorization")) == (1, {None})


def test_a_proxy_can_be_declined_or_chosen(proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url)
    with pytest.raises(ConnectionError, match="unknown name"):
        read("http://data.invalid/a", trust_env=False, retries=0)
    monkeypatch.setenv("no_proxy", "other, .invalid")
    with pytest.raises(ConnectionError, match="unknown name"):
        read("http://data.invalid/a", retries=0)
    assert not proxy.heads
    assert read("http://data.invalid/a", proxy=proxy.url, proxy_auth=("me", "pw")) == b"content"
    assert sent(proxy, "Proxy-Authorization") == {basic("me:pw")}


@pytest.mark.parametrize(
    ("source", "address", "is_shared"),
    [
        ("a.nii", "https://b/a.nii", True),
        ("s3://one/a.nii", "s3://two/a.nii", True),
        ("gcs://one/a.nii", "gs://two/a.nii", True),
        ("http://me:pass[x]@a/a.nii", "http://A/b.nii", True),
        ("http://me:pass[x]@a/a.nii", "b.nii", False),
        ("s3://one/a.nii", "gs://one/a.nii", False),
        ("https://a/a.nii", "http://a/a.nii", False),
        ("http://[::1]:1/a.nii", "http://[::1]:2/a.nii", False),
        ("zip://a.nii::https://a/a.zip", "zip://b.nii::https://a/a.zip", True),
        ("zip://a.nii::https://a/a.zip", "zip://a.nii::https://b/a.zip", False),
        ("simplecache::https://a/a.nii", "simplecache::https://b/a.nii", False),
    ],
)
def test_options_are_shared_only_within_one_host_or_object_store(source, address, is_shared):
    assert may_share_options([source], address) is is_shared
