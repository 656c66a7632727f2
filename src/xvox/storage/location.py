"""`Location`, through which every reader gets its bytes.

A location is a local path, a URL, or a path in an archive. It passes each read to its `Transport`,
and adds the file's name to any error.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO, Generic, NamedTuple, TypeVar, cast
from urllib.parse import unquote

from xvox.storage.transport import Listing, Local, Span, SpanFile, TooLargeError, Transport
from xvox.storage.urls import HTTP, strip_secrets, to_local_path

MAX_METADATA_BYTES = 2**26
ZIP_ENDINGS = (".ozx", ".zip")

T = TypeVar("T")

# A joined read is long enough to hide latency, and short enough to spread a file over connections.
_MAX_RUN_BYTES = 2**21
# An ending such as .nii, .mnc2 or .zarr, but not the last number of a DICOM UID.
_ENDING = re.compile(r"\.[A-Za-z][A-Za-z0-9]{1,5}$")


@dataclass(frozen=True)
class Location:
    """``address`` is the path that the transport uses. ``shown`` has no secrets, for messages."""

    address: str = field(repr=False)
    shown: str
    transport: Transport = field(repr=False)

    @classmethod
    def parse(
        cls, source: str | os.PathLike[str], options: Mapping[str, Any] | None = None
    ) -> "Location":
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"Expected a path or a URL, not {type(source).__name__}.")
        text = os.fspath(source)
        if text.lower().startswith(HTTP):
            from xvox.storage.http import Http

            return cls(text.partition("#")[0], strip_secrets(text), Http(text, options or {}))
        if (path := to_local_path(text)) is not None:
            # A URL without // would pass for a relative path.
            is_bare_url = re.match("(?i)file:(?!//)", text)
            return cls(str(path), str(path) if is_bare_url else text, Local())
        if text.startswith(("s3://", "s3a://")):
            from xvox.storage.filesystems import S3

            bucket = S3(text, options or {})
            return cls(bucket.root, strip_secrets(text), bucket)
        from xvox.storage.filesystems import Filesystem

        filesystem = Filesystem(text, options or {})
        return cls(filesystem.root, strip_secrets(text), filesystem)

    def __str__(self) -> str:
        return self.shown

    @property
    def is_local(self) -> bool:
        return isinstance(self.transport, Local)

    @property
    def request_threads(self) -> int:
        """The number of small reads or writes to make at a time. Only a network needs several."""
        return 1 if self.is_local else self.transport.threads

    @property
    def is_folder(self) -> bool:
        """True for a local folder, or one in a bucket. Over HTTP it is always False.

        In a bucket it takes a listing to find out. A URL that ends like the name of a file or a
        store is spared that, unless it has a final slash.
        """
        if self.is_local:
            return Path(self.address).is_dir()
        if self.transport.has_folders and not _ENDING.search(self.shown):
            # A bucket may forbid listing. Any other failure recurs when the path is read.
            with suppress(OSError):
                return any(self.list_once())
        return False

    def has(self, *patterns: str) -> bool:
        """Return True if this folder has an entry that matches one of the glob patterns."""
        return any(next(self.glob(pattern), None) for pattern in patterns)

    def glob(self, pattern: str) -> Iterator[str]:
        """Yield the relative paths that match a pattern, in a local folder or in a bucket."""
        if self.is_local:
            root = Path(self.address)
            yield from (path.relative_to(root).as_posix() for path in root.glob(pattern))
        elif self.transport.has_folders:
            first, _, rest = pattern.partition("/")
            folders, files = self.list_once()
            for name in folders if rest else (*folders, *files):
                if fnmatchcase(name, first):
                    below = self.child(name).glob(rest)
                    yield from (f"{name}/{path}" for path in below) if rest else [name]

    def list_folder(self) -> Listing:
        """List a local folder, or one in any file system of fsspec. HTTP has no listings."""
        with self.name_errors():
            return self.transport.list_folder(self.address)

    def list_once(self) -> Listing:
        """List the folder as it was when this opening first listed it. An absent one is empty."""
        listings, path = self.transport.listings, self.address.rstrip("/")
        if path not in listings:
            try:
                listings[path] = self.list_folder()
            except FileNotFoundError:
                listings[path] = Listing([], [])
        return listings[path]

    def list_files(self) -> Iterator[str]:
        """Yield the path of every file in or below this folder, relative to it."""
        folders, files = self.list_folder()
        yield from files
        for folder in folders:
            yield from (f"{folder}/{path}" for path in self.child(folder).list_files())

    @property
    def is_http(self) -> bool:
        return self.address.lower().startswith(HTTP)

    @property
    def resolved(self) -> str:
        """The path with links resolved, which is the same for every way of naming this file."""
        last = re.sub("^local://", "file://", self.shown.rpartition("::")[2])
        path = Path(self.address) if self.is_local else to_local_path(last)
        return self.shown if path is None else str(path.resolve())

    @property
    def name(self) -> str:
        if self.is_http:
            path = unquote(strip_secrets(self.address).partition("://")[2].partition("/")[2])
        else:
            # A "?" that is missing from the shown form starts a query.
            is_path = self.is_local or "?" in self.shown
            path = self.address if is_path else self.address.partition("?")[0]
        return Path(path).name or Path(self.shown).name

    @property
    def key(self) -> tuple[str, str]:
        """A cache key. It differs between two openings, since a file may change between them."""
        return self.transport.meter.token, self.address

    def child(self, key: str) -> "Location":
        """``key`` may come from a file, so it must not lead out of the folder."""
        if ".." in re.split(r"[/\\]", key):
            raise ValueError(f"the path {key!r} leads out of the store. Correct it.")
        if self.is_http:
            key = re.sub(r"[%?#]", lambda found: f"%{ord(found[0]):02X}", key)
        return self._with_path(
            lambda path: f"{path if path.endswith('://') else path.rstrip('/') + '/'}{key}"
        )

    @property
    def parent(self) -> "Location":
        return self._with_path(_get_parent)

    def with_ending(self, old: str, new: str) -> "Location":
        return self._with_path(lambda path: path.removesuffix(old) + new)

    def _with_path(self, change: Callable[[str], str]) -> "Location":
        def apply(text: str) -> str:
            path, mark, query = text.partition("?") if self.is_http else (text, "", "")
            return change(path) + mark + query

        return replace(self, address=apply(self.address), shown=apply(self.shown))

    def inside_zip(self, markers: Collection[str]) -> "Location":
        """Return the store in this zip file: the top folder that contains one of ``markers``."""
        from xvox.storage.archive import Archive

        archive = Archive(self.transport, self.address)
        with self.name_errors():
            folders = archive.find_top_folders(markers)
        if len(folders) != 1:
            raise ValueError(f"it holds {len(folders)} stores {folders[:9]}, not one. Unpack it.")
        return Location(folders[0], self.shown, archive)

    def stamp(self) -> object:
        """Return what `require_unchanged` needs to notice a change after opening."""
        return self.transport.stamp(self.address)

    def require_unchanged(self, stamp: object) -> None:
        """Raise if the file has changed. This takes a request if its ETag is unreliable."""
        self.transport.require_unchanged(self.address, stamp)

    def read_if_present(self, limit: int) -> bytes | None:
        """Return the whole file, or None if it is absent. Any other failure raises."""
        try:
            with self.name_errors():
                return self.transport.read_whole(self.address, limit)
        except FileNotFoundError:
            return None

    def read_exactly(self, start: int, length: int) -> bytes:
        """A negative ``start`` counts from the end, and then the bytes run up to the end."""
        with self.name_errors():
            span = Span(start, start + length if start >= 0 else None)
            data = self.transport.read_span(self.address, span).data
            if len(data) != length:
                raise OSError(f"it is empty or cut short: {length} bytes at {start} are not there")
        return data

    def read_json(self, limit: int = MAX_METADATA_BYTES) -> Any:
        """Return the parsed file, or None if it is absent."""
        try:
            with self.name_errors():
                text = self.transport.read_document(self.address, limit)
        except FileNotFoundError:
            return None
        except OSError as error:
            if isinstance(error.__cause__, TooLargeError):
                raise ValueError(
                    f"its {self.name} is over the limit of {limit >> 20} MiB. Check that file."
                ) from error
            raise
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"its {self.name} is not valid JSON ({error}). Repair it.") from error

    def open(self) -> BinaryIO:
        if self.is_local:
            return Path(self.address).open("rb")
        with self.name_errors():
            return cast(BinaryIO, SpanFile(self.transport, self.address))

    @contextmanager
    def name_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise get_builtin_error(error)(f"{self}: {error}") from error


def get_builtin_error(error: BaseException) -> type[OSError]:
    kinds = (FileNotFoundError, PermissionError, ConnectionError)
    return next((kind for kind in kinds if isinstance(error, kind)), OSError)


def _get_parent(path: str) -> str:
    """The root of a file system or a server is its own folder."""
    if re.fullmatch(r"(?i)https?://[^/]*/*", path):
        return path
    folder = re.sub(r"[^/\\]+[/\\]*$", "", path)
    is_root = folder in ("/", "\\") or folder.endswith("://")
    return folder if is_root else re.sub(r"[/\\]$", "", folder) or "."


class Extent(NamedTuple, Generic[T]):
    offset: int
    size: int
    item: T


def group_extents(extents: Iterable[Extent[T]]) -> list[list[Extent[T]]]:
    """Group adjacent byte ranges, so that each group takes one request and wastes no bytes."""
    runs: list[list[Extent[T]]] = []
    for extent in sorted(extents, key=lambda extent: extent.offset):
        if (
            runs
            and runs[-1][-1].offset + runs[-1][-1].size == extent.offset
            and extent.offset + extent.size - runs[-1][0].offset <= _MAX_RUN_BYTES
        ):
            runs[-1].append(extent)
        else:
            runs.append([extent])
    return runs


def read_run(file: Location, run: list[Extent[T]]) -> Iterator[tuple[T, memoryview]]:
    start = run[0].offset
    data = memoryview(file.read_exactly(start, run[-1].offset + run[-1].size - start))
    for offset, size, item in run:
        yield item, data[offset - start : offset - start + size]
