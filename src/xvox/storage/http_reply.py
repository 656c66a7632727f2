"""Check what a server really sent, and read it within a limit and a deadline."""

import contextlib
import email.utils
import re
import time
from typing import NamedTuple

import aiohttp

from xvox.flow.meter import TrafficCounter
from xvox.storage.http_options import HttpOptions
from xvox.storage.pace import keep_pace
from xvox.storage.transport import FORBIDDEN_REMEDY, Part, Span, TooLargeError

_TRANSIENT = (408, 425, 429, 500, 502, 503, 504, *range(520, 530))
_SUFFIX_REFUSALS = (400, 416, 501)


class RangeIgnored(NamedTuple):
    """The reply was not read. It was not the range, but the file has ``size`` if it said so."""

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
        """``is_elsewhere`` tells that a redirect has led to another origin."""
        status = self._response.status
        # Some servers and proxies send a part with 200.
        is_part = status == 200 and "Content-Range" in self._headers
        if status == 206 or (is_part and (span is not None or self._encoding == "identity")):
            return await self._read_range(span, limit)
        if span is not None and span.end is None and status in _SUFFIX_REFUSALS:
            return RangeIgnored(None)
        if span is not None and status == 416:
            # The validators of an error page are not the file's.
            return Part(b"", self._size_stated(span))
        if status != 200:
            await self.discard()
            raise self._refusal(is_elsewhere)
        if span is not None:
            size = self._response.content_length if self._encoding == "identity" else None
            # A file no longer than the span may rightly come whole.
            if size is None or size > span.length or span.start > 0:
                return RangeIgnored(size)
        body = await self._read_body(limit)
        return self._part(body, len(body))

    async def discard(self) -> None:
        """Read a short page to its end, so that the connection can be used again."""
        with contextlib.suppress(OSError, aiohttp.ClientError):
            await self._read_body(2**16)

    def _part(self, data: bytes, size: int | None) -> Part:
        if not self._options.check_etags:
            return Part(data, size)
        tag, modified = self._headers.get("ETag"), self._date("Last-Modified")
        # Each encoding has validators of its own.
        own = "" if self._encoding == "identity" else f" of {self._encoding}"
        marks = {f"etag{own}": tag and tag.removeprefix("W/"), f"modified{own}": modified}
        # A date has whole seconds, so a file of this very second may change again under it.
        is_settled = modified is not None and modified + 1 < self._now()
        version = {mark: value for mark, value in marks.items() if value is not None}
        # nginx makes its ETag of that date.
        is_precise = tag is not None and f'"{int(modified or 0):x}-' not in tag
        return Part(data, size, version, is_reliable=is_precise or is_settled)

    def _now(self) -> float:
        """Use the server's clock, since ours may differ."""
        now = self._date("Date")
        return time.time() if now is None else now

    def _date(self, header: str) -> float | None:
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
        return self._part(body[start - first : wanted.stop - first], size)

    def _size_stated(self, span: Span) -> int | None:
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

    def _refusal(self, is_elsewhere: bool) -> OSError:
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
        # A reason that is more than words may repeat the query.
        reason = re.fullmatch(r"[A-Za-z ,.'-]{1,80}", self._response.reason or "")
        cause = f"the server answered HTTP {status} {reason[0] if reason else ''}".strip()
        return TransientError(cause, self._pause()) if status in _TRANSIENT else OSError(cause)

    def _pause(self) -> float:
        if re.fullmatch(r"\d+(\.\d+)?", after := self._headers.get("Retry-After", "")):
            return float(after)
        return (self._date("Retry-After") or 0) - self._now()
