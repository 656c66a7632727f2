"""One HTTP request with its retries, and checks of what the server really sent."""

import asyncio
import contextlib
import random
import re
from typing import NamedTuple

import aiohttp

from xvox.flow.meter import Meter
from xvox.storage.http_client import client
from xvox.storage.http_options import HttpOptions
from xvox.storage.transport import Part, Span, TooLargeError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 30.0
_TRANSIENT = (408, 425, 429, 500, 502, 503, 504, *range(520, 530))
_SUFFIX_REFUSALS = (400, 416, 501)


class RangeIgnored(NamedTuple):
    """The reply was not read. It was the whole file, of ``size`` if the server said."""

    size: int | None


class _TransientError(OSError):
    def __init__(self, cause: str, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.pause = pause


async def request(
    url: str, span: Span | None, limit: int, options: HttpOptions, meter: Meter
) -> Part | RangeIgnored:
    spent = attempts = 0
    while True:
        spent, attempts, pause = spent + 1, attempts + 1, 0.0
        try:
            return await _attempt(url, span, limit, options, meter)
        except (aiohttp.ClientSSLError, aiohttp.InvalidURL, aiohttp.TooManyRedirects) as error:
            raise ConnectionError(_described(error)) from None
        except TimeoutError:
            # It counts twice, since each has already cost a long wait.
            spent, cause = spent + 1, f"the request timed out after {options.timeout:g} s"
        except aiohttp.ClientError as error:
            cause = _described(error)
        except _TransientError as error:
            cause, pause = str(error), error.pause
        if spent > options.retries:
            raise ConnectionError(f"{cause}, in {attempts} attempts")
        pause = max(pause, _FIRST_PAUSE * 2 ** min(attempts - 1, 10) * random.uniform(1, 1.5))
        await asyncio.sleep(min(pause, _LONGEST_PAUSE))


def _described(error: aiohttp.ClientError) -> str:
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the reply was cut short or its encoding is corrupt"
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "the server closed or reset the connection"
    # aiohttp's own text for these has the URL, with its secrets.
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.InvalidURL):
        return f"the URL or the reply is not valid ({type(error).__name__})"
    return f"the connection failed ({error})"


async def _attempt(
    url: str, span: Span | None, limit: int, options: HttpOptions, meter: Meter
) -> Part | RangeIgnored:
    headers = dict(options.headers)
    if span is not None:
        asked = span.start if span.end is None else f"{span.start}-{span.end - 1}"
        # A range counts encoded bytes, so the server must not compress the reply.
        headers |= {"Range": f"bytes={asked}", "Accept-Encoding": "identity"}
    timeout = aiohttp.ClientTimeout(sock_connect=options.timeout, sock_read=options.timeout)
    session = client().session(int(options.connections), options.trust_env)
    meter.count(requests=1)
    async with session.get(url, headers=headers, timeout=timeout, **options.request) as response:
        version = response.headers.get("ETag") if options.check_etags else None
        # Some servers and proxies send the part with 200.
        is_part = response.status == 200 and "Content-Range" in response.headers
        if span is not None and (response.status == 206 or is_part):
            return Part(*await _partial_body(response, span, meter), version)
        if span is not None and span.end is None and response.status in _SUFFIX_REFUSALS:
            return RangeIgnored(None)
        if span is not None and response.status == 416:
            return Part(b"", _size_stated(response, span), version)
        if response.status != 200:
            raise await _refusal(response, options, meter)
        if span is not None:
            encoded = "Content-Encoding" in response.headers
            size = None if encoded else response.content_length
            # A file no longer than the span may rightly come whole.
            if size is None or size > span.length or span.start > 0:
                return RangeIgnored(size)
        body = await _body(response, limit, meter)
        return Part(body, len(body), version)


async def _partial_body(
    response: aiohttp.ClientResponse, span: Span, meter: Meter
) -> tuple[bytes, int | None]:
    if (encoding := response.headers.get("Content-Encoding", "identity")) != "identity":
        raise OSError(
            f"the server sends it with Content-Encoding: {encoding}, so a Range counts other "
            "bytes than the file's; serve it unencoded"
        )
    stated = response.headers.get("Content-Range", "")
    found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+|\*)", stated.strip())
    if found is None:
        raise OSError("the server sent a part without saying which (no Content-Range)")
    first, end = int(found[1]), int(found[2]) + 1
    size = None if found[3] == "*" else int(found[3])
    wanted = span.within(end if size is None else size)
    if first > wanted.start or end < wanted.stop or end - first > span.length + 2**24:
        raise _TransientError(f"the server sent the wrong Range, {stated}")
    body = await _body(response, end - first, meter)
    if len(body) != end - first:
        raise _TransientError(f"the reply was cut short, at {len(body)} of {end - first} bytes")
    return body[wanted.start - first : wanted.stop - first], size


def _size_stated(response: aiohttp.ClientResponse, span: Span) -> int:
    if found := re.search(r"/(\d+)", response.headers.get("Content-Range", "")):
        return int(found[1])
    if span.start:
        raise OSError(f"it is cut short, before byte {span.start} (HTTP 416)")
    return 0


async def _body(response: aiohttp.ClientResponse, limit: int, meter: Meter) -> bytes:
    if (response.content_length or 0) > limit:
        raise TooLargeError(limit)
    pieces, size, counted = [], 0, 0
    async for piece in response.content.iter_any():
        meter.count(size=response.content.total_raw_bytes - counted)
        size, counted = size + len(piece), response.content.total_raw_bytes
        if size > limit:
            raise TooLargeError(limit)
        pieces.append(piece)
    return b"".join(pieces)


async def _refusal(response: aiohttp.ClientResponse, options: HttpOptions, meter: Meter) -> OSError:
    # Reading the error page lets the connection be used again.
    with contextlib.suppress(OSError, aiohttp.ClientError):
        await _body(response, 2**16, meter)
    status = response.status
    if status == 404 or (status == 403 and options.forbidden_is_absent):
        return FileNotFoundError(f"it does not exist (HTTP {status})")
    if status == 403:
        return PermissionError(
            "HTTP 403: either it needs credentials, in storage_options={'headers': ...}, or it is "
            "absent and the server will not say so, as buckets without listing rights do; then "
            "pass storage_options={'forbidden_is_absent': True}"
        )
    if status == 401:
        return PermissionError("HTTP 401: pass credentials in storage_options={'headers': ...}")
    cause = f"the server answered HTTP {status} {response.reason}"
    if status not in _TRANSIENT:
        return OSError(cause)
    after = response.headers.get("Retry-After", "")
    return _TransientError(cause, float(after) if re.fullmatch(r"\d+(\.\d+)?", after) else 0)
