"""Transports for the URLs that fsspec knows, and a faster one for S3."""

import contextlib
import errno
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from fsspec.asyn import sync
from fsspec.core import url_to_fs

from xvox.concurrency.pools import per_process
from xvox.storage.transport import (
    FORBIDDEN_REMEDY,
    Listing,
    Part,
    Remote,
    Span,
    TooLargeError,
    keep_pace,
    require_same,
)
from xvox.storage.urls import is_loopback, redact, strip_secrets

# File systems use different keys for a file's version tag and its date.
_TAGS = ("ETag", "etag", "generation", "sha", "blob_id")
_DATES = ("mtime", "LastModified", "last_modified", "updated", "modify", "created")

_ATTEMPTS = 3
_PIECE_BYTES = 2**20


class Filesystem(Remote):
    has_folders = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._url, self._options = url, dict(options)
        self._forbidden_is_absent = bool(self._options.pop("forbidden_is_absent", False))
        self._connect()
        try:
            self.root: str = self._connection()[1]
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # each service's library has its own classes
            kinds = (FileNotFoundError, PermissionError, ConnectionError, ValueError, TypeError)
            kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
            raise kind(f"{strip_secrets(url)}: {redact(str(error), url)}") from None
        # Most synchronous file systems, such as FTP and tar, share one handle among threads.
        self.threads = 16 if self._connection()[0].async_impl else 1

    def _connect(self) -> None:
        url, options = self._url, self._options
        self._connection = per_process(lambda: url_to_fs(url, **options))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_connection": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._connect()

    def _read_whole(self, path: str, limit: int) -> Part:
        try:
            data = self._cat(path, Span(0, limit + 1))
        except (FileNotFoundError, PermissionError, TooLargeError):
            raise
        except OSError:
            # Object stores refuse any range of an empty file.
            if self.size(path):
                raise
            data = b""
        if len(data) > limit:
            raise TooLargeError(limit)
        return Part(data)

    def _read_document(self, path: str, limit: int) -> Part:
        info = self._look_up(path)
        if (info.size or 0) > limit:
            raise TooLargeError(limit)
        # A read allocates the size that is asked for, and most files are far below the limit.
        wanted = limit if info.size is None else min(2 * info.size + 2**10, limit)
        return info._replace(data=self._read_whole(path, wanted).data)

    def _read_span(self, path: str, span: Span) -> Part:
        """fsspec returns no version with the bytes, so look it up before and after the read."""
        before = self._versions.get(path) or self._look_up(path).validators
        if isinstance(size := before.get("size"), int):
            cut = span.within(size)
            span = Span(cut.start, cut.stop)
        data = self._cat(path, span) if span.length > 0 else b""
        if len(data) > max(span.length, 0):
            raise OSError("its server ignores Range requests; read it over http:// instead")
        after = self._look_up(path)
        require_same(before, after.validators)
        return after._replace(data=data)

    def size(self, path: str) -> int:
        if (size := self._look_up(path).size) is None:
            raise OSError("its server does not tell its size; download it")
        return size

    def list_folder(self, path: str) -> Listing:
        with self.request() as filesystem:
            filesystem.invalidate_cache()
            entries = filesystem.ls(path, detail=True)
        # A bucket may hold an empty object that marks the folder itself.
        kinds = {entry["name"].rstrip("/"): entry["type"] for entry in entries}
        kinds.pop(path.rstrip("/"), None)
        names = sorted((name.rpartition("/")[2], kind) for name, kind in kinds.items())
        return Listing(
            [name for name, kind in names if kind == "directory"],
            [name for name, kind in names if kind != "directory"],
        )

    def _look_up(self, path: str) -> Part:
        """Return the file's size and version, without bytes."""
        with self.request() as filesystem:
            info = dated = _fetch_info(filesystem, path)
            # A member of a zip or tar has the version of that archive.
            if hasattr(archive := getattr(filesystem, "of", None), "fs"):
                dated = _fetch_info(archive.fs, archive.path)  # type: ignore[union-attr]
        if info.get("type") == "directory":
            raise FileNotFoundError("it is a folder")
        version = {
            mark: str(dated[found[0]])
            for mark, names in (("etag", _TAGS), ("modified", _DATES))
            if (found := [name for name in names if dated.get(name)])
        }
        size = None if info.get("size") is None else int(info["size"])
        return Part(b"", size, version, is_reliable="etag" in version)

    def _cat(self, path: str, span: Span) -> bytes:
        with self.request() as filesystem:
            data = bytes(filesystem.cat_file(path, start=span.start, end=span.end))
        self.meter.count(size=len(data))
        return data

    @contextlib.contextmanager
    def request(self) -> Iterator[Any]:
        """Yield the file system. Errors are not chained, since they may show the URL's secrets."""
        self.meter.count(requests=1)
        try:
            yield self._connection()[0]
        except (FileNotFoundError, NotADirectoryError, KeyError):  # archives raise the last
            raise FileNotFoundError("it does not exist") from None
        except PermissionError as error:
            if self._forbidden_is_absent:
                raise FileNotFoundError("it does not exist, or is forbidden") from None
            raise PermissionError(
                f"{redact(str(error), self._url)}; check the credentials in storage_options; or "
                f"{FORBIDDEN_REMEDY}"
            ) from None
        except (TooLargeError, MemoryError):
            raise
        except OSError as error:
            kind = ConnectionError if isinstance(error, ConnectionError) else OSError
            raise kind(redact(str(error), self._url)) from None
        except Exception as error:  # each service's library has its own classes
            raise OSError(
                f"{type(error).__name__}: {redact(str(error), self._url)}; check storage_options, "
                "such as anon=True for a public bucket"
            ) from None


