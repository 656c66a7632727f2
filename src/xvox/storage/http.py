"""HTTP, with servers that honour all of ``Range``, some of it, or none."""

from collections.abc import Mapping
from typing import Any

from xvox.flow.cache import SharedCache
from xvox.flow.process import per_process
from xvox.storage.http_client import client
from xvox.storage.http_options import HttpOptions
from xvox.storage.http_request import RangeIgnored, request
from xvox.storage.transport import Part, Span, TooLargeError, Transport

LARGEST_UNRANGED = 2**29

_whole_files = per_process(lambda: SharedCache(LARGEST_UNRANGED))


class Http(Transport):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._options = HttpOptions.of(options)
        self.threads = int(self._options.connections)
        self._ignores_suffixes = False
        self._sent_whole: set[str] = set()

    def _request(self, url: str, span: Span | None, limit: int) -> Part | RangeIgnored:
        return client().run(request(url, span, limit, self._options, self.meter))

    def _whole(self, url: str, limit: int) -> Part:
        part = self._request(url, None, limit)
        assert isinstance(part, Part)
        return part

    def read_whole(self, path: str, limit: int) -> bytes:
        return self._whole(path, limit).data

    def _read_span(self, path: str, span: Span) -> Part:
        if path in self._sent_whole:
            return self._cut_from_whole(path, span)
        if span.end is None and self._ignores_suffixes:
            size = self.size(path)
            return self._read_span(path, Span(max(size + span.start, 0), max(size, 1)))
        reply = self._request(path, span, span.length)
        if isinstance(reply, Part):
            return reply
        if span.end is None:
            self._ignores_suffixes = True
        else:
            self._sent_whole.add(path)
        return self._read_span(path, span)

    def size(self, path: str) -> int:
        size = self.read_span(path, Span(0, 1)).size
        if size is None:
            raise OSError("the server does not tell its size; download it")
        return size

    def _cut_from_whole(self, url: str, span: Span) -> Part:
        try:
            whole = _whole_files().get(
                (self.meter.token, url),
                lambda: self._whole(url, LARGEST_UNRANGED),
                lambda part: len(part.data),
            )
        except TooLargeError:
            raise OSError(
                f"the server ignores Range requests, and it is over {LARGEST_UNRANGED >> 20} MiB; "
                "download it, or serve it with `xvox serve`"
            ) from None
        return whole._replace(data=whole.data[span.within(len(whole.data))])
