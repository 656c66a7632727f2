"""The HTTP transport, for servers that honour ``Range`` fully, in part, or not at all.

`Http` turns a read into requests. `request` retries each and follows its redirects, and `Reply`
checks what the server really sent. All of them run on the event loop of `Client`.
"""

import asyncio
import atexit
import contextlib
import email.utils
import os
import random
import re
import threading
import time
import zlib
from collections.abc import Coroutine, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import aiohttp

from xvox.concurrency.cache import SharedCache
from xvox.concurrency.cancellation import wait_for
from xvox.concurrency.pools import per_process
from xvox.storage.http_routing import HttpOptions, Routes, get_origin, parse_url
from xvox.storage.stats import TrafficCounter
from xvox.storage.transport import (
    FORBIDDEN_REMEDY,
    MIN_RATE,
    Part,
    Remote,
    Span,
    TooLargeError,
    keep_pace,
    require_same,
)
from xvox.storage.urls import redact

T = TypeVar("T")

_TRANSIENT = (408, 425, 429, 500, 502, 503, 504, *range(520, 530))
_SUFFIX_REFUSALS = (400, 416, 501)
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_REDIRECTS = 10
_FIRST_PAUSE, _MAX_PAUSE = 0.05, 30.0
MAX_UNRANGED = 2**29
# The module's own generator belongs to the user, who may have seeded it, alike in every worker.
_JITTER = random.SystemRandom()

_whole_files = per_process(lambda: SharedCache(MAX_UNRANGED))


class Client:
    """An event loop and its connections, on a thread apart from any loop of the caller's."""

    def __init__(self) -> None:
        self._loop, self._pid = asyncio.new_event_loop(), os.getpid()
        self._session: aiohttp.ClientSession | None = None
        self._semaphores: dict[Hashable, asyncio.Semaphore] = {}
        threading.Thread(target=self._loop.run_forever, name="xvox-http", daemon=True).start()
        atexit.register(self._close)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return wait_for(future)
        finally:
            future.cancel()

    @property
    def session(self) -> aiohttp.ClientSession:
        """The session, for use on the loop only. All openings share it, so it keeps no cookies."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                cookie_jar=aiohttp.DummyCookieJar(),
                read_bufsize=2**20,
            )
        return self._session

    def get_semaphore(self, origin: Hashable, connections: int) -> asyncio.Semaphore:
        return self._semaphores.setdefault((origin, connections), asyncio.Semaphore(connections))

    def _close(self) -> None:
        if os.getpid() == self._pid and self._session is not None:
            self.run(self._session.close())


client = per_process(Client)


class RangeIgnored(NamedTuple):
    """The server ignored the range, so its reply was not read. ``size`` is the file's, if known."""

    size: int | None


class TransientError(OSError):
    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


