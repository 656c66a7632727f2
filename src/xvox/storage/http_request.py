"""One HTTP request with its redirects, retries and deadline."""

import asyncio
import random

import aiohttp

from xvox.flow.meter import TrafficCounter
from xvox.storage.http_client import client
from xvox.storage.http_reply import RangeIgnored, Reply, TransientError
from xvox.storage.http_routes import Routes, origin_of, parse_url
from xvox.storage.transport import Part, Span
from xvox.storage.urls import redact

_FIRST_PAUSE, _MAX_PAUSE = 0.05, 30.0
_REDIRECTS, _MAX_REDIRECTS = (301, 302, 303, 307, 308), 10


async def request(
    url: str, span: Span | None, limit: int, routes: Routes, meter: TrafficCounter
) -> Part | RangeIgnored:
    """The part may stop short of what was asked for, if the server said so."""
    spent = attempts = 0
    while True:
        spent, attempts, pause = spent + 1, attempts + 1, 0.0
        try:
            return await _attempt(url, span, limit, routes, meter)
        except (aiohttp.ClientSSLError, aiohttp.InvalidURL) as error:
            raise ConnectionError(_describe(error, url)) from None
        except TimeoutError:
            # It counts twice, since each has already cost a long wait.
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
        pause = max(pause, _FIRST_PAUSE * 2 ** min(attempts - 1, 10) * random.uniform(1, 1.5))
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
    # aiohttp's own text for these has the URL, with its secrets.
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.InvalidURL):
        return f"the URL or the reply is not valid ({type(error).__name__})"
    return f"the connection failed ({redact(str(error), url)})"


async def _attempt(
    text: str, span: Span | None, limit: int, routes: Routes, meter: TrafficCounter
) -> Part | RangeIgnored:
    """Follow redirects here, since aiohttp would take the headers along to any origin."""
    url, options = routes.first_url(text), routes.options
    waits = aiohttp.ClientTimeout(sock_connect=options.timeout, sock_read=options.timeout)
    first = origin_of(url)
    meter.count(requests=1)
    for _ in range(_MAX_REDIRECTS + 1):
        arguments = routes.arguments_for(url)
        if span is not None:
            asked = span.start if span.end is None else f"{span.start}-{span.end - 1}"
            # A range counts encoded bytes, so the server must not compress the reply.
            arguments["headers"] |= {"Range": f"bytes={asked}", "Accept-Encoding": "identity"}
        # The wait for a free connection does not count towards the deadline.
        async with client().slots(origin_of(url), int(options.connections)):
            async with asyncio.timeout(2 * options.timeout):
                response = await client().session.get(
                    url.with_user(None), allow_redirects=False, timeout=waits, **arguments
                )
            async with response:
                routes.keep_cookies(url, response)
                reply = Reply(response, options, meter)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await reply.read(span, limit, origin_of(url) != first)
                await reply.discard()
        url = parse_url(response.headers["Location"], url)
    raise ConnectionError(f"it is redirected more than {_MAX_REDIRECTS} times")
