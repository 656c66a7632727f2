"""Any URL that fsspec knows, such as S3's."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from fsspec.core import url_to_fs

from xvox.flow.process import per_process
from xvox.storage.transport import Part, Span, TooLargeError, Transport


class Filesystem(Transport):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._url, self._options = url, dict(options)
        self._connect()
        self.root: str = self._connection()[1]
        # Those that are not asynchronous mostly share one handle, as FTP and tar do.
        self.threads = 16 if self._connection()[0].async_impl else 1

    def _connect(self) -> None:
        url, options = self._url, self._options
        self._connection = per_process(lambda: url_to_fs(url, **options))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_connection": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._connect()

    def read_whole(self, path: str, limit: int) -> bytes:
        data = self._cat(path)
        if len(data) > limit:
            raise TooLargeError(limit)
        return data

    def _read_span(self, path: str, span: Span) -> Part:
        if span.end is None and self.threads == 1:
            # Some of these cannot count from the end.
            size = self.size(path)
            span = Span(max(size + span.start, 0), size)
        data = self._cat(path, start=span.start, end=span.end)
        if len(data) > span.length:
            raise OSError("its server ignores Range requests; read it over http:// instead")
        return Part(data)

    def size(self, path: str) -> int:
        with self._request() as filesystem:
            return int(filesystem.size(path))

    def _cat(self, path: str, **span: int | None) -> bytes:
        with self._request() as filesystem:
            data = bytes(filesystem.cat_file(path, **span))
        self.meter.count(size=len(data))
        return data

    @contextlib.contextmanager
    def _request(self) -> Iterator[Any]:
        self.meter.count(requests=1)
        try:
            yield self._connection()[0]
        except (FileNotFoundError, KeyError):  # archives raise the second
            raise FileNotFoundError("it does not exist") from None
        except PermissionError as error:
            raise PermissionError(f"{error}; check the credentials in storage_options") from error
        except (OSError, MemoryError):
            raise
        except Exception as error:  # each service's library has its own classes
            raise OSError(
                f"{type(error).__name__}: {error}; check storage_options, such as anon=True for a "
                "public bucket"
            ) from error