class Reply:
    def __init__(
        self, response: aiohttp.ClientResponse, options: HttpOptions, meter: TrafficCounter
    ):
        self._response, self._options, self._meter = response, options, meter
        self._headers = response.headers
        self._encoding = response.headers.get("Content-Encoding", "").lower() or "identity"

    async def read(self, span: Span | None, limit: int, is_elsewhere: bool) -> Part | RangeIgnored:
        """``is_elsewhere`` is True if a redirect has led to another origin."""
        status = self._response.status
        # Some servers and proxies send a part with 200.
        is_part = status == 200 and "Content-Range" in self._headers
        if status == 206 or (is_part and (span is not None or self._encoding == "identity")):
            return await self._read_range(span, limit)
        if span is not None and span.end is None and status in _SUFFIX_REFUSALS:
            return RangeIgnored(None)
        if span is not None and status == 416:
            # The ETag and date of this reply belong to the error page, so they are left out.
            return Part(b"", self._parse_size(span))
        if status != 200:
            await self.discard()
            raise self._make_error(is_elsewhere)
        if span is not None:
            size = self._response.content_length if self._encoding == "identity" else None
            # A server may send the whole file if the range covers it.
            if size is None or size > span.length or span.start > 0:
                return RangeIgnored(size)
        body = await self._read_body(limit)
        return self._make_part(body, len(body))

    async def discard(self) -> None:
        """Read a short page to its end, so that the connection can be used again."""
        with contextlib.suppress(OSError, aiohttp.ClientError):
            await self._read_body(2**16)

    def _make_part(self, data: bytes, size: int | None) -> Part:
        if not self._options.check_etags:
            return Part(data, size)
        tag, modified = self._headers.get("ETag"), self._parse_date("Last-Modified")
        # Each content encoding has its own ETag and date.
        own = "" if self._encoding == "identity" else f" of {self._encoding}"
        validators = {f"etag{own}": tag and tag.removeprefix("W/"), f"modified{own}": modified}
        # Dates have whole seconds, so a file that is this new can change and keep its date.
        is_settled = modified is not None and modified + 1 < self._get_server_time()
        version = {name: value for name, value in validators.items() if value is not None}
        # nginx derives its ETag from that date, so the ETag is no more precise.
        is_precise = tag is not None and f'"{int(modified or 0):x}-' not in tag
        return Part(data, size, version, is_reliable=is_precise or is_settled)

    def _get_server_time(self) -> float:
        """Use the server's clock, since ours may differ."""
        now = self._parse_date("Date")
        return time.time() if now is None else now

    def _parse_date(self, header: str) -> float | None:
        try:
            parts = email.utils.parsedate_tz(self._headers.get(header, ""))
            return None if parts is None else email.utils.mktime_tz(parts)
        except (ValueError, OverflowError):
            return None

    async def _read_range(self, span: Span | None, limit: int) -> Part | RangeIgnored:
        if self._encoding != "identity":
            raise OSError(
                f"the server sends it with Content-Encoding: {self._encoding}, so a Range counts "
                "other bytes than the file's; serve it unencoded"
            )
        stated = self._headers.get("Content-Range", "").strip()
        found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", stated, re.IGNORECASE)
        if found is None:
            raise OSError("the server sent a part without saying which (no Content-Range)")
        first, end = int(found[1]), int(found[2]) + 1
        size = None if found[3] == "*" else int(found[3])
        if span is None:
            if (size or end) > limit:
                raise TooLargeError(limit)
            if size is None:
                raise OSError("the server sent a part of it, and does not tell its size")
            span = Span(0, size)
        wanted = span.within(end if size is None else size)
        if span.end is None and (first > wanted.start or end < wanted.stop):
            return RangeIgnored(size)
        start = wanted.start if span.end is None else span.start
        if not first <= start < end or end - first > span.length + 2**24:
            raise TransientError(f"the server sent the wrong Range, {stated}")
        body = await self._read_body(end - first)
        if len(body) != end - first:
            raise TransientError(f"the reply was cut short, at {len(body)} of {end - first} bytes")
        return self._make_part(body[start - first : wanted.stop - first], size)

    def _parse_size(self, span: Span) -> int | None:
        if found := re.search(r"/(\d+)", self._headers.get("Content-Range", "")):
            return int(found[1])
        return None if span.start else 0

    async def _read_body(self, limit: int) -> bytes:
        if (self._response.content_length or 0) > limit:
            raise TooLargeError(limit)
        content, pieces, size, counted = self._response.content, [], 0, 0
        async with keep_pace(self._options.timeout) as count:
            async for piece in content.iter_any():
                arrived, counted = content.total_raw_bytes - counted, content.total_raw_bytes
                self._meter.count(size=arrived)
                if (size := size + len(piece)) > limit:
                    raise TooLargeError(limit)
                pieces.append(piece)
                count(arrived)
        return b"".join(pieces)

    def _make_error(self, is_elsewhere: bool) -> OSError:
        status = self._response.status
        if status == 404 or (status == 403 and self._options.forbidden_is_absent):
            return FileNotFoundError(f"it does not exist (HTTP {status})")
        if status in (401, 403):
            remedy = "pass credentials in storage_options={'headers': ...}"
            if is_elsewhere:
                origin = self._response.url.origin()
                remedy = f"credentials do not follow its redirect to {origin}; open it there"
            absent = f"; or {FORBIDDEN_REMEDY}" if status == 403 else ""
            return PermissionError(f"HTTP {status}: {remedy}{absent}")
        # Show the reason only if it is plain words, since it may quote the URL's secrets.
        reason = re.fullmatch(r"[A-Za-z ,.'-]{1,80}", self._response.reason or "")
        cause = f"the server answered HTTP {status} {reason[0] if reason else ''}".strip()
        return (
            TransientError(cause, self._parse_retry_after())
            if status in _TRANSIENT
            else OSError(cause)
        )

    def _parse_retry_after(self) -> float:
        if re.fullmatch(r"\d+(\.\d+)?", after := self._headers.get("Retry-After", "")):
            return float(after)
        return (self._parse_date("Retry-After") or 0) - self._get_server_time()


async def request(
    url: str, span: Span | None, limit: int, routes: Routes, meter: TrafficCounter
) -> Part | RangeIgnored:
    """Make a request, with retries. A server may send less than was asked for, if it says so."""
    spent = attempts = 0
    while True:
        spent, attempts, pause = spent + 1, attempts + 1, 0.0
        try:
            return await _attempt(url, span, limit, routes, meter)
        except (aiohttp.ClientSSLError, aiohttp.InvalidURL) as error:
            raise ConnectionError(_describe(error, url)) from None
        except TimeoutError:
            # A timeout counts as two attempts, since it has already cost a long wait.
            spent += 1
            cause = f"the request timed out, with next to no data for {routes.options.timeout:g} s"
        except aiohttp.ClientError as error:
            cause = _describe(error, url)
        except TransientError as error:
            cause, pause = str(error), error.pause
        except ValueError as error:
            raise ConnectionError(
                f"the request is not valid ({type(error).__name__}); check storage_options, such "
                "as for a line break in a header"
            ) from None
        if spent > routes.options.retries:
            raise ConnectionError(f"{cause}, in {attempts} attempts")
        pause = max(pause, _FIRST_PAUSE * 2 ** min(attempts - 1, 10) * _JITTER.uniform(1, 1.5))
        await asyncio.sleep(min(pause, _MAX_PAUSE))