def _fetch_info(filesystem: Any, path: str) -> dict[str, Any]:
    filesystem.invalidate_cache()
    return dict(filesystem.info(path))


class S3(Filesystem):
    """Make one GetObject request for each read.

    s3fs's own reads drop the ETag, accept a body of any size, and list the bucket to confirm that a
    key is absent.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        endpoint = {**(options.get("client_kwargs") or {}), **options}.get("endpoint_url")
        if endpoint and is_loopback(urlsplit(endpoint).hostname or ""):
            # botocore would send even loopback requests through the environment's proxy.
            config = {"proxies": {}, **(options.get("config_kwargs") or {})}
            options = {**options, "config_kwargs": config}
        super().__init__(url, options)

    def _read_whole(self, path: str, limit: int) -> Part:
        return self._get(path, None, limit)

    _read_document = _read_whole

    def _read_span(self, path: str, span: Span) -> Part:
        try:
            return self._get(path, span, span.length + 2**24)
        except TooLargeError:
            raise OSError(
                "its server ignores Range requests; read it over http:// instead"
            ) from None

    def size(self, path: str) -> int:
        return self.read_span(path, Span(0, 1)).size or 0

    def _get(self, path: str, span: Span | None, limit: int) -> Part:
        with self.request() as filesystem:
            part: Part = sync(filesystem.loop, _get_object, filesystem, path, span, limit)
        self.meter.count(size=len(part.data))
        return part


async def _get_object(filesystem: Any, path: str, span: Span | None, limit: int) -> Part:
    bucket, key, version_id = filesystem.split_path(path)
    if not key:
        raise FileNotFoundError
    request = {"Bucket": bucket, "Key": key, **filesystem.req_kw}
    request |= {"VersionId": version_id} if version_id else {}
    if span is not None:
        asked = span.start if span.end is None else f"{span.start}-{span.end - 1}"
        request["Range"] = f"bytes={asked}"
    timeout = filesystem.config_kwargs.get("read_timeout") or filesystem.read_timeout
    for _ in range(_ATTEMPTS):
        try:
            reply = await filesystem._call_s3("get_object", **request)
        except OSError as error:
            if error.errno == errno.EINVAL and "range" in str(error).lower():
                return Part(b"")  # The range starts past the end.
            raise
        if (data := await _read_body(reply, limit, timeout)) is not None:
            return _make_part(reply, data, span)
    raise ConnectionError(f"the reply was cut short or timed out, in {_ATTEMPTS} attempts")


async def _read_body(reply: dict[str, Any], limit: int, timeout: float) -> bytes | None:
    """Return None if the transfer breaks off."""
    from botocore.exceptions import BotoCoreError

    pieces, size = list[bytes](), 0
    try:
        async with keep_pace(timeout) as count:
            while max(size, reply.get("ContentLength", 0)) <= limit:
                if not (piece := await reply["Body"].read(_PIECE_BYTES)):
                    return b"".join(pieces)
                pieces.append(piece)
                size += len(piece)
                count(len(piece))
    except (BotoCoreError, aiohttp.ClientError, TimeoutError):
        return None
    finally:
        reply["Body"].close()
    raise TooLargeError(limit)


def _make_part(reply: dict[str, Any], data: bytes, span: Span | None) -> Part:
    stated = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", reply.get("ContentRange", ""))
    first, size = map(int, stated.groups()) if stated else (0, len(data))
    wanted = (span or Span(0, size)).within(size)
    if first > wanted.start or first + len(data) < wanted.stop:
        raise OSError(f"its server sent the wrong Range, {reply['ContentRange']}")
    marks = {"etag": reply.get("ETag"), "modified": reply.get("LastModified")}
    version = {mark: str(value) for mark, value in marks.items() if value}
    data = data[wanted.start - first : wanted.stop - first]
    return Part(data, size, version, is_reliable="etag" in version)
