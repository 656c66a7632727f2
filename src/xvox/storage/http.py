"""HTTP, with servers that honour all of ``Range``, some of it, or none."""

import time
import zlib
from collections.abc import Mapping
from typing import Any

from xvox.flow.cache import SharedCache
from xvox.flow.process import per_process
from xvox.storage.http_client import client
from xvox.storage.http_options import HttpOptions
from xvox.storage.http_reply import RangeIgnored
from xvox.storage.http_request import request
from xvox.storage.http_routes import Routes
from xvox.storage.pace import MIN_RATE
from xvox.storage.remote import Remote
from xvox.storage.transport import Part, Span, TooLargeError
from xvox.storage.versions import require_same

MAX_UNRANGED = 2**29

_whole_files = per_process(lambda: SharedCache(MAX_UNRANGED))


class Http(Remote):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        """The credentials in ``options`` are for the origin of ``url``."""
        super().__init__()
        self._routes = Routes(url, HttpOptions.of(options))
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
        """Ask for the rest, since a 206 may hold less than was asked for."""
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
            require_same(part.marks, more.marks)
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
            # The checksum ties a second download to the first, which the cache may drop.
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