def _describe(error: aiohttp.ClientError, url: str) -> str:
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the reply was cut short or its encoding is corrupt"
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "the server closed or reset the connection"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered HTTP {error.status}"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return f"the proxy {error.host}:{error.port} cannot be reached; correct it, or set no_proxy"
    # aiohttp's message for these errors contains the URL, with its secrets.
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.InvalidURL):
        return f"the URL or the reply is not valid ({type(error).__name__})"
    return f"the connection failed ({redact(str(error), url)})"


async def _attempt(
    text: str, span: Span | None, limit: int, routes: Routes, meter: TrafficCounter
) -> Part | RangeIgnored:
    """Follow redirects here, since aiohttp would send the credentials to any origin."""
    url, options = routes.make_first_url(text), routes.options
    waits = aiohttp.ClientTimeout(sock_connect=options.timeout, sock_read=options.timeout)
    first = get_origin(url)
    meter.count(requests=1)
    for _ in range(_MAX_REDIRECTS + 1):
        arguments = routes.make_arguments(url)
        if span is not None:
            asked = span.start if span.end is None else f"{span.start}-{span.end - 1}"
            # A range counts encoded bytes, so the server must not compress the reply.
            arguments["headers"] |= {"Range": f"bytes={asked}", "Accept-Encoding": "identity"}
        # The wait for a free connection does not count towards the deadline.
        async with client().get_semaphore(get_origin(url), int(options.connections)):
            async with asyncio.timeout(2 * options.timeout):
                response = await client().session.get(
                    url.with_user(None), allow_redirects=False, timeout=waits, **arguments
                )
            async with response:
                routes.keep_cookies(url, response)
                reply = Reply(response, options, meter)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await reply.read(span, limit, get_origin(url) != first)
                await reply.discard()
        url = parse_url(response.headers["Location"], url)
    raise ConnectionError(f"it is redirected more than {_MAX_REDIRECTS} times")


class Http(Remote):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        """The credentials in ``options`` are for the origin of ``url``."""
        super().__init__()
        self._routes = Routes(url, HttpOptions.parse(options))
        self.threads = int(self._routes.options.connections)
        self._ignores_suffixes = False
        self._sent_whole: set[str] = set()

    def _request(self, url: str, span: Span | None, limit: int) -> Part | RangeIgnored:
        return client().run(request(url, span, limit, self._routes, self.meter))

    def _read_whole(self, path: str, limit: int) -> Part:
        part = self._request(path, None, limit)
        assert isinstance(part, Part)
        return self._complete(path, Span(0, part.size), part)

    def _read_span(self, path: str, span: Span) -> Part:
        if path in self._sent_whole:
            return self._cut_from_whole(path, span)
        if span.end is None and self._ignores_suffixes:
            size = self.size(path)
            return self._read_span(path, Span(max(size + span.start, 0), max(size, 1)))
        reply = self._request(path, span, span.length)
        if isinstance(reply, Part):
            return self._complete(path, span, reply)
        if span.end is None:
            self._ignores_suffixes = True
        else:
            self._sent_whole.add(path)
        return self._read_span(path, span)

    def _complete(self, url: str, span: Span, part: Part) -> Part:
        """Request the missing bytes, since a 206 reply may hold less than was asked for."""
        if span.end is None:
            return part
        pieces, start = [part.data], span.start + len(part.data)
        end = span.end if part.size is None else min(span.end, part.size)
        deadline = time.monotonic() + 2 * self._routes.options.timeout
        while pieces[-1] and start < end:
            if len(pieces[-1]) < MIN_RATE and time.monotonic() > deadline:
                raise ConnectionError("the request timed out: each reply holds only a few bytes")
            more = self._request(url, Span(start, end), end - start)
            if isinstance(more, RangeIgnored):
                raise OSError("the server sent a part of it, and ignores Range for the rest")
            require_same(part.validators, more.validators)
            pieces.append(more.data)
            start, deadline = start + len(more.data), deadline + len(more.data) / MIN_RATE
        return part._replace(data=b"".join(pieces))

    def size(self, path: str) -> int:
        size = self.read_span(path, Span(0, 1)).size
        if size is None:
            raise OSError("the server does not tell its size; download it")
        return size

    def _cut_from_whole(self, url: str, span: Span) -> Part:
        def download() -> Part:
            # If the cache drops the file, the checksum shows whether the next download matches.
            part = self._read_whole(url, MAX_UNRANGED)
            return part._replace(version={**part.version, "whole": zlib.crc32(part.data)})

        try:
            whole = _whole_files().get(
                (self.meter.token, url), download, lambda part: len(part.data)
            )
        except TooLargeError:
            raise OSError(
                f"the server ignores Range requests, and it is over {MAX_UNRANGED >> 20} MiB; "
                "download it, or serve it with `xvox serve`"
            ) from None
        return whole._replace(data=whole.data[span.within(len(whole.data))], is_reliable=True)
