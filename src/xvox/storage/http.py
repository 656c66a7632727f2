"""HTTP reads that check what the server really sent."""

import io
import re
from typing import Any, NamedTuple

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from xvox.storage.location import without_secrets

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)


class Reply(NamedTuple):
    """``body`` starts at byte ``first`` of a file of ``size`` bytes."""

    first: int
    body: bytes
    size: int

    def cut(self, start: int | None, end: int | None) -> bytes | None:
        """The bytes ``start:end`` of the file, or None unless this reply holds them all."""
        low, high, _ = slice(start, end).indices(self.size)
        if low < high and (low < self.first or high > self.first + len(self.body)):
            return None
        return self.body[low - self.first : high - self.first] if low < high else b""


class CheckedHTTPFileSystem(HTTPFileSystem):  # type: ignore[misc]
    """fsspec hands on a whole file when a server ignores ``Range``; this cuts it to size."""

    async def _cat_file(
        self, url: str, start: int | None = None, end: int | None = None, **_: Any
    ) -> bytes:
        return _cut_or_raise(url, await self._fetch(url, start, end), start, end)

    async def _fetch(self, url: str, start: int | None, end: int | None) -> Reply:
        shown = without_secrets(url)
        options = {"timeout": _TIMEOUT, **self.kwargs}
        options["headers"] = {**options.get("headers", {}), **_range_headers(start, end)}
        try:
            session = await self.set_session()
            async with session.get(self.encode_url(url), **options) as response:
                if response.status == 404:
                    raise FileNotFoundError(f"{shown} does not exist (HTTP 404).")
                if response.status in (401, 403):
                    raise PermissionError(
                        f"{shown} answered HTTP {response.status}: credentials are needed (pass "
                        "headers in storage_options), or the server says this of absent files."
                    )
                if response.status not in (200, 206):
                    raise OSError(f"{shown} answered HTTP {response.status} {response.reason}.")
                return _reply(shown, response, await response.read())
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionError(f"Could not fetch {shown}: {error}") from error


def _range_headers(start: int | None, end: int | None) -> dict[str, str]:
    if start is None and end is None:
        return {}
    first = start or 0
    span = str(first) if first < 0 else f"{first}-{'' if end is None else end - 1}"
    # A range counts encoded bytes, so the server must not compress the reply.
    return {"Range": f"bytes={span}", "Accept-Encoding": "identity"}


def _reply(shown: str, response: aiohttp.ClientResponse, body: bytes) -> Reply:
    if response.status == 200:
        return Reply(0, body, len(body))
    span = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    if span is None:
        raise OSError(f"{shown} sent part of a file without saying which (no Content-Range).")
    return Reply(int(span[1]), body, int(span[2]))


def _cut_or_raise(url: str, reply: Reply, start: int | None, end: int | None) -> bytes:
    wanted = reply.cut(start, end)
    if wanted is None:
        shown = without_secrets(url)
        raise OSError(
            f"{shown} sent {len(reply.body)} bytes from {reply.first}, not those of {start}:{end}."
        )
    return wanted


class RemoteFile(io.RawIOBase):
    """A seekable file over ranges. If the server sends the whole file instead, it is kept."""

    _LEAST_REQUEST = 2**16

    def __init__(self, filesystem: CheckedHTTPFileSystem, url: str) -> None:
        self._filesystem, self._url, self._position = filesystem, url, 0
        self._latest = self._fetch(0, 0)

    def _fetch(self, start: int, end: int) -> Reply:
        end = max(end, start + self._LEAST_REQUEST)
        reply: Reply = sync(self._filesystem.loop, self._filesystem._fetch, self._url, start, end)
        return reply

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._latest.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, self._position + len(buffer)
        data = self._latest.cut(start, end)
        if data is None:
            self._latest = self._fetch(start, end)
            data = _cut_or_raise(self._url, self._latest, start, end)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
