"""A place that holds bytes: a local path or a URL."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, cast
from urllib.parse import unquote, urlsplit


def without_secrets(url: str) -> str:
    """Messages and reports get shared, and a URL's password or query may be a key."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", url)


@dataclass(frozen=True)
class Location:
    """Holds no handle, so it can be pickled. ``shown`` is the name for messages."""

    address: str
    shown: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls, source: str | os.PathLike[str], options: Mapping[str, Any] | None = None
    ) -> "Location":
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"Expected a path or a URL, not {type(source).__name__}.")
        text = os.fspath(source)
        path = text
        if text.startswith("file://"):
            from urllib.request import url2pathname

            path = url2pathname(text.removeprefix("file://").removeprefix("localhost"))
        # Absolute, because lazy reads may come after the working directory has changed.
        address = text if "://" in path else str(Path(path).expanduser().absolute())
        return cls(address, without_secrets(text) if "://" in path else text, dict(options or {}))

    def __str__(self) -> str:
        return self.shown

    @property
    def is_local(self) -> bool:
        return "://" not in self.address

    @property
    def is_http(self) -> bool:
        return self.address.lower().startswith(("http://", "https://"))

    @property
    def resolved(self) -> str:
        """One spelling for all the paths that lead here."""
        return str(Path(self.address).resolve()) if self.is_local else self.address

    @property
    def name(self) -> str:
        return Path(unquote(urlsplit(self.address).path) if self.is_http else self.address).name

    def child(self, key: str) -> "Location":
        return self._with_path(lambda path: f"{path.rstrip('/')}/{key}")

    def with_ending(self, old: str, new: str) -> "Location":
        return self._with_path(lambda path: path.removesuffix(old) + new)

    def _with_path(self, change: Callable[[str], str]) -> "Location":
        def changed(text: str) -> str:
            path, mark, query = text.partition("?") if self.is_http else (text, "", "")
            return change(path) + mark + query

        return replace(self, address=changed(self.address), shown=changed(self.shown))

    def filesystem(self) -> tuple[Any, str]:
        """The fsspec file system, and the path within it."""
        if self.is_local:
            from fsspec.implementations.local import LocalFileSystem

            return LocalFileSystem(), self.address
        if self.is_http:
            from xvox.storage.http import CheckedHTTPFileSystem

            return CheckedHTTPFileSystem(**self.options), self.address
        from fsspec.core import url_to_fs

        return cast(tuple[Any, str], url_to_fs(self.address, **self.options))

    def stamp(self) -> int | None:
        """When a local file was last written, to notice a change between opening and reading."""
        return Path(self.address).stat().st_mtime_ns if self.is_local else None

    def require_unchanged(self, stamp: int | None) -> None:
        if self.stamp() != stamp:
            raise OSError("it has changed since it was opened; open it again")

    def read_if_present(self, start: int | None = None, end: int | None = None) -> bytes | None:
        """The bytes ``start:end``, or None if the file is absent. Any other failure raises."""
        try:
            filesystem, path = self.filesystem()
            return cast(bytes, filesystem.cat_file(path, start=start, end=end))
        except (FileNotFoundError, NotADirectoryError):
            if self.is_local and Path(self.address).is_symlink():
                raise OSError(f"{self} is a link to content that is not here; fetch it") from None
            return None

    def open(self) -> BinaryIO:
        if self.is_local:
            return Path(self.address).open("rb")
        filesystem, path = self.filesystem()
        if self.is_http:
            from xvox.storage.http import RemoteFile

            return cast(BinaryIO, RemoteFile(filesystem, path))
        return cast(BinaryIO, filesystem.open(path, "rb"))
